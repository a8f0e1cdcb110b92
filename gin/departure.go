package gin

// A rank that closes the group fails nobody. But a wait that needs it must end, with an
// error that names it:
//
//   - A collective call that it did not finish fails the group.
//   - So does an exchange that it did not finish.
//   - Operations on it fail, once they have made no progress for a while.
//   - A wait for a signal ends when no rank that remains can send one.

import (
	"sync/atomic"
	"time"

	"keel/gin/internal/presence"
	"keel/internal/clock"
	"keel/internal/datapath"
	"keel/internal/errs"
	"keel/internal/task"
)

const (
	// A group that has failed or lost a rank is looked over this often: while something
	// waits, and otherwise.
	busyPatrol, idlePatrol = 25 * time.Millisecond, 100 * time.Millisecond
	// watchAfter is how long a rank is awaited before it is dialled.
	watchAfter = 50 * time.Millisecond
	// stuckAfter outlasts the retransmission of a rank's last acknowledgement on TCP.
	stuckAfter = 300 * time.Millisecond
	// A wait for a signal whose context ends within this is one that its caller expects to
	// run out, and is no part of a deadlock.
	briefWait = 3 * time.Second
)

// gone returns the error of a wait that needed a rank which has left.
func gone(format string, args ...any) error {
	return errs.Remote.Errorf("%w "+format+"; see its log for why it stopped early", append([]any{presence.ErrGone}, args...)...)
}

// signalWait is a call of WaitSignal.
type signalWait struct {
	window  *Window
	word    *atomic.Uint64
	atLeast uint64
	brief   bool
}

// unchanged measures how long a value has stayed the same.
type unchanged[T comparable] struct {
	value T
	since clock.Instant
}

func (u *unchanged[T]) observe(value T) time.Duration {
	if u.since == 0 || u.value != value {
		u.value, u.since = value, clock.Now()
	}
	return clock.Since(u.since)
}

// member is a group as its tracker sees it.
type member struct {
	group *Group
	// quietAt is the count of activity that the patrol has found unchanged for stuckAfter.
	quietAt atomic.Uint64

	// Only the patrol touches these.
	activity  unchanged[uint64]
	lanes     map[*datapath.RMALane]unchanged[uint64] // of their finished operations
	exchanges map[*Context]unchanged[int]
}

// Calls implements [presence.Member].
func (m *member) Calls() uint64 { return m.group.calls.Load() }

// Fail implements [presence.Member].
func (m *member) Fail(failure *RankError) { _ = m.group.fail(failure.Rank, failure.Err) }

// Deadlocked implements [presence.Member].
func (m *member) Deadlocked() {
	_ = m.group.fail(m.group.presence.Latest(), gone("while every rank that remains is waiting for a signal"))
}

// Stalled implements [presence.Member].
func (m *member) Stalled() (activity uint64, stalled bool) {
	activity, _, stalled = m.signalWaits()
	return activity, stalled && activity == m.quietAt.Load()
}

// signalWaits reports whether some context waits for a signal, and whether all do nothing
// else. Then no goroutine can post, since a context serves one at a time.
func (m *member) signalWaits() (activity uint64, some, all bool) {
	g := m.group
	contexts := g.openContexts()
	g.mu.Lock()
	all = len(contexts) == len(g.gates)
	g.mu.Unlock()
	for _, c := range contexts {
		c.locked(func() {
			w := c.signalWait
			waiting := !c.closed && w.word != nil && g.owns(w.window) == nil && w.word.Load() < w.atLeast
			idle := len(c.busy) == 0 && c.finished.first == nil && c.due.first == nil && len(c.mail.runs) == 0
			activity += c.activity
			some = some || waiting
			all = all && waiting && idle && !w.brief
		})
	}
	return activity, some, some && all
}

// patrol sleeps until the group has failed or lost a rank, and then runs until it is closed.
func (m *member) patrol() {
	g := m.group
	select {
	case <-g.presence.Changed:
	case <-g.open.Done():
		return
	}
	// The first pause also spares ranks that close together from telling each other.
	for task.Sleep(g.open, busyPatrol) == nil {
		lanes, exchanges, signals := m.checkLanes(), m.checkExchanges(), m.checkSignals()
		g.presence.Spread()
		if lanes || exchanges || signals {
			continue
		}
		select {
		case <-g.presence.Changed:
		case <-g.open.Done():
		case <-time.After(idlePatrol - busyPatrol):
		}
	}
}

// checkLanes fails the operations on ranks that have left, and reports whether any are unfinished.
// A lane that is idle stays as it is, so that a rank which has done its part causes no error.
func (m *member) checkLanes() bool {
	g, before := m.group, m.lanes
	m.lanes = map[*datapath.RMALane]unchanged[uint64]{}
	var awaited []int
	g.eachGate(func(x *Gate) {
		for position := range x.busyLanes {
			if position >= x.FlushLane(0) {
				break
			}
			rank, lane := position%x.Ranks, &x.Data.Lanes[position]
			finished := before[lane]
			stuck := finished.observe(lane.Tally().Finished)
			m.lanes[lane] = finished
			if stuck >= stuckAfter && g.presence.Left(rank) {
				x.transport.Halt(position, &RankError{Rank: rank, Err: gone("while operations on it were unfinished")}, false)
			} else if stuck >= watchAfter {
				awaited = append(awaited, rank)
			}
		}
	})
	for _, rank := range awaited {
		g.presence.Watch(rank)
	}
	return len(m.lanes) > 0
}

// checkExchanges watches the ranks that hold up an exchange, and reports whether one is unfinished.
func (m *member) checkExchanges() bool {
	before := m.exchanges
	m.exchanges = map[*Context]unchanged[int]{}
	for _, c := range m.group.openContexts() {
		if !c.exchanging.Load() {
			continue
		}
		awaited := before[c]
		if awaited.observe(c.mail.awaited()) >= watchAfter {
			m.group.presence.Watch(awaited.value)
		}
		m.exchanges[c] = awaited
	}
	return len(m.exchanges) > 0
}

// checkSignals looks for ranks that could send an awaited signal, and reports whether one is awaited.
func (m *member) checkSignals() bool {
	activity, waiting, _ := m.signalWaits()
	if m.activity.observe(activity) >= stuckAfter {
		m.quietAt.Store(activity)
	}
	if waiting && m.group.Err() == nil {
		m.group.presence.Probe()
	}
	return waiting
}

// unsignallable returns why no signal can come any more, or nil.
func (c *Context) unsignallable() error {
	g := c.group
	if !g.presence.Alone() || c.holds(func() bool { return !c.closed && c.peers[g.rank].unfinished > 0 }) {
		return nil
	}
	return &RankError{Rank: g.presence.Latest(), Err: gone("and no other rank remains to send the signal that %s is waiting for", g)}
}
