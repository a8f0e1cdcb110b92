package task_test

import (
	"context"
	"errors"
	"io"
	"strings"
	"testing"
	"testing/synctest"
	"time"

	"keel/internal/errs"
	"keel/internal/ledger"
	"keel/internal/task"
)

func TestPanicBecomesAnError(t *testing.T) {
	var err error
	g := task.Group{Ledger: new(ledger.Ledger), Panicked: func(e error) { err = e }}
	release := make(chan struct{})
	g.Go(func() { <-release; panic("boom") })
	if held := g.Ledger.Held(); held["goroutine"] != 1 {
		t.Errorf("the ledger holds %v", held)
	}
	close(release)
	g.Wait()
	if errs.ClassOf(err) != errs.Internal || !strings.Contains(err.Error(), "boom") || strings.Contains(err.Error(), "\n") {
		t.Errorf("got %q", err)
	}
	if held := g.Ledger.Held(); len(held) > 0 {
		t.Errorf("the ledger still holds %v", held)
	}
}

func TestSleepAndTimeout(t *testing.T) {
	const short = 5 * time.Millisecond
	for _, c := range []struct {
		limit, sleep time.Duration
		want         error
	}{{0, short, nil}, {short, time.Hour, io.EOF}, {time.Hour, short, nil}} {
		ctx, cancel := task.Timeout(t.Context(), c.limit, io.EOF)
		if err := task.Sleep(ctx, c.sleep); !errors.Is(err, c.want) {
			t.Errorf("with a limit of %v got %v, want %v", c.limit, err, c.want)
		}
		cancel()
	}
}

func TestPollPrefersAResultToTheDeadline(t *testing.T) {
	ctx, cancel := context.WithCancelCause(t.Context())
	cancel(io.EOF)
	for _, c := range []struct {
		done      bool
		err, want error
	}{{true, nil, nil}, {false, io.ErrShortWrite, io.ErrShortWrite}, {false, nil, io.EOF}} {
		if err := task.Poll(ctx, func() (bool, error) { return c.done, c.err }); !errors.Is(err, c.want) {
			t.Errorf("got %v, want %v", err, c.want)
		}
	}
}

func TestPollBacksOff(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		start, checks := time.Now(), 0
		err := task.Poll(t.Context(), func() (bool, error) {
			checks++
			time.Sleep(time.Microsecond) // the bubble's clock stands still otherwise
			return time.Since(start) >= time.Second, nil
		})
		if late := time.Since(start) - time.Second; err != nil || checks > 300 || late > 11*time.Millisecond {
			t.Errorf("got %v after %d checks, %v late", err, checks, late)
		}
	})
}

func TestSignalsMerge(t *testing.T) {
	s := task.NewSignal()
	s.Raise()
	s.Raise()
	if <-s; len(s) > 0 {
		t.Error("two wakes were kept")
	}
}
