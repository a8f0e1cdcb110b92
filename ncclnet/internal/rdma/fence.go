package rdma

import (
	"context"
	"fmt"
	"sync/atomic"
	"time"

	"keel/internal/clock"
	"keel/internal/cmem"
	"keel/internal/errs"
	"keel/internal/gate"
	"keel/internal/task"
	"keel/verbs"
)

// drainTimeout bounds the wait for a NIC to flush its queues. A dead one never does.
const drainTimeout = 500 * time.Millisecond

// stop puts the data queue pairs in the error state, and with flushes the others too.
// It needs the gate's lock.
func (l *link) stop(flushes bool) (err error) {
	for _, p := range l.path {
		for _, qp := range p.qps {
			err = errs.Join(err, qp.Halt())
		}
		if flushes && p.flush != nil {
			err = errs.Join(err, p.flush.Halt())
		}
	}
	return err
}

// Halt implements [comm.Transport].
func (l *link) Halt(flushes bool) {
	// No path will follow, so flushes that wait for one must fail.
	flushes = flushes || l.flushless
	if !l.halted || flushes && !l.flushless {
		if err := l.stop(flushes); err != nil {
			// Deregistering keeps the NIC from the buffers all the same.
			l.Log.Infof("%s: %v", l, err)
		}
	}
	l.halted, l.Gate.Paused = true, 1
	if l.flushless = flushes; flushes {
		l.failFlushes()
	}
}

// failFlushes needs the gate's lock, and a connection that has ended.
func (l *link) failFlushes() {
	l.Gate.SetCQs(nil)
	for m := range l.Gate.Flushes {
		m.Fail(max(errs.ClassOf(l.Gate.Anchor().Cause()), errs.System))
	}
}

// fence stops the path and takes in every completion that it produced. Flushes go
// on, since they belong on the NIC that wrote the data and need no peer.
func (l *link) fence(ctx context.Context) (err error) {
	l.Locked(func() {
		if l.fenced || l.halted {
			return
		}
		l.fenced, l.Gate.Paused = true, 1
		// A marker completes behind all that its queue holds.
		for i := range l.lanes {
			if l.mark(&l.lanes[i]) == nil {
				l.counters.markers.Add(1)
			}
		}
		err = l.stop(false)
	})
	if err != nil && !l.path.explains(err) {
		return fmt.Errorf("fencing a path: %w", err)
	}
	route := *l.Route.Load()
	route.State = "recovering"
	l.Route.Store(&route)
	deadline := clock.Now().Add(drainTimeout)
	return task.Poll(ctx, func() (bool, error) {
		// Reading the clock first gives a process that was paused a last look.
		late := clock.Now() > deadline
		l.Locked(l.Gate.Poll)
		return l.counters.markers.Load() == 0 || late, nil
	})
}

func (l *link) mark(ln *lane) error {
	if l.Kind == gate.Receive {
		return ln.owner.PostReceives(gate.CounterID(&l.counters.markers), 1)
	}
	return l.poke(ln, &l.counters.markers)
}

// poke posts an empty write, whose success lowers a counter.
func (l *link) poke(ln *lane, counter *atomic.Uint32) error {
	var w verbs.WR
	w.Set(verbs.Write, gate.CounterID(counter), cmem.AddrOf(l.block), ln.lkey, ln.peerBlock, ln.rkey, 0)
	w.Flags = verbs.Signaled
	return ln.owner.Post(w)
}
