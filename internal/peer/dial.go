package peer

import (
	"context"
	"errors"
	"fmt"
	"net/netip"
	"slices"
	"time"

	"golang.org/x/sys/unix"

	"keel/internal/errs"
	"keel/internal/greeting"
	"keel/internal/sock"
	"keel/internal/task"
)

// atOnce is how soon a connection must be closed for that to count as a refusal.
const atOnce = 250 * time.Millisecond

var (
	errStranger = errors.New("another process answers there")
	// errDenied is the peer's own word that it has no such session or service.
	errDenied = errors.New("it does not know this connection")
	// errSurplus ends a dial that connected while another was waiting for its answer.
	errSurplus = errors.New("another dial came first")
)

// attempt is one dial of a search, and then how it ended.
type attempt struct {
	addr  int // its position
	short bool
	began instant

	conn *sock.Conn
	peer Peer
	err  error
	// The rest says more about err.
	outcome outcome
	hungUp  bool
	// held says that it had connected, and kept the other addresses waiting for its answer.
	held bool
	// final says that no further dial can help.
	final bool
}

// dial connects, sends the hello and waits for the answer, for as long as that takes:
// the kernel of a paused process holds the connection and answers its keepalives.
func (s *search) dial(ctx context.Context, a *attempt) {
	n, patience := s.node, dialPatience
	if a.short {
		patience = shortPatience
	}
	connecting, cancel := task.Timeout(ctx, patience, unix.ETIMEDOUT)
	defer cancel()
	conn, err := n.connect(connecting, s.addrs[a.addr], s.vias[a.addr], s.options)
	if err != nil {
		a.err, a.outcome = err, s.classify(a.addr, err)
		return
	}
	defer func() {
		if a.conn == nil {
			s.release(conn)
			_ = conn.Close()
		}
	}()
	if !s.hold(a, conn) {
		a.err = errSurplus
		return
	}
	connected := now()
	a.peer, a.err = s.introduce(ctx, conn)
	status, ours := conn.Status()
	switch {
	case a.err == nil:
		a.conn = conn
	case !ours:
		a.err = errSurplus
	case errors.Is(a.err, errDenied):
		a.final = true
	case errors.Is(a.err, errStranger):
		a.outcome = stranger
	case sock.Local(a.err):
		a.outcome = localFault
	case now()-connected < atOnce:
		a.err = fmt.Errorf("it dropped the connection without answering: %w", a.err)
		a.outcome, a.hungUp = dropped, hangUpOf(status) == unprompted
	default:
		a.outcome, a.held, a.hungUp = timedOut, true, hangUpOf(status) == unprompted
	}
}

func (s *search) introduce(ctx context.Context, conn *sock.Conn) (Peer, error) {
	var a answer
	err := conn.Until(ctx, func() error {
		if err := greeting.Send(conn, &s.hello); err != nil {
			return err
		}
		// Keepalives wait for the hello. A listener that is holding the connection back may
		// drop all that follows a keepalive, and so the hello of a process that was paused.
		_ = conn.Set(sock.Heartbeat(s.keepAlive))
		return greeting.Read(conn, &a)
	})
	switch {
	case errors.Is(err, errs.Argument), errors.Is(err, errs.Usage):
		err = errStranger
	case err != nil, a.Welcome:
	case a.From.Key == s.hello.Target:
		err = errDenied
	default:
		err = errStranger
	}
	return a.From, err
}

// classify sorts the error of a dial that did not connect.
func (s *search) classify(addr int, err error) outcome {
	n, to := s.node, s.addrs[addr]
	switch {
	case sock.Shortage(err):
		return shortage
	case s.vias[addr] != sock.Via{}:
		return noRoute // even a refusal says only that the dial came in on the wrong interface
	case errors.Is(err, unix.EAGAIN):
		return noRoute // the routing cache is full, which NCCL also counts among its retries
	case sock.Local(err):
		return localFault
	case sock.NoRoute(err):
		return noRoute
	case errors.Is(err, unix.ECONNRESET), errors.Is(err, unix.EPIPE):
		return dropped
	case !errors.Is(err, unix.ECONNREFUSED):
		return timedOut
	case !n.owns(to):
		return refused
	case slices.ContainsFunc(s.addrs, func(a netip.AddrPort) bool { return !n.owns(a) }):
		// Both hosts have this address, as on a container bridge, so the refusal is our own.
		return noRoute
	case sock.Vacant(n.ledger, to, n.scopes(to)[0]):
		return vacant
	}
	return refused
}

// hangUpOf says how a connection ended, if it has.
func hangUpOf(s sock.Status) hangUp {
	switch {
	case s.Finished:
		return unprompted
	case s.Open || s.Retries > 0:
		return noHangUp
	case s.Queued:
		return prompted
	}
	return unprompted
}

// owns reports whether an address is known to be this host's.
func (n *Node) owns(a netip.AddrPort) bool {
	return a.Addr().IsLoopback() || slices.ContainsFunc(n.interfaces, func(i sock.Interface) bool { return i.Addr.Addr() == a.Addr() })
}
