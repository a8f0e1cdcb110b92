package stream

// A write gives the kernel what it takes, and puts the same bytes in the log. Small pieces are
// copied there. A large one is only borrowed, since the peer's kernel has often acknowledged it
// before its owner needs it back. The log loses what has been acknowledged whenever it is about
// to grow, so it never holds much more than the socket's send buffer does.

import (
	"time"

	"keel/internal/sock"
)

const (
	// LeastLoan is the size from which a payload is borrowed, and not copied.
	LeastLoan = 32 << 10
	// With this much behind it in the socket, a payload can wait for its acknowledgement while the wire stays busy.
	cushion = 1 << 20
	// A loan ends when acknowledgements have paused for this long. The peer may not be reading.
	loanPatience = 2 * time.Millisecond
)

// sending is the direction that leaves this end.
type sending struct {
	// acknowledged <= sent <= written. The socket lags behind written only after a resumption.
	written, sent, acknowledged Position
	// answered is how far the peer's replies have come.
	answered Position
	// log holds the last bytes before written: all that are unacknowledged, unless replay is off or memory ran out.
	log log
	// wanted says that a write has been refused for want of a socket.
	wanted bool
	// finishing says that the peer is to see the end of the stream after its last byte.
	finishing bool

	// reclaimed is how far the loans have ended. progress is when Reclaim saw acknowledged reach seen.
	reclaimed, seen Position
	progress        time.Time
}

// oldest returns the first position that can be sent again.
func (o *sending) oldest() Position { return o.written - Position(o.log.size) }

// awaited reports whether the peer owes a reply. It needs s.mu.
func (s *Stream) awaited() bool { return s.config.Answered && s.answered < s.written }

// write returns how much of spans the stream has taken. For more, see [sock.FD.Send].
func (s *Stream) write(spans []sock.Span, more bool) (int, error) {
	s.mu.Lock()
	defer s.mu.Unlock()
	if !s.catchUp() {
		return 0, s.refuse()
	}
	n, err := s.socket.fd.Send(spans, more)
	if err != nil {
		s.end(err)
		return 0, s.refuse()
	}
	s.record(spans, uint64(n))
	return n, nil
}

// Push sends what a flush has let the kernel keep.
func (s *Stream) Push() {
	s.mu.Lock()
	defer s.mu.Unlock()
	if k := s.socket; k != nil && !k.closed {
		k.fd.Push()
	}
}

// refuse notes that a caller could not write, and returns the stream's error, if any. It needs s.mu.
func (s *Stream) refuse() error {
	if s.socket != nil && s.socket.ended != nil {
		s.wanted = true
		s.assess()
	}
	return s.err
}

// record logs the first n bytes of spans, which the socket has taken. It needs s.mu.
func (s *Stream) record(spans []sock.Span, n uint64) {
	s.sent += Position(n)
	if !s.hub.replays {
		s.written = s.sent
		return
	}
	if n == 0 {
		return
	}
	s.watch()
	// Asking costs a system call, and so is done only where it may spare a block or a large copy.
	known := s.acknowledged
	if s.log.filling != nil && n > s.log.room() || n >= LeastLoan {
		known = s.askKernel()
		s.acknowledge(known)
	}
	for _, span := range spans {
		if n == 0 {
			break
		}
		span.Size = min(span.Size, n)
		n -= span.Size
		skipped := min(uint64(max(known, s.written)-s.written), span.Size)
		s.written += Position(span.Size)
		s.keep(span.After(skipped), span.Size >= LeastLoan)
	}
	s.acknowledged = known
}

// keep appends to the log. Replay is optional: without memory the stream goes on, and only
// cannot repeat what it has sent so far. It needs s.mu.
func (s *Stream) keep(span sock.Span, borrow bool) {
	switch {
	case span.Size == 0:
	case borrow:
		s.log.append(segment{Span: span})
	default:
		if _, err := s.log.copyIn(span); err != nil {
			s.log.clear()
		}
	}
}

// askKernel returns how far the peer's kernel has acknowledged. It needs s.mu.
func (s *Stream) askKernel() Position {
	queued := Position(s.socket.fd.Unacknowledged())
	return s.sent - min(queued, s.sent-s.acknowledged)
}

// release drops from the log what the peer's kernel has acknowledged. That counts only on a
// socket which the peer is going to read. It needs s.mu.
func (s *Stream) release() {
	if s.acknowledged < s.sent && s.flowing() {
		s.acknowledge(s.askKernel())
	}
}

