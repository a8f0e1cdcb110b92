package ncclnet

import (
	"bytes"
	"context"
	"errors"
	"maps"
	"math/rand/v2"
	"os"
	"strconv"
	"sync/atomic"
	"testing"
	"time"
	"unsafe"

	"golang.org/x/sys/unix"

	"keel/internal/cmem"
	"keel/internal/ledger"
	"keel/internal/peer"
	"keel/internal/settings"
	"keel/internal/task"
)

// tcpPair is a TCP connection between two instances, with a buffer for each end.
type tcpPair struct {
	*testing.T
	ctx              context.Context
	sending, hearing *Net
	listener         *Listener
	sender           *Sender
	receiver         *Receiver
	from, to         []byte
}

func (p *tcpPair) must(err error) {
	p.Helper()
	if err != nil {
		p.Fatal(err)
	}
}

// newTCPPair does not connect yet. veto is that of the sending instance.
func newTCPPair(t *testing.T, streams int, veto func(call string) error, extraSettings map[string]string) *tcpPair {
	const size = 16 << 20
	ctx, cancel := context.WithTimeout(t.Context(), time.Minute)
	t.Cleanup(cancel)
	p := &tcpPair{T: t, ctx: ctx}
	memory, err := cmem.Map(nil, 2*size)
	p.must(err)
	t.Cleanup(func() { p.must(cmem.Unmap(nil, memory)) })
	p.from, p.to = memory[:size], memory[size:]
	open := func(l *ledger.Ledger) *Net {
		env := map[string]string{
			"NCCL_SOCKET_IFNAME": "lo", "NCCL_KEEL_TRANSPORT": "tcp", "NCCL_KEEL_STAT": "0",
			"NCCL_SOCKET_NTHREADS": "1", "NCCL_NSOCKS_PERTHREAD": strconv.Itoa(streams),
		}
		maps.Copy(env, extraSettings)
		n, err := Open(Options{Ledger: l, Env: env})
		p.must(err)
		t.Cleanup(func() {
			p.must(n.Close())
			if held := l.Held(); len(held) > 0 {
				t.Errorf("still held: %v", held)
			}
		})
		return n
	}
	p.sending, p.hearing = open(&ledger.Ledger{Veto: veto}), open(new(ledger.Ledger))
	p.listener, err = p.hearing.Listen(0)
	p.must(err)
	return p
}

func (p *tcpPair) accept() {
	p.Helper()
	p.must(task.Poll(p.ctx, func() (_ bool, err error) {
		p.receiver, err = p.listener.Accept()
		return p.receiver != nil, err
	}))
}

func (p *tcpPair) connect() {
	p.Helper()
	var err error
	p.sender, err = p.sending.Dial(0, p.listener.Handle(), DialOptions{})
	p.must(err)
	p.must(task.Poll(p.ctx, p.sender.Connected))
	p.accept()
}

func (p *tcpPair) post(post func() (*Request, error)) (r *Request) {
	p.Helper()
	p.must(task.Poll(p.ctx, func() (_ bool, err error) {
		r, err = post()
		return r != nil, err
	}))
	return r
}

func (p *tcpPair) send(size int) *Request {
	return p.post(func() (*Request, error) { return p.sender.Send(Buffer{Addr: cmem.AddrOfBytes(p.from), Size: size}) })
}

func (p *tcpPair) receive(size int) *Request {
	return p.post(func() (*Request, error) { return p.receiver.Receive(Buffer{Addr: cmem.AddrOfBytes(p.to), Size: size}) })
}

func (p *tcpPair) finish(requests ...*Request) error {
	return task.Poll(p.ctx, func() (bool, error) {
		all := true
		for i, r := range requests {
			if r == nil {
				continue
			}
			done, err := r.Test(nil)
			if err != nil {
				return false, err
			} else if done {
				requests[i] = nil
			}
			all = all && done
		}
		return all, nil
	})
}

// prove moves a message that is large enough for every stream.
func (p *tcpPair) prove() {
	p.Helper()
	const size = 1 << 20
	_, _ = rand.NewChaCha8([32]byte{p.from[0] + 1}).Read(p.from[:size])
	p.must(p.finish(p.receive(size), p.send(size)))
	if !bytes.Equal(p.from[:size], p.to[:size]) {
		p.Fatal("the message arrived damaged")
	}
}

// extraStreams waits until this process sends on n extra streams, and returns their
// descriptors. They alone limit their unsent bytes.
func (p *tcpPair) extraStreams(n int) (fds []int) {
	p.Helper()
	p.must(task.Poll(p.ctx, func() (bool, error) {
		entries, err := os.ReadDir("/proc/self/fd")
		fds = nil
		for _, entry := range entries {
			fd, _ := strconv.Atoi(entry.Name())
			if limit, err := unix.GetsockoptInt(fd, unix.IPPROTO_TCP, unix.TCP_NOTSENT_LOWAT); err == nil && limit > 0 {
				fds = append(fds, fd)
			}
		}
		return len(fds) == n, errors.Join(err, p.sender.Err(), p.receiver.Err())
	}))
	return fds
}

