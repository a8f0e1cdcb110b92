package stream

import (
	"context"
	"errors"
	"fmt"
	"io"
	"slices"
	"time"

	"keel/internal/clock"
	"keel/internal/errs"
	"keel/internal/sock"
	"keel/internal/task"
)

// condition is why a stream looks for another socket.
type condition uint8

const (
	sound condition = iota
	// homeward is sound, and the stream's own interfaces work again.
	homeward
	// stalled is a socket that gets no answer. It is kept, since it may be the first to work again.
	stalled
	// silent has stalled for so long that a middlebox may have forgotten it.
	silent
	// broken has ended.
	broken
)

const (
	// A stream fails only after this many handshakes or moves in a row have led nowhere.
	leastFailures = 3
	// The pause between attempts grows with the square of the failures.
	firstPause, longestPause = 5 * time.Millisecond, time.Second
)

// dialler is the part of a stream that only the end which dialled has.
type dialler struct {
	route *Route
	label uint64

	// The stream's lock guards these.
	condition condition
	// since is when the stream last stopped being sound.
	since     clock.Instant
	repairing bool
	// redirect ends the dials that were begun for an earlier condition.
	redirect context.CancelFunc
	// unanswered is since when the patrol has seen the socket ask in vain, or 0.
	unanswered clock.Instant
	futility   futility
	absence    absence
	// repeatUntil is how much had been written at the last move.
	repeatUntil Position

	// These belong to the goroutine that dials.
	epoch    uint32
	failures int
	lastGone error
}

// futility counts the moves after which nothing got through. A path can pass a handshake and
// still drop data, as an MTU black hole does, and only this tells it from a sound one.
type futility struct {
	moves int
	// progress is the sum of both directions' positions at the last move, and owed says that data was due then.
	progress    Position
	owed        bool
	since, last clock.Instant
}

// record notes a move. It reports whether even a socket that was made after the limit has led nowhere.
func (f *futility) record(now clock.Instant, progress Position, owed bool, limit time.Duration) (hopeless bool) {
	if f.owed && progress == f.progress {
		f.moves++
	} else {
		*f = futility{since: now, last: now}
	}
	hopeless = f.moves >= leastFailures && f.last.Sub(f.since) >= limit
	f.progress, f.owed, f.last = progress, owed, now
	return hopeless
}

// setCondition starts, redirects or ends the search for another socket. It needs s.mu.
func (s *Stream) setCondition(c condition) {
	d := s.dialler
	if c == d.condition {
		return
	}
	if d.condition < stalled {
		d.since = clock.Now()
	}
	if (d.condition >= stalled) != (c >= stalled) {
		s.notify()
	}
	d.condition = c
	if c == sound {
		d.unanswered = 0
	}
	if d.redirect != nil {
		d.redirect()
	}
	if c != sound && !d.repairing {
		d.repairing = true
		s.spawn(s.repair)
	}
}

// attempt is one round of a repair.
type attempt struct {
	// dialling ends when the condition changes, and life when the stream is closed.
	dialling, life context.Context
	condition      condition
	since          clock.Instant
	from           path
	cause          error
	futileMoves    int
}

// nextAttempt reports false when the repair is over.
func (s *Stream) nextAttempt() (a attempt, ok bool) {
	s.mu.Lock()
	defer s.mu.Unlock()
	d := s.dialler
	if d.redirect != nil {
		d.redirect()
	}
	if d.condition == sound || s.err != nil {
		d.repairing, d.redirect, d.failures = false, nil, 0
		return a, false
	}
	a = attempt{life: s.context(), condition: d.condition, since: d.since, from: s.socket.path, futileMoves: d.futility.moves}
	a.dialling, d.redirect = context.WithCancel(a.life)
	switch ended := s.socket.ended; {
	case errors.Is(ended, io.EOF), errors.Is(ended, io.ErrUnexpectedEOF):
		a.cause = errors.New("its TCP stream was closed")
	case ended != nil:
		a.cause = fmt.Errorf("its TCP stream broke (%w)", ended)
	case a.condition == homeward:
		a.cause = errors.New("its own interfaces work again")
	default:
		a.cause = errors.New("its TCP stream got no answer")
	}
	return a, true
}

// repair runs for as long as the stream is not sound.
func (s *Stream) repair() {
	for {
		a, ok := s.nextAttempt()
		if !ok {
			return
		}
		if err := s.attempt(a); err != nil {
			s.locked(func() {
				s.fail(err)
				s.notify()
			})
		}
	}
}

