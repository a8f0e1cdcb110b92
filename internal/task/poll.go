package task

import (
	"context"
	"runtime"
	"time"

	"golang.org/x/sys/unix"
)

// The runtime rounds a short sleep up to a millisecond when it has nothing else to
// do, so a wait begins by yielding. Set-up waits for a peer that is either already
// there or far behind; transfers take a while even when all is well.
const (
	setupSpin, setupPause       = 100 * time.Microsecond, 10 * time.Millisecond
	transferSpin, transferPause = time.Millisecond, time.Millisecond
)

// Poll calls check until it reports done or fails, or ctx ends. It pauses for
// an eighth of the time waited so far, so that a long wait costs little CPU
// and a short one little delay.
func Poll(ctx context.Context, check func() (done bool, err error)) error {
	return poll(ctx, setupSpin, setupPause, check)
}

// Spin is Poll for the data path: it goes on for longer before it first sleeps, and sleeps less.
func Spin(ctx context.Context, check func() (done bool, err error)) error {
	return poll(ctx, transferSpin, transferPause, check)
}

// Doze is Spin for a runtime with one processor, when goroutines that wait for sockets
// must run. Only a sleep lets the runtime look at those, and their traffic ends it.
func Doze(ctx context.Context, check func() (done bool, err error)) error {
	return poll(ctx, 0, transferPause, check)
}

func poll(ctx context.Context, spin, maxPause time.Duration, check func() (bool, error)) error {
	var start time.Time
	for {
		if done, err := check(); done || err != nil {
			return err
		}
		if ctx.Err() != nil {
			return context.Cause(ctx)
		}
		if start.IsZero() {
			start = time.Now()
		} else if waited := time.Since(start); waited > spin {
			time.Sleep(min(waited/8, maxPause))
		} else {
			// What is awaited may be a goroutine's work, or that of a thread on this CPU.
			runtime.Gosched()
			_, _, _ = unix.RawSyscall(unix.SYS_SCHED_YIELD, 0, 0, 0)
		}
	}
}
