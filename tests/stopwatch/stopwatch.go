// Package stopwatch times the product in a way that a busy machine cannot spoil.
//
// The kernel records how long each thread has been ready to run but kept waiting for a
// processor. A [Watch] takes that time, for this process and its descendants, off the
// wall clock. What remains is time that the product spent working or asleep, so a bound
// of one second means one second on a quiet machine, and stretches with the load.
//
// Use it for upper bounds. A lower bound needs only the wall clock.
package stopwatch

import (
	"fmt"
	"os"
	"strconv"
	"strings"
	"testing"
	"time"

	"github.com/prometheus/procfs"
)

// MaxStretch limits how far load can stretch a bound. Threads that wait at the same time are
// each counted, so without a limit the watch could stand still, and no test could fail.
// To tell a prompt result from a timeout, set the timeout above MaxStretch times the bound.
const MaxStretch = 10

// Watch is a running stopwatch. Its methods may be called from any goroutine. Each reads
// some files in /proc, which takes about a millisecond.
type Watch struct {
	// Started is when the watch started, by the wall clock.
	Started time.Time

	delays map[int]time.Duration
}

// Start starts a watch.
func Start() Watch {
	delays := readDelays()
	return Watch{time.Now(), delays}
}

// Elapsed returns the time since the start, less what was spent waiting for a processor.
func (w Watch) Elapsed() time.Duration { return w.Discount(time.Since(w.Started)) }

// Discount is Elapsed for a stretch of wall time that was noted since the start.
func (w Watch) Discount(wall time.Duration) time.Duration {
	var waited time.Duration
	for thread, delay := range readDelays() {
		waited += max(delay-w.delays[thread], 0)
	}
	return max(wall-waited, wall/MaxStretch)
}

// Within calls f, and fails the test if that takes longer than the bound.
func Within(tb testing.TB, bound time.Duration, what string, f func()) {
	tb.Helper()
	w := Start()
	f()
	wall := time.Since(w.Started)
	if wall <= bound {
		return
	}
	if took := w.Discount(wall); took > bound {
		tb.Errorf("%s took %v (%v by the wall clock), want at most %v", what, took, wall, bound)
	}
}

// Patience tells a hang from a slow machine, in a wait that is usually short. It costs
// nothing until the wait has taken a tenth of its limit.
type Patience struct {
	// Limit is how long the wait may take, by a [Watch].
	Limit time.Duration

	watch Watch
	// next is the earliest wall time at which the limit can have passed.
	next time.Duration
}

// Exhausted is to be called again and again, with the wall time since the wait began.
func (p *Patience) Exhausted(waited time.Duration) bool {
	if waited < max(p.next, p.Limit/10) {
		return false
	}
	if p.watch.Started.IsZero() {
		p.watch = Start()
	}
	left := p.Limit - p.watch.Discount(waited)
	p.next = waited + left
	return left <= 0
}

// hypervisor stands in for a thread id, for the time that was stolen from a virtual machine.
const hypervisor = 0

// readDelays returns how long each thread has waited for a processor. It ignores errors:
// threads end at any time, and what cannot be read is not taken off the clock.
func readDelays() map[int]time.Duration {
	delays := map[int]time.Duration{}
	if fs, err := procfs.NewDefaultFS(); err == nil {
		stat, _ := fs.Stat()
		delays[hypervisor] = time.Duration(stat.CPUTotal.Steal / float64(max(len(stat.CPU), 1)) * float64(time.Second))
	}
	for family := []int{os.Getpid()}; len(family) > 0; family = family[1:] {
		threads, _ := procfs.AllThreads(family[0])
		for _, thread := range threads {
			if stat, err := thread.Schedstat(); err == nil {
				delays[thread.PID] = time.Duration(stat.WaitingNanoseconds)
			}
			family = append(family, children(family[0], thread.PID)...)
		}
	}
	return delays
}

// children returns the processes that a thread has started.
func children(process, thread int) (pids []int) {
	list, _ := os.ReadFile(fmt.Sprintf("/proc/%d/task/%d/children", process, thread))
	for field := range strings.FieldsSeq(string(list)) {
		if pid, err := strconv.Atoi(field); err == nil {
			pids = append(pids, pid)
		}
	}
	return pids
}
