package nogpu

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"strings"
	"sync"
	"syscall"

	"keel/tests/host"
	"keel/tests/simnic"
)

// Wire is what carries a job. On the simulated NIC ranks are threads of one process, and elsewhere processes.
type Wire string

// The wires.
const (
	TCP      Wire = "tcp"
	Peermem  Wire = "peermem" // the simulated NIC, which reaches GPU memory through nvidia_peermem
	DMABuf   Wire = "dmabuf"  // the same, through dma-buf
	SoftRoCE Wire = "rxe"     // inside tests/rxe/vm
)

func (w Wire) simulated() bool { return w == Peermem || w == DMABuf }

// Job is one run of nccl-job.
type Job struct {
	// Scenario is its name and its KEY=VALUE options, which job/main.cc lists.
	Scenario string
	Ranks    int
	Wire     Wire
	// BuiltIn runs NCCL's own transport in the place of Keel.
	BuiltIn bool
	// Env overrides the rig's settings.
	Env []string
	// Devices is the simulated hardware, by default two NICs.
	Devices []simnic.Device
	// LastRankDies expects the last process to end by SIGKILL.
	LastRankDies bool
	// Dir is an empty directory for the job's files, by default a temporary one. In
	// "collectives", rank N creates running.N there once it has finished a round.
	Dir string
	// Prepare, if set, may change a process's command before it starts.
	Prepare func(process int, cmd *exec.Cmd)
	// Started, if set, is told of each process.
	Started func(process int, p *os.Process)
}

// Result is what all processes printed, and what NCCL logged in each.
type Result struct {
	host.Result
	Logs []Log
}

// Run runs a job until it ends, one of its processes fails, or ctx is done. The run
// also fails unless NCCL's log shows the transport that was asked for.
func (r *Rig) Run(ctx context.Context, job Job) (Result, error) {
	if job.Dir == "" {
		dir, err := os.MkdirTemp("", "nogpu")
		if err != nil {
			return Result{}, err
		}
		defer os.RemoveAll(dir)
		job.Dir = dir
	}
	ctx, cancel := context.WithCancelCause(ctx)
	defer cancel(nil)
	commands, err := r.Commands(ctx, job)
	if err != nil {
		return Result{}, err
	}
	stdout := make([]strings.Builder, len(commands))
	stderr := make([]strings.Builder, len(commands))
	var running sync.WaitGroup
	for i, cmd := range commands {
		cmd.Stdout = &stdout[i]
		cmd.Stderr = &stderr[i]
		running.Go(func() {
			if err := job.runProcess(i, cmd); err != nil {
				cancel(fmt.Errorf("process %d: %w", i, err))
			}
		})
	}
	running.Wait()

	result, err := job.Review(len(commands), joined(stdout), joined(stderr))
	if err := cmp.Or(context.Cause(ctx), err); err != nil {
		return result, fmt.Errorf("%s: %w\n%s%s%s", job, err, result.Stdout, result.Stderr, strings.Join(result.Lines(" WARN "), "\n"))
	}
	return result, nil
}

// Review gathers the logs of a job's processes once they have ended, and fails unless those
// show the transport that was asked for.
func (j Job) Review(processes int, stdout, stderr string) (Result, error) {
	result := Result{Result: host.ResultOf(stdout, stderr)}
	for i := range processes {
		// A process that never reached NCCL has no log, and the check below says so.
		text, _ := os.ReadFile(j.logPath(i))
		result.Logs = append(result.Logs, Log(text))
	}
	return result, j.verify(result)
}

func (j Job) String() string {
	return fmt.Sprintf("%s with %d ranks on %s (%s) %s", j.Scenario, j.Ranks, j.network(), j.Wire, strings.Join(j.Env, " "))
}

func (j Job) logPath(process int) string { return filepath.Join(j.Dir, fmt.Sprint("log.", process)) }

func (j Job) runProcess(i int, cmd *exec.Cmd) error {
	if j.Prepare != nil {
		j.Prepare(i, cmd)
	}
	if err := cmd.Start(); err != nil {
		return err
	}
	if j.Started != nil {
		j.Started(i, cmd.Process)
	}
	err := cmd.Wait()
	if j.LastRankDies && i == j.Ranks-1 && cmd.ProcessState.Sys().(syscall.WaitStatus).Signal() == syscall.SIGKILL {
		return nil
	}
	return err
}

// Commands returns one for each process of a job that has a Dir. A caller that runs them
// itself passes what they print to [Job.Review].
func (r *Rig) Commands(ctx context.Context, job Job) ([]*exec.Cmd, error) {
	argv := slices.Concat([]string{r.program()}, strings.Fields(job.Scenario), []string{"meet=" + job.Dir, fmt.Sprint("ranks=", job.Ranks)})
	command := func(process int, env []string, option string) *exec.Cmd {
		logging := []string{"NCCL_DEBUG=INFO", "NCCL_DEBUG_SUBSYS=INIT,NET,REG", "NCCL_DEBUG_FILE=" + job.logPath(process)}
		return host.Command(ctx, slices.Concat(env, job.transportEnv(), logging, job.Env), append(slices.Clone(argv), option)...)
	}
	if job.Wire.simulated() {
		hardware := filepath.Join(job.Dir, "hardware")
		env, err := r.simulatedEnv(job, hardware)
		return []*exec.Cmd{command(0, env, "nic="+hardware)}, err
	}
	var commands []*exec.Cmd
	for rank := range job.Ranks {
		commands = append(commands, command(rank, r.Env(), fmt.Sprint("rank=", rank)))
	}
	return commands, nil
}

func (j Job) transportEnv() []string {
	env := []string{"NCCL_NET_PLUGIN=keel"}
	if j.BuiltIn {
		env = []string{"NCCL_NET_PLUGIN=none"}
	}
	if j.Wire == TCP {
		env = append(env, "NCCL_IB_DISABLE=1")
	}
	return env
}

// simulatedEnv saves the hardware for the job to load.
func (r *Rig) simulatedEnv(job Job, hardware string) ([]string, error) {
	config := simnic.Default()
	if job.Devices != nil {
		config.Devices = slices.Clone(job.Devices)
	}
	config.Sysfs = filepath.Join(job.Dir, "sys")
	config.Peermem = job.Wire == Peermem
	for i := range config.Devices {
		config.Devices[i].DMABuf = job.Wire == DMABuf
	}
	library, err := simnic.Build()
	env := append(r.Env(library), "SYSFS_PATH="+config.Sysfs, "NCCL_NET_GDR_LEVEL=SYS", "NCCL_GIN_TYPE=2")
	if job.Wire == DMABuf {
		env = append(env, "NOGPU_DMABUF=1")
	}
	return env, errors.Join(err, config.Save(hardware))
}

func joined(outputs []strings.Builder) (all string) {
	for i := range outputs {
		all += outputs[i].String()
	}
	return all
}
