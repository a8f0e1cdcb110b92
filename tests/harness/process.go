package harness

import (
	"bytes"
	"encoding/gob"
	"errors"
	"fmt"
	"io"
	"math"
	"os"
	"os/exec"
	"sync"

	"go.uber.org/atomic"
	"golang.org/x/sys/unix"
)

// Command is work for a [Process]. Its exported fields carry its arguments there and its
// results back, so it is a pointer to a struct, made known with [gob.Register].
type Command interface{ Run() error }

func init() {
	for _, c := range []Command{
		&invoke{}, &readString{}, &execute{}, &begin{}, &setEnv{}, &audit{}, &held{}, &veto{}, &vetoed{},
		&allocate{}, &release{}, &revoke{}, &fill{}, &check{}, &read{}, &write{}, &exportDMABuf{}, &closeFile{},
	} {
		gob.Register(c)
	}
}

// Process is where ranks live: this process, or a child that runs the same binary.
// Its methods may be called from several goroutines.
type Process struct {
	world *World
	rig   Rig
	// reusable says that the child differs in nothing but what begin sets.
	reusable bool
	child    *child // nil for this process
	log      *logFile
	dead     atomic.Bool
}

// Do runs c in the process.
func (p *Process) Do(c Command) error {
	switch {
	case p.dead.Load():
		return ErrGone
	case p.child == nil:
		return c.Run()
	default:
		return p.child.do(c)
	}
}

// tidy runs a command whose failure concerns the test as a whole and not its caller.
func (p *Process) tidy(c Command) {
	if err := p.Do(c); err != nil && !p.dead.Load() {
		p.world.T.Error(err)
	}
}

// ErrGone is the error of every call into a process that has ended.
var ErrGone = errors.New("the process is gone")

// PID returns the id of a child.
func (p *Process) PID() int { return p.child.cmd.Process.Pid }

// Kill ends a child with SIGKILL, and returns once the kernel has closed its descriptors.
func (p *Process) Kill() {
	if !p.dead.Swap(true) {
		p.child.kill()
	}
}

// Pause stops a child, and returns once it has stopped. Calls into it block until Resume.
func (p *Process) Pause() {
	p.world.T.Helper()
	p.world.Must(p.child.cmd.Process.Signal(unix.SIGSTOP))
	p.world.Must(unix.Waitid(unix.P_PID, p.PID(), new(unix.Siginfo), unix.WSTOPPED, nil))
}

// Resume lets a paused child run again.
func (p *Process) Resume() {
	if p.child != nil && !p.dead.Load() {
		_ = p.child.cmd.Process.Signal(unix.SIGCONT) // a child that has ended fails its next call
	}
}

// StringAt returns the C string at an address in the process. NULL gives "".
func (p *Process) StringAt(address uint64) (string, error) {
	r := readString{Address: address}
	err := p.Do(&r)
	return r.Text, err
}

// Exec runs a program, such as ip, in the namespaces of the process.
func (p *Process) Exec(argv ...string) (output string, err error) {
	e := execute{Argv: argv}
	err = p.Do(&e)
	return e.Output, err
}

type execute struct {
	Argv   []string
	Output string
}

func (e *execute) Run() error {
	output, err := exec.Command(e.Argv[0], e.Argv[1:]...).CombinedOutput()
	if e.Output = string(output); err != nil {
		return fmt.Errorf("%q: %w: %s", e.Argv, err, output)
	}
	return nil
}

// Line is one call of NCCL's logger.
type Line struct {
	Warning bool
	Text    string
}

// Log returns what the process has logged during this test. It outlives a killed process.
func (p *Process) Log() []Line { return p.log.lines() }

// ClearLog forgets what has been logged, read or not. Nothing may be logging meanwhile.
func (p *Process) ClearLog() {
	p.world.T.Helper()
	p.world.Must(p.log.clear())
}

// Warnings returns the WARN lines that no earlier call returned. One that a test leaves
// unread fails it, unless it calls [World.AllowWarnings].
func (p *Process) Warnings() (texts []string) {
	lines := p.Log()
	for _, line := range lines[p.log.claimed.Swap(int64(len(lines))):] {
		if line.Warning {
			texts = append(texts, line.Text)
		}
	}
	return texts
}

// harnessFile is in the name of every file that the harness keeps open.
const harnessFile = "keel-harness"

// logFile is written by harness_logger.
type logFile struct {
	*os.File
	claimed atomic.Int64
}

func newLogFile() (*logFile, error) {
	fd, err := unix.MemfdCreate(harnessFile, unix.MFD_CLOEXEC)
	if err != nil {
		return nil, fmt.Errorf("create a log: %w", err)
	}
	_, err = unix.FcntlInt(uintptr(fd), unix.F_SETFL, unix.O_APPEND)
	return &logFile{File: os.NewFile(uintptr(fd), harnessFile)}, err
}

var ownLog = sync.OnceValues(func() (*logFile, error) {
	log, err := newLogFile()
	if err == nil {
		logTo(log.Fd())
	}
	return log, err
})

func (l *logFile) clear() error {
	l.claimed.Store(0)
	return l.Truncate(0)
}

func (l *logFile) lines() (lines []Line) {
	const warn = '2'
	data, err := io.ReadAll(io.NewSectionReader(l, 0, math.MaxInt64))
	if err != nil {
		return []Line{{true, "the log is unreadable: " + err.Error()}}
	}
	for {
		record, rest, complete := bytes.Cut(data, []byte{0})
		if !complete {
			return lines
		}
		lines, data = append(lines, Line{record[0] == warn, string(record[1:])}), rest
	}
}
