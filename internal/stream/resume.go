package stream

// A stream moves to a new socket in four messages, which travel on that socket:
//
//  1. request: the dialler has paused. It releases no more bytes, since a silent socket can revive.
//  2. reply: the acceptor has paused too, has read its old socket dry, and names the next byte that it needs.
//  3. commit: the dialler has that byte, has read its own old socket dry, and names the next that it needs.
//  4. confirm: the acceptor has that byte, and has moved. Or gone: it has not, and stays.
//
// Until an end has moved it keeps the old socket, and goes on with that if the handshake fails.
// Only a dialler that has committed and heard nothing cannot, as the acceptor may have moved.
//
// A request or a reply can be read after its sender has given up and gone on with the old socket,
// so more may have arrived than it says. Only a commit or a confirmation vouches for that count.

import (
	"context"
	"errors"
	"fmt"
	"io"
	"time"

	"keel/internal/errs"
	"keel/internal/peer"
	"keel/internal/sock"
	"keel/internal/task"
	"keel/internal/wire"
)

const (
	// handshakeTimeout bounds how long a new socket that has failed keeps the old one paused.
	handshakeTimeout = 3 * time.Second
	// maxArrivals bounds the sockets that may be waiting for their request.
	maxArrivals = 8
)

type step uint8

const (
	request step = iota + 1
	reply
	commit
	confirm
	gone
)

// marker is a message of the handshake.
type marker struct {
	step step
	// epoch counts the dialler's handshakes.
	epoch             uint32
	written, received Position
}

const markerSize = 1 + 4 + 8 + 8

func (m *marker) Code(c *wire.Coder) {
	wire.Int(c, &m.step)
	wire.Int(c, &m.epoch)
	wire.Int(c, &m.written, &m.received)
}

func readMessage(conn *sock.Conn, size int, m wire.Message) error {
	b := make([]byte, size)
	if _, err := io.ReadFull(conn, b); err != nil {
		return err
	}
	return wire.Decode(b, m)
}

// exchange sends a marker, and returns the next.
func exchange(conn *sock.Conn, mine marker) (theirs marker, err error) {
	if err := conn.WriteAll(wire.Encode(&mine)); err != nil {
		return theirs, err
	}
	err = readMessage(conn, markerSize, &theirs)
	if err == nil && (theirs.epoch != mine.epoch || theirs.step != mine.step+1 && (mine.step != commit || theirs.step != gone)) {
		err = protocolError{errs.Remote.Errorf("the peer answered step %d of resuming a TCP stream with step %d; check that it runs the same release", mine.step, theirs.step)}
	}
	return theirs, err
}

// welcome is the acceptor's first word on each socket.
type welcome struct {
	// resumes says that the stream has had a socket already, so that a handshake must follow.
	resumes bool
	// stray names the interface on which the socket came in, if that is not the address's own.
	stray [16]byte
}

const welcomeSize = 1 + 16

func (w *welcome) Code(c *wire.Coder) {
	c.Bool(&w.resumes)
	c.Array(w.stray[:])
}

// protocolError marks a peer that no further handshake can help.
type protocolError struct{ error }

func (e protocolError) Unwrap() error { return e.error }

func impossible(claimed, written Position) error {
	return protocolError{errs.Remote.Errorf("the peer claims an impossible position in its TCP stream: byte %d, of %d that were sent; check that it runs the same release, and the network for a faulty proxy", claimed, written)}
}

// goneError says that an end no longer has a byte which the other needs.
type goneError struct{ needed Position }

func (e goneError) Error() string {
	return fmt.Sprintf("byte %d was acknowledged and never delivered, as by a proxy, and cannot be sent again", e.needed)
}

// pause stops all traffic, and returns where this end stands.
func (s *Stream) pause(step step, epoch uint32) (marker, error) {
	s.mu.Lock()
	defer s.mu.Unlock()
	s.paused = true
	s.wake()
	return marker{step, epoch, s.written, s.received}, s.err
}

func (s *Stream) unpause() {
	s.mu.Lock()
	defer s.mu.Unlock()
	s.paused = false
	s.wake()
	s.assess()
	s.repeat()
}

