package gather

import (
	"time"

	"keel/internal/identity"
	"keel/internal/wire"
)

// Longest bounds a query's window and its patience.
const Longest = 10 * time.Minute

// Query asks every process for its report.
type Query struct {
	// ID is random. A query that is started at several processes has the same one at each.
	ID uint64 `json:"id"`
	// Window is how long each process watches itself before it reports.
	Window time.Duration `json:"window"`
	// Patience is how long it waits for the first word from a neighbour.
	Patience time.Duration `json:"patience"`
}

// Valid reports whether the times are within bounds.
func (q Query) Valid() bool {
	return min(q.Window, q.Patience) > 0 && max(q.Window, q.Patience) <= Longest
}

// Limit is how long a process works on the query. That leaves a second for the way out and back.
func (q Query) Limit() time.Duration { return max(q.Window, q.Patience) + time.Second }

// Record is a line of the answer: the report of one process, or news of one that gave none.
type Record[Report any] struct {
	Report  *Report  `json:"report,omitempty"`
	Missing *Missing `json:"missing,omitempty"`
}

// Missing says that a process did not answer a neighbour. It may still have answered another.
type Missing struct {
	Process identity.Process `json:"process"`
	AskedBy identity.ID      `json:"asked_by"`
	Reason  Reason           `json:"reason"`
}

// Reason is why a process gave no answer.
type Reason string

// The reasons.
const (
	// Stopped is a process whose kernel took the query.
	Stopped Reason = "stopped"
	// Unreachable is one whose kernel did not.
	Unreachable Reason = "unreachable"
	// Busy is one that is working on too many other queries.
	Busy Reason = "busy"
)

type kind uint8

const (
	// ask passes the query on. From a neighbour that has been asked too, it also says that it reports elsewhere.
	ask kind = iota
	// join says that the sender reports to the one who asked.
	join
	// records carries lines of JSON towards the process that was asked first.
	records
	// done says that nothing more will come.
	done
	// refuse says that the sender is [Busy].
	refuse
)

type message struct {
	kind  kind
	query Query
	lines []byte
}

func (m *message) Code(c *wire.Coder) {
	wire.Int(c, &m.kind)
	wire.Int(c, &m.query.ID)
	wire.Int(c, &m.query.Window, &m.query.Patience)
	c.Bytes(&m.lines, maxBatch)
}
