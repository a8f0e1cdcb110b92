package stream

import (
	"time"

	"keel/internal/sock"
	"keel/internal/task"
)

type direction int

const (
	input direction = iota
	output
	directions
)

// Attempt is a step that does not wait. It reports whether it is done.
type Attempt func() (done bool, err error)

// waiter is the state of the one goroutine that may wait for a stream.
type waiter struct {
	attempt Attempt
	done    bool
	err     error
	// wakes, which the stream's lock guards, ends a wait for a socket that can be used.
	wakes task.Signal
}

// AwaitInput repeats an attempt whenever there may be more to read, until it is done or fails.
// One goroutine at a time may wait for a stream, and not for one that is polled. The attempt
// must not take a lock under which the stream is closed.
func (s *Stream) AwaitInput(attempt Attempt) error { return s.await(input, attempt) }

// AwaitOutput is AwaitInput for room to write.
func (s *Stream) AwaitOutput(attempt Attempt) error { return s.await(output, attempt) }

func (s *Stream) await(d direction, attempt Attempt) error {
	w := &s.waiter
	w.attempt = attempt
	for w.done = false; !w.done; {
		wait, wakes := s.prepareWait(d)
		if wait != nil {
			_ = wait() // it fails when the stream has changed, which the next round looks at
			continue
		}
		if !w.try() {
			<-wakes
		}
	}
	return w.err
}

func (w *waiter) try() bool {
	w.done, w.err = w.attempt()
	w.done = w.done || w.err != nil
	return w.done
}

// prepareWait returns the function that waits for the socket, or nil if that is of no use at present.
func (s *Stream) prepareWait(d direction) (func() error, task.Signal) {
	s.mu.Lock()
	defer s.mu.Unlock()
	k, w := s.socket, &s.waiter
	if w.wakes == nil {
		w.wakes = task.NewSignal()
	}
	if k == nil || k.closed || s.paused || s.err != nil || d == input && k.dry || d == output && k.ended != nil {
		return nil, w.wakes
	}
	if k.interrupted {
		k.interrupted = false
		_ = k.conn.SetDeadline(time.Time{})
	}
	if k.waits[d] == nil {
		on := [...]func(func(sock.FD) (bool, error)) func() error{input: k.conn.OnReadable, output: k.conn.OnWritable}[d]
		k.waits[d] = on(func(sock.FD) (bool, error) { return w.try(), nil })
	}
	return k.waits[d], w.wakes
}

// wake makes a waiter look again. It needs s.mu.
func (s *Stream) wake() {
	if s.waiter.wakes == nil {
		return
	}
	s.waiter.wakes.Raise()
	if s.socket != nil {
		s.socket.interrupt()
	}
}

// Wake makes the goroutine that waits for the stream repeat its attempt.
func (s *Stream) Wake() { s.locked(s.wake) }

// mutedBytes is how much a muted socket takes in silence. The kernel raises the limit of its buffer to
// match. With 16 KiB, the wake-ups made an alltoall of 64 KiB take 48 µs instead of 35.
const mutedBytes = 2 << 20

// Mute keeps arrivals from waking any thread, for a time in which a caller polls the stream.
// What is unread when that ends wakes the goroutine that waits.
func (s *Stream) Mute(on bool) {
	s.mu.Lock()
	defer s.mu.Unlock()
	s.muted = on
	if k := s.socket; k != nil && !k.closed {
		k.mute(on)
	}
}

func (k *socket) mute(on bool) {
	if on {
		k.fd.WakeAt(mutedBytes)
	} else {
		k.fd.WakeAt(1)
	}
}
