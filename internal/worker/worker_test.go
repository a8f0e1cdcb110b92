package worker_test

import (
	"context"
	"errors"
	"runtime"
	"testing"

	"golang.org/x/sys/unix"

	"keel/internal/worker"
)

// occupy keeps every worker of a pool busy until the test ends.
func occupy(t *testing.T, p worker.Pool) {
	started := make(chan struct{})
	for range cap(p) {
		go p.Do(func() error { //nolint:errcheck // the job returns nil
			started <- struct{}{}
			<-t.Context().Done()
			return nil
		})
		<-started
	}
}

func TestReleasingDoesNotWaitBehindTheRest(t *testing.T) {
	occupy(t, worker.Create)
	occupy(t, worker.Connect)
	occupy(t, worker.Register)
	done := errors.New("done")
	if err := worker.Release.Do(func() error { return done }); !errors.Is(err, done) {
		t.Errorf("got %v", err)
	}
}

func TestJobThatGaveUpWaitingIsNotRun(t *testing.T) {
	occupy(t, worker.Connect)
	ctx, cancel := context.WithCancel(t.Context())
	cancel()
	err := worker.Connect.Try(ctx, func() error { return errors.New("it ran") })
	if !errors.Is(err, context.Canceled) {
		t.Errorf("got %v", err)
	}
}

func TestAgentLendsItsAffinityForOneJob(t *testing.T) {
	runtime.LockOSThread()
	defer runtime.UnlockOSThread()
	var all, one unix.CPUSet
	if err := unix.SchedGetaffinity(0, &all); err != nil {
		t.Fatal(err)
	}
	for cpu := 0; one.Count() == 0; cpu++ {
		if all.IsSet(cpu) {
			one.Set(cpu)
		}
	}
	before := worker.ForThisThread()
	pinErr := unix.SchedSetaffinity(0, &one)
	pinned := worker.ForThisThread()
	if err := errors.Join(pinErr, unix.SchedSetaffinity(0, &all)); err != nil {
		t.Fatal(err)
	}
	var during worker.Agent
	err := pinned.Allocate(t.Context(), func() error {
		during = worker.ForThisThread()
		return nil
	})
	if after := worker.ForThisThread(); err != nil || during != pinned || after != before {
		t.Errorf("got %v, with %v during the job and %v after it", err, during, after)
	}
}
