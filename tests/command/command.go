// Package command runs the built keel command, for the tests here and below.
package command

import (
	"bytes"
	"context"
	"encoding/json"
	"fmt"
	"math/rand/v2"
	"net"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"strings"
	"sync"
	"syscall"
	"testing"
	"time"

	"keel/tests/tree"
)

const (
	// Release is the version that the programs are built with.
	Release = "test-release-1"
	// limit only tells a hang from a slow machine.
	limit = 2 * time.Minute
)

// Root returns the top of the repository.
func Root() string { return tree.Root() }

func built(target, file string) func(*testing.T) string {
	const out = "build/out/command"
	once := sync.OnceValues(func() ([]byte, error) {
		tree.Watch()
		cmd := exec.Command("make", "-C", Root(), target, "OUT="+out, "VERSION="+Release)
		cmd.Env = append(os.Environ(), "MAKEFLAGS=")
		return cmd.CombinedOutput()
	})
	return func(t *testing.T) string {
		t.Helper()
		if output, err := once(); err != nil {
			t.Fatalf("make %s: %v\n%s", target, err, output)
		}
		return filepath.Join(Root(), out, file)
	}
}

// Keel and Plugin build their file, once, and return its path.
var Keel, Plugin = built("command", "bin/keel"), built("lib", "lib/libnccl-net-keel.so")

// Stream is what a process has written so far.
type Stream struct {
	mu   sync.Mutex
	text bytes.Buffer
}

func (s *Stream) Write(b []byte) (int, error) {
	s.mu.Lock()
	defer s.mu.Unlock()
	return s.text.Write(b)
}

func (s *Stream) String() string {
	s.mu.Lock()
	defer s.mu.Unlock()
	return s.text.String()
}

// Process is a program that ends with its test at the latest.
type Process struct {
	*exec.Cmd
	Out, Err Stream

	t    *testing.T
	wait func() error
}

// Program prepares argv to use TCP on loopback, and to see no settings but env.
func Program(t *testing.T, env []string, argv ...string) *Process {
	ctx, cancel := context.WithTimeout(t.Context(), limit)
	t.Cleanup(cancel)
	p := &Process{Cmd: exec.CommandContext(ctx, argv[0], argv[1:]...), t: t}
	p.Env = slices.Concat([]string{"PATH=" + os.Getenv("PATH"), "NCCL_SOCKET_IFNAME=lo", "NCCL_KEEL_TRANSPORT=tcp"}, env)
	p.Stdout, p.Stderr, p.WaitDelay = &p.Out, &p.Err, 5*time.Second
	p.SysProcAttr = &syscall.SysProcAttr{Setpgid: true}
	p.Cancel = func() error { return syscall.Kill(-p.Process.Pid, syscall.SIGKILL) }
	return p
}

// New prepares keel with the words of line.
func New(t *testing.T, line string, env ...string) *Process {
	t.Helper()
	return Program(t, env, slices.Concat([]string{Keel(t)}, strings.Fields(line))...)
}

// Start starts the process unless it has been started.
func (p *Process) Start() *Process {
	p.t.Helper()
	if p.wait == nil {
		if err := p.Cmd.Start(); err != nil {
			p.t.Fatal(err)
		}
		p.wait = sync.OnceValue(p.Wait)
		p.t.Cleanup(func() { _ = p.wait() })
	}
	return p
}

// Exits runs the process to its end, which must be with this status.
func (p *Process) Exits(status int) *Process {
	p.t.Helper()
	if err := p.Start().wait(); p.ProcessState.ExitCode() != status {
		p.t.Fatalf("want status %d, got %v from %s", status, err, p)
	}
	return p
}

// Says checks for texts in either stream, taking any run of white space for one space.
func (p *Process) Says(texts ...string) *Process {
	p.t.Helper()
	all := strings.Join(strings.Fields(p.Out.String()+p.Err.String()), " ")
	for _, text := range texts {
		if !strings.Contains(all, text) {
			p.t.Fatalf("no %q from %s", text, p)
		}
	}
	return p
}

// Await waits until the running process has written text.
func (p *Process) Await(text string) *Process {
	p.t.Helper()
	p.Start()
	Eventually(p.t, p, func() bool { return strings.Contains(p.Out.String()+p.Err.String(), text) })
	return p
}

