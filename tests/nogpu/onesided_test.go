//go:build nogpu

package nogpu

import (
	"slices"
	"strings"
	"testing"
)

// Neither Keel nor NCCL, without GDRCopy, serves one-sided traffic over TCP, which cannot reach GPU memory.
func TestOneSided(t *testing.T) {
	rig := open(t, *libraries)
	for _, scenario := range []string{"rma", "gin"} {
		t.Run(scenario, func(t *testing.T) {
			onEach(t, simulatedWires, Job{Scenario: scenario, Ranks: 3}, func(t *testing.T, job Job) {
				result := runHealthy(t, rig, job)
				backends := result.Lines("RMA/Plugin: Assigned plugin")
				other := func(line string) bool { return strings.Contains(line, "plugin Keel ") == job.BuiltIn }
				if len(backends) == 0 || slices.ContainsFunc(backends, other) {
					t.Errorf("the one-sided backends were %q", backends)
				}
			})
		})
	}
}

// The second communicator must count the ports again, and not the first one's fused device with them.
func TestPortsAreFusedAgainAfterAWindow(t *testing.T) {
	rig := open(t, *libraries)
	job := Job{Scenario: "window count=1001 contexts=1 sizes=1001", Ranks: 2, Devices: dualPort}
	onEach(t, []Wire{Peermem}, job, func(t *testing.T, job Job) {
		for _, line := range runHealthy(t, rig, job).Lines(" via NET/") {
			if !strings.Contains(line, "via NET/"+job.network()+"/2/") {
				t.Errorf("a channel is not on the fused device: %s", line)
			}
		}
	})
}
