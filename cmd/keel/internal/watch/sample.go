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
	"sync"
	"time"

	"github.com/prometheus/procfs"
	"golang.org/x/sys/unix"

	"keel/internal/clock"
	"keel/internal/stat"
)

const maxReport = 256 << 20

// errUnwanted is for a process in a container that only shares its number with a wanted one.
var errUnwanted = errors.New("it was not asked for")

// instance is one answer, or the lack of one.
type instance struct {
	socket    stat.Socket
	namespace int
	host      string
	at        time.Time
	// pid is the process's id as seen from here, or its own if it cannot be seen.
	pid int
	// rank is the one that the process's launcher gave it, or -1.
	rank   int
	report stat.Report
	// records is the part of the job's answer that came through this instance.
	records []stat.Record
	err     error
}

// sample reads every instance at once, so that a stopped process delays no other, and sends each the request.
func (c *Command) sample(ctx context.Context, request stat.Request) ([]*instance, error) {
	proc, err := procfs.NewDefaultFS()
	if err != nil {
		return nil, err
	}
	all, err := c.find(proc)
	if err != nil {
		return nil, err
	}
	var readers sync.WaitGroup
	for _, in := range all {
		readers.Go(func() { in.err = c.read(ctx, proc, in, request) })
	}
	readers.Wait()
	all = slices.DeleteFunc(all, func(in *instance) bool {
		ended := errors.Is(in.err, unix.ECONNREFUSED) || errors.Is(in.err, unix.ECONNRESET) || errors.Is(in.err, os.ErrNotExist)
		return ended || errors.Is(in.err, errUnwanted) || len(c.PID) > 0 && !slices.Contains(c.PID, in.pid) && !errors.Is(in.err, errNoEntry)
	})
	all, err = c.skipUnreadable(all)
	if err != nil {
		return nil, err
	}
	slices.SortFunc(all, func(a, b *instance) int {
		return cmp.Or(cmp.Compare(a.rank, b.rank), cmp.Compare(a.pid, b.pid), cmp.Compare(a.socket.Nonce, b.socket.Nonce))
	})
	return all, ctx.Err()
}

// skipUnreadable warns once of each instance that may well be sound. It is an error if that was asked for by name, or is all there is.
func (c *Command) skipUnreadable(all []*instance) (readable []*instance, err error) {
	var reasons []error
	for _, in := range all {
		if errors.Is(in.err, errNoEntry) || errors.Is(in.err, errNoJob) {
			reasons = append(reasons, in.err)
		} else {
			readable = append(readable, in)
		}
	}
	if reasons != nil && (len(c.PID) > 0 || readable == nil) {
		return nil, reasons[0]
	}
	for _, reason := range reasons {
		if _, warned := c.warned.LoadOrStore(reason.Error(), true); !warned {
			c.out.Warnf("skipped: %v", reason)
		}
	}
	return readable, nil
}

// connect learns who is behind the socket. Abstract ones have no permissions: anyone may take any name.
func (c *Command) connect(ctx context.Context, proc procfs.FS, in *instance) (net.Conn, error) {
	conn, err := in.dial(ctx, os.Geteuid())
	if err != nil {
		return nil, err
	}
	owner, err := credentials(conn.(*net.UnixConn))
	if err != nil {
		return nil, errors.Join(err, conn.Close())
	}
	user, pid := int(owner.Uid), int(owner.Pid)
	if user != in.socket.UID && !isKnownAs(pid, user, in.socket.UID) {
		return nil, errors.Join(fmt.Errorf("its socket is named for user %d but belongs to user %d, and was not read", in.socket.UID, user), conn.Close())
	}
	in.pid, in.rank = cmp.Or(pid, in.pid), rankOf(proc, pid)
	switch {
	case len(c.PID) > 0 && !slices.Contains(c.PID, in.pid), !stat.MayRead(os.Geteuid(), user):
		return nil, errors.Join(errUnwanted, conn.Close())
	case user != os.Geteuid() && !isKnownAs(pid, 0, 0) && pid != 0:
		// In its user namespace, this host's root is nobody.
		_ = conn.Close()
		return in.dial(ctx, user)
	}
	return conn, nil
}

func (c *Command) read(ctx context.Context, proc procfs.FS, in *instance, request stat.Request) error {
	start := clock.Now()
	conn, err := c.connect(ctx, proc, in)
	if err != nil {
		return err
	}
	defer conn.Close()
	interrupt := func() { _ = conn.SetDeadline(time.Now()) }
	defer context.AfterFunc(ctx, interrupt)()

	late := clock.AfterFunc(c.Timeout, interrupt)
	err = json.NewDecoder(io.LimitReader(conn, maxReport)).Decode(&in.report)
	late.Stop()
	in.at = time.Now()
	if errors.Is(err, os.ErrDeadlineExceeded) {
		return fmt.Errorf("no answer within %s: it is stopped, frozen or under a debugger", c.Timeout)
	} else if err != nil {
		return fmt.Errorf("its answer cannot be read: %w", err)
	}
	if self := in.report.Self; self.ID != "" && self.Rank >= 0 {
		// A program may set its rank after it has started, which /proc does not show.
		in.rank = self.Rank
	}
	_ = json.NewEncoder(conn).Encode(request) // the first release has closed its end by now
	if request.Job == nil {
		return nil
	}
	defer clock.AfterFunc(request.Job.Limit()+lastRecords-clock.Since(start), interrupt).Stop()
	return in.readRecords(conn)
}

func credentials(c *net.UnixConn) (owner *unix.Ucred, err error) {
	raw, err := c.SyscallConn()
	if err != nil {
		return nil, err
	}
	closed := raw.Control(func(fd uintptr) { owner, err = unix.GetsockoptUcred(int(fd), unix.SOL_SOCKET, unix.SO_PEERCRED) })
	return owner, cmp.Or(closed, err)
}
