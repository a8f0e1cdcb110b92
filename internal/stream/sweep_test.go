package stream

import (
	"errors"
	"fmt"
	"sync/atomic"
	"testing"
	"time"

	"golang.org/x/sys/unix"

	"keel/internal/task"
	"keel/tests/seed"
	"keel/tests/sever"
)

// spell is how long calls go on failing. A peer that can never accept again is alive, and is waited for.
const spell = 30 * time.Millisecond

// countdown fails the Nth call after it has been armed, and with onwards all that follow for a spell.
type countdown struct {
	onwards bool
	armed   atomic.Bool
	hit     atomic.Pointer[time.Time]
	left    atomic.Int64
	// reading says that the last call was a read. Polling a socket again is the same point.
	reading atomic.Bool
}

func (c *countdown) veto(call string) error {
	if !c.armed.Load() {
		return nil
	}
	again := c.reading.Swap(call == "recv") && call == "recv"
	if !again && c.left.Add(-1) == 0 {
		c.hit.Store(new(time.Now()))
		return unix.ENOBUFS
	}
	if hit := c.hit.Load(); hit != nil && c.onwards && time.Since(*hit) < spell {
		return unix.ENOBUFS
	}
	return nil
}

// resumeUnder cuts a stream in the middle of a message, and returns the first error of either end.
// Its hosts check that nothing is left.
func resumeUnder(t *testing.T, c *countdown, atDialler bool) (failure error) {
	vetoes := map[bool]func(string) error{atDialler: c.veto}
	from, to := buffer(t), buffer(t)
	acceptor, offer := newHost(t, vetoes[false], nil).accept(t)
	k := &talker{Stream: newHost(t, vetoes[true], nil).dial(t, offer, false), buffer: from}
	l := &listener{Stream: acceptor, buffer: to}
	finish := sever.Cut(100)
	await(t, "the send", func() (bool, error) { return k.say(1000) })
	finish()
	c.armed.Store(true)
	await(t, "the messages, or an error", func() (bool, error) {
		if k.sent < 2 {
			_, failure = k.say(1000)
		}
		if damage := l.listen(); damage != nil && l.Err() == nil {
			return false, damage
		}
		failure = errors.Join(failure, l.Err(), report(l.Stream, k.Stream), k.Err())
		return l.heard == 2 || failure != nil, nil
	})
	return failure
}

func TestFailingEachCallOfAResumption(t *testing.T) {
	const leastPoints = 5
	for _, onwards := range []bool{false, true} {
		for _, atDialler := range []bool{false, true} {
			n, step := seed.Sample(4)
			for reached := true; reached && !t.Failed(); n += step {
				t.Run(fmt.Sprintf("onwards=%t/dialler=%t/%d", onwards, atDialler, n), func(t *testing.T) {
					c := &countdown{onwards: onwards}
					c.left.Store(int64(n))
					err := resumeUnder(t, c, atDialler)
					reached = c.hit.Load() != nil
					// A stream may fail only where its own socket or its memory has.
					if err != nil && !errors.Is(err, unix.ENOBUFS) && !errors.Is(err, errNoMemory) {
						t.Errorf("got %v", err)
					}
				})
			}
			if n <= leastPoints {
				t.Errorf("the sweep has only %d points", n)
			}
		}
	}
}

// A panic fails the stream's owner, who then takes its loans back and closes it. That must not panic again.
func TestAWriteThatHasPanickedLeavesAStreamThatCloses(t *testing.T) {
	for _, size := range []int{1000, LeastLoan} {
		for _, call := range []string{"send", "mmap"} {
			t.Run(fmt.Sprint(size, "/", call), func(t *testing.T) {
				var armed atomic.Bool
				veto := func(next string) error {
					if next == call && armed.CompareAndSwap(true, false) {
						panic("a test's panic")
					}
					return nil
				}
				from, to := buffer(t), buffer(t)
				acceptor, offer := newHost(t, nil, nil).accept(t)
				k := &talker{Stream: newHost(t, veto, nil).dial(t, offer, false), buffer: from}
				l := &listener{Stream: acceptor, buffer: to}
				await(t, "the socket", k.hasRoom)
				armed.Store(true)
				await(t, "the panic", func() (panicked bool, err error) {
					defer task.Recover(func(error) { panicked = true })
					_, err = k.say(size)
					return false, err
				})
				await(t, "the acknowledgement of what has left", func() (bool, error) {
					return k.socket.fd.Unacknowledged() == 0, l.listen()
				})
				k.ReclaimAll()
				k.Close()
			})
		}
	}
}
