package stream

import (
	"errors"
	"io"

	"keel/internal/sock"
	"keel/internal/wire"
)

var errNoMemory = errors.New("no memory is left to keep its TCP stream's data; see ulimit -v")

// receiving is the direction that arrives at this end.
type receiving struct {
	// received counts the bytes that have been taken from the sockets. The last of them may
	// be in spill, which holds what an old socket had brought before anyone asked for it.
	received Position
	spill    log
	// fallback is the socket before this one, which was given the bytes up to fallbackUntil and
	// may yet deliver them. It matters if the peer leaves before it has repeated them all.
	fallback      *socket
	fallbackUntil Position
	// bulk says that a large payload has come, and stopped that this end reads no more.
	bulk, stopped bool
	// muted says that a caller is polling; see [Stream.Mute].
	muted bool
}

// read fills as much of spans as has arrived. It returns an error only once nothing more can.
func (s *Stream) read(spans []sock.Span) (int, error) {
	s.mu.Lock()
	defer s.mu.Unlock()
	switch {
	case s.stopped || s.closed:
		return 0, ErrClosed
	case s.spill.size > 0:
		return s.spill.moveOut(spans), nil
	case s.socket == nil || s.paused:
		return 0, s.err
	}
	if n := s.receive(spans); n > 0 {
		return n, nil
	}
	return 0, s.err
}

// repeated takes the bytes that a fallback brings a second time. Nobody reads it.
var repeated [16 << 10]byte

// receive reads from the socket. It needs s.mu.
func (s *Stream) receive(spans []sock.Span) int {
	k := s.socket
	for k.next < s.received {
		if s.receiveFrom(k, []sock.Span{sock.SpanOf(repeated[:min(s.received-k.next, Position(len(repeated)))])}) == 0 {
			return 0
		}
	}
	n := s.receiveFrom(k, spans)
	s.received += Position(n)
	if s.fallback != nil && s.received >= s.fallbackUntil {
		s.watch() // the patrol closes it
	}
	return n
}

func (s *Stream) receiveFrom(k *socket, spans []sock.Span) int {
	if k.dry {
		return 0
	}
	n, err := k.fd.Receive(spans)
	k.next += Position(n)
	if err != nil {
		k.dry = true
		s.end(err)
		if s.dialler == nil && !s.final {
			s.notify()
		}
	}
	return n
}

// drain moves to the spill what the socket has brought before a position. It needs s.mu.
func (s *Stream) drain(to Position) error {
	defer s.spill.drop(0) // which gives back a block that has stayed empty
	for s.received < to && !s.socket.dry {
		space, err := s.spill.space()
		if err != nil {
			return errNoMemory
		}
		n := s.receive([]sock.Span{space})
		if n == 0 {
			break
		}
		s.spill.commit(uint64(n))
		s.watch()
	}
	return nil
}

// spentFallback gives up a fallback that can bring nothing new, and returns it for [closeAll]. It needs s.mu.
func (s *Stream) spentFallback() (unused []*socket) {
	if s.fallback != nil && s.received >= s.fallbackUntil {
		unused, s.fallback = retire(s.fallback), nil
	}
	return unused
}

// fallBack goes on reading from the socket before this one. It needs s.mu.
func (s *Stream) fallBack() {
	if unused := retire(s.socket); unused != nil {
		s.spawn(func() { closeAll(unused) })
	}
	s.wake()
	s.socket, s.fallback = s.fallback, nil
	s.socket.mute(s.muted)
}

// expectBulk suits the socket to large payloads. Having replied to the greeting, the kernel holds
// back acknowledgements. On loopback that halves the latency of a message of 32 KiB, but costs a
// stream of 256 KiB messages up to 30%.
func (s *Stream) expectBulk() {
	s.mu.Lock()
	defer s.mu.Unlock()
	s.bulk = true
	if !s.socket.closed {
		_ = s.socket.fd.Set(sock.QuickAck) // failing costs only speed
	}
}

// StopReading makes every read fail, and lets writing go on.
func (s *Stream) StopReading() {
	s.mu.Lock()
	defer s.mu.Unlock()
	s.stopped = true
	s.wake()
}

// Loss is the accepting end's word that a socket has ended. The end that dialled may not
// know: a proxy can acknowledge bytes and lose them.
type Loss struct {
	epoch uint32
	// Received is how many bytes the stream has delivered.
	Received Position
}

// Code implements [wire.Message].
func (l *Loss) Code(c *wire.Coder) {
	wire.Int(c, &l.epoch)
	wire.Int(c, &l.Received)
}

// Loss reports whether the socket has ended and been read dry, and no other has come yet.
func (s *Stream) Loss() (Loss, bool) {
	s.mu.Lock()
	defer s.mu.Unlock()
	return Loss{s.epoch, s.received}, s.socket != nil && s.socket.dry && !s.closed
}

// Lose gives the end that dialled the other's [Loss].
func (s *Stream) Lose(l Loss) error {
	s.mu.Lock()
	defer s.mu.Unlock()
	switch {
	case l.epoch != s.epoch: // that socket has been replaced
	case l.Received > s.written:
		s.fail(impossible(l.Received, s.written))
	case s.err == nil:
		s.wanted = s.wanted || l.Received < s.written
		// With nothing lost and nothing to send, even a stream without replay has no cause to fail yet.
		if s.wanted || !s.final {
			s.end(io.ErrUnexpectedEOF)
		}
	}
	return s.err
}
