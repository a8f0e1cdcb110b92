// Package presence tells each rank of a group which others have left it.
//
// A rank keeps a control channel to each of its log N neighbours, and learns of a departure
// from the channel's end. It passes on what it has learnt, and the group's failure too.
// Ranks that have left pass nothing on, so those that remain may be cut off from each
// other. Then a rank opens a channel of its own to one that it is waiting for.
//
// Nothing is sent, and no session is opened, in a group that is whole.
package presence

import (
	"context"
	"errors"
	"math"
	"sync"
	"sync/atomic"
	"time"

	"keel/gin/internal/engine"
	"keel/internal/clock"
	"keel/internal/errs"
	"keel/internal/peer"
	"keel/internal/task"
)

const (
	// grace lets what a rank sent before it left arrive, the news of a failure included.
	grace = 100 * time.Millisecond
	// maxUnanswered bounds the dials that are under way.
	maxUnanswered = 64
)

// Member is the rank for which a [Tracker] works. Its methods are called without the tracker's lock.
type Member interface {
	// Calls returns how many collective calls it has begun.
	Calls() uint64
	// Fail takes a failure of the group that another rank reports.
	Fail(failure *engine.RankError)
	// Stalled reports whether it can do nothing until a signal comes. If so, activity
	// is a count that grows whenever that ceases to be so.
	Stalled() (activity uint64, stalled bool)
	// Deadlocked says that every rank which remains is stalled.
	Deadlocked()
}

// Handle leads to a rank's tracker.
type Handle = peer.Handle

type goneError struct{}

func (goneError) Error() string { return "it has left the group" }
func (goneError) Unwrap() error { return peer.ErrLeft }

// ErrGone is a [peer.ErrLeft] that reads well after the number of a rank.
var ErrGone error = goneError{}

// Gone returns the error of a wait that needed a rank which has left. The text goes on from [ErrGone].
func Gone(format string, args ...any) error {
	return errs.Remote.Errorf("%w "+format+"; see its log for why it stopped early", append([]any{ErrGone}, args...)...)
}

// limit says that a rank has finished no more than so many collective calls, and never will.
type limit struct {
	calls uint64
	rank  uint32
}

// Tracker is one rank's knowledge of the others. Its creator closes it.
type Tracker struct {
	// Changed is raised by each departure and by a failure.
	Changed task.Signal

	node       *peer.Node
	member     Member
	rank, size int
	handle     peer.Handle
	tasks      *task.Group
	ctx        context.Context
	cancel     context.CancelFunc

	// These are written under mu. goneAt is by rank: when its departure was learnt, or 0.
	goneAt []atomic.Int64
	gone   atomic.Int32
	latest atomic.Int32
	limit  atomic.Pointer[limit]

	mu         sync.Mutex
	handles    []peer.Handle // by rank
	departures []uint32      // in the order in which they were learnt
	failure    *engine.RankError
	contacts   map[*contact]struct{}
	dialled    map[int]*contact
	// steps is how far each neighbour is from a rank, in either direction.
	steps []int
	// reached is nil if a departure or a contact has outdated it.
	reached []bool
}

// New begins to take channels from those who know its handle. Its goroutines run in
// tasks, and end with Close.
func New(node *peer.Node, iface int, tasks *task.Group, m Member, rank, size int) (t *Tracker, err error) {
	t = &Tracker{
		Changed: task.NewSignal(), node: node, member: m, rank: rank, size: size, tasks: tasks,
		goneAt: make([]atomic.Int64, size), contacts: map[*contact]struct{}{}, dialled: map[int]*contact{},
	}
	t.limit.Store(&limit{calls: math.MaxUint64})
	t.ctx, t.cancel = context.WithCancel(context.Background())
	if t.handle, err = node.Serve(peer.Service{Opened: t.opened}, iface); err != nil {
		t.cancel()
		return nil, err
	}
	return t, nil
}

// Handle returns what the other ranks need.
func (t *Tracker) Handle() Handle { return t.handle }

