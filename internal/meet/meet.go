// Package meet brings the ranks of a job to rank 0, for the Go library and for "keel doctor".
//
//  1. Rank 0 listens on all its addresses, since it cannot know by which the others reach it (listen.go).
//  2. Each other rank looks the host up again and again, and knocks at every address that it gets (search.go).
//  3. Rank 0 welcomes a knock of its own job. Several may succeed, and the rank keeps the first connection.
//  4. On that one the rank claims its seat, and waits. If the connection is lost, it knocks again (attend.go).
//  5. When all seats are taken, rank 0 tells each rank the outcome (root.go).
//
// Neither side learns anything from the other's address, so NAT and proxies make no difference.
package meet

import (
	"context"
	"crypto/sha256"
	"fmt"
	"slices"
	"time"

	"keel/internal/clock"
	"keel/internal/errs"
	"keel/internal/greeting"
	"keel/internal/ledger"
	"keel/internal/logging"
	"keel/internal/sock"
	"keel/internal/task"
	"keel/internal/wire"
)

const (
	// MaxRanks is the size of the largest meeting.
	MaxRanks = 1 << 20
	// MaxPayload bounds what a rank brings, and what it is told.
	MaxPayload = greeting.MaxSize - wire.MaxText - 64

	// patience is how long a rank waits before it first says what for.
	patience = 5 * time.Second
	// handover is how long the last job may linger on the port.
	handover = 3 * time.Second
)

// connOptions are for both ends. The keepalives also keep a NAT from forgetting a rank that waits.
var connOptions = slices.Concat([]sock.Option{sock.SmallSegments, sock.NoDelay}, sock.KeepAlive(time.Minute))

// Meeting is one rank's view of a meeting.
type Meeting struct {
	Place Place
	// Job keeps out the ranks of other jobs, and strangers who do not know it.
	Job string
	// Purpose names the program, for a job that runs several in turn.
	Purpose    string
	Rank, Size int

	// Limit is how long a rank looks for rank 0, or 0 for as long as its context lasts, and Expired is the error
	// for that. A rank says what it waits for well before then.
	Limit   time.Duration
	Expired error

	Log    logging.Func
	Ledger *ledger.Ledger
}

// Remind logs what status returns, unless that is empty: within seconds, and then ever more rarely until ctx ends.
func (m *Meeting) Remind(ctx context.Context, status func() string) {
	const backOff, longest = 4, 10 * time.Minute
	pause := patience
	if m.Limit > 0 {
		pause = min(pause, m.Limit/2)
	}
	for start := clock.Now(); task.Sleep(ctx, pause) == nil; pause = min(backOff*clock.Since(start), longest) {
		if text := status(); text != "" {
			m.Log.Warnf("%s", text)
		}
	}
}

// waiting is how the reminders begin.
func (m *Meeting) waiting() string {
	return fmt.Sprintf("rank %d is still waiting for all %d ranks to meet at %s", m.Rank, m.Size, m.Place)
}

// knock is a connection's first message. It may reach anyone, and so holds no handle.
type knock struct {
	job     [sha256.Size]byte
	purpose string
	// These describe the place.
	hasSpares, afterStore bool
}

func (m *Meeting) knock() *knock {
	return &knock{sha256.Sum256([]byte(m.Job)), m.Purpose, len(m.Place.Spares) > 0, m.Place.AfterStore}
}

func (k *knock) Code(c *wire.Coder) {
	c.Array(k.job[:])
	c.Text(&k.purpose)
	c.Bool(&k.hasSpares, &k.afterStore)
}

// claim asks for a seat. A rank repeats it to answer a ping.
type claim struct {
	rank, size uint32
	payload    []byte
}

func (m *claim) Code(c *wire.Coder) {
	wire.Int(c, &m.rank, &m.size)
	c.Bytes(&m.payload, MaxPayload)
}

type replyKind uint8

const (
	// These answer a knock. A rank that is deferred goes on looking, and one that is rejected soon gives up.
	welcomed replyKind = iota + 1
	deferred
	rejected
	// These follow a claim.
	pinged
	concluded
)

// reply is every message of rank 0's.
type reply struct {
	kind    replyKind
	payload []byte
	// class is that of a meeting's failure. reason describes that, or why a knock is not welcome.
	class  errs.Class
	reason string
}

func (r *reply) Code(c *wire.Coder) {
	wire.Int(c, &r.kind)
	c.Bytes(&r.payload, MaxPayload)
	wire.Int(c, &r.class)
	c.Text(&r.reason)
}

// err returns the failure that the reply reports, if any.
func (r *reply) err() error {
	switch r.class {
	case errs.None:
		return nil
	case errs.Usage:
		return errs.Usage.Errorf("%s", r.reason)
	}
	return errs.Remote.Errorf("rank 0 reports: %s", r.reason)
}

// exchange sends a message and reads the answer. It closes the connection if that outlasts limit or ctx.
func exchange(ctx context.Context, c *sock.Conn, limit time.Duration, out, in wire.Message) error {
	ctx, cancel := task.Timeout(ctx, limit, errSilent)
	defer cancel()
	return c.Until(ctx, func() error {
		if err := greeting.Send(c, out); err != nil {
			return err
		}
		return greeting.Read(c, in)
	})
}

// AbsentError says that the meeting has ended without some ranks.
type AbsentError struct {
	// Ranks is in rising order. Any rank but 0 only ever misses rank 0.
	Ranks []int
	Err   error
}

func (e *AbsentError) Error() string { return e.Err.Error() }
func (e *AbsentError) Unwrap() error { return e.Err }
