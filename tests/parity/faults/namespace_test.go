//go:build parity

package faults

import (
	"errors"
	"fmt"
	"net"
	"net/netip"
	"os"
	"os/exec"
	"regexp"
	"runtime"
	"strconv"
	"strings"

	"golang.org/x/sys/unix"
)

const threadNamespace = "/proc/thread-self/ns/net"

// namespace is a network namespace without a name. It lasts while its file is open or a process is in it.
type namespace struct{ file *os.File }

// visit runs work on a thread that enter has moved to another namespace. Sockets and processes
// that work creates stay there.
func visit(enter, work func() error) error {
	runtime.LockOSThread()
	defer runtime.UnlockOSThread()
	home, err := os.Open(threadNamespace)
	if err != nil {
		return err
	}
	defer home.Close()
	if err := enter(); err != nil {
		return fmt.Errorf("entering a network namespace, which needs root: %w", err)
	}
	defer func() {
		if err := unix.Setns(int(home.Fd()), unix.CLONE_NEWNET); err != nil {
			panic(err)
		}
	}()
	return work()
}

func newNamespace() (ns namespace, err error) {
	err = visit(func() error { return unix.Unshare(unix.CLONE_NEWNET) }, func() error {
		ns.file, err = os.Open(threadNamespace)
		return err
	})
	return ns, err
}

func (ns namespace) do(work func() error) error {
	return visit(func() error { return unix.Setns(int(ns.file.Fd()), unix.CLONE_NEWNET) }, work)
}

// path is how another process names the namespace.
func (ns namespace) path() string { return fmt.Sprintf("/proc/%d/fd/%d", os.Getpid(), ns.file.Fd()) }

// command runs a program in the namespace and returns what it printed.
func (ns namespace) command(input string, argv ...string) (string, error) {
	var output strings.Builder
	cmd := exec.Command(argv[0], argv[1:]...)
	cmd.Stdin, cmd.Stdout, cmd.Stderr = strings.NewReader(input), &output, &output
	err := ns.do(cmd.Start)
	if err == nil {
		err = cmd.Wait()
	}
	if err != nil {
		return "", fmt.Errorf("%q: %w\n%s\n%s", argv, err, input, &output)
	}
	return output.String(), nil
}

// batch gives lines to ip or tc.
func (ns namespace) batch(program string, lines ...string) error {
	_, err := ns.command(strings.Join(lines, "\n"), program, "-batch", "-")
	return err
}

// sysctl takes settings such as "core/somaxconn=2".
func (ns namespace) sysctl(settings ...string) error {
	return ns.do(func() (err error) {
		for _, setting := range settings {
			name, value, _ := strings.Cut(setting, "=")
			err = errors.Join(err, os.WriteFile("/proc/sys/net/"+name, []byte(value+"\n"), 0))
		}
		return err
	})
}

// linksRunning reports whether the kernel has seen every link's carrier. Until then, transports pass a link over.
func (ns namespace) linksRunning() (running bool, err error) {
	err = ns.do(func() error {
		links, err := net.Interfaces()
		running = true
		for _, link := range links {
			running = running && (link.Flags&net.FlagUp == 0 || link.Flags&net.FlagRunning != 0)
		}
		return err
	})
	return running, err
}

// socket is one end of a TCP connection, or a listener.
type socket struct {
	local, remote netip.AddrPort
	bytes         int // carried in either direction
}

var byteCounts = regexp.MustCompile(`bytes_(?:acked|received):(\d+)`)

// sockets lists those in a state, as ss names it.
func (ns namespace) sockets(state string) ([]socket, error) {
	listing, err := ns.command("", "ss", "--tcp", "--numeric", "--info", "--oneline", "--no-header", "state", state)
	var found []socket
	for line := range strings.Lines(listing) {
		// A socket that is bound to an interface shows as 10.77.0.2%eth0:40000.
		fields := strings.Fields(boundInterface.ReplaceAllString(line, ":"))
		// Where an end is a wildcard, which does not parse, the zero value stands for it.
		local, _ := netip.ParseAddrPort(fields[2])
		remote, _ := netip.ParseAddrPort(fields[3])
		found = append(found, socket{local, remote, sum(byteCounts, line)})
	}
	return found, err
}

var boundInterface = regexp.MustCompile(`%\w+:`)

// sum adds up the numbers that a pattern's group finds.
func sum(pattern *regexp.Regexp, text string) (total int) {
	for _, match := range pattern.FindAllStringSubmatch(text, -1) {
		n, _ := strconv.Atoi(match[1]) // the group takes only digits
		total += n
	}
	return total
}