// Signal sends s to the running process.
func (p *Process) Signal(s syscall.Signal) *Process {
	p.t.Helper()
	if err := p.Process.Signal(s); err != nil {
		p.t.Fatal(err)
	}
	return p
}

// Decode reads the standard output as one JSON value.
func (p *Process) Decode(into any) {
	p.t.Helper()
	if err := json.Unmarshal([]byte(p.Out.String()), into); err != nil {
		p.t.Fatalf("%v in the output of %s", err, p)
	}
}

// Finding is a line with which keel stat ends.
type Finding struct {
	Kind, Host, Text string
	Rank, PID        int
}

// Findings reads those in the output of keel stat --json.
func (p *Process) Findings() []Finding {
	p.t.Helper()
	var view struct{ Attention []Finding }
	p.Decode(&view)
	return view.Attention
}

// FirstCause is what keel report ends with.
type FirstCause struct {
	Kind    string
	Dumped  bool
	Process struct {
		Host      string
		Rank, PID int
	}
}

// Report runs keel report on a directory.
func Report(t *testing.T, dir string) (FirstCause, *Process) {
	t.Helper()
	var report struct {
		FirstCause FirstCause `json:"first_cause"`
	}
	Program(t, nil, Keel(t), "report", "--json", dir).Exits(0).Decode(&report)
	return report.FirstCause, Program(t, nil, Keel(t), "report", dir).Exits(0)
}

func (p *Process) String() string { return fmt.Sprintf("%q:\n%s%s", p.Args, &p.Out, &p.Err) }

// Eventually waits for done, and shows state if that takes too long.
func Eventually(t *testing.T, state fmt.Stringer, done func() bool) {
	t.Helper()
	for start := time.Now(); !done(); time.Sleep(50 * time.Millisecond) {
		if time.Since(start) > limit/2 {
			t.Fatalf("gave up waiting, with %s", state)
		}
	}
}

// FreePort returns a port of loopback that nothing listens on. It lies below those that
// the kernel hands out, one of which any dial could take before the caller has used it.
func FreePort(t *testing.T) (port int) {
	t.Helper()
	var err error
	for range 100 {
		port = 10000 + rand.IntN(10000)
		var l net.Listener
		if l, err = net.Listen("tcp", fmt.Sprint("127.0.0.1:", port)); err == nil {
			_ = l.Close()
			return port
		}
	}
	t.Fatal(err)
	return 0
}

// Ranks prepares n processes of one job on loopback.
func Ranks(t *testing.T, n int, line string, env ...string) (ranks []*Process) {
	t.Helper()
	job := append(slices.Clone(env), fmt.Sprint("WORLD_SIZE=", n), fmt.Sprint("KEEL_RENDEZVOUS=127.0.0.1:", FreePort(t)))
	for rank := range n {
		ranks = append(ranks, New(t, line, append(job, fmt.Sprint("RANK=", rank))...))
	}
	return ranks
}

// AllExit runs the ranks together, checks their status, and returns the first.
func AllExit(status int, ranks ...*Process) *Process {
	ranks[0].t.Helper()
	for _, p := range ranks {
		p.Start()
	}
	for _, p := range ranks {
		p.Exits(status)
	}
	return ranks[0]
}

// Endless is a job that goes on until it is stopped. It has begun once it has printed [Begun].
const Endless, Begun = "bench sendrecv -b 64K -e 64K -n 1000000000", "(elements)"

// PIDs returns the option that confines keel stat to some running processes.
func PIDs(ranks ...*Process) (option string) {
	for _, p := range ranks {
		option += fmt.Sprint(" -p ", p.Process.Pid)
	}
	return option
}

// Copy returns a changed copy of a program, which any user may run.
func Copy(t *testing.T, path string, change func([]byte) []byte) string {
	t.Helper()
	dir, err := os.MkdirTemp("", "keel-command-")
	if err != nil {
		t.Fatal(err)
	}
	t.Cleanup(func() { _ = os.RemoveAll(dir) })
	content, err := os.ReadFile(path)
	path = filepath.Join(dir, filepath.Base(path))
	if err == nil {
		// A child forked meanwhile would hold the file open, and make it busy.
		syscall.ForkLock.RLock()
		err = os.WriteFile(path, change(content), 0o755)
		syscall.ForkLock.RUnlock()
	}
	if err != nil || os.Chmod(dir, 0o755) != nil {
		t.Fatalf("copying to %s: %v", path, err)
	}
	return path
}
