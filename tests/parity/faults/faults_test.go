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
	firstSeed     = flag.Uint64("seed", 1, "the seed of the first generated schedule")
	schedules     = flag.Int("schedules", 2*len(kinds), "how many schedules to generate, from consecutive seeds")
	atOnce        = flag.Int("at-once", 24, "how many of those run at once")
	ncclSchedules = flag.Int("nccl-schedules", 6, "how many schedules to generate with real NCCL on top")
	plugin        = flag.String("plugin", build.Plugin(), "the library that keel-host is to load")
	debugLog      = flag.Bool("logs", false, "print the log of every run, at NCCL_DEBUG=INFO")
)

func TestGeneratedSchedules(t *testing.T) {
	t.Parallel()
	all := judgeSeeds(t, generate, *schedules, *atOnce, "-run Generated -schedules 1")
	if len(all) >= 2*len(kinds) {
		checkFaultsFired(t, all)
	}
}

// NCCL's threads spin while they wait, so few of these run at once.
func TestUnderRealNCCL(t *testing.T) {
	t.Parallel()
	judgeSeeds(t, generateForNCCL, *ncclSchedules, 2, "-run RealNCCL -nccl-schedules 1")
}

// judgeSeeds runs the schedules of consecutive seeds, some at a time. The arguments repeat one, given its seed.
func judgeSeeds(t *testing.T, scheduleOf func(seed uint64) schedule, seeds, together int, arguments string) (all []comparison) {
	var running sync.WaitGroup
	var mu sync.Mutex
	slots := make(chan struct{}, together)
	for seed := *firstSeed; seed < *firstSeed+uint64(seeds); seed++ {
		slots <- struct{}{}
		running.Go(func() {
			defer func() { <-slots }()
			t.Run(fmt.Sprint("seed=", seed), func(t *testing.T) {
				c := judge(t, scheduleOf(seed), fmt.Sprint(arguments, " -seed ", seed))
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
	if len(all) > 1 && builtInSurvived < len(all)/2 {
		t.Error("the built-in survived too few schedules for the comparison to mean much")
	}
	return all
}

func count(all []comparison, holds func(comparison) bool) (n int) {
	for _, c := range all {
		if holds(c) {
			n++
		}
	}
	return n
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
