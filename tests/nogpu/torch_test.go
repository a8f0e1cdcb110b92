//go:build nogpu_torch

package nogpu

import (
	"flag"
	"testing"

	"keel/tests/host"
)

var python = flag.String("python", "", "the `path` of a Python that has PyTorch, built for CUDA 12")

// This is the script for a real GPU. It checks the data and NCCL's log by itself.
func TestPyTorch(t *testing.T) {
	rig := open(t, *libraries)
	env := append(rig.Env(), "LD_PRELOAD="+rig.StandIn(), "NCCL_IB_DISABLE=1")
	for name, choice := range map[string]string{"Keel": "--plugin=" + rig.build.Plugin(), "Socket": "--built-in"} {
		t.Run(name, func(t *testing.T) {
			result, err := host.Run(limit, env, *python, "-B", "../gpu/torch_collectives.py", choice, "--logs", t.TempDir())
			if err != nil {
				t.Fatal(err)
			}
			t.Log(result.Stdout)
		})
	}
}
