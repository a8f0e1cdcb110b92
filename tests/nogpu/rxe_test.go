//go:build nogpu_rxe

package nogpu

import "testing"

// Soft-RoCE cannot reach GPU memory, so NCCL stages through the host's. Each rail reaches only itself.
var oneRail = []string{"NCCL_IB_HCA=rxe0", "NCCL_MAX_NCHANNELS=2", "NCCL_BUFFSIZE=524288"}

func TestCollectivesOnSoftRoCE(t *testing.T) {
	rig := open(t, *libraries)
	job := Job{Scenario: "collectives sizes=1,40001", Ranks: 2, Env: oneRail}
	onEach(t, []Wire{SoftRoCE}, job, func(t *testing.T, job Job) { runHealthy(t, rig, job) })
}

func TestAKilledRankOnSoftRoCE(t *testing.T) {
	rig := open(t, *libraries)
	onEach(t, []Wire{SoftRoCE}, Job{Ranks: 2, Env: oneRail}, func(t *testing.T, job Job) { survivesAKilledRank(t, rig, job) })
}
