package stream

// The patrol looks after the streams that have something on its way, since their callers may
// not come back: a send that has completed is nobody's to test. It releases what has been
// acknowledged, and notices sockets that have ended or stalled. It runs only while there is such a stream.

import (
	"errors"
	"io"
	"math"
	"sync/atomic"
	"time"

	"keel/internal/clock"
	"keel/internal/sock"
)

const (
	// The patrol hurries while some socket is asking in vain.
	patrolPeriod, hurriedPeriod = 250 * time.Millisecond, 100 * time.Millisecond
	// A socket has stalled once a retransmission or a keepalive has gone unanswered for this
	// long. Each move that led nowhere doubles that, so a congested network gets no storm of them.
	stallAfter, maxStallDoublings = 400 * time.Millisecond, 3
	// A socket gets the longest wait if a fresh dial on its way gets through. On a crowded link
	// one socket can go unanswered for a while, and another network may be much slower.
	longestStall = stallAfter << maxStallDoublings
	// The accepting end gives up a socket that hears from the peer, and has repeated a segment this often in vain.
	blackHoleRetries = 4
	// mostAsks keeps the unanswered keepalives below the number at which the kernel ends the socket.
	mostAsks = 64
	// A stall counts as silence after this part of NCCL_KEEL_RECOVERY_TIMEOUT.
	silenceShare = 4
)

var (
	errReset     = errors.New("the connection was reset, or timed out")
	errBlackHole = errors.New("the peer's packets arrive, and the replies do not")
)

// listing is a stream's place on the patrol's list. Close empties it, so that the list keeps no closed connection in memory.
type listing = atomic.Pointer[Stream]

// watch puts the stream on the patrol's list. It needs s.mu.
func (s *Stream) watch() {
	s.visit.used = true
	if s.watched {
		return
	}
	s.watched = true
	h := s.hub
	h.mu.Lock()
	defer h.mu.Unlock()
	h.newcomers = append(h.newcomers, s.listing)
	if !h.patrolling {
		h.patrolling = true
		h.spawn(h.patrol)
	}
}

// visit is what the patrol remembers of a stream.
type visit struct {
	// used says that the stream has been written to since the last one.
	used     bool
	progress Position
	// segments is how many the socket had received, if it was repeating one in vain. Otherwise it is 0.
	segments uint32
}

// patrol allocates nothing while the same streams stay busy.
func (h *Hub) patrol() {
	timer := time.NewTimer(clock.OnBeat(patrolPeriod))
	defer timer.Stop()
	var streams []*listing
	for {
		select {
		case <-h.life.Done():
			return
		case <-timer.C:
		}
		h.locked(func() {
			streams = append(streams, h.newcomers...)
			h.newcomers = nil
		})
		kept, period := streams[:0], patrolPeriod
		for _, l := range streams {
			s := l.Load()
			if s == nil {
				continue
			}
			s.tidy()
			stays, doubted := s.inspect()
			if stays {
				kept = append(kept, l)
			}
			if doubted {
				period = hurriedPeriod
			}
		}
		timer.Reset(clock.OnBeat(period))
		clear(streams[len(kept):])
		streams = kept
		h.forgetWays(len(streams) == 0)
		h.blocks.trim(len(streams) == 0)
		if len(streams) == 0 && h.endPatrol() {
			return
		}
	}
}

func (h *Hub) endPatrol() bool {
	h.mu.Lock()
	defer h.mu.Unlock()
	h.patrolling = len(h.newcomers) > 0
	return !h.patrolling
}

// tidy closes the sockets that can bring nothing more.
func (s *Stream) tidy() {
	var unused []*socket
	s.locked(func() {
		if s.paused || s.closed {
			return
		}
		unused = s.spentFallback()
		if k := s.socket; k.ended != nil && s.drain(math.MaxUint64) == nil && k.dry {
			unused = append(unused, retire(k)...)
			s.refund()
			s.wake()
		}
	})
	closeAll(unused)
}

