package rdma

// Stopping has two halves. With the owner word, the data path is told to submit no more. Without it,
// the queue pairs are put in the error state, which is a blocking call. Only then is the NIC done with the buffers.

import (
	"context"
	"errors"
	"fmt"
	"time"

	"golang.org/x/sys/unix"

	"keel/internal/clock"
	"keel/internal/errs"
	"keel/internal/fabric"
	"keel/internal/path"
	"keel/internal/task"
)

// drainTimeout bounds the wait for a NIC to flush its queues. A dead one never does.
const drainTimeout = 500 * time.Millisecond

// Halt implements [comm.Transport].
func (l *verbsLink) Halt(flushes bool) {
	l.halted = true
	l.data.Pause()
	// No path will follow, so flushes that wait for one must fail.
	if flushes || l.data.FlushesPaused() {
		l.data.PauseFlushes()
		l.data.FailFlushes(max(errs.ClassOf(l.data.Anchor().Cause()), errs.System))
	}
}

// Stop implements [comm.Stopper].
func (l *verbsLink) Stop() {
	if err := l.stop(); err != nil {
		// Deregistering keeps the NIC from the buffers all the same.
		l.comm.Instance.Log.Infof("%s: %v", l, err)
	}
}

// stop puts in the error state each queue pair of the path that is to take no more work.
func (l *verbsLink) stop() (err error) {
	l.stopping.Lock()
	defer l.stopping.Unlock()
	var lanes, loopbacks bool
	l.comm.Locked(func() {
		lanes = l.fenced || l.halted
		loopbacks = l.data.FlushesPaused()
	})
	if lanes && !l.lanesStopped {
		for _, lane := range l.lanes {
			err = errs.Join(err, halt(lane.QP))
		}
		l.lanesStopped = err == nil
	}
	if loopbacks && !l.loopbacksStopped {
		for _, p := range l.path {
			if qp := p.Loopback(); qp != nil {
				err = errs.Join(err, halt(qp))
			}
		}
		l.loopbacksStopped = err == nil
	}
	return err
}

// halt excuses only a NIC that is dead, or that the kernel has removed. On any other, the queue pair may still run.
func halt(qp *fabric.QP) error {
	err := qp.Halt()
	if qp.NIC.Dead() || errors.Is(err, unix.EIO) || errors.Is(err, unix.ENODEV) {
		return nil
	}
	return err
}

// Fence implements [path.Traffic]. Flushes go on, since they belong on the NIC that wrote the data and need no peer.
func (l *verbsLink) Fence(ctx context.Context) error {
	l.comm.Locked(func() {
		l.fenced = true
		if l.halted {
			return
		}
		l.data.Pause()
		// In the error state, some NICs report as flushed what had succeeded but was not yet polled.
		l.data.Poll()
		for _, lane := range l.lanes {
			if l.postMarker(lane) == nil {
				l.data.Markers().Add(1)
			}
		}
	})
	if err := l.insistOnStopping(ctx); err != nil {
		return fmt.Errorf("fencing a path: %w", err)
	}
	deadline := clock.Now().Add(drainTimeout)
	return task.Poll(ctx, func() (bool, error) {
		// Reading the clock first gives a process that was paused a last look.
		late := clock.Now() > deadline
		l.comm.Locked(l.data.Poll)
		return l.data.Markers().Load() == 0 || late, nil
	})
}

// insistOnStopping outlasts a passing shortage. A queue pair that still ran could write into a buffer whose receive has finished.
func (l *verbsLink) insistOnStopping(ctx context.Context) error {
	deadline := clock.Now().Add(l.comm.Instance.Settings.RecoveryTimeout)
	return task.Poll(ctx, func() (bool, error) {
		err := l.stop()
		if err == nil {
			return true, nil
		}
		if clock.Now() > deadline {
			return false, err
		}
		return false, nil
	})
}

// postMarker posts a request that completes behind all the messages of a lane.
func (l *verbsLink) postMarker(lane path.Lane) error {
	id := l.data.Markers().ID()
	if l.receives() {
		return lane.QP.PostReceives(id, 1)
	}
	return lane.Post(path.EmptyWrite, id)
}
