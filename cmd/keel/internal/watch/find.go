package watch

import (
	"context"
	"errors"
	"fmt"
	"net"
	"os"
	"slices"
	"strings"

	"github.com/prometheus/procfs"
	"golang.org/x/sys/unix"

	"keel/internal/identity"
	"keel/internal/launcher"
	"keel/internal/stat"
)

// ownNamespace stands for the network namespace of this command. Any other is named by a process in it.
const ownNamespace = 0

// find lists the sockets of the instances that are wanted.
func (c *Command) find(proc procfs.FS) ([]*instance, error) {
	named := ownPIDs(proc, c.PID)
	ownNamed := slices.ContainsFunc(c.PID, isOwn)
	var all []*instance
	// A connection that waits to be accepted is listed under its listener's name.
	seen := map[stat.Socket]bool{}
	for _, namespace := range c.namespaces(proc) {
		table, err := socketsIn(proc, namespace)
		if err != nil && namespace == ownNamespace {
			return nil, err
		} else if err != nil {
			continue // the process has just ended
		}
		for _, row := range table.Rows {
			name, abstract := strings.CutPrefix(row.Path, "@")
			s, ok := stat.ParseSocket(name)
			if !abstract || !ok || seen[s] || len(c.PID) > 0 && !slices.Contains(named, s.PID) {
				continue
			}
			// In a user namespace, this user's process goes by another user's number.
			if !stat.MayRead(os.Geteuid(), s.UID) && !ownNamed && !isOwn(s.PID) {
				continue
			}
			seen[s] = true
			all = append(all, &instance{socket: s, namespace: namespace, pid: s.PID, rank: identity.NoRank})
		}
	}
	return all, nil
}

func socketsIn(proc procfs.FS, namespace int) (_ *procfs.NetUNIX, err error) {
	if namespace != ownNamespace {
		if proc, err = procfs.NewFS(fmt.Sprint(procfs.DefaultMountPoint, "/", namespace)); err != nil {
			return nil, err
		}
	}
	return proc.NetUNIX()
}

// namespaces returns each network namespace to look in, once.
func (c *Command) namespaces(proc procfs.FS) []int {
	pids := slices.Clone(c.PID)
	if c.AllNamespaces && len(pids) == 0 {
		processes, _ := proc.AllProcs() // if /proc cannot be listed, the table of sockets will say so
		for _, p := range processes {
			pids = append(pids, p.PID)
		}
	}
	namespaces := []int{ownNamespace}
	own, _ := os.Readlink("/proc/self/ns/net")
	seen := map[string]bool{own: true}
	for _, pid := range pids {
		if name, err := os.Readlink(fmt.Sprintf("/proc/%d/ns/net", pid)); err == nil && !seen[name] {
			seen[name] = true
			namespaces = append(namespaces, pid)
		}
	}
	return namespaces
}

// dial connects as a user. It also learns the name of the instance's host, which a process that is stopped cannot tell.
func (in *instance) dial(ctx context.Context, user int) (conn net.Conn, err error) {
	connect := func() {
		in.host, _ = os.Hostname() // it is only a label
		conn, err = new(net.Dialer).DialContext(ctx, "unix", "@"+in.socket.String())
	}
	if in.namespace == ownNamespace && user == os.Geteuid() {
		connect()
		return conn, err
	}
	onDisposableThread(func() {
		err = in.moveIn(user)
		if err == nil {
			connect()
		}
	})
	return conn, err
}

// moveIn gives the calling thread the instance's network and host name, and a user.
func (in *instance) moveIn(user int) error {
	if in.namespace != ownNamespace {
		if err := enter(in.namespace, "net"); err != nil {
			return err
		}
		_ = enter(in.namespace, "uts")
	}
	// Unlike the library's function, the raw call changes this thread alone.
	const unchanged = ^uintptr(0)
	if _, _, errno := unix.RawSyscall(unix.SYS_SETRESUID, unchanged, uintptr(user), unchanged); errno != 0 {
		return fmt.Errorf("pid %d cannot be read as user %d (%w); %w", in.pid, user, errno, errNoEntry)
	}
	return nil
}

// isOwn reports whether a process is this user's.
func isOwn(pid int) bool {
	var info unix.Stat_t
	return unix.Stat(fmt.Sprint("/proc/", pid), &info) == nil && int(info.Uid) == os.Geteuid()
}

// isKnownAs reports whether one of this host's users has a number in a process's user namespace.
func isKnownAs(pid, user, number int) bool {
	table, _ := os.ReadFile(fmt.Sprintf("/proc/%d/uid_map", pid)) // a process that is out of sight has no entries
	for line := range strings.Lines(string(table)) {
		var inside, outside, count int
		if _, err := fmt.Sscan(line, &inside, &outside, &count); err == nil && user >= outside && user-outside < count {
			return inside+user-outside == number
		}
	}
	return false
}

// errNoEntry marks a process that may well be sound.
var errNoEntry = errors.New("run keel stat as root, or in the job's container")

// enter moves the calling thread to one of a process's namespaces.
func enter(pid int, kind string) error {
	namespace, err := os.Open(fmt.Sprintf("/proc/%d/ns/%s", pid, kind))
	if err == nil {
		defer namespace.Close()
		err = unix.Setns(int(namespace.Fd()), 0)
	}
	if errors.Is(err, os.ErrPermission) {
		return fmt.Errorf("the network namespace of pid %d cannot be entered (%w); %w", pid, err, errNoEntry)
	}
	return err
}

// ownPIDs adds to pids what those processes call themselves in their containers, and so in their sockets' names.
func ownPIDs(proc procfs.FS, pids []int) []int {
	all := slices.Clone(pids)
	for _, pid := range pids {
		if p, err := proc.Proc(pid); err == nil {
			if status, err := p.NewStatus(); err == nil && len(status.NSpids) > 0 {
				all = append(all, int(status.NSpids[len(status.NSpids)-1]))
			}
		}
	}
	return all
}

func rankOf(proc procfs.FS, pid int) int {
	var environ []string
	if p, err := proc.Proc(pid); err == nil {
		environ, _ = p.Environ() // the rank is only a label
	}
	return launcher.RankIn(environ)
}
