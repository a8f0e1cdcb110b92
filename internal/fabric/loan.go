package fabric

// Memory that is registered on a spare as well as at home counts twice against the limit on locked
// memory. NCCL's own transport never asks for that, so it is only a loan: when one of the
// user's registrations does not fit, the connections that hold such memory must give it back.

import (
	"context"
	"errors"
	"sync/atomic"
	"time"

	"golang.org/x/sys/unix"

	"keel/internal/task"
)

// recallPatience is how long a registration waits for locked memory to be given back.
const recallPatience = 5 * time.Second

type loans struct {
	// held counts the connections that may have memory registered on a spare.
	held atomic.Int64
	// recalls counts the registrations that are waiting for those.
	recalls atomic.Int64
}

// AddLoans records that so many more connections may have memory registered on a spare, or fewer if negative.
func (f *Fabric) AddLoans(connections int) { f.loans.held.Add(int64(connections)) }

// RecallsLoans reports whether spares are to be given up for now. Every [Watch] is woken when that begins.
func (f *Fabric) RecallsLoans() bool { return f.loans.recalls.Load() > 0 }

// WithRecall calls register. If that runs short of locked memory while spares hold some, it recalls
// the loans and tries again.
func (f *Fabric) WithRecall(register func() error) (err error) {
	try := func() (final bool) {
		lent := f.loans.held.Load() > 0
		err = register()
		return !errors.Is(err, unix.ENOMEM) || !lent && f.loans.held.Load() == 0
	}
	if try() {
		return err
	}
	f.loans.recalls.Add(1)
	defer f.loans.recalls.Add(-1)
	f.wakeWatchers()
	ctx, cancel := task.Timeout(context.Background(), recallPatience, nil)
	defer cancel()
	_ = task.Poll(ctx, func() (bool, error) { return try(), nil }) // err has the outcome
	return err
}

func (f *Fabric) wakeWatchers() {
	f.mu.Lock()
	defer f.mu.Unlock()
	for w := range f.watchers {
		w.wake.Raise()
	}
}
