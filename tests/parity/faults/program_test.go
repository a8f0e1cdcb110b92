//go:build parity

package faults

import (
	"context"
	"errors"
	"fmt"
	"os"
	"os/exec"
	"strings"
	"sync"

	"keel/tests/host"
	"keel/tests/nogpu"
)

// The largest message of one of keel-host's rounds, in bytes.
const (
	lightMessage = 8 << 10
	heavyMessage = 256 << 10
)

// program is what calls the transport: keel-host, or real NCCL.
type program struct {
	commands []*exec.Cmd // by host
	// finish tidies up once the processes have ended. It fails if a job that survived was not what it should be.
	finish func(outcome) error
}

func (r *run) program() (program, error) {
	if r.realNCCL {
		return r.ncclProgram()
	}
	return r.hostProgram()
}

func (r *run) environment() []string {
	env := []string{
		"NCCL_SOCKET_IFNAME=eth",
		fmt.Sprint("NCCL_KEEL_PEER_TIMEOUT=", peerTimeout.Seconds()),
		fmt.Sprint("NCCL_KEEL_RECOVERY_TIMEOUT=", peerTimeout.Seconds()),
		fmt.Sprint("NCCL_KEEL_SETUP_TIMEOUT=", r.setupTimeout().Seconds()),
		"NCCL_KEEL_FAILBACK_DELAY=1",
	}
	if r.under(littleMemory) {
		// As is usual under ulimit -v. Otherwise glibc takes 64 MiB of addresses for each thread, while they last.
		env = append(env, "MALLOC_ARENA_MAX=2")
	}
	if *debugLog {
		env = append(env, "NCCL_DEBUG=INFO")
	}
	return append(env, r.settings...)
}

var simulatedNIC = sync.OnceValues(host.SimulatedNIC)

func (r *run) hostProgram() (program, error) {
	library := "Socket"
	env := append(r.environment(), host.OverTCP)
	if r.wire == nic {
		verbs, err := simulatedNIC()
		if err != nil {
			return program{}, err
		}
		library = "IB"
		env = append(r.environment(), host.OverVerbs, verbs)
	}
	if r.transport == keel {
		library = *plugin
	}
	size := lightMessage
	if r.heavy {
		size = heavyMessage
	}
	p := program{finish: func(outcome) error { return nil }}
	for index := range r.hosts() {
		cmd := host.Command(context.Background(), env, build.Program(), "driven", "lib="+library,
			fmt.Sprint("ranks=", r.ranks), fmt.Sprint("first=", index), fmt.Sprint("threads=", r.ranks/r.hosts()),
			fmt.Sprint("links=", r.links), fmt.Sprint("size=", size))
		if r.job.oneSided {
			cmd.Args = append(cmd.Args, "onesided=1")
		}
		p.commands = append(p.commands, cmd)
	}
	return p, nil
}

var ncclRig = sync.OnceValues(func() (*nogpu.Rig, error) { return nogpu.Open(build, os.Getenv("NCCL_LIB")) })

func (r *run) ncclProgram() (program, error) {
	rig, err := ncclRig()
	if err != nil {
		return program{}, err
	}
	job := nogpu.Job{
		Scenario: "driven ops=allreduce,alltoall sizes=1001,30001",
		Ranks:    r.ranks,
		Wire:     map[wire]nogpu.Wire{tcp: nogpu.TCP, nic: nogpu.Peermem}[r.wire],
		BuiltIn:  r.transport == builtIn,
		Env:      r.environment(),
	}
	if job.Dir, err = os.MkdirTemp("", "keel-parity-"); err != nil {
		return program{}, err
	}
	commands, err := rig.Commands(context.Background(), job)
	// Each process has a user of its own.
	if err := errors.Join(err, os.Chmod(job.Dir, 0o777)); err != nil {
		return program{}, errors.Join(err, os.RemoveAll(job.Dir))
	}
	// Only the process of the simulated NIC prints anything that counts.
	var stdout strings.Builder
	commands[0].Stdout = &stdout
	return program{commands, func(o outcome) error {
		result, err := job.Review(len(commands), stdout.String(), "")
		for _, line := range result.Lines(" WARN ") {
			r.log.printf("earlier: %s", line)
		}
		if o != survived {
			err = nil
		}
		return errors.Join(err, os.RemoveAll(job.Dir))
	}}, nil
}