// inspect reports whether the stream is to stay on the list, and whether it may be about to stall.
func (s *Stream) inspect() (stays, doubted bool) {
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.err == nil && s.paused {
		return true, false
	}
	s.release()
	owed := s.flowing() && (s.acknowledged < s.written || s.awaited() || s.finishing && s.socket.fd.Unacknowledged() > 0)
	next := visit{progress: s.acknowledged + s.received}
	switch {
	case owed && next.progress == s.visit.progress:
		s.examine(&next)
	case s.flowing():
		s.answers()
		s.probe(s.socket.probing && s.awaited())
	}
	s.watched = s.err == nil && (owed || s.visit.used || s.spill.size > 0)
	s.visit = next
	return s.watched, s.dialler != nil && s.dialler.unanswered != 0 && s.dialler.condition == sound
}

// examine asks the kernel about a socket that has made no progress. It needs s.mu.
func (s *Stream) examine(next *visit) {
	status, d := s.socket.status(), s.dialler
	switch {
	case status.Finished && d != nil:
		s.end(io.EOF)
	case !status.Open && !status.Finished:
		s.end(errReset)
	case d == nil:
		if status.InFlight && status.Retries >= blackHoleRetries && status.Quiet >= longestStall && !s.final {
			s.examineReplies(next)
		}
	case status.Retries == 0 && s.cutOffWhileBlocked(status):
		s.setCondition(stalled)
	case status.Retries == 0 || d.unanswered != 0 && status.Quiet < clock.Since(d.unanswered):
		s.answers()
		s.probe(s.awaited())
	default:
		s.doubt()
	}
}

// cutOffWhileBlocked reports whether a dialler's socket waits for room at the peer, on a way that has
// failed. The kernel's own window probes back off to minutes. It needs s.mu.
func (s *Stream) cutOffWhileBlocked(status sock.Status) bool {
	r := s.dialler.route
	return status.Queued && !status.InFlight && status.Quiet > stallAfter && r.steers() && s.hub.askWay(s.socket.way(), r.offer.Handle) == fails
}

// doubt acts on a dialler's socket that asks in vain. It needs s.mu.
func (s *Stream) doubt() {
	d := s.dialler
	if d.unanswered == 0 {
		d.unanswered = clock.Now()
	}
	waited, threshold := clock.Since(d.unanswered), stallAfter<<min(d.futility.moves, maxStallDoublings)
	if d.condition < stalled && s.hub.askWay(s.socket.way(), d.route.offer.Handle) == works {
		threshold = longestStall
	}
	if waited >= max(threshold, s.hub.settings.RecoveryTimeout/silenceShare) {
		s.setCondition(silent)
	} else if waited >= threshold {
		s.setCondition(stalled)
	}
}

// examineReplies resets an acceptor's socket whose data is being dropped while the peer's keepalives
// arrive, as in an MTU black hole. Nothing else would tell the dialler, which alone can move. It needs s.mu.
func (s *Stream) examineReplies(next *visit) {
	fd := s.socket.fd
	next.segments = fd.Segments()
	if s.visit.segments != 0 && next.segments != s.visit.segments {
		fd.Abort()
		s.end(errBlackHole)
	}
}

// answers records that the socket works. It needs s.mu.
func (s *Stream) answers() {
	if d := s.dialler; d != nil {
		d.unanswered = 0
		if d.condition == stalled || d.condition == silent {
			s.setCondition(sound)
		}
	}
}

// Ask sends a keepalive on a socket that has been quiet for a second. An answer shows in [Stream.Status].
// It may draw a firewall's reset, so it is for the last moment before the peer is given up.
func (s *Stream) Ask() {
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.flowing() && s.socket.status().Retries < mostAsks {
		s.probe(false)
		s.probe(true)
		s.watch() // the patrol turns keepalives off again
	}
}

// probe turns keepalives on or off. A socket that awaits a reply has nothing to retransmit, so only
// they show whether its path works. An idle one has none, as they could draw a firewall's reset. It needs s.mu.
func (s *Stream) probe(on bool) {
	k := s.socket
	switch {
	case on == k.probing:
	case on:
		// In this order, the time that the socket has been quiet already counts.
		_ = k.fd.Set(append([]sock.Option{sock.KeepAliveOn}, sock.Heartbeat(time.Second)...)...)
	default:
		_ = k.fd.Set(sock.KeepAliveOff)
	}
	k.probing = on
}
