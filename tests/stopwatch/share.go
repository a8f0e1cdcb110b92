package stopwatch

import (
	"math"
	"time"

	"golang.org/x/sys/unix"
)

// LeastShare calls f, and returns the least share of one processor that this process used
// in any slice of that time, or +Inf if f returned within the first slice.
//
// It shows that a wait sleeps. A wait that spins is busy in every slice, while the work
// around a wait, which a slow machine draws out, fills only some.
func LeastShare(slice time.Duration, f func()) float64 {
	returned, result := make(chan struct{}), make(chan float64, 1)
	go func() {
		least := math.Inf(1)
		for {
			start, used := time.Now(), processorTime()
			select {
			case <-time.After(slice):
				least = min(least, float64(processorTime()-used)/float64(time.Since(start)))
			case <-returned:
				result <- least
				return
			}
		}
	}()
	func() {
		defer close(returned) // f may end its test
		f()
	}()
	return <-result
}

func processorTime() time.Duration {
	var now unix.Timespec
	if err := unix.ClockGettime(unix.CLOCK_PROCESS_CPUTIME_ID, &now); err != nil {
		panic(err)
	}
	return time.Duration(now.Nano())
}
