package greeting

import (
	"context"
	"fmt"
	"slices"
	"sync"
	"time"

	"keel/internal/clock"
	"keel/internal/sock"
	"keel/internal/task"
)

const (
	// Timeout is how long a connection has to say who it is.
	Timeout = 10 * time.Second
	// maxSilent is how many connections may be yet to do so. One more pushes
	// the oldest out; if that was a slow peer, it dials again.
	maxSilent   = 128
	acceptPause = 10 * time.Millisecond
	// A listener is deaf once it has failed to accept for this long. Whoever is waiting in the
	// backlog may be a stranger, so descriptors get more time to come free.
	acceptPatience, acceptShortagePatience = 100 * time.Millisecond, 5 * time.Second
)

// ListenOptions are for an acceptor's listeners. A busy peer may connect thousands of times before it
// sends the first greeting. Accepting those early would have them push each other out.
var ListenOptions = []sock.Option{sock.AwaitData(Timeout), sock.ReuseAddr}

// Acceptor takes the connections of some listeners, and reads the greeting of each.
type Acceptor struct {
	// Tasks runs a goroutine for each connection, until Greeted has returned.
	Tasks *task.Group
	// Greeted gets a connection's message, or why there is none. It reports
	// whether it has taken the connection over; if not, that is closed.
	Greeted func(c *sock.Conn, message []byte, err error) (taken bool)
	// Deaf is told why a listener cannot accept, again and again while that lasts, and nil once it can.
	Deaf func(l *sock.Listener, err error)

	mu     sync.Mutex
	silent []*sock.Conn // those whose greeting is still to come, oldest first
}

// Serve accepts until ctx ends. The caller then closes the listener, which ends the wait.
func (a *Acceptor) Serve(ctx context.Context, l *sock.Listener) {
	defer a.closeSilent(0)
	defer a.Deaf(l, nil)
	var failingSince clock.Instant
	for ctx.Err() == nil {
		c, err := l.Accept()
		if err == nil {
			if failingSince != 0 {
				failingSince = 0
				a.Deaf(l, nil)
			}
			arrived := &arrival{acceptor: a, ctx: ctx, conn: c}
			arrived.listIfSilent()
			a.Tasks.Go(arrived.greet)
			continue
		}
		// The strangers' descriptors may be just what is missing.
		if ctx.Err() != nil || a.closeSilent(0) {
			continue
		}
		patience := acceptPatience
		if sock.Shortage(err) {
			patience = acceptShortagePatience
		}
		if failingSince == 0 {
			failingSince = clock.Now()
		} else if clock.Since(failingSince) >= patience {
			a.Deaf(l, fmt.Errorf("accepting on %s: %w", l.Addr, err))
		}
		_ = task.Sleep(ctx, acceptPause) // the loop looks at ctx
	}
}

// closeSilent closes all silent connections but the newest, and reports whether there were more.
func (a *Acceptor) closeSilent(keep int) bool {
	a.mu.Lock()
	surplus := slices.Clone(a.silent[:max(len(a.silent)-keep, 0)])
	a.silent = slices.Delete(a.silent, 0, len(surplus))
	a.mu.Unlock()
	for _, c := range surplus {
		_ = c.Close()
	}
	return len(surplus) > 0
}

// arrival is a connection whose greeting is being read.
type arrival struct {
	acceptor *Acceptor
	ctx      context.Context
	conn     *sock.Conn
	listed   bool // among the silent
}

// listIfSilent counts the connection as silent before anyone has to wait for it. A peer's
// greeting is there when it is accepted, and so never competes with strangers.
func (v *arrival) listIfSilent() {
	if v.listed || v.conn.Readable() {
		return
	}
	a := v.acceptor
	v.listed = true
	a.mu.Lock()
	a.silent = append(a.silent, v.conn)
	a.mu.Unlock()
	// Doing this last makes the limit hold however many are added at once.
	a.closeSilent(maxSilent)
}

// unlist reports whether the connection has not been pushed out.
func (v *arrival) unlist() bool {
	if !v.listed {
		return true
	}
	a := v.acceptor
	a.mu.Lock()
	defer a.mu.Unlock()
	i := slices.Index(a.silent, v.conn)
	if i >= 0 {
		a.silent = slices.Delete(a.silent, i, i+1)
	}
	return i >= 0
}

// Read implements [io.Reader].
func (v *arrival) Read(b []byte) (int, error) {
	v.listIfSilent()
	return v.conn.Read(b)
}

// greet reads the greeting, and hands the connection on or closes it.
func (v *arrival) greet() {
	task.GrowStack(task.Stack8KiB)
	taken := false
	defer func() {
		if !taken {
			_ = v.conn.Close()
		}
	}()
	var message []byte
	ctx, cancel := task.Timeout(v.ctx, Timeout, nil)
	err := v.conn.Until(ctx, func() (err error) {
		message, err = readBody(v)
		return err
	})
	cancel()
	if v.unlist() {
		taken = v.acceptor.Greeted(v.conn, message, err)
	}
}