// acknowledge needs s.mu. The kernel is ahead of the log while a write is being recorded, and after a panic in that.
func (s *Stream) acknowledge(to Position) {
	to = min(to, s.written)
	s.acknowledged = max(s.acknowledged, to)
	if oldest := s.oldest(); to > oldest {
		s.log.drop(uint64(to - oldest))
	}
}

// flowing reports whether the socket may be written to. It needs s.mu.
func (s *Stream) flowing() bool {
	return s.socket != nil && s.socket.ended == nil && !s.paused && s.err == nil
}

// catchUp repeats what the peer has missed, and reports whether new bytes may follow. It needs s.mu.
func (s *Stream) catchUp() bool {
	for s.flowing() && s.sent < s.written {
		var room [32]sock.Span
		n, err := s.socket.fd.Send(s.log.spans(uint64(s.sent-s.oldest()), room[:]), false)
		if err != nil {
			s.end(err)
		}
		if n == 0 {
			return false
		}
		s.sent += Position(n)
		s.sendFinish()
	}
	return s.flowing()
}

// hasRoom reports whether a write would take something.
func (s *Stream) hasRoom() (bool, error) {
	s.mu.Lock()
	defer s.mu.Unlock()
	if !s.catchUp() {
		return false, s.refuse()
	}
	return s.socket.fd.Writable(), nil
}

// AwaitRoom waits until a write would take something, as [Stream.AwaitOutput] does.
func (s *Stream) AwaitRoom() error { return s.AwaitOutput(s.hasRoom) }

// Reclaim tries to end the loan of the payloads that were written before a position, and
// reports whether it has. It waits for their acknowledgement only while that costs nothing:
// while acknowledgements keep coming, and the socket or, as busy says, the caller has more to
// send. Otherwise it copies them, so a send never depends on the peer's calls.
func (s *Stream) Reclaim(to Position, busy bool) bool {
	// The lock may be held across a long write, and the caller will be back.
	if !s.mu.TryLock() {
		return false
	}
	defer s.mu.Unlock()
	if to <= max(s.reclaimed, s.oldest()) {
		return true
	}
	s.release()
	if to <= s.oldest() {
		return true
	}
	if busy || s.written-to >= cushion {
		now := time.Now()
		if s.acknowledged != s.seen {
			s.seen, s.progress = s.acknowledged, now
		}
		if now.Sub(s.progress) < loanPatience {
			return false
		}
	}
	return s.own(to)
}

// ReclaimAll ends every loan at once, by copying what is unacknowledged.
func (s *Stream) ReclaimAll() {
	s.mu.Lock()
	defer s.mu.Unlock()
	s.release()
	if !s.own(s.written) {
		s.fail(errNoMemory)
		s.log.clear()
	}
}

// own copies what is lent before a position. If memory has run out it gives the log up
// instead, unless that holds the only copy of something. It needs s.mu.
func (s *Stream) own(to Position) bool {
	if to > max(s.reclaimed, s.oldest()) && s.log.own(uint64(to-s.oldest())) != nil {
		if s.sent < s.written {
			return false
		}
		s.log.clear()
	}
	s.reclaimed = max(s.reclaimed, to)
	return true
}

// Answer says that the peer has replied to all that was written before a position. That ends its loans.
func (s *Stream) Answer(to Position) {
	s.mu.Lock()
	defer s.mu.Unlock()
	s.answered, s.sent = to, max(s.sent, to)
	s.acknowledge(to)
}

// Finish lets the peer's socket end after the last byte. Nothing may be written afterwards.
func (s *Stream) Finish() {
	s.mu.Lock()
	defer s.mu.Unlock()
	s.finishing = true
	if !s.final {
		s.watch() // the end may get no answer
	}
	s.sendFinish()
}

// sendFinish needs s.mu.
func (s *Stream) sendFinish() {
	if s.finishing && s.sent == s.written && s.flowing() {
		s.socket.fd.StopWriting()
	}
}

// Load is how much a stream has carried.
type Load struct {
	// Acknowledged is how far the peer's kernel has got.
	Acknowledged Position
	// Sending grows while the socket has data on its way. It starts again with each socket.
	Sending time.Duration
}

// Load reports false if it would have to wait for a write, unless it may.
func (s *Stream) Load(wait bool) (Load, bool) {
	if wait {
		s.mu.Lock()
	} else if !s.mu.TryLock() {
		return Load{}, false
	}
	defer s.mu.Unlock()
	s.release()
	load := Load{Acknowledged: s.acknowledged}
	if s.flowing() {
		load.Sending = s.socket.fd.Sending()
	}
	return load, true
}
