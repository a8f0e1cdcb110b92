package faults

import (
	"flag"
	"fmt"
	"testing"
	"time"

	"keel/tests/harness"
	"keel/tests/stopwatch"
)

var full = flag.Bool("full", false, "wait out the default NCCL_KEEL_PEER_TIMEOUT, and not a short one")

// only, if a build tag sets it, is the tests to run by default.
var only string

func TestMain(m *testing.M) {
	if err := flag.Set("test.run", only); err != nil {
		panic(err)
	}
	harness.Main(m)
}

const (
	// promise is how soon Keel reports a death, and finishes a teardown.
	promise = time.Second
	// patience is when a wait counts as a hang.
	patience = 20 * time.Second
)

// grace is promise for the sweeps, in which many ranks end at once.
var grace = promise

// peerTimeout returns the deadline for a silent peer, and the value of its setting.
func peerTimeout(short time.Duration) (time.Duration, string) {
	if *full {
		return time.Minute, ""
	}
	return short, fmt.Sprint(short.Seconds())
}

func must(t testing.TB, err error) {
	if err != nil {
		t.Helper()
		t.Fatal(err)
	}
}

func promptly(t testing.TB, what string, f func()) {
	t.Helper()
	stopwatch.Within(t, promise, what, f)
}
