package ncclnet

import (
	"errors"
	"strings"
	"sync/atomic"
	"testing"
	"time"

	"golang.org/x/sys/unix"

	"keel/internal/task"
)

// failing returns a veto that fails a call for a while, from its nth on.
func failing(call string, nth int32, errno unix.Errno, d time.Duration) func(string) error {
	var calls atomic.Int32
	var first atomic.Pointer[time.Time]
	return func(name string) error {
		if name != call || calls.Add(1) < nth {
			return nil
		}
		first.CompareAndSwap(nil, new(time.Now()))
		if time.Since(*first.Load()) < d {
			return errno
		}
		return nil
	}
}

func TestConnectingOutlastsAnObstacle(t *testing.T) {
	for _, errno := range []unix.Errno{unix.ECONNREFUSED, unix.ECONNRESET, unix.EHOSTUNREACH, unix.EACCES, unix.EPERM, unix.EADDRNOTAVAIL, unix.EAGAIN, unix.ETIMEDOUT} {
		for nth, dial := range []string{"control", "stream"} {
			t.Run(unix.ErrnoName(errno)+"/"+dial, func(t *testing.T) {
				t.Parallel()
				p := newTCPPair(t, 0, failing("connect", int32(nth+1), errno, 200*time.Millisecond), nil)
				p.connect()
				p.prove()
			})
		}
	}
}

func TestNoSocketOptionIsNeeded(t *testing.T) {
	p := newTCPPair(t, 2, failing("setsockopt", 1, unix.ENOPROTOOPT, time.Hour), nil)
	p.connect()
	p.prove()
}

func TestRunningOutOfPortsIsNamed(t *testing.T) {
	for nth, dial := range []string{"control", "stream"} {
		t.Run(dial, func(t *testing.T) {
			t.Parallel()
			p := newTCPPair(t, 0, failing("connect", int32(nth+1), unix.EADDRNOTAVAIL, time.Hour), nil)
			s, err := p.sending.Dial(0, p.listener.Handle(), DialOptions{})
			p.must(err)
			err = task.Poll(p.ctx, s.Connected)
			if err == nil || errors.Is(err, ErrRemote) || !strings.Contains(err.Error(), "ip_local_port_range") || strings.Contains(err.Error(), "IFNAME") {
				t.Errorf("got %v", err)
			}
		})
	}
}

// The listener that waits meanwhile is not failed, then or later.
func TestAcceptingOutlastsALackOfDescriptors(t *testing.T) {
	p := newTCPPair(t, 0, failing("accept", 1, unix.EMFILE, 400*time.Millisecond), nil)
	p.sending, p.hearing = p.hearing, p.sending
	var err error
	p.listener, err = p.hearing.Listen(0)
	p.must(err)
	p.sender, err = p.sending.Dial(0, p.listener.Handle(), DialOptions{})
	p.must(err)
	p.accept()
	p.must(task.Poll(p.ctx, p.sender.Connected))
	p.prove()
}
