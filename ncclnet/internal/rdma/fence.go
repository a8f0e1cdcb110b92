package rdma

import (
	"context"
	"fmt"
	"time"

	"keel/internal/clock"
	"keel/internal/cmem"
	"keel/internal/datapath"
	"keel/internal/errs"
	"keel/internal/task"
	"keel/verbs"
)

// drainTimeout bounds the wait for a NIC to flush its queues. A dead one never does.
const drainTimeout = 500 * time.Millisecond

// stop puts the data queue pairs in the error state, and with flushes the others too.
// It needs the owner word.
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
	paused := l.Data.FlushesPaused()
	flushes = flushes || paused
	if !l.halted || flushes && !paused {
		if err := l.stop(flushes); err != nil {
			// Deregistering keeps the NIC from the buffers all the same.
			l.Log.Infof("%s: %v", l, err)
		}
	}
	l.halted = true
	l.Data.Pause()
	if flushes {
		l.Data.PauseFlushes()
		l.Data.FailFlushes(max(errs.ClassOf(l.Data.Anchor().Cause()), errs.System))
	}
}

// fence stops the path and takes in every completion that it produced. Flushes go
// on, since they belong on the NIC that wrote the data and need no peer.
func (l *link) fence(ctx context.Context) (err error) {
	l.Locked(func() {
		if l.fenced || l.halted {
			return
		}
		l.fenced = true
		l.Data.Pause()
		// A marker completes behind all that its queue holds.
		for i := range l.lanes {
			if l.mark(&l.lanes[i]) == nil {
				l.Data.Markers().Add(1)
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
		l.Locked(l.Data.Poll)
		return l.Data.Markers().Load() == 0 || late, nil
	})
}

func (l *link) mark(lane *datapath.Lane) error {
	if l.Kind == datapath.Receive {
		return lane.QP.PostReceives(l.Data.Markers().ID(), 1)
	}
	return l.poke(lane, l.Data.Markers())
}

// poke posts an empty write, whose success lowers a counter.
func (l *link) poke(lane *datapath.Lane, counter *datapath.Counter) error {
	var w verbs.WR
	w.Set(verbs.Write, counter.ID(), cmem.AddrOf(l.block), lane.LKey, lane.PeerRings, lane.RKey, 0)
	w.Flags = verbs.Signaled
	return lane.QP.Post(w)
}
