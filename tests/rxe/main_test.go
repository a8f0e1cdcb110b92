//go:build rxe

package rxe

import (
	"os"
	"os/exec"
	"testing"

	"keel/tests/harness"
)

func TestMain(m *testing.M) {
	// These tests break the network, so they must not meet a real one.
	if _, err := os.Stat("/run/job/command"); err != nil {
		panic("run these tests with make test-rxe")
	}
	harness.Main(m)
}

func shell(t *testing.T, script string) {
	t.Helper()
	if output, err := exec.Command("sh", "-ec", script).CombinedOutput(); err != nil {
		t.Fatalf("%s: %v: %s", script, err, output)
	}
}

// fault is a way to break rail0. Mending a sound rail does no harm.
type fault struct{ cause, mend string }

var (
	linkDown    = fault{"ip link set rail0 down", "ip link set rail0 up"}
	addressLost = fault{"ip addr del 127.77.0.1/24 dev rail0", "ip addr replace 127.77.0.1/24 dev rail0 scope global"}
)

func (f fault) inflict(t *testing.T) {
	t.Helper()
	t.Cleanup(func() { shell(t, f.mend) })
	shell(t, f.cause)
}

// shortRetries makes a NIC give up after about two seconds.
const shortRetries = "NCCL_IB_TIMEOUT=16"
