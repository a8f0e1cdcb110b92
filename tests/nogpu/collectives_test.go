//go:build nogpu

package nogpu

import "testing"

var (
	allWires       = []Wire{TCP, Peermem, DMABuf}
	simulatedWires = []Wire{Peermem, DMABuf}
)

// The largest size of each protocol goes several times round a connection's slots.
func TestCollectives(t *testing.T) {
	rig := open(t, *libraries)
	for _, c := range []struct {
		protocol, sizes string
		env             []string
	}{
		{"Simple", "1,1001,300001", []string{"NCCL_BUFFSIZE=524288"}},
		{"LL", "1,1001,100001", []string{"NCCL_ALLOC_P2P_NET_LL_BUFFERS=1"}},
		{"LL128", "1,1001,200001", []string{"NCCL_LL128_BUFFSIZE=614400"}},
	} {
		env := append(c.env, "NCCL_PROTO="+c.protocol)
		for algorithm, job := range map[string]Job{
			"Ring": {Scenario: "collectives sizes=" + c.sizes, Ranks: 3},
			"Tree": {Scenario: "collectives ops=allreduce sizes=" + c.sizes, Ranks: 4},
		} {
			job.Env = append([]string{"NCCL_ALGO=" + algorithm}, env...)
			t.Run(c.protocol+"/"+algorithm, func(t *testing.T) {
				onEach(t, allWires, job, func(t *testing.T, job Job) { runHealthy(t, rig, job) })
			})
		}
	}
}

// Each buffer is freed after its operation, and the next one has the same address.
func TestRegisteredBuffers(t *testing.T) {
	rig := open(t, *libraries)
	job := Job{Scenario: "collectives register=1 sizes=1001,300001", Ranks: 3, Env: []string{"NCCL_PROTO=Simple", "NCCL_ALGO=Ring"}}
	onEach(t, allWires, job, func(t *testing.T, job Job) {
		result := runHealthy(t, rig, job)
		// NCCL registers a buffer only with a network that reaches GPU memory.
		if job.Wire.simulated() {
			expectLine(t, result, "NET register userbuff")
		}
	})
}

// NCCL flushes by itself only for GPUs older than the stand-in.
func TestFusedPortsWithFlushes(t *testing.T) {
	rig := open(t, *libraries)
	job := Job{Scenario: "collectives sizes=1,300001", Ranks: 2, Devices: dualPort, Env: []string{"NCCL_NET_FORCE_FLUSH=1"}}
	onEach(t, simulatedWires, job, func(t *testing.T, job Job) {
		result := runHealthy(t, rig, job)
		expectLine(t, result, "via NET/"+job.network()+"/2/GDRDMA")
		if unflushed := result.Lines("flush=None"); len(unflushed) > 0 {
			t.Errorf("a connection does not flush: %s", unflushed[0])
		}
	})
}

// With a seed the NIC delays work, lets queue pairs overtake each other, and shows writes half done.
func TestFlagsNeverComeBeforeTheirData(t *testing.T) {
	rig := open(t, *libraries)
	for _, protocol := range []string{"LL", "LL128"} {
		job := Job{Scenario: "collectives ops=allreduce,allgather", Ranks: 2, Devices: dualPort, Env: []string{"SIMNIC_SEED=11", "NCCL_PROTO=" + protocol}}
		t.Run(protocol, func(t *testing.T) {
			onEach(t, []Wire{Peermem}, job, func(t *testing.T, job Job) { runHealthy(t, rig, job) })
		})
	}
}

func TestLives(t *testing.T) {
	rig := open(t, *libraries)
	job := Job{Scenario: "lives ops=allreduce,alltoall sizes=1001", Ranks: 3}
	onEach(t, allWires, job, func(t *testing.T, job Job) { run(t, rig, job) })
}