// answer reads the old socket dry, and returns the marker that follows the peer's.
func (s *Stream) answer(theirs marker) (marker, error) {
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.err != nil {
		return marker{}, s.err
	}
	if s.socket != nil {
		if err := s.drain(theirs.written); err != nil {
			return marker{}, err
		}
	}
	return marker{theirs.step + 1, theirs.epoch, s.written, s.received}, nil
}

// check returns an error unless this end can go on from a position.
func (s *Stream) check(from Position) error {
	s.mu.Lock()
	defer s.mu.Unlock()
	switch {
	case s.err != nil:
		return s.err
	case from > s.written:
		return impossible(from, s.written)
	case from < s.oldest():
		return goneError{from}
	}
	return nil
}

// move puts conn in the place of the socket, from where the peer's last marker says. It closes conn if it fails.
func (s *Stream) move(conn *sock.Conn, p path, theirs marker) (err error) {
	var unused []*socket
	defer func() { closeAll(unused) }()
	s.mu.Lock()
	defer s.mu.Unlock()
	// The log may have been given up since the check.
	if theirs.received < s.oldest() {
		s.fail(errNoMemory)
	}
	if s.err != nil {
		unused = []*socket{{conn: conn}}
		return s.err
	}
	s.wake()
	unused = s.spentFallback()
	old := s.socket
	if old != nil && s.dialler == nil && !old.dry && s.fallback == nil && s.received < theirs.written {
		s.fallback, s.fallbackUntil = old, theirs.written
	} else {
		unused = append(unused, retire(old)...)
	}
	if old != nil && theirs.written+s.written > 0 {
		s.recoveries++
		s.hub.monitor.Recoveries.Inc()
	}
	if old != nil && !old.path.away && p.away {
		s.left = new(old.path)
	}
	s.socket, s.epoch = s.newSocket(conn, p), theirs.epoch
	s.acknowledge(theirs.received)
	s.sent, s.acknowledged, s.wanted = theirs.received, theirs.received, false
	if s.dialler != nil {
		s.dialler.repeatUntil = s.written
		s.setCondition(sound)
	}
	s.watch()
	s.notify()
	return nil
}

// repeat sends what the peer has missed, whether or not the engine makes another call. It needs s.mu.
func (s *Stream) repeat() {
	s.sendFinish()
	if s.catchUp() || !s.flowing() {
		return
	}
	k, life := s.socket, s.context()
	s.spawn(func() {
		_ = task.Poll(life, func() (done bool, _ error) { // it fails only when the stream is closed
			s.locked(func() { done = s.socket != k || s.catchUp() || !s.flowing() })
			return done, nil
		})
	})
}

// resume is the dialler's part of the handshake. It takes over conn, and returns the acceptor's reply.
func (s *Stream) resume(ctx context.Context, conn *sock.Conn, p path, epoch uint32) (theirs marker, err error) {
	defer s.unpause()
	var mine marker
	err = conn.Until(ctx, func() (err error) {
		mine, err = s.pause(request, epoch)
		if err == nil {
			theirs, err = exchange(conn, mine)
		}
		if err == nil {
			err = s.check(theirs.received)
		}
		if err == nil {
			mine, err = s.answer(theirs)
		}
		return err
	})
	if err == nil {
		err = s.commit(ctx, conn, mine, theirs)
	}
	if err != nil {
		_ = conn.Close()
		return theirs, err
	}
	return theirs, s.move(conn, p, theirs)
}

// commit returns nil once the acceptor has moved.
func (s *Stream) commit(ctx context.Context, conn *sock.Conn, mine, theirs marker) error {
	// Closing conn could drop a confirmation, and data behind it that this kernel has acknowledged.
	defer context.AfterFunc(ctx, conn.Abort)()
	last, err := exchange(conn, mine)
	stale := mine.received > theirs.written
	switch {
	case err == nil && last.step == gone:
		return goneError{mine.received}
	case err == nil && stale:
		return impossible(mine.received, theirs.written)
	case err != nil && !stale:
		s.locked(func() {
			if s.socket != nil {
				s.wanted = true
				s.end(errors.New("its move to a new connection was cut short"))
			}
		})
	}
	return err
}

