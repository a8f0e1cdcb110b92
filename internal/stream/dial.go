package stream

import (
	"bytes"
	"cmp"
	"context"
	"errors"
	"fmt"

	"keel/internal/errs"
	"keel/internal/peer"
	"keel/internal/sock"
	"keel/internal/task"
	"keel/internal/wire"
)

// A first socket that fails between its welcome and its first byte is dialled again, this often.
const firstAttempts = 8

// Fallback dials the first socket of a stream as NCCL would, by whichever interface the kernel chooses.
type Fallback func(ctx context.Context, h peer.Handle, label uint64) (*sock.Conn, error)

// Dial returns a stream on a route, or else wherever the fallback leads. The label reaches the
// acceptor with each of the stream's sockets.
func (r *Route) Dial(ctx context.Context, config Config, label uint64, fallback Fallback) (*Stream, error) {
	// The fallback begins with the peer's member that this route has.
	handle := r.offer.Handle
	handle.Addrs = append(handle.Addrs[:0:0], r.homePath().addr)
	for _, addr := range r.offer.Handle.Addrs {
		if addr != handle.Addrs[0] {
			handle.Addrs = append(handle.Addrs, addr)
		}
	}
	return r.open(ctx, config, label, firstAttempts, func() (conn *sock.Conn, obstacle, err error) {
		if r.steers() {
			conn, obstacle = r.dialHome(ctx, label)
		}
		if conn == nil {
			conn, err = fallback(ctx, handle, label)
		}
		return conn, obstacle, err
	})
}

// DialExtra is Dial for a stream that the caller can do without, and so tries only once. If the
// route does not work and is that of the main stream, it takes the path that the main stream has found.
func (r *Route) DialExtra(ctx context.Context, config Config, label uint64, main *Stream) (*Stream, error) {
	config.Extra = true
	return r.open(ctx, config, label, 1, func() (conn *sock.Conn, obstacle, err error) {
		conn, obstacle = r.dialHome(ctx, label)
		if conn != nil {
			return conn, nil, nil
		}
		var beside path
		main.locked(func() { beside = main.socket.path })
		if main.dialler.route != r || !beside.away && !r.unroutable {
			return nil, nil, obstacle
		}
		ways := r.alternatives(beside, broken)
		conn, err = r.try(ctx, label, append(ways[:min(len(ways), 2):min(len(ways), 2)], peer.Way{To: beside.addr})...)
		return conn, obstacle, err
	})
}

// dialHome dials where the stream belongs, unless that is known not to work.
func (r *Route) dialHome(ctx context.Context, label uint64) (*sock.Conn, error) {
	if obstacle := r.hub.obstacleOf(r); obstacle != nil {
		return nil, obstacle
	}
	return r.try(ctx, label, r.direct(r.home)...)
}

var errNoRoute = errors.New("the interface has no route to the peer's")

// try dials each of some ways once. The earlier have a head start.
func (r *Route) try(ctx context.Context, label uint64, ways ...peer.Way) (*sock.Conn, error) {
	if len(ways) == 0 {
		return nil, errNoRoute
	}
	return r.hub.node.TryStream(ctx, r.offer.Handle, label, ways...)
}

// open makes a stream of the socket that dial returns. The obstacle is why that is not on the route.
func (r *Route) open(ctx context.Context, config Config, label uint64, attempts int, dial func() (conn *sock.Conn, obstacle, err error)) (_ *Stream, err error) {
	s := r.hub.newStream(config)
	s.dialler = &dialler{route: r, label: label}
	s.final = !r.hub.replays
	defer func() {
		if err != nil {
			s.Close()
		}
	}()
	if !s.charge(false) {
		return nil, errNoBudget
	}
	for attempt := 1; ; attempt++ {
		conn, obstacle, err := dial()
		if err != nil {
			return nil, err
		}
		p, _, err := s.join(ctx, conn, false)
		if err == nil {
			s.announceFirst(p, obstacle)
			return s, nil
		}
		if attempt == attempts || ctx.Err() != nil || errors.As(err, new(protocolError)) {
			return nil, fmt.Errorf("greeting %s: %w", conn.Remote, err)
		}
	}
}

var errStillAway = errors.New("the new connection does not use the device's own interfaces")

// join makes conn the stream's socket, or closes it. It returns its path, and where the acceptor stood.
func (s *Stream) join(ctx context.Context, conn *sock.Conn, homeOnly bool) (p path, theirs marker, err error) {
	d := s.dialler
	ctx, cancel := task.Timeout(ctx, handshakeTimeout, errors.New("the peer did not answer on a new connection"))
	defer cancel()
	var w welcome
	err = conn.Until(ctx, func() error { return readMessage(conn, welcomeSize, &w) })
	p = d.route.dialledPath(conn, wire.Printable(bytes.TrimRight(w.stray[:], "\x00")))
	first := false
	s.locked(func() { first = s.socket == nil })
	switch {
	case err != nil:
	case homeOnly && p.away:
		err = errStillAway
	case w.resumes:
		d.epoch++
		theirs, err = s.resume(ctx, conn, p, d.epoch)
		return p, theirs, err
	case first:
		s.locked(func() { s.socket = s.newSocket(conn, p) })
		return p, theirs, nil
	default:
		err = protocolError{errs.Remote.Errorf("the peer has forgotten its TCP stream; see its log")}
	}
	_ = conn.Close()
	return p, theirs, err
}

// WarnUnused logs that a member of a fused device carries nothing.
func (r *Route) WarnUnused(name string, obstacle error) {
	home := r.homePath()
	r.hub.logOnce("using "+home.nic)("%s: going on without %s, because %v", name, home, obstacle)
}

// announceFirst logs a stream that starts anywhere but on its route.
func (s *Stream) announceFirst(p path, obstacle error) {
	r := s.dialler.route
	switch home := r.homePath(); {
	case p.away:
		why := cmp.Or(obstacle, errors.New("that was slow to answer"))
		if p.stray != "" && obstacle == nil {
			why = errors.New("the peer's interfaces answer ARP requests for each other; set net.ipv4.conf.all.arp_ignore=1 and arp_announce=2 there")
		}
		s.hub.logOnce("using "+home.nic)("%s: using %s in place of %s, because %v; check both interfaces, their cables and routes, and rp_filter", s.config.Name(), p, home, why)
		// Without an obstacle, later streams still leave by their own interface.
		s.leftHome(obstacle)
	case p.nic != home.nic:
		s.hub.log.Infof("%s: using %s, because %s has no route to %s", s.config.Name(), p, home.nic, home.addr.Addr())
	}
}
