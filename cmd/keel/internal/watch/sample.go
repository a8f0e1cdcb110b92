package watch

import (
	"cmp"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"net"
	"os"
	"slices"
	"strings"
	"sync"
	"time"

	"github.com/prometheus/procfs"
	"golang.org/x/sys/unix"

	"keel/gin"
	"keel/internal/clock"
	"keel/internal/stat"
)

const maxReport = 256 << 20

// instance is one answer, or the lack of one.
type instance struct {
	socket stat.Socket
	at     time.Time
	// pid is the process's id as seen from here, or its own if it cannot be seen.
	pid int
	// rank is the one that the process's launcher gave it, or -1.
	rank   int
	report stat.Report
	err    error
}

// sample reads every instance at once, so that a stopped process delays no other.
func (c *Command) sample(ctx context.Context) ([]*instance, error) {
	proc, err := procfs.NewDefaultFS()
	if err != nil {
		return nil, err
	}
	table, err := proc.NetUNIX()
	if err != nil {
		return nil, err
	}
	named := ownPIDs(proc, c.PID)
	var all []*instance
	var readers sync.WaitGroup
	// A connection that waits to be accepted is listed under its listener's name.
	seen := map[stat.Socket]bool{}
	for _, row := range table.Rows {
		name, abstract := strings.CutPrefix(row.Path, "@")
		s, ok := stat.ParseSocket(name)
		if !abstract || !ok || seen[s] || !stat.MayRead(os.Geteuid(), s.UID) || len(c.PID) > 0 && !slices.Contains(named, s.PID) {
			continue
		}
		in := &instance{socket: s, pid: s.PID, rank: -1}
		seen[s], all = true, append(all, in)
		readers.Go(func() { in.err = in.read(ctx, proc, c.Timeout) })
	}
	readers.Wait()
	all = slices.DeleteFunc(all, func(in *instance) bool {
		return errors.Is(in.err, unix.ECONNREFUSED) || errors.Is(in.err, unix.ECONNRESET) || len(c.PID) > 0 && !slices.Contains(c.PID, in.pid)
	})
	slices.SortFunc(all, func(a, b *instance) int {
		return cmp.Or(cmp.Compare(a.rank, b.rank), cmp.Compare(a.pid, b.pid), cmp.Compare(a.socket.Nonce, b.socket.Nonce))
	})
	return all, ctx.Err()
}

func (in *instance) read(ctx context.Context, proc procfs.FS, timeout time.Duration) error {
	c, err := new(net.Dialer).DialContext(ctx, "unix", "@"+in.socket.String())
	if err != nil {
		return err
	}
	defer c.Close()
	// Abstract sockets have no permissions: anyone may take any name.
	owner, err := credentials(c.(*net.UnixConn))
	if err != nil {
		return err
	}
	if int(owner.Uid) != in.socket.UID {
		return fmt.Errorf("its socket is named for user %d but belongs to user %d, and was not read", in.socket.UID, owner.Uid)
	}
	in.pid, in.rank = cmp.Or(int(owner.Pid), in.pid), rankOf(proc, int(owner.Pid))
	late := clock.AfterFunc(timeout, func() { _ = c.SetDeadline(time.Now()) })
	defer late.Stop()
	err = json.NewDecoder(io.LimitReader(c, maxReport)).Decode(&in.report)
	if in.at = time.Now(); errors.Is(err, os.ErrDeadlineExceeded) {
		return fmt.Errorf("no answer within %s: it is stopped, frozen or under a debugger", timeout)
	} else if err != nil {
		return fmt.Errorf("its answer cannot be read: %w", err)
	}
	return nil
}

func credentials(c *net.UnixConn) (owner *unix.Ucred, err error) {
	raw, err := c.SyscallConn()
	if err != nil {
		return nil, err
	}
	closed := raw.Control(func(fd uintptr) { owner, err = unix.GetsockoptUcred(int(fd), unix.SOL_SOCKET, unix.SO_PEERCRED) })
	return owner, cmp.Or(closed, err)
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
	return gin.RankIn(environ)
}
