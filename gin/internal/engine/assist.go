package engine

// What a queue has posted must not depend on its caller's next call on it. An operation
// may be waiting for a batch, or for room that only polling frees, while its caller is in
// a barrier with the very rank that needs it. So two others advance a queue:
//
//   - Every call that waits advances the engine's other queues, with their protocols.
//   - A goroutine advances the operations of a queue whose caller is busy elsewhere.
//
// Neither runs a user's callback.

import (
	"context"
	"slices"
	"time"

	"keel/internal/task"
)

// The goroutine's pause doubles while it finds nothing to move, since each look takes time from a busy caller.
const (
	shortestPause = time.Millisecond
	// These are the longest: while some queue is leased, while one is left to the goroutine, and otherwise.
	leasedPause     = 2 * time.Millisecond
	unattendedPause = 8 * time.Millisecond
	attendedPause   = 32 * time.Millisecond
)

// openQueues returns a list that is never changed.
func (e *Engine) openQueues() []*Queue {
	if list := e.queues.Load(); list != nil {
		return *list
	}
	return nil
}

// addQueue needs e.mu, and is for a constructor. The first queue starts the goroutine.
func (e *Engine) addQueue(q *Queue) {
	if e.queues.Load() == nil {
		e.tasks.Go(e.advanceUnattended)
	}
	e.queues.Store(new(append(slices.Clone(e.openQueues()), q)))
}

func (e *Engine) removeQueue(q *Queue) {
	e.mu.Lock()
	defer e.mu.Unlock()
	if i := slices.Index(e.openQueues(), q); i >= 0 {
		e.queues.Store(new(slices.Delete(slices.Clone(e.openQueues()), i, i+1)))
	}
}

// Wait repeats check, which is to advance the queue, until it reports done or fails, or ctx ends.
func (q *Queue) Wait(ctx context.Context, check func() (done bool, err error)) error {
	if q.server != nil {
		defer q.leaveService()
	}
	q.waiters.Add(1)
	defer q.waiters.Add(-1)
	return q.engine.Wait(ctx, func() (task.Progress, error) {
		before := q.moves.Load()
		done, err := check()
		return task.ProgressOf(done, q.moves.Load() != before), err
	})
}

// Wait is [task.Waiter.Wait], and also advances the queues that nobody waits on.
func (e *Engine) Wait(ctx context.Context, step task.Step) error {
	return e.waiter.Wait(ctx, func() (task.Progress, error) {
		progress, err := step()
		if progress != task.Done && err == nil && ctx.Err() == nil && e.assist() {
			progress = task.Moved
		}
		return progress, err
	}, e.block)
}

// assist reports whether something has moved.
func (e *Engine) assist() (moved bool) {
	for _, q := range e.openQueues() {
		if q.waiters.Load() == 0 && (q.leased.Load() || q.operating.Load() || q.protocolBusy()) {
			before := q.moves.Load()
			q.ifFree(q.advanceAll)
			moved = moved || q.moves.Load() != before
		}
	}
	return moved
}

// block hands the peers' operations back to the transport's goroutines, which end the sleep when one comes.
// It also looks at all ranks, of which an advance takes only so many.
func (e *Engine) block() <-chan struct{} {
	for _, q := range e.openQueues() {
		q.ifFree(func() {
			q.endService()
			if len(q.busy) > mostVisits && q.advanceOperations(len(q.busy)) {
				q.moves.Add(1)
				e.wake.Raise()
			}
		})
	}
	return e.wake
}

// Polled follows a call that has advanced the queue, found its work unfinished, and is not to wait.
// Its caller may well repeat it without end, which must not starve those whose work it needs.
func (q *Queue) Polled() {
	if !q.polling.TryLock() {
		return
	}
	defer q.polling.Unlock()
	if q.server != nil {
		defer q.leaveService()
	}
	moves := q.moves.Load()
	q.spinner.Polled(moves != q.movesPolled)
	q.movesPolled = moves
}

func (q *Queue) protocolBusy() bool {
	p := q.protocol.Load()
	return p != nil && (*p).Busy()
}

// ifFree runs f with the lock, unless that is taken or the queue is closed.
func (q *Queue) ifFree(f func()) {
	if !q.mu.TryLock() {
		return
	}
	defer q.mu.Unlock()
	if !q.Closed() {
		f()
	}
}

// advanceUnattended runs until the engine is closed, and sleeps while nothing is under way.
func (e *Engine) advanceUnattended() {
	timer := time.NewTimer(shortestPause)
	defer timer.Stop()
	for pause := shortestPause; ; timer.Reset(pause) {
		select {
		case <-timer.C:
		case <-e.leased:
			pause = shortestPause
			continue
		case <-e.open.Done():
			return
		}
		if longest, needed := e.advanceOnce(); needed {
			pause = min(max(2*pause, shortestPause), longest)
			continue
		}
		// Pausing after the signal keeps a stream of short operations from waking this for each.
		pause = shortestPause
		select {
		case <-e.posted:
		case <-e.leased:
		case <-e.open.Done():
		}
	}
}

// advanceOnce advances the queues whose callers have not done so since the last time. It
// reports whether another look is needed, and how long the pause before that may be.
func (e *Engine) advanceOnce() (longest time.Duration, needed bool) {
	longest = attendedPause
	for _, q := range e.openQueues() {
		attended := q.attended.Swap(false)
		if !attended && (q.operating.Load() || q.leased.Load()) {
			longest = min(longest, unattendedPause)
			q.ifFree(func() {
				q.endService()
				if q.advanceOperations(len(q.busy)) {
					longest = 0
				}
			})
		}
		if q.leased.Load() {
			longest = min(longest, leasedPause)
		}
		needed = needed || attended || q.operating.Load() || q.leased.Load()
	}
	return longest, needed
}
