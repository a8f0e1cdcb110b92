package engine

// Three things end operations from outside: a rank fails, a rank leaves, or a window is closed.
// Each looks over the lanes by their counters, which needs no owner word, so a post never waits for the walk.

import (
	"context"
	"time"

	"keel/internal/clock"
	"keel/internal/datapath"
	"keel/internal/task"
)

// flushPatience is far more than a read through a NIC's loopback takes.
const flushPatience = 500 * time.Millisecond

// unlessClosing runs f with the lanes kept open. Lanes that are being closed end their operations anyway.
func (l *Lanes) unlessClosing(f func()) {
	if !l.mu.TryRLock() {
		return
	}
	defer l.mu.RUnlock()
	if !l.closed {
		f()
	}
}

// Abandon fails the lanes to a rank, after finishing what it had satisfied, and keeps it from this rank's memory.
func (l *Lanes) Abandon(rank int, err error) {
	l.unlessClosing(func() {
		l.Locked(l.Data.Poll)
		for index := range l.Indices {
			l.transport.Halt(l.Position(index, rank), err, false)
		}
		l.transport.Shun(rank)
	})
}

// busy yields the position of each lane that has unfinished operations.
func (l *Lanes) busy(yield func(position int) bool) {
	// In this order, the two are equal only if at some moment nothing was unfinished.
	if returned := l.Data.Returned(); returned == l.Data.Taken() {
		return
	}
	l.Locked(l.Data.Poll)
	for position := range l.Data.Lanes {
		if l.Data.Lanes[position].Busy() && !yield(position) {
			return
		}
	}
}

// stalls times the count of finished operations of each busy lane, by position.
type stalls map[int]clock.Unchanged[uint64]

// CheckStalls tells judge of each lane with unfinished operations, and for how long these calls have seen none
// finish. An error from judge fails the lane. It reports whether there were any, and serves one goroutine.
func (e *Engine) CheckStalls(judge func(rank int, stalled time.Duration) error) (busy bool) {
	for _, l := range e.allLanes() {
		before := l.stalls
		l.stalls = stalls{}
		l.unlessClosing(func() {
			for position := range l.busy {
				if position >= l.FlushLane(0) {
					break
				}
				finished := before[position]
				stalled := finished.Observe(l.Data.Lanes[position].Tally().Finished)
				l.stalls[position] = finished
				if err := judge(position%l.Ranks, stalled); err != nil {
					l.transport.Halt(position, err, false)
				}
			}
		})
		busy = busy || len(l.stalls) > 0
	}
	return busy
}

// forget makes sure that no operation uses a window any more. spare is another in GPU memory, or nil.
func (l *Lanes) forget(w, spare *datapath.Window) {
	l.mu.RLock()
	defer l.mu.RUnlock()
	if l.closed {
		return
	}
	l.Locked(func() { l.Data.Redirect(w, spare) })
	for position := range l.busy {
		if position >= l.FlushLane(0) {
			l.awaitFlushes(position, w)
		}
		if l.uses(position, w) {
			l.transport.Halt(position, ErrDeregistered, true)
		}
	}
}

// awaitFlushes waits for the flushes of a lane that are reading a window. They need no peer.
func (l *Lanes) awaitFlushes(position int, w *datapath.Window) {
	ctx, cancel := task.Timeout(context.Background(), flushPatience, nil)
	defer cancel()
	_ = task.Poll(ctx, func() (bool, error) { // the caller looks again
		l.Locked(l.Data.Poll)
		return !l.uses(position, w), nil
	})
}

func (l *Lanes) uses(position int, w *datapath.Window) bool {
	l.Data.Lock()
	defer l.Data.Unlock()
	return l.Data.Uses(position, w)
}
