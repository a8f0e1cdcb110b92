package faults

import (
	"testing"
	"time"

	"keel/tests/harness"
)

func TestMain(m *testing.M) { harness.Main(m) }

const (
	// promise is how soon Keel reports a death, and finishes a teardown.
	promise = time.Second
	// patience is when a wait counts as a hang.
	patience = 20 * time.Second
)

func must(t testing.TB, err error) {
	if err != nil {
		t.Helper()
		t.Fatal(err)
	}
}

func promptly(t testing.TB, what string, f func()) {
	t.Helper()
	start := time.Now()
	if f(); time.Since(start) > promise {
		t.Errorf("%s took %v", what, time.Since(start))
	}
}