// arrivals is the acceptor's state among the sockets that are being offered to it.
type arrivals struct {
	waiting int
	// latest is the epoch of the newest request, and abort ends its handshake.
	latest uint32
	abort  context.CancelFunc
}

// Accept returns a stream that has no socket yet, for a device with some member interfaces. [Stream.Take] comes next.
func (h *Hub) Accept(config Config, members []int) *Stream {
	s := h.newStream(config)
	s.members = members
	return s
}

// Take takes over a socket that the peer has dialled, its first or one to resume on. It does
// not wait, and reports whether the stream has had a socket by now.
func (s *Stream) Take(arrival peer.Stream) (started bool) {
	p := s.hub.arrivalPath(arrival.Conn, s.members)
	var w welcome
	copy(w.stray[:], p.stray)
	p.stray = ""
	s.mu.Lock()
	defer s.mu.Unlock()
	w.resumes = s.socket != nil
	switch {
	// A dialler that missed its first welcome may still come again.
	case s.err != nil || s.final && s.received > 0 || !s.charge(w.resumes):
		arrival.Refuse()
	case s.arrivals.waiting == maxArrivals || arrival.Welcome(wire.Encode(&w)) != nil:
		_ = arrival.Close() // the peer dials again, or gives up and says so
	case w.resumes:
		s.arrivals.waiting++
		life := s.context()
		s.spawn(func() { s.serve(life, arrival.Conn, p) })
	default:
		s.socket = s.newSocket(arrival.Conn, p)
		s.wake()
	}
	if s.socket == nil {
		s.refund()
	}
	return s.socket != nil
}

// serve is the acceptor's part of the handshake. It takes over conn.
func (s *Stream) serve(life context.Context, conn *sock.Conn, p path) {
	defer s.locked(func() { s.arrivals.waiting-- })
	ctx, cancel := task.Timeout(life, handshakeTimeout, nil)
	defer cancel()
	var theirs marker
	err := conn.Until(ctx, func() error { return readMessage(conn, markerSize, &theirs) })
	if err != nil || theirs.step != request || !s.supersede(theirs.epoch, cancel) {
		_ = conn.Close()
		return
	}
	s.handshake.Lock()
	defer s.handshake.Unlock()
	defer s.unpause()
	theirs, err = s.agree(ctx, conn, theirs)
	if err == nil {
		err = s.move(conn, p, theirs)
	} else {
		_ = conn.Close()
	}
	if errors.As(err, new(protocolError)) {
		s.locked(func() {
			s.fail(err)
			s.notify()
		})
	}
}

// supersede ends an earlier handshake, which the dialler has given up. It reports false if this is the earlier one.
func (s *Stream) supersede(epoch uint32, abort context.CancelFunc) bool {
	s.mu.Lock()
	defer s.mu.Unlock()
	a := &s.arrivals
	if int32(epoch-a.latest) <= 0 {
		return false
	}
	if a.abort != nil {
		a.abort()
	}
	a.latest, a.abort = epoch, abort
	return true
}

// agree answers a request, and returns the commit once it has confirmed that.
func (s *Stream) agree(ctx context.Context, conn *sock.Conn, theirs marker) (marker, error) {
	last, err := s.pause(confirm, theirs.epoch)
	if err != nil {
		return theirs, err
	}
	var mine marker
	err = conn.Until(ctx, func() (err error) {
		mine, err = s.answer(theirs)
		if err == nil {
			theirs, err = exchange(conn, mine)
		}
		return err
	})
	if err != nil {
		return theirs, err
	}
	if mine.received > theirs.written {
		return theirs, impossible(mine.received, theirs.written)
	}
	err = s.check(theirs.received)
	if errors.As(err, new(goneError)) {
		last.step = gone
	} else if err != nil {
		return theirs, err
	}
	// No deadline may close the socket from here on: once the dialler has the confirmation,
	// it trusts what this kernel acknowledges. An empty socket takes so little at once.
	return theirs, errs.Join(err, conn.WriteAll(wire.Encode(&last)))
}
