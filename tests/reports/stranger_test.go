package reports

import (
	"errors"
	"io"
	"net"
	"os"
	"sync"
	"testing"
	"time"

	"keel/internal/peer"
	"keel/tests/harness"
	"keel/tests/stopwatch"
)

// door is a listener, and what is needed to knock at it.
type door struct {
	simulation
	listener *harness.Listener
	handle   peer.Handle
	// sender lives in a child, so that it has to dial afresh.
	sender *harness.Plugin
}

func newDoor(t *testing.T) door {
	s := simulation{harness.New(t, harness.TCP)}
	l, err := s.open().Listen(0)
	s.Must(err)
	h, err := peer.ParseHandle([peer.HandleSize]byte(l.Handle[:]))
	s.Must(err)
	return door{s, l, h, s.Spawn(harness.Options{}).Open(harness.NewestNet)}
}

// knock connects, says some words, and stays until the test ends.
func (d door) knock(words string) (*net.TCPConn, error) {
	c, err := net.DialTCP("tcp", nil, net.TCPAddrFromAddrPort(d.handle.Addrs[0]))
	if err != nil {
		return nil, err
	}
	d.T.Cleanup(func() { _ = c.Close() })
	// The listener may have pushed it out already.
	_, _ = io.WriteString(c, words)
	return c, nil
}

// admit connects the real sender, in far less time than a stranger is given to speak.
func (d door) admit() {
	d.T.Helper()
	dial, err := d.sender.Dial(0, d.listener.Handle)
	d.Must(err)
	var send, receive *harness.Comm
	watch := stopwatch.Start()
	d.Must(d.Poll(func() (_ bool, err error) {
		if send == nil {
			send, err = dial.Connect()
		}
		if receive == nil && err == nil {
			receive, err = d.listener.Accept()
		}
		return send != nil && receive != nil, err
	}))
	d.assert(watch.Elapsed() < 2*time.Second, "connecting took %v", watch.Elapsed())
	from, to := send.Memory(100, harness.Host), receive.Memory(100, harness.Host)
	d.Must(from.Fill(1))
	in, err := receive.Expect(to.Span)
	d.Must(err)
	out, err := send.Post(from.Span)
	d.Must(err)
	d.Wait(out, in)
	d.Must(to.Check(1))
}

// NVIDIA/nccl#1808
func TestStrangerIsIgnored(t *testing.T) {
	for name, c := range map[string]struct {
		words          string
		reset, ejected bool
	}{
		"Silent":     {},
		"ThreeBytes": {words: "KEE"},
		"HTTP":       {words: "GET / HTTP/1.1\r\nHost: localhost\r\n\r\n", ejected: true},
		"Reset":      {words: "KEEL", reset: true},
	} {
		t.Run(name, func(t *testing.T) {
			d := newDoor(t)
			stranger, err := d.knock(c.words)
			if d.Must(err); c.reset {
				d.Must(errors.Join(stranger.SetLinger(0), stranger.Close()))
			}
			if d.admit(); c.ejected {
				d.Must(stranger.SetDeadline(time.Now().Add(5 * time.Second)))
				answer, err := io.ReadAll(stranger)
				d.assert(len(answer) == 0 && !errors.Is(err, os.ErrDeadlineExceeded), "the stranger read %q, %v", answer, err)
			}
		})
	}
}

// NVIDIA/nccl#1808. The port may have belonged to an earlier job, or to an earlier listener.
func TestStaleTokenFailsOnlyItsHolder(t *testing.T) {
	for name, age := range map[string]func(*peer.Handle){
		"Process":  func(h *peer.Handle) { h.Node = peer.NewToken() },
		"Listener": func(h *peer.Handle) { h.Token = peer.NewToken() },
	} {
		t.Run(name, func(t *testing.T) {
			d := newDoor(t)
			old, stale := d.handle, d.listener.Handle
			age(&old)
			b := old.Bytes()
			copy(stale[:], b[:])
			dial, err := d.sender.Dial(0, stale)
			d.Must(err)
			d.fails(d.Poll(func() (bool, error) {
				c, err := dial.Connect()
				return c != nil, err
			}), harness.RemoteError)
			d.warned(1, "handle is stale")
			d.admit()
		})
	}
}

// NVIDIA/nccl#1808
func TestAThousandStrangers(t *testing.T) {
	const crowds, each, mostSockets = 4, 250, 140
	d := newDoor(t)
	var knocking, halfway sync.WaitGroup
	defer knocking.Wait()
	halfway.Add(crowds)
	for crowd := range crowds {
		knocking.Go(func() {
			for n := range each {
				if _, err := d.knock("KEEL"[:crowd]); err != nil {
					t.Error(err)
				}
				if n == each/2 {
					halfway.Done()
				}
			}
		})
	}
	halfway.Wait()
	d.admit()
	knocking.Wait()
	d.admit()
	watch := stopwatch.Start()
	d.Must(d.Poll(func() (bool, error) { return d.Process(0).Held()["socket"] <= mostSockets, nil }))
	d.assert(watch.Elapsed() < 2*time.Second, "the strangers kept their sockets for %v", watch.Elapsed())
}
