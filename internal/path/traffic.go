package path

import (
	"context"
	"time"

	"keel/internal/datapath"
	"keel/verbs"
)

// Traffic is what runs on a path. Only the goroutine in Run calls it, except for Progress.
type Traffic interface {
	// String names the connection, to start a log line.
	String() string
	// Publish tells of the route. The first one that is not [Recovering] makes the connection usable.
	Publish(Route)
	// OnGPU reports whether the traffic uses GPU memory, which not every NIC can reach well.
	OnGPU() bool

	// Prepare acquires what the traffic would need on a path, while the present one carries on.
	Prepare(ctx context.Context, next Path) error
	// Trim gives up what the present path does not need.
	Trim() error
	// Vacate gives up what a fenced path still holds on spares.
	Vacate() error
	// Fence stops the present path, if any, and takes in every completion that it has produced.
	Fence(ctx context.Context) error
	// Switch goes on from a fenced path on the next. At the leader it returns a checkpoint, which says
	// where to go on from, and the follower is given that. If next breaks at once, the checkpoint is nil.
	Switch(ctx context.Context, next Path, checkpoint []byte) ([]byte, error)

	// Break pauses the traffic for a fault that it cannot see itself.
	Break(Fault)
	// Fault returns the first fault of the present path. Its Err is nil if there has been none.
	Fault() Fault

	// Progress is cheap, never waits, and may be called by any goroutine.
	Progress() Progress
	// Probe posts a request on each lane of the present path, behind the traffic, if there is room.
	Probe(Probe)
	// Unanswered takes in completions, and returns the pairs whose probes have not all been answered.
	Unanswered() PairSet
}

// Stripes is the side of a follower's traffic that divides its work among the pairs of a path. On a new path the shares are even.
type Stripes interface {
	// BusyTimes returns how long the pairs at each position have been busy with their shares, on all paths so far. It reports
	// false unless so many units of work have been timed since it last reported true. The patrol calls it, so it never waits.
	BusyTimes(leastWork int) (Times, bool)
	// SetShares divides further work in proportion to the weights, and reports whether it could do so now.
	SetShares(weights []float64) bool
}

// Times has one for each position in a path.
type Times [datapath.MaxNICs]time.Duration

// PairSet has a bit for each position in a path.
type PairSet uint8

// Has reports whether the set holds a position.
func (s PairSet) Has(position int) bool { return s>>position&1 != 0 }

// Fault is something that breaks a path.
type Fault struct {
	Err error
	// Pairs is those on which a transfer has failed.
	Pairs PairSet
	// Local says that even what needs no peer, such as a loopback queue pair, has stopped working.
	Local bool
}

// Progress counts units of the traffic's work. The counts wrap.
type Progress struct{ Submitted, Done uint32 }

// Condition is how a connection stands. The values are those that keel stat shows.
type Condition string

// The conditions.
const (
	AtHome     Condition = "ok"
	Rerouted   Condition = "rerouted"
	Recovering Condition = "recovering"
)

// Route is how a connection runs at present.
type Route struct {
	// NICs are those in use.
	NICs      Names
	Condition Condition
	Moves     uint64
	// Left is the NICs that the last move for a fault has given up, with those of home that are not in use.
	// After a move to new queue pairs on the same NICs, it is those. A return home does not change it.
	Left Names
	// Slow is the pairs that get less than an even share.
	Slow Names
}

// Queues describes the queues of each pair.
type Queues struct {
	// First is for the pair's first queue pair, and Rest for the others. The traffic leaves room in
	// them for [ProofRequests].
	First, Rest verbs.QPConfig
	// Loopback is for the one that [Pair.AddLoopback] may add.
	Loopback verbs.QPConfig
}

// completions returns the depth of a CQ for so many lanes. After an error every request completes, signalled or not.
func (q Queues) completions(lanes int) int {
	return q.First.Sends + q.First.Receives + (lanes-1)*(q.Rest.Sends+q.Rest.Receives) + q.Loopback.Sends
}
