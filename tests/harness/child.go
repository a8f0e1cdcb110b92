package harness

import (
	"errors"
	"fmt"
	"net/rpc"
	"os"
	"os/exec"
	"reflect"
	"slices"
	"sync"
	"syscall"
	"testing"

	"golang.org/x/sys/unix"
)

// childVariable tells the test binary to serve commands in place of running tests.
const childVariable = "KEEL_HARNESS_CHILD"

// The descriptors that a child inherits.
const (
	commandFD = 3 + iota
	logFD
)

// Main is the TestMain of every package that uses the harness.
func Main(m *testing.M) {
	if role := os.Getenv(childVariable); role != "" {
		if err := serve(role == "isolated"); err != nil {
			fmt.Fprintln(os.Stderr, "harness child:", err)
			os.Exit(1)
		}
		return
	}
	m.Run()
	for _, c := range idle {
		c.stop()
	}
}

// Envelope carries a command between processes. It is exported for net/rpc.
type Envelope struct {
	Command Command
	Error   string
}

type server struct{}

// Do implements [Process.Do] in a child.
func (server) Do(in, out *Envelope) error {
	if err := in.Command.Run(); err != nil {
		out.Error = err.Error()
	}
	out.Command = in.Command
	return nil
}

func serve(isolated bool) error {
	unix.CloseOnExec(commandFD)
	unix.CloseOnExec(logFD)
	logTo(logFD)
	if isolated {
		if err := raiseLoopback(); err != nil {
			return fmt.Errorf("bring up lo: %w", err)
		}
	}
	s := rpc.NewServer()
	if err := s.RegisterName("child", server{}); err != nil {
		return err
	}
	s.ServeConn(orphanGuard{os.NewFile(commandFD, "commands")})
	return nil
}

// orphanGuard ends a child whose parent has died, even if one of its calls never returns.
type orphanGuard struct{ *os.File }

func (g orphanGuard) Read(p []byte) (int, error) {
	n, err := g.File.Read(p)
	if err != nil {
		os.Exit(0)
	}
	return n, nil
}

func raiseLoopback() error {
	fd, err := unix.Socket(unix.AF_INET, unix.SOCK_DGRAM|unix.SOCK_CLOEXEC, 0)
	if err != nil {
		return err
	}
	defer unix.Close(fd)
	request, err := unix.NewIfreq("lo")
	if err != nil {
		return err
	}
	request.SetUint16(unix.IFF_UP)
	return unix.IoctlIfreq(fd, unix.SIOCSIFFLAGS, request)
}

// Options say how a child differs from the other processes of its world.
type Options struct {
	// Rig replaces the world's.
	Rig *Rig
	// Env holds further NAME=value settings.
	Env []string
	// Isolated gives the child a network namespace with only lo, and a user namespace
	// too where that takes the place of root.
	Isolated bool
	// Wrapper is a command, such as nsenter or prlimit, that executes the child.
	Wrapper []string
}

type child struct {
	cmd    *exec.Cmd
	client *rpc.Client
	log    *logFile
}

// idle holds children that passed their audit, since starting one is slow under emulation.
// Only the goroutine of the running test touches it.
var idle []*child

// ownSockets holds the names in /proc/self/fd of the sockets that lead to children.
var ownSockets sync.Map

func startChild(opts Options, env []string) (*child, error) {
	self, err := os.Executable()
	if err != nil {
		return nil, err
	}
	pair, err := unix.Socketpair(unix.AF_UNIX, unix.SOCK_STREAM|unix.SOCK_CLOEXEC, 0)
	if err != nil {
		return nil, err
	}
	// Only a descriptor that does not block can be closed under its reader.
	pollErr := unix.SetNonblock(pair[0], true)
	near, far := os.NewFile(uintptr(pair[0]), "child"), os.NewFile(uintptr(pair[1]), "parent")
	defer far.Close()
	ownSockets.Store(describeFD(fmt.Sprint(pair[0])), true)
	log, err := newLogFile()
	if err := errors.Join(pollErr, err); err != nil {
		near.Close()
		return nil, err
	}

	argv := append(slices.Clone(opts.Wrapper), self)
	cmd := exec.Command(argv[0], argv[1:]...)
	cmd.Stdout, cmd.Stderr, cmd.ExtraFiles = os.Stderr, os.Stderr, []*os.File{far, log.File}
	// The kernel hangs up on a stopped process group that loses its parent.
	cmd.SysProcAttr = &syscall.SysProcAttr{Setpgid: true}
	role := "plain"
	if opts.Isolated {
		role = "isolated"
		isolate(cmd.SysProcAttr)
	}
	cmd.Env = slices.Concat(os.Environ(), env, []string{childVariable + "=" + role, "GORACE=halt_on_error=1"})
	if err := cmd.Start(); err != nil {
		near.Close()
		log.Close()
		return nil, fmt.Errorf("start a child: %w", err)
	}
	return &child{cmd, rpc.NewClient(near), log}, nil
}

func isolate(attr *syscall.SysProcAttr) {
	attr.Cloneflags = unix.CLONE_NEWNET
	if os.Geteuid() != 0 {
		attr.Cloneflags |= unix.CLONE_NEWUSER
		attr.UidMappings = []syscall.SysProcIDMap{{HostID: os.Geteuid(), Size: 1}}
		attr.GidMappings = []syscall.SysProcIDMap{{HostID: os.Getegid(), Size: 1}}
	}
}

func (c *child) do(command Command) error {
	var reply Envelope
	if err := c.client.Call("child.Do", &Envelope{Command: command}, &reply); err != nil {
		return fmt.Errorf("%w: %w", ErrGone, err)
	}
	reflect.ValueOf(command).Elem().Set(reflect.ValueOf(reply.Command).Elem())
	if reply.Error != "" {
		return errors.New(reply.Error)
	}
	return nil
}

// kill ends the process and keeps its log. Its errors only say that the child had ended.
func (c *child) kill() {
	_ = c.cmd.Process.Kill()
	_ = c.cmd.Wait()
	c.client.Close()
}

func (c *child) stop() {
	c.kill()
	c.log.Close()
}
