//go:build nogpu || nogpu_rxe || nogpu_releases || nogpu_torch

package nogpu

import (
	"context"
	"flag"
	"fmt"
	"strings"
	"testing"
	"time"

	"keel/tests/simnic"
)

// A flag, and not a variable, since the VM is given no environment.
var libraries = flag.String("nccl", "", "the `paths` of libnccl.so.2, separated by spaces")

// limit ends a job that hangs. A healthy one takes seconds, or a minute in the VM.
const limit = 5 * time.Minute

// dualPort is one card, whose ports NCCL fuses. Each can stand in for the other, also for GPU memory.
var dualPort = []simnic.Device{
	{PCI: "pci0000:00/0000:00:01.0/0000:01:00.0"},
	{PCI: "pci0000:00/0000:00:01.0/0000:01:00.1"},
}

func open(t *testing.T, library string) *Rig {
	t.Helper()
	rig, err := Open("../../build", library)
	if err != nil {
		t.Fatal(err)
	}
	return rig
}

func attempt(t *testing.T, rig *Rig, job Job) (Result, error) {
	ctx, cancel := context.WithTimeout(t.Context(), limit)
	defer cancel()
	return rig.Run(ctx, job)
}

func run(t *testing.T, rig *Rig, job Job) Result {
	t.Helper()
	result, err := attempt(t, rig, job)
	if err != nil {
		t.Fatal(err)
	}
	return result
}

// runHealthy runs a job in which nothing goes wrong, so that Keel has nothing to warn of.
// A warning would also become the text of ncclGetLastError.
func runHealthy(t *testing.T, rig *Rig, job Job) Result {
	t.Helper()
	result := run(t, rig, job)
	if warnings := result.KeelWarnings(); len(warnings) > 0 {
		t.Errorf("a healthy job was warned:\n%s", strings.Join(warnings, "\n"))
	}
	return result
}

// onEach runs a test on each wire, with Keel and with NCCL's own transport. That the
// second passes shows that the rig and the test are right.
func onEach(t *testing.T, wires []Wire, job Job, test func(t *testing.T, job Job)) {
	for _, job.Wire = range wires {
		for _, job.BuiltIn = range []bool{true, false} {
			t.Run(fmt.Sprint(job.Wire, "/", job.network()), func(t *testing.T) { test(t, job) })
		}
	}
}

func expectLine(t *testing.T, result Result, text string) {
	t.Helper()
	if len(result.Lines(text)) == 0 {
		t.Errorf("NCCL's log has no line with %q", text)
	}
}

// survivesAKilledRank runs "killed". NCCL's verbs transport may never notice the death. Keel must.
func survivesAKilledRank(t *testing.T, rig *Rig, job Job) {
	job.Scenario = "killed ops=allreduce,alltoall sizes=1001"
	job.LastRankDies = !job.Wire.simulated()
	if job.BuiltIn {
		run(t, rig, job)
		return
	}
	// Less than any of Keel's deadlines, so that only the evidence of death can end the wait.
	job.Scenario += " patience_ms=25000"
	result := run(t, rig, job)
	for rank := range job.Ranks - 1 {
		if result.Figures[fmt.Sprint("noticed.", rank)] != 1 {
			t.Errorf("rank %d got no error", rank)
		}
	}
}
