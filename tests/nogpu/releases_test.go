//go:build nogpu_releases

package nogpu

import (
	"path/filepath"
	"strings"
	"testing"
)

// onEachRelease names each test after the directory that holds the release.
func onEachRelease(t *testing.T, test func(t *testing.T, rig *Rig)) {
	if *libraries == "" {
		t.Fatal("no releases: run make test-releases")
	}
	for library := range strings.FieldsSeq(*libraries) {
		name, _, _ := strings.Cut(filepath.Base(filepath.Join(library, "../..")), "+")
		t.Run(name, func(t *testing.T) { test(t, open(t, library)) })
	}
}

func TestCollectivesOnEachRelease(t *testing.T) {
	onEachRelease(t, func(t *testing.T, rig *Rig) {
		for name, job := range map[string]Job{
			"Default":    {Scenario: "collectives sizes=1,1001,300001", Ranks: 3, Devices: dualPort},
			"LL128":      {Scenario: "collectives", Ranks: 2, Env: []string{"NCCL_PROTO=LL128"}},
			"Registered": {Scenario: "collectives register=1 sizes=1001,300001", Ranks: 2},
		} {
			t.Run(name, func(t *testing.T) {
				onEach(t, []Wire{TCP, Peermem}, job, func(t *testing.T, job Job) { runHealthy(t, rig, job) })
			})
		}
	})
}

// Releases differ most in what they remember of a plugin that they have unloaded.
func TestLivesOnEachRelease(t *testing.T) {
	onEachRelease(t, func(t *testing.T, rig *Rig) {
		job := Job{Scenario: "lives ops=allreduce,alltoall sizes=1001", Ranks: 2, Devices: dualPort}
		onEach(t, []Wire{TCP, Peermem}, job, func(t *testing.T, job Job) { run(t, rig, job) })
	})
}

// These releases have ncclPutSignal, but serve it themselves or not at all.
func TestHostRMAOnReleasesWithoutAnRMATable(t *testing.T) {
	onEachRelease(t, func(t *testing.T, rig *Rig) {
		job := Job{Scenario: "rma sizes=1001", Ranks: 2, Wire: Peermem, Env: []string{"NCCL_GIN_TYPE=-1"}}
		switch filepath.Base(t.Name()) {
		case "nccl-2.29.3.1":
			result, err := attempt(t, rig, job)
			if err == nil {
				t.Error("this release has served ncclPutSignal under a plugin after all; correct docs/nccl.md")
			}
			expectLine(t, result, "refuses ncclPutSignal under any network plugin")
		case "nccl-2.30.4.1":
			expectLine(t, runHealthy(t, rig, job), "GIN and RMA are left to NCCL")
		case "nccl-2.30.7.1":
			expectLine(t, runHealthy(t, rig, job), "RMA/Plugin: Assigned plugin Keel")
		}
	})
}