// Start takes every rank's handle, and opens channels to some neighbours. The others do so to this rank.
// Every rank's neighbours lie at the same distances.
func (t *Tracker) Start(handles []Handle, neighbours []int) {
	t.mu.Lock()
	defer t.mu.Unlock()
	t.handles = handles
	for _, rank := range neighbours {
		t.steps = append(t.steps, (t.rank-rank+t.size)%t.size)
		t.dial(rank, false)
	}
}

// Left reports whether a rank has left, and what it sent before has had time to arrive.
func (t *Tracker) Left(rank int) bool {
	at := clock.Instant(t.goneAt[rank].Load())
	return at != 0 && clock.Since(at) >= grace
}

// Whole reports whether no rank is known to have left.
func (t *Tracker) Whole() bool { return t.gone.Load() == 0 }

// Latest returns the rank whose departure was learnt last.
func (t *Tracker) Latest() int { return int(t.latest.Load()) }

// Alone reports whether there were other ranks, and all have left.
func (t *Tracker) Alone() bool {
	return t.size > 1 && int(t.gone.Load()) == t.size-1 && t.Left(t.Latest())
}

// Absent returns a rank that has left without finishing a collective call, if one is known.
func (t *Tracker) Absent(call uint64) (rank int, known bool) {
	l := t.limit.Load()
	return int(l.rank), call > l.calls && t.Left(int(l.rank))
}

// Depart records that a rank has left.
func (t *Tracker) Depart(rank int) {
	// No rank finishes a call that this one has not begun.
	calls := t.member.Calls()
	t.mu.Lock()
	defer t.mu.Unlock()
	t.depart(rank)
	t.lower(limit{calls, uint32(rank)})
}

// depart needs t.mu.
func (t *Tracker) depart(rank int) {
	if rank == t.rank || t.goneAt[rank].Load() != 0 {
		return
	}
	t.goneAt[rank].Store(int64(clock.Now()))
	t.latest.Store(int32(rank))
	t.gone.Add(1)
	t.reached = nil
	t.departures = append(t.departures, uint32(rank))
	if c := t.dialled[rank]; c != nil && !c.answered {
		t.drop(c)
	}
	t.Changed.Raise()
}

// lower needs t.mu.
func (t *Tracker) lower(l limit) {
	if l.calls < t.limit.Load().calls {
		t.limit.Store(&l)
		t.Changed.Raise()
	}
}

// Fail has the group's failure passed on.
func (t *Tracker) Fail(failure *engine.RankError) {
	t.mu.Lock()
	defer t.mu.Unlock()
	t.failure = failure
	t.Changed.Raise()
}

// Watch makes sure that this rank will learn of another's departure, unless many dials are under way.
func (t *Tracker) Watch(rank int) {
	t.mu.Lock()
	defer t.mu.Unlock()
	if t.dialled[rank] == nil && t.unanswered() < maxUnanswered {
		t.dial(rank, true)
	}
}

// unanswered needs t.mu.
func (t *Tracker) unanswered() (n int) {
	for _, c := range t.dialled {
		if c.unanswered() {
			n++
		}
	}
	return n
}

// Spread passes on what has been learnt since the last call, and applies it to the dials under way.
func (t *Tracker) Spread() {
	t.mu.Lock()
	defer t.mu.Unlock()
	t.suspect()
	for c := range t.contacts {
		t.inform(c)
	}
}

// Close tells the others that this rank has left, after finishing so many collective calls.
// It waits for none of them.
func (t *Tracker) Close(calls uint64) {
	t.node.Withdraw(t.handle.Token)
	t.mu.Lock()
	defer t.mu.Unlock()
	t.cancel()
	// After a failure, the unfinished call is not this rank's fault.
	if t.failure == nil {
		t.lower(limit{calls, uint32(t.rank)})
	}
	for c := range t.contacts {
		c.awaited = false
		t.inform(c)
		t.drop(c)
	}
}

// elsewhere reports whether the end of a channel says anything of the rank at its other end.
func elsewhere(e *peer.Ending) bool {
	return e.Notice != nil || errors.Is(e.Err, errs.Remote)
}
