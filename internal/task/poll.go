package task

import (
	"context"
	"time"
)

const (
	// A peer that is already there answers within spinFor, which spares the
	// common case a sleep.
	spinFor  = 20 * time.Microsecond
	maxPause = time.Millisecond
)

// Poll calls check until it reports done or fails, or ctx ends. It pauses for
// an eighth of the time waited so far, so that a long wait costs little CPU
// and a short one little delay.
func Poll(ctx context.Context, check func() (done bool, err error)) error {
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
		} else if waited := time.Since(start); waited > spinFor {
			time.Sleep(min(waited/8, maxPause))
		}
	}
}
