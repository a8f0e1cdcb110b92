package guest

import (
	"math"
	"os"
	"regexp"
	"testing"
)

// Sanitizers hold freed memory back, and add much of their own.
var sanitized = os.Getenv("ASAN_OPTIONS") != ""

// least repeats a scenario until a figure is within its bound, and returns the lowest that it saw.
// A cost of the scenario itself shows in every run. A busy machine adds to some runs: timers that
// allocate fire more often in a longer one, and the rest of set-up spills into the measurement.
func least(t *testing.T, name string, bound float64, scenario string, env ...string) float64 {
	t.Helper()
	const tries = 10
	lowest := math.Inf(1)
	for try := 0; try < tries && lowest > bound; try++ {
		lowest = min(lowest, figure(t, run(t, scenario, env...), name))
	}
	return lowest
}

// Over its memory limit the runtime collects after every few kB, and gctrace shows when.
func TestTrafficDoesNotAllocate(t *testing.T) {
	// A collection empties the allocator's caches, so that nearly any allocation starts the next.
	// The run must last long enough for several.
	const enough = " ms=50 at_least=4K"
	eager := []string{"GOMEMLIMIT=1", "GODEBUG=gctrace=1"}
	onEachWire(t, func(t *testing.T, wire ...string) {
		env := append(wire, eager...)
		if r := run(t, "reload lives=10", env...); !regexp.MustCompile(`(?m)^gc \d+ `).MatchString(r.Stderr) {
			t.Fatal("set-up, which does allocate, shows no collection: this test is blind")
		}
		for _, scenario := range []string{"stream burst=8", "stream burst=1", "put batch=16", "put batch=1"} {
			// Set-up can leave the heap just short of one collection.
			if n := least(t, "collections", 1, scenario+enough, env...); n > 1 {
				t.Errorf("%s: no run had fewer than %v collections", scenario+enough, n)
			}
		}
	})
}

func TestIdlePluginIsSmallAndStill(t *testing.T) {
	onEachWire(t, func(t *testing.T, wire ...string) {
		if percent := least(t, "cpu_percent", 2, "idle", wire...); percent > 2 {
			t.Errorf("with no calls the plugin used %.1f%% of a core", percent)
		}
		if mb := figure(t, run(t, "idle ms=1", wire...), "load_mb"); mb > 15 && !sanitized {
			t.Errorf("loading added %.1f MB of resident memory", mb)
		}
	})
}