// attempt tries to move the stream once. It returns an error only if the stream is lost.
func (s *Stream) attempt(a attempt) error {
	d := s.dialler
	tries := time.Duration(d.failures + a.futileMoves)
	if tries > 0 && task.Sleep(a.dialling, min(tries*tries*firstPause, longestPause)) != nil {
		return nil
	}
	conn, err := s.redial(a)
	switch {
	case err == nil:
		return s.conclude(a, conn)
	case a.dialling.Err() != nil:
	case a.condition == broken:
		return err
	case a.condition == homeward:
		s.stayAway()
	default:
		// The old socket lives, so it is for package peer to say when to give up.
		_ = task.Sleep(a.dialling, longestPause)
	}
	return nil
}

func (s *Stream) redial(a attempt) (*sock.Conn, error) {
	d := s.dialler
	if a.condition == homeward {
		return d.route.try(a.dialling, d.label, d.route.direct(d.route.home)...)
	}
	s.tidy() // the old socket's descriptor may be the only one to be had
	condition := a.condition
	if condition == broken && a.futileMoves > 0 {
		condition = silent // the same path has had its chance
	}
	ways := d.route.alternatives(a.from, condition)
	if len(ways) == 0 {
		return nil, errNoRoute
	}
	// A way on which handshakes keep failing must not keep the others out.
	first := (d.failures + a.futileMoves) / leastFailures % len(ways)
	ways = slices.Concat(ways[first:], ways[:first])
	if a.condition == broken {
		return s.hub.node.RedialStream(a.dialling, d.route.offer.Handle, d.label, ways, a.cause)
	}
	// The old socket still holds its descriptor, so the stream takes another only where that will be of use.
	way, err := s.hub.awaitWay(a.dialling, ways, d.route.offer.Handle)
	if err != nil {
		return nil, err
	}
	return d.route.try(a.dialling, d.label, way)
}

// conclude resumes the stream on conn. It returns an error only if the stream is lost.
func (s *Stream) conclude(a attempt, conn *sock.Conn) error {
	d, limit := s.dialler, s.hub.settings.RecoveryTimeout
	late := clock.Since(a.since) >= limit
	p, theirs, err := s.join(a.life, conn, a.condition == homeward)
	if err == nil {
		d.failures, d.lastGone = 0, nil
		return s.moved(a, p, theirs)
	}
	d.failures++
	isGone := errors.As(err, new(goneError))
	// A proxy may still have been delivering, so the same byte must be missing for a while.
	stuck := isGone && errors.Is(err, d.lastGone)
	if isGone && !stuck {
		d.lastGone, d.failures = err, 1
	}
	switch {
	case errors.As(err, new(protocolError)):
		return err
	case a.condition == homeward:
		s.stayAway()
	case a.condition != broken:
	case stuck && d.failures > leastFailures:
		return errs.Remote.Errorf("%w and cannot be resumed: %w; check the network for a proxy, and that NCCL_KEEL_RECOVERY_TIMEOUT is not 0 on the peer", a.cause, err)
	case late && d.failures >= leastFailures:
		return errs.Remote.Errorf("%w, and was not resumed within NCCL_KEEL_RECOVERY_TIMEOUT (%s): %w; see the peer's log, and check the network", a.cause, limit, err)
	}
	return nil
}

// moved logs a move, and returns an error if moving has turned out to be of no use.
func (s *Stream) moved(a attempt, p path, theirs marker) error {
	d, settings := s.dialler, s.hub.settings
	limit := max(settings.RecoveryTimeout, settings.PeerTimeout)
	var hopeless, repeated bool
	s.locked(func() {
		owed := a.condition != homeward && (theirs.received < s.written || s.received < theirs.written)
		hopeless = d.futility.record(clock.Now(), theirs.received+s.received, owed, limit)
		repeated = d.futility.moves > 0
	})
	if hopeless {
		return errs.Remote.Errorf("%w, and has delivered nothing for NCCL_KEEL_PEER_TIMEOUT and NCCL_KEEL_RECOVERY_TIMEOUT (%s), although new connections get through; check the MTU, and the firewalls on the way to %s",
			a.cause, limit, p.addr.Addr())
	}
	log, took := s.hub.log.Infof, clock.Since(a.since).Round(100*time.Microsecond)
	if a.condition != homeward && !repeated {
		log = s.hub.logOnce("leaving " + a.from.nic)
	}
	if p == a.from {
		log("%s: reconnected on %s in %s, because %v", s.config.Name(), p, took, a.cause)
	} else {
		log("%s: moved from %s to %s in %s, because %v", s.config.Name(), a.from, p, took, a.cause)
	}
	switch {
	case p.away && !a.from.away:
		s.leftHome(a.cause)
	case !p.away && a.from.away:
		s.cameHome()
	}
	return nil
}
