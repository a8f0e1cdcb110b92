//go:build tools

// Package tools tests the command with Open MPI's mpirun and Prometheus' promtool.
package tools

import (
	"strings"
	"testing"

	"keel/tests/command"
)

func mpirun(t *testing.T, line string, env ...string) *command.Process {
	options := "mpirun --allow-run-as-root --oversubscribe --bind-to none --mca oob_tcp_if_include lo -np 3"
	argv := append(append(strings.Fields(options), command.Keel(t)), strings.Fields(line)...)
	// All ranks are local, so mpirun needs no ssh.
	return command.Program(t, append(env, "HOME="+t.TempDir(), "OMPI_MCA_plm=isolated"), argv...)
}

func TestBenchUnderMPIRun(t *testing.T) {
	for _, operation := range []string{"sendrecv", "allreduce", "alltoall", "put", "barrier"} {
		p := mpirun(t, "bench "+operation+" -b 8 -e 1M -f 64 -n 2 -w 1").Exits(0).Says(operation+", 3 ranks", "rank 2:")
		if strings.Count(p.Out.String(), "# Keel") != 1 {
			t.Errorf("want one report from %s", p)
		}
	}
}

func TestDoctorUnderMPIRun(t *testing.T) {
	mpirun(t, "doctor").Exits(0).Says("ok ok ok")
	mpirun(t, "doctor", "NCCL_KEEL_PEER_TIMEOUT=1").Exits(1).Says("every host:", "1 error,")
}
