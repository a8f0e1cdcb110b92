//go:build parity

package faults

import (
	"errors"
	"fmt"
	"io"
	"os"
	"os/exec"
	"sync"
	"sync/atomic"
	"syscall"

	"github.com/prometheus/procfs"
	"golang.org/x/sys/unix"
)

// process runs one rank or several. It is reaped only when its run is over, so its id stays its own.
type process struct {
	cmd   *exec.Cmd
	input io.Writer

	mu    sync.Mutex
	stops int // faults that keep it stopped
}

var usersTaken atomic.Uint32

// unprivileged returns a user that nothing else runs as. The limit on threads counts by user, and spares root.
func unprivileged() *syscall.Credential {
	id := 1<<30 | uint32(os.Getpid())%(1<<14)<<16 | usersTaken.Add(1)%(1<<16)
	return &syscall.Credential{Uid: id, Gid: id}
}

func startProcess(host namespace, cmd *exec.Cmd) (*process, error) {
	cmd.SysProcAttr = &syscall.SysProcAttr{
		Credential:  unprivileged(),
		AmbientCaps: []uintptr{unix.CAP_DAC_READ_SEARCH}, // for the libraries in root's cache
		Pdeathsig:   unix.SIGKILL,
	}
	input, err := cmd.StdinPipe()
	if err != nil {
		return nil, err
	}
	return &process{cmd: cmd, input: input}, host.do(cmd.Start)
}

// tell writes a line to the process's standard input.
func (p *process) tell(line string) error {
	_, err := fmt.Fprintln(p.input, line)
	return err
}

// await waits for a change of state, leaves it to be seen again, and reports whether the process has stopped.
func (p *process) await(states int) (stopped bool) {
	const stoppedCode = 5 // CLD_STOPPED
	var info unix.Siginfo
	for unix.Waitid(unix.P_PID, p.cmd.Process.Pid, &info, states|unix.WNOWAIT, nil) == unix.EINTR {
	}
	return info.Code == stoppedCode
}

// stop returns once the process has stopped or ended.
func (p *process) stop() healer {
	p.mu.Lock()
	defer p.mu.Unlock()
	p.stops++
	_ = p.cmd.Process.Signal(unix.SIGSTOP)
	stopped := p.await(unix.WSTOPPED | unix.WEXITED)
	return func() bool {
		p.mu.Lock()
		defer p.mu.Unlock()
		p.stops--
		if p.stops == 0 {
			_ = p.cmd.Process.Signal(unix.SIGCONT)
		}
		return stopped
	}
}

// setLimit sets a soft limit, named as prlimit names it. It acts as the process's own user, which takes no privilege.
func (p *process) setLimit(resource string, soft uint64) error {
	cmd := exec.Command("prlimit", fmt.Sprint("--pid=", p.cmd.Process.Pid), fmt.Sprintf("--%s=%d:", resource, soft))
	cmd.SysProcAttr = &syscall.SysProcAttr{Credential: p.cmd.SysProcAttr.Credential}
	if output, err := cmd.CombinedOutput(); err != nil {
		return fmt.Errorf("%s: %w: %s", cmd, err, output)
	}
	return nil
}

// usage returns the process's soft limits, and its size.
func (p *process) usage() (procfs.ProcLimits, procfs.ProcStatus, error) {
	proc, err := procfs.NewProc(p.cmd.Process.Pid)
	if err != nil {
		return procfs.ProcLimits{}, procfs.ProcStatus{}, err
	}
	limits, limitsErr := proc.Limits()
	status, statusErr := proc.NewStatus()
	return limits, status, errors.Join(limitsErr, statusErr)
}

// Exit statuses of keel-host. Go's runtime aborts with 2.
const (
	exitFailure   = 1
	exitWrongData = 3
)

// reap kills the process unless it has ended, and tells what its own ending shows.
func (p *process) reap() outcome {
	_ = p.cmd.Process.Kill()
	_ = p.cmd.Wait() // the status is read below
	status := p.cmd.ProcessState.Sys().(syscall.WaitStatus)
	switch {
	case status.Signal() == unix.SIGKILL, status.ExitStatus() == 0:
		return survived
	case status.ExitStatus() == exitFailure:
		return failed
	case status.ExitStatus() == exitWrongData:
		return corrupted
	default:
		return crashed
	}
}
