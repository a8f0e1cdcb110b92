package guest

import (
	"fmt"
	"regexp"
	"strings"
	"testing"

	"keel/tests/host"
)

// liveAtExit is for processes that end with open comms, which LeakSanitizer would report.
const liveAtExit = "ASAN_OPTIONS=detect_leaks=0"

func TestDemoIsRightAndQuiet(t *testing.T) {
	for _, ranks := range []int{1, 2, 3} {
		r := run(t, fmt.Sprintf("demo ranks=%d max=4M", ranks), host.OverTCP)
		if strings.Count(r.Stdout, "Out of bounds values : 0 OK") != 2 || r.Stderr != "" {
			t.Errorf("%d ranks:\n%s%s", ranks, r.Stdout, r.Stderr)
		}
	}
}

func TestSettingsMadeAfterStart(t *testing.T) {
	r := run(t, "settings", simulatedNIC(t))
	if want := strings.Repeat("device lo\ndevice sim0\n", 2); r.Stdout != want {
		t.Errorf("got\n%swant\n%s", r.Stdout, want)
	}
	for _, value := range []string{"set-before-load", "set-after-load"} {
		if !regexp.MustCompile("NCCL_KEEL_TRANSPORT.*" + value).MatchString(r.Stderr) {
			t.Errorf("no warning names the variable and %s:\n%s", value, r.Stderr)
		}
	}
}

func TestReloadOnFreshThreadsStaysFlat(t *testing.T) {
	lives := 600
	if testing.Short() {
		lives = 150
	}
	onEachWire(t, func(t *testing.T, wire ...string) {
		// A small heap reaches its working size early.
		r := run(t, fmt.Sprint("reload lives=", lives), append(wire, "GOGC=10")...)
		// Go starts a thread when it wants one more than ever before, and keeps it.
		for name, most := range map[string]float64{"descriptors": 0, "threads": 8, "resident_mb": 8} {
			if growth := figure(t, r, name); growth > most && (name != "resident_mb" || !sanitized) {
				t.Errorf("%d more lives added %v %s", lives/2, growth, name)
			}
		}
	})
}

func TestExitWithLiveComms(t *testing.T) {
	onEachWire(t, func(t *testing.T, wire ...string) {
		if r := run(t, "exit", append(wire, liveAtExit)...); r.Stderr != "" {
			t.Errorf("exit was not quiet:\n%s", r.Stderr)
		}
	})
}

func TestLoadedWhilePinnedToOneCPU(t *testing.T) {
	onEachWire(t, func(t *testing.T, wire ...string) {
		run(t, "pinned widen=1", wire...)
		run(t, "pinned widen=0", wire...)
	})
}

// With 1, a calling thread can stall another for a whole time slice. With 200, an idle runtime is large.
func TestGOMAXPROCSIsFixed(t *testing.T) {
	for _, outside := range []string{"GOMAXPROCS=1", "GOMAXPROCS=200"} {
		r := run(t, "idle ms=100", host.OverTCP, outside, "GODEBUG=schedtrace=20")
		if seen := regexp.MustCompile(`gomaxprocs=\d+`).FindAllString(r.Stderr, -1); len(seen) == 0 || seen[len(seen)-1] != "gomaxprocs=16" {
			t.Errorf("with %s the runtime reported %q", outside, seen)
		}
	}
}

func TestUnusableStderr(t *testing.T) {
	onEachWire(t, func(t *testing.T, wire ...string) {
		run(t, "stderr closed=0", wire...)
		run(t, "stderr closed=1", wire...)
	})
}

func TestForkDuringTraffic(t *testing.T) {
	onEachWire(t, func(t *testing.T, wire ...string) { run(t, "fork", append(wire, liveAtExit)...) })
}

// The simulated NIC does not span processes. Verbs learns of a death from the same sockets.
func TestForkedChildDoesNotHideItsParentsDeath(t *testing.T) { run(t, "orphan", host.OverTCP) }
