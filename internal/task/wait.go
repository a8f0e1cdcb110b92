package task

// There is one way to wait for what can only be polled, such as a NIC or a word in memory:
//
//  1. Spin while there is progress, and for a while after the last.
//  2. Let others run meanwhile, since what is awaited may be their work (yield.go).
//  3. Then block. Each sleep is an eighth of the time without progress, so that a long
//     wait costs little CPU and a short one little delay. Progress leads back to 1.

import (
	"context"
	"time"
)

// Progress is what one step of a wait has achieved.
type Progress uint8

// The outcomes of a step.
const (
	Idle Progress = iota
	Moved
	Done
)

// ProgressOf sums up a step.
func ProgressOf(done, moved bool) Progress {
	switch {
	case done:
		return Done
	case moved:
		return Moved
	}
	return Idle
}

// Step does what can be done without waiting.
type Step func() (Progress, error)

// Block is called before each sleep of a wait. It returns a channel that ends the sleep early, or nil.
type Block func() <-chan struct{}

// pace is how long a wait spins after the last progress, and its longest sleep.
type pace struct{ spin, longestSleep time.Duration }

var (
	// Set-up waits for a peer that is either already there or far behind.
	setup = pace{spin: 100 * time.Microsecond, longestSleep: 10 * time.Millisecond}
	// Transfers take a while even when all is well, and the runtime rounds a short sleep up to a millisecond.
	transfer = pace{spin: time.Millisecond, longestSleep: 4 * time.Millisecond}
)

// Wait repeats a step of a transfer until it is done or fails, or ctx ends. block may be nil.
func (w *Waiter) Wait(ctx context.Context, step Step, block Block) error {
	return transfer.wait(ctx, w, step, block)
}

// Wait is [Waiter.Wait] for a step that needs no goroutine's help and has nothing to wake it.
func Wait(ctx context.Context, step Step) error { return transfer.wait(ctx, nil, step, nil) }

// Poll is [Waiter.Wait] for set-up: it blocks sooner and sleeps for longer.
func Poll(ctx context.Context, check func() (done bool, err error)) error {
	return setup.wait(ctx, nil, func() (Progress, error) {
		done, err := check()
		return ProgressOf(done, false), err
	}, nil)
}

func (p pace) wait(ctx context.Context, w *Waiter, step Step, block Block) error {
	s := Spinner{Waiter: w}
	defer s.stop()
	var timer *time.Timer
	for {
		progress, err := step()
		if progress == Done || err != nil {
			return err
		}
		if ctx.Err() != nil {
			return context.Cause(ctx)
		}
		idle := s.note(progress == Moved)
		if idle <= p.spin {
			s.start()
			s.yield(idle)
			continue
		}
		s.stop()
		sleep := min(idle/8, p.longestSleep)
		if timer == nil {
			timer = time.NewTimer(sleep)
		} else {
			timer.Reset(sleep)
		}
		var wake <-chan struct{}
		if block != nil {
			wake = block()
		}
		select {
		case <-timer.C:
		case <-wake:
		case <-ctx.Done():
		}
	}
}
