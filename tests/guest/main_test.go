package guest

import (
	"os"
	"os/exec"
	"slices"
	"strings"
	"sync"
	"testing"
	"time"

	"keel/tests/host"
	"keel/tests/tree"
)

const (
	root = "../.."
	// limit only tells a hang from a slow machine.
	limit = 2 * time.Minute
)

var scratch string

func TestMain(m *testing.M) {
	var err error
	if scratch, err = os.MkdirTemp("", "keel-guest-"); err != nil {
		panic(err)
	}
	defer os.RemoveAll(scratch)
	m.Run()
}

var buildOnce = sync.OnceValues(func() (host.Build, error) {
	tree.Watch()
	if dir := os.Getenv("KEEL_BUILD"); dir != "" {
		return host.Build(dir), nil
	}
	_, err := host.Run(5*limit, []string{"MAKEFLAGS="}, "make", "-C", root, "lib", "host", "OUT="+scratch)
	return host.Build(scratch), err
})

func build(t *testing.T) host.Build {
	t.Helper()
	return must(buildOnce())(t)
}

func must[T any](value T, err error) func(*testing.T) T {
	return func(t *testing.T) T {
		t.Helper()
		if err != nil {
			t.Fatal(err)
		}
		return value
	}
}

func simulatedNIC(t *testing.T) string {
	t.Helper()
	return must(host.SimulatedNIC())(t)
}

// onEachWire gives the test the settings for TCP, and then for verbs on the simulated NIC.
func onEachWire(t *testing.T, test func(t *testing.T, wire ...string)) {
	t.Run("tcp", func(t *testing.T) { test(t, host.OverTCP) })
	t.Run("verbs", func(t *testing.T) { test(t, host.OverVerbs, simulatedNIC(t)) })
}

func try(t *testing.T, scenario string, env ...string) (host.Result, error) {
	t.Helper()
	b := build(t)
	return host.Run(limit, env, slices.Concat([]string{b.Program()}, strings.Fields(scenario), []string{"lib=" + b.Plugin()})...)
}

// run fails the test unless the host's scenario passes.
func run(t *testing.T, scenario string, env ...string) host.Result {
	t.Helper()
	return must(try(t, scenario, env...))(t)
}

func figure(t *testing.T, r host.Result, name string) float64 {
	t.Helper()
	value, ok := r.Figures[name]
	if !ok {
		t.Fatalf("no %s in:\n%s%s", name, r.Stdout, r.Stderr)
	}
	return value
}

func compile(t *testing.T, argv ...string) {
	t.Helper()
	if out, err := exec.Command(argv[0], argv[1:]...).CombinedOutput(); err != nil {
		t.Fatalf("%q: %v\n%s", argv, err, out)
	}
}
