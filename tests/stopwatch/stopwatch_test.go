package stopwatch

import (
	"os/exec"
	"strconv"
	"testing"
	"time"

	"golang.org/x/sys/unix"
)

// Whatever the load, a wait for a timeout must not look prompt.
func TestSleepIsCounted(t *testing.T) {
	const sleep = 100 * time.Millisecond
	w := Start()
	time.Sleep(sleep)
	if took, wall := w.Elapsed(), time.Since(w.Started); took < sleep/MaxStretch || took > wall {
		t.Errorf("a sleep of %v took %v, and %v by the wall clock", sleep, took, wall)
	}
}

func TestPatienceEndsAfterItsLimitAndNoLaterThanItsStretch(t *testing.T) {
	p := Patience{Limit: time.Second}
	if p.Exhausted(p.Limit/2) || !p.Exhausted(MaxStretch*p.Limit) {
		t.Errorf("a patience of %v ends too soon or too late", p.Limit)
	}
}

// Of four children that spin on one processor, three are always waiting.
func TestWaitingForAProcessorIsNotCounted(t *testing.T) {
	var allowed unix.CPUSet
	if err := unix.SchedGetaffinity(0, &allowed); err != nil {
		t.Fatal(err)
	}
	processor := 0
	for !allowed.IsSet(processor) {
		processor++
	}
	for range 4 {
		spinner := exec.CommandContext(t.Context(), "taskset", "-c", strconv.Itoa(processor), "sh", "-c", "while kill -0 $PPID; do :; done")
		if err := spinner.Start(); err != nil {
			t.Fatal(err)
		}
		t.Cleanup(func() { _ = spinner.Wait() })
	}
	w := Start()
	for w.Elapsed() > time.Since(w.Started)/2 || time.Since(w.Started) < 100*time.Millisecond {
		if time.Since(w.Started) > time.Minute {
			t.Fatalf("after a minute the watch shows %v", w.Elapsed())
		}
		time.Sleep(50 * time.Millisecond)
	}
}

func TestLeastShareTellsSleepingFromSpinning(t *testing.T) {
	const slice = 20 * time.Millisecond
	spin := func() {
		for start := processorTime(); processorTime()-start < 3*slice; {
			continue
		}
	}
	sleeping := LeastShare(slice, func() {
		spin()
		time.Sleep(25 * slice)
	})
	if sleeping > 0.1 {
		t.Errorf("with a sleep the least share is %v", sleeping)
	}
	// A busy machine may keep the spinner from running for a whole slice, but not each time.
	for start := time.Now(); LeastShare(slice, spin) < 2*sleeping; {
		if time.Since(start) > time.Minute {
			t.Fatalf("spinning never shows more than the %v of sleeping", sleeping)
		}
	}
}
