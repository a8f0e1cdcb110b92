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

	"keel/gin/internal/engine"
	"keel/gin/internal/presence"
	"keel/internal/clock"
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

// signalWait is a call of WaitSignal.
type signalWait struct {
	word    engine.Word
	atLeast uint64
	brief   bool
}

// member is a group as its tracker sees it.
type member struct {
	group *Group
	// quietAt is the count of activity that the patrol has found unchanged for stuckAfter.
	quietAt atomic.Uint64

	// Only the patrol touches these.
	activity  clock.Unchanged[uint64]
	exchanges map[*Context]clock.Unchanged[int]
}

// Calls implements [presence.Member].
func (m *member) Calls() uint64 { return m.group.calls.Load() }

// Fail implements [presence.Member].
func (m *member) Fail(failure *RankError) { _ = m.group.fail(failure.Rank, failure.Err) }

// Deadlocked implements [presence.Member].
func (m *member) Deadlocked() {
	_ = m.group.fail(m.group.presence.Latest(), presence.Gone("while every rank that remains is waiting for a signal"))
}

// Stalled implements [presence.Member].
func (m *member) Stalled() (activity uint64, stalled bool) {
	activity, _, stalled = m.signalWaits()
	return activity, stalled && activity == m.quietAt.Load()
}

// signalWaits reports whether some context waits for a signal, and whether all do nothing
// else. Then no goroutine can post, since a context serves one at a time.
func (m *member) signalWaits() (activity uint64, some, all bool) {
	contexts := m.group.openContexts()
	all = len(contexts) == m.group.engine.Contexts()
	for _, c := range contexts {
		c.queue.Locked(func() {
			waiting := c.awaitsSignal()
			idle := c.queue.Idle() && c.due.length == 0 && !c.mailbox.Busy()
			activity += c.activity
			some = some || waiting
			all = all && waiting && idle && !c.signalWait.brief
		})
	}
	return activity, some, some && all
}

// awaitsSignal reports whether a call is waiting for a signal that has not come. It needs the queue's lock.
func (c *Context) awaitsSignal() bool {
	if c.signalWait == nil {
		return false
	}
	value, err := c.queue.Load(c.signalWait.word)
	return err == nil && value < c.signalWait.atLeast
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
	g := m.group
	var awaited []int
	busy := g.engine.CheckStalls(func(rank int, stalled time.Duration) error {
		if stalled >= stuckAfter && g.presence.Left(rank) {
			return &RankError{Rank: rank, Err: presence.Gone("while operations on it were unfinished")}
		}
		if stalled >= watchAfter {
			awaited = append(awaited, rank)
		}
		return nil
	})
	for _, rank := range awaited {
		g.presence.Watch(rank)
	}
	return busy
}

// checkExchanges watches the ranks that hold up an exchange, and reports whether one is unfinished.
func (m *member) checkExchanges() bool {
	before := m.exchanges
	m.exchanges = map[*Context]clock.Unchanged[int]{}
	for _, c := range m.group.openContexts() {
		if !c.mailbox.Busy() {
			continue
		}
		awaited, rank := before[c], c.mailbox.Awaited()
		if awaited.Observe(rank) >= watchAfter {
			m.group.presence.Watch(rank)
		}
		m.exchanges[c] = awaited
	}
	return len(m.exchanges) > 0
}

// checkSignals looks for ranks that could send an awaited signal, and reports whether one is awaited.
func (m *member) checkSignals() bool {
	activity, waiting, _ := m.signalWaits()
	if m.activity.Observe(activity) >= stuckAfter {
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
	if !g.presence.Alone() || c.holds(func() bool { return c.queue.Unfinished(g.rank) }) {
		return nil
	}
	return &RankError{Rank: g.presence.Latest(), Err: presence.Gone("and no other rank remains to send the signal that %s is waiting for", g)}
}
