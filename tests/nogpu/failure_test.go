//go:build nogpu

package nogpu

import (
	"strings"
	"testing"

	"keel/tests/simnic"
)

func TestAKilledRank(t *testing.T) {
	rig := open(t, *libraries)
	onEach(t, allWires, Job{Ranks: 3}, func(t *testing.T, job Job) { survivesAKilledRank(t, rig, job) })
}

// NCCL keeps the first error of its proxy, and fails ncclCommShrink with it. Its verbs transport
// has no error yet, since it has not noticed. Keel is told to hold its own back.
func TestShrinkingAfterADeath(t *testing.T) {
	rig := open(t, *libraries)
	job := Job{Scenario: "shrink ops=allreduce,alltoall sizes=1001 retry_ms=600000", Ranks: 3, Env: []string{"NCCL_KEEL_ERROR_DELAY=600"}}
	onEach(t, []Wire{Peermem}, job, func(t *testing.T, job Job) {
		result := run(t, rig, job)
		if !job.BuiltIn && len(result.KeelWarnings()) == 0 {
			t.Error("Keel did not log the death")
		}
	})
}

// The NIC's retries outlast each flap, which is how NCCL's transport survives it.
func TestFlapsWithinTheRetries(t *testing.T) {
	rig := open(t, *libraries)
	job := Job{Scenario: "flaps flaps=4 retry_ms=600000", Ranks: 2, Devices: dualPort}
	onEach(t, simulatedWires, job, func(t *testing.T, job Job) { expectLine(t, run(t, rig, job), "port went down") })
}

func TestFlapsBeyondTheRetries(t *testing.T) {
	rig := open(t, *libraries)
	for name, job := range map[string]Job{
		"Fused":      {Wire: Peermem, Devices: dualPort},
		"Registered": {Wire: DMABuf, Devices: dualPort, Scenario: "register=1", Env: []string{"NCCL_PROTO=Simple"}},
		"LL128":      {Wire: Peermem, Devices: dualPort, Env: []string{"NCCL_PROTO=LL128", "NCCL_IB_MERGE_NICS=0"}},
		"NoSpare":    {Wire: DMABuf},
	} {
		job.Scenario = "flaps flaps=6 down_ms=150 retry_ms=20 " + job.Scenario
		job.Ranks = 2
		t.Run(name, func(t *testing.T) { expectLine(t, run(t, rig, job), "moved from") })
	}
}

func TestOnePortEventIsOneWarning(t *testing.T) {
	rig := open(t, *libraries)
	for _, fuse := range []string{"NCCL_IB_MERGE_NICS=1", "NCCL_IB_MERGE_NICS=0"} {
		t.Run(fuse, func(t *testing.T) {
			result := run(t, rig, Job{Scenario: "port-event sizes=1001", Ranks: 3, Wire: Peermem, Devices: dualPort, Env: []string{fuse}})
			expectLine(t, result, "moved from")
			if warnings := result.KeelWarnings(); len(warnings) != 1 || !strings.Contains(warnings[0], "sim0") {
				t.Errorf("want one warning that names sim0, got:\n%s", strings.Join(warnings, "\n"))
			}
		})
	}
}

// The NIC never runs out of retries, so the job ends only if Keel leaves the port by itself.
func TestASilentPortIsLeft(t *testing.T) {
	rig := open(t, *libraries)
	for name, job := range map[string]Job{
		"Fused":        {Wire: Peermem, Devices: dualPort},
		"Spare":        {Wire: DMABuf, Devices: dualPort, Env: []string{"NCCL_IB_MERGE_NICS=0"}},
		"DistantSpare": {Wire: Peermem, Devices: make([]simnic.Device, 2), Env: []string{"NCCL_IB_MERGE_NICS=0", "NCCL_NET_GDR_LEVEL=SYS"}},
	} {
		job.Scenario = "port-event silent=1 retry_ms=600000 ops=allreduce,alltoall sizes=100001"
		job.Ranks = 2
		t.Run(name, func(t *testing.T) { expectLine(t, run(t, rig, job), "had no answer for") })
	}
}
