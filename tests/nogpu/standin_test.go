//go:build nogpu

package nogpu

import (
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"testing"
)

func TestTheRigCanFail(t *testing.T) {
	rig := open(t, *libraries)
	const quick = "collectives ops=allreduce sizes=1"
	for name, c := range map[string]struct {
		job  Job
		want string
	}{
		"TheCPUTouchesGPUMemory": {Job{Scenario: "touch", Ranks: 1, Wire: TCP}, "segmentation fault"},
		"ACallIsLacking":         {Job{Scenario: "missing", Ranks: 1, Wire: TCP}, "cudaLaunchKernel is not implemented"},
		"NCCLFallsBack":          {Job{Scenario: quick, Ranks: 2, Wire: TCP, Env: []string{"NCCL_NET_PLUGIN=absent"}}, `networks ["Socket"]`},
		"KeelFallsBackToTCP":     {Job{Scenario: quick, Ranks: 2, Wire: Peermem, Env: []string{"NCCL_KEEL_TRANSPORT=tcp"}}, `were ["tcp"]`},
		"GPUDirectIsOff":         {Job{Scenario: quick, Ranks: 2, Wire: DMABuf, Env: []string{"NCCL_NET_GDR_LEVEL=LOC"}}, "a channel went via"},
		"RanksDisagreeOnTheData": {Job{Scenario: quick, Ranks: 2, Wire: TCP, Prepare: skewSecondRank}, "element 0 of"},
	} {
		t.Run(name, func(t *testing.T) {
			if _, err := attempt(t, rig, c.job); err == nil || !strings.Contains(err.Error(), c.want) {
				t.Errorf("want an error with %q, got %v", c.want, err)
			}
		})
	}
}

func skewSecondRank(process int, cmd *exec.Cmd) {
	if process == 1 {
		cmd.Args = append(cmd.Args, "seed=1")
	}
}

func TestAMissingToolIsOneLine(t *testing.T) {
	for missing, present := range map[string][]string{"g++": {"dirname"}, "micromamba": {"dirname", "tr", "g++"}} {
		bin := t.TempDir()
		for _, tool := range present {
			path, err := exec.LookPath(tool)
			if err == nil {
				err = os.Symlink(path, filepath.Join(bin, tool))
			}
			if err != nil {
				t.Fatal(err)
			}
		}
		build := exec.Command("./build.sh", t.TempDir())
		build.Env = []string{"PATH=" + bin, "KEEL_CACHE=" + t.TempDir()}
		output, err := build.CombinedOutput()
		if err == nil || strings.Count(string(output), "\n") != 1 || !strings.Contains(string(output), "install "+missing) {
			t.Errorf("without %s: %v, %q", missing, err, output)
		}
	}
}
