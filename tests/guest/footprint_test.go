package guest

import (
	"os"
	"regexp"
	"testing"
)

// Sanitizers hold freed memory back, and add much of their own.
var sanitized = os.Getenv("ASAN_OPTIONS") != ""

// Over its memory limit the runtime collects after every few kB, and gctrace shows when.
func TestTrafficDoesNotAllocate(t *testing.T) {
	const enough = " ms=0 at_least=32K" // operations, for one small object each to cause several collections
	eager := []string{"GOMEMLIMIT=1", "GODEBUG=gctrace=1"}
	onEachWire(t, func(t *testing.T, wire ...string) {
		env := append(wire, eager...)
		if r := run(t, "reload lives=10", env...); !regexp.MustCompile(`(?m)^gc \d+ `).MatchString(r.Stderr) {
			t.Fatal("set-up, which does allocate, shows no collection: this test is blind")
		}
		for _, scenario := range []string{"stream burst=8", "stream burst=1", "put batch=16", "put batch=1"} {
			// Set-up can leave the heap just short of one collection.
			r := run(t, scenario+enough, env...)
			if n := figure(t, r, "collections"); n > 1 {
				t.Errorf("%s: %v collections in %v operations", scenario, n, figure(t, r, "operations"))
			}
		}
	})
}

func TestIdlePluginIsSmallAndStill(t *testing.T) {
	onEachWire(t, func(t *testing.T, wire ...string) {
		r := run(t, "idle", wire...)
		if percent := figure(t, r, "cpu_percent"); percent > 2 {
			t.Errorf("with no calls the plugin used %.1f%% of a core", percent)
		}
		if mb := figure(t, r, "load_mb"); mb > 15 && !sanitized {
			t.Errorf("loading added %.1f MB of resident memory", mb)
		}
	})
}