// inode tells a socket from a later one with the same descriptor. It is 0 if that is closed.
func (p *tcpPair) inode(fd int) uint64 {
	var status unix.Stat_t
	_ = unix.Fstat(fd, &status)
	return status.Ino
}

// reset breaks the connection of a socket at both ends, as a firewall does.
func (p *tcpPair) reset(fd int) {
	nowhere := unix.RawSockaddr{Family: unix.AF_UNSPEC}
	if _, _, errno := unix.Syscall(unix.SYS_CONNECT, uintptr(fd), uintptr(unsafe.Pointer(&nowhere)), unsafe.Sizeof(nowhere)); errno != 0 {
		p.Fatal(errno)
	}
}

// A dial that loses a race, or is given up, leaves the receiver's words unread and so resets the stream.
func TestAnExtraStreamThatTheSenderAbandonsCostsNothing(t *testing.T) {
	p := newTCPPair(t, 0, nil, nil)
	node := p.sending.in.Node
	ch, err := node.Open(p.listener.handle, &opening{transport: settings.TCP})
	p.must(err)
	defer ch.Close(peer.Notice{})
	streams := awaitOffer(p.ctx, t, ch)
	main, err := node.DialStream(p.ctx, streams, 0)
	p.must(err)
	defer main.Close()
	p.accept()
	before := p.hearing.in.Ledger.Held()["socket"]
	for label := uint64(1); label <= 100; label++ {
		dialling, cancel := context.WithTimeout(p.ctx, time.Duration(label)*10*time.Microsecond)
		if c, err := node.DialStream(dialling, streams, label); err == nil {
			p.must(c.Close())
		}
		cancel()
	}
	p.must(task.Poll(p.ctx, func() (bool, error) { return p.hearing.in.Ledger.Held()["socket"] <= before, nil }))
	time.Sleep(400 * time.Millisecond) // a broken stream first waits for the peer's reason
	p.must(main.WriteAll(chunk(0, 5, 0, 5)))
	p.must(errors.Join(p.finish(p.receive(5)), p.receiver.Err()))
}

func TestIdleExtraStreamsMayBreak(t *testing.T) {
	const streams = 3
	for _, used := range []bool{false, true} {
		t.Run("used="+strconv.FormatBool(used), func(t *testing.T) {
			p := newTCPPair(t, streams, nil, nil)
			p.connect()
			for range streams {
				if used {
					p.prove()
				}
				before := p.extraStreams(streams)
				broken := p.inode(before[0])
				p.reset(before[0])
				// Another takes its place.
				p.must(task.Poll(p.ctx, func() (bool, error) { return p.inode(before[0]) != broken, nil }))
			}
			p.prove()
		})
	}
}

func TestExtraStreamsThatCannotBeOpenedCostOnlyThemselves(t *testing.T) {
	const needed = 2 // the control connection and the main stream
	for name, outcome := range map[string]func(ended <-chan struct{}) error{
		"no ports": func(<-chan struct{}) error { return unix.EADDRNOTAVAIL },
		"refused":  func(<-chan struct{}) error { return unix.ECONNREFUSED },
		"denied":   func(<-chan struct{}) error { return unix.EPERM },
		"stalled":  func(ended <-chan struct{}) error { <-ended; return nil },
	} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			var dials atomic.Int32
			p := newTCPPair(t, 3, func(call string) error {
				if call == "connect" && dials.Add(1) > needed+1 {
					return outcome(t.Context().Done())
				}
				return nil
			}, nil)
			p.connect()
			p.prove()
			if dials.Load() <= needed+1 {
				t.Errorf("only %d dials were made", dials.Load())
			}
		})
	}
}

// loseData resets an extra stream that holds a part of a message, and returns how the message ends.
func (p *tcpPair) loseData() error {
	p.connect()
	_, _ = rand.NewChaCha8([32]byte{}).Read(p.from)
	stream := p.extraStreams(1)[0]
	send := p.send(len(p.from))
	p.must(task.Poll(p.ctx, func() (bool, error) {
		_, err := send.Test(nil)
		unsent, _ := unix.IoctlGetInt(stream, unix.SIOCOUTQ)
		return unsent > 0, err
	}))
	p.reset(stream)
	return p.finish(p.receive(len(p.to)), send)
}

func TestAnExtraStreamThatLosesDataRepeatsIt(t *testing.T) {
	p := newTCPPair(t, 1, nil, nil)
	p.must(p.loseData())
	if !bytes.Equal(p.from, p.to) {
		t.Error("the message arrived damaged")
	}
}

// The loss must be an error and not a hang.
func TestWithoutReplayAnExtraStreamThatLosesDataFailsTheConnection(t *testing.T) {
	p := newTCPPair(t, 1, nil, map[string]string{"NCCL_KEEL_RECOVERY_TIMEOUT": "0"})
	if err := p.loseData(); !errors.Is(err, ErrRemote) {
		t.Errorf("the message ended with %v", err)
	}
}
