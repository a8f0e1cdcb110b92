//go:build parity

package faults

import (
	"flag"
	"fmt"
	"sync"
	"testing"

	"keel/tests/host"
)

// build is where make has put the host and the library.
const build host.Build = "../../../build"

var (
	firstSeed = flag.Uint64("seed", 1, "the seed of the first generated schedule")
	schedules = flag.Int("schedules", 2*len(kinds), "how many schedules to generate, from consecutive seeds")
	atOnce    = flag.Int("at-once", 24, "how many schedules run at once")
	plugin    = flag.String("plugin", build.Plugin(), "the library to test")
	debugLog  = flag.Bool("logs", false, "print the log of every run, at NCCL_DEBUG=INFO")
)

func TestGeneratedSchedules(t *testing.T) {
	t.Parallel()
	var running sync.WaitGroup
	var mu sync.Mutex
	var all []comparison
	for i := range uint64(*schedules) {
		seed := *firstSeed + i
		running.Go(func() {
			t.Run(fmt.Sprint("seed=", seed), func(t *testing.T) {
				c := judge(t, generate(seed), fmt.Sprintf("-run Generated -seed %d -schedules 1", seed))
				mu.Lock()
				defer mu.Unlock()
				all = append(all, c)
			})
		})
	}
	running.Wait()

	builtInSurvived := count(all, func(c comparison) bool { return c.builtIn.outcome == survived })
	keelSurvived := count(all, func(c comparison) bool { return c.keel.outcome == survived })
	t.Logf("%d schedules: the built-in survived %d, Keel survived %d, lost %d", len(all), builtInSurvived, keelSurvived, count(all, comparison.lost))
	if len(all) < 2*len(kinds) {
		return
	}
	if builtInSurvived < len(all)/2 {
		t.Error("the built-in survived too few schedules for the comparison to mean much")
	}
	checkFaultsFired(t, all)
}

// checkFaultsFired guards against faults that do nothing. Some must miss, as when the job has no
// packet to send during a short outage, or has failed before a second fault.
func checkFaultsFired(t *testing.T, all []comparison) {
	hits := map[*kind]int{}
	var faults, fired int
	for _, c := range all {
		for i, f := range c.schedule.faults {
			faults++
			if c.fired(i) {
				fired++
				hits[f.kind]++
			}
		}
	}
	t.Logf("%d of %d faults fired", fired, faults)
	if fired < faults*2/3 {
		t.Error("too few faults fired")
	}
	for _, k := range kinds {
		if hits[k] == 0 {
			t.Errorf("this never fired: %s", k.name)
		}
	}
}
