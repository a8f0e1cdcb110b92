// Package task runs goroutines that are counted, waited for, and cannot take
// the host process down.
package task

import (
	"context"
	"runtime/debug"
	"strings"
	"sync"
	"time"

	"keel/internal/clock"
	"keel/internal/errs"
	"keel/internal/ledger"
)

// Group is the goroutines of one owner, who ends them and then calls Wait.
type Group struct {
	Ledger *ledger.Ledger
	// Panicked gets the error that a panic became, on the goroutine that panicked.
	Panicked func(error)

	running sync.WaitGroup
}

// Go runs f on a new goroutine.
func (g *Group) Go(f func()) {
	g.Ledger.Add(ledger.Goroutine, 1)
	g.running.Go(func() {
		defer g.Ledger.Add(ledger.Goroutine, -1)
		defer Recover(g.Panicked)
		f()
	})
}

// Wait returns once every goroutine has.
func (g *Group) Wait() { g.running.Wait() }

// Recover, when deferred, hands a panic to report as an internal error.
func Recover(report func(error)) {
	if value := recover(); value != nil {
		report(PanicError(value))
	}
}

// PanicError describes a recovered value and the current stack, on one line.
func PanicError(value any) error {
	stack := strings.Join(strings.Fields(string(debug.Stack())), " ")
	return errs.Internal.Errorf("panic: %v; this is a fault in Keel, please report it with this stack: %s", value, stack)
}

// Sleep waits for d, or returns the cause of ctx ending first.
func Sleep(ctx context.Context, d time.Duration) error {
	timer := time.NewTimer(d)
	defer timer.Stop()
	select {
	case <-timer.C:
		return nil
	case <-ctx.Done():
		return context.Cause(ctx)
	}
}

// Timeout returns a context that ends with cause once this process has run for d; see
// package clock. As in the settings, 0 means no limit.
func Timeout(ctx context.Context, d time.Duration, cause error) (context.Context, context.CancelFunc) {
	if d == 0 {
		return context.WithCancel(ctx)
	}
	ctx, cancel := context.WithCancelCause(ctx)
	timer := clock.AfterFunc(d, func() { cancel(cause) })
	return ctx, func() {
		timer.Stop()
		cancel(nil)
	}
}

// Signal wakes whoever waits on it. Wakes that nobody has taken yet merge.
type Signal chan struct{}

// NewSignal returns a signal that has not been raised.
func NewSignal() Signal { return make(Signal, 1) }

// Raise never blocks.
func (s Signal) Raise() {
	select {
	case s <- struct{}{}:
	default:
	}
}
