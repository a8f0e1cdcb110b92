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
	"keel/internal/sock"
	"keel/internal/task"
)

const (
	// stagger is the head start of each address over the next.
	stagger = 100 * time.Millisecond
	// A peer that takes the connection and drops it this often is given up.
	unwelcomeAttempts = 8
	unwelcomePause    = 5 * time.Millisecond
)

// errRefused means that the process behind a handle is not there any more.
var errRefused = errors.New("it refuses connections")

// errUnwelcome means that a connection was made but ended before its answer.
var errUnwelcome = errors.New("it dropped the connection without answering")

// call is one way to ask for a connection.
type call struct {
	hello   hello
	options []sock.Option
	// patience bounds the TCP handshake. The answer may take longer: a paused
	// process completes handshakes and answers keepalives.
	patience time.Duration
}

type reply struct {
	addr netip.AddrPort
	conn *sock.Conn
	peer Peer
	err  error
	// waited leaves out the time by which a handshake overran its patience: this
	// process was paused then, which says nothing of the peer.
	waited time.Duration
}

func (n *Node) dial(ctx context.Context, to netip.AddrPort, c call) (r reply) {
	r.addr = to
	scope := n.interfaces[max(slices.IndexFunc(n.interfaces, func(i sock.Interface) bool { return i.Addr.Addr().IsLinkLocalUnicast() }), 0)].Index
	connecting, cancel := task.Timeout(ctx, c.patience, unix.ETIMEDOUT)
	defer cancel()
	start := time.Now()
	// Keepalives wait for the hello. A listener that is holding the connection back may
	// drop all that follows a probe, and so the hello of a process that was paused.
	conn, err := sock.Dial(connecting, n.ledger, to, scope, append(slices.Clip(c.options), sock.KeepAliveOff))
	r.waited = min(time.Since(start), c.patience)
	switch {
	case errors.Is(err, unix.ECONNREFUSED):
		err = errRefused
	case errors.Is(err, unix.ECONNRESET):
		err = errUnwelcome
	case err == nil:
		if r.peer, err = introduce(ctx, conn, &c.hello); err == nil {
			r.conn = conn
			return r
		}
		_ = conn.Close()
		r.waited = time.Since(start)
	}
	r.err = fmt.Errorf("dialling %s: %w", to, err)
	return r
}

func introduce(ctx context.Context, conn *sock.Conn, h *hello) (Peer, error) {
	var a answer
	err := conn.Until(ctx, func() error {
		if err := greet(conn, h); err != nil {
			return err
		}
		if err := conn.Set([]sock.Option{sock.KeepAliveOn}); err != nil {
			return err
		}
		return readGreeting(conn, &a)
	})
	switch {
	case err == nil && !a.Welcome, errors.Is(err, errs.Argument):
		err = errRefused
	case err != nil && ctx.Err() == nil && !errors.Is(err, errs.Usage) && !silent(err) && !sock.Local(err):
		err = fmt.Errorf("%w: %w", errUnwelcome, err)
	}
	return a.From, err
}

// dialAny returns the first connection that is welcomed, or else the failure on
// the first address. With decisive, a refusal there ends the search; the others
// may be addresses that mean something else on this host.
func (n *Node) dialAny(ctx context.Context, addrs []netip.AddrPort, c call, decisive bool) reply {
	if len(addrs) == 1 {
		return n.dial(ctx, addrs[0], c)
	}
	ctx, cancel := context.WithCancel(ctx)
	defer cancel()
	replies := make(chan reply, len(addrs))
	for i, addr := range addrs {
		n.tasks.Go(func() {
			r := reply{addr: addr, err: errs.Internal.Errorf("dialling %s was cut short", addr)}
			defer func() { replies <- r }()
			if err := task.Sleep(ctx, time.Duration(i)*stagger); err == nil || i == 0 {
				r = n.dial(ctx, addr, c)
			}
		})
	}
	var best reply
	for range addrs {
		switch r := <-replies; {
		case r.conn != nil && best.conn != nil:
			_ = r.conn.Close()
		case r.conn != nil, best.conn == nil && r.addr == addrs[0]:
			if best = r; r.conn != nil || decisive && errors.Is(r.err, errRefused) {
				cancel()
			}
		}
	}
	return best
}

// silent reports whether err says no more than that nothing came back.
func silent(err error) bool {
	return slices.ContainsFunc([]unix.Errno{unix.ETIMEDOUT, unix.EHOSTUNREACH, unix.ENETUNREACH, unix.EHOSTDOWN, unix.ENETDOWN, unix.EADDRNOTAVAIL},
		func(errno unix.Errno) bool { return errors.Is(err, errno) })
}

// reach dials a peer that is expected to be there, with the retries that the
// settings allow, for no longer than a peer may be silent.
func (n *Node) reach(ctx context.Context, addrs []netip.AddrPort, c call) reply {
	s := n.settings
	ctx, cancel := task.Timeout(ctx, s.SetupTimeout, errs.Remote.Errorf("no answer within NCCL_KEEL_SETUP_TIMEOUT (%s)", s.SetupTimeout))
	defer cancel()
	c.patience = n.suspicion()
	left := s.PeerTimeout
	for retries, unwelcome := 1, 1; ; {
		r := n.dialAny(ctx, addrs, c, false)
		pause := time.Duration(retries*s.Socket.RetryPauseMillis) * time.Millisecond
		switch {
		case r.err == nil || ctx.Err() != nil:
			return r
		case errors.Is(r.err, errUnwelcome) && unwelcome < unwelcomeAttempts:
			pause = time.Duration(unwelcome) * unwelcomePause
			unwelcome++
		case silent(r.err) && retries <= s.Socket.Retries && r.waited+pause < left:
			left -= r.waited + pause
			c.patience = min(c.patience, left)
			retries++
		case silent(r.err):
			r.err = errs.Remote.Errorf("%w; check NCCL_SOCKET_IFNAME on both hosts, and the routes and firewalls between them", r.err)
			return r
		case errors.Is(r.err, errRefused), errors.Is(r.err, errUnwelcome):
			r.err = errs.Remote.Errorf("%w; the peer has exited or its handle is stale, see its log", r.err)
			return r
		default:
			return r
		}
		if err := task.Sleep(ctx, pause); err != nil {
			return reply{err: errs.Join(err, r.err)}
		}
	}
}

// DialStream returns a connection for data to the service behind h.
func (n *Node) DialStream(ctx context.Context, h Handle, label uint64) (*sock.Conn, error) {
	r := n.reach(ctx, h.Addrs, call{hello: hello{Purpose: openStream, Target: h.Node, Token: h.Token, Label: label}, options: n.streamOptions()})
	return r.conn, r.err
}
