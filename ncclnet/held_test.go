package ncclnet

// On TCP the kernel may hold back small messages and closing notices, for 0.2 s if nobody pushes them out.

import (
	"bytes"
	"errors"
	"math/rand/v2"
	"strings"
	"testing"
	"time"

	"golang.org/x/sys/unix"

	"keel/internal/cmem"
	"keel/internal/peer"
	"keel/ncclnet/internal/tcp"
	"keel/tests/seed"
	"keel/tests/stopwatch"
)

// A test repeats its case so often that waiting for the kernel's timer would exceed its bound many times.
const (
	heldRepeats = 40
	heldBound   = 700 * time.Millisecond
)

// spreadSize is that of a message which may take an extra stream.
const spreadSize = 128 << 10

// slide posts messages of some sizes from consecutive memory, with a window of them in flight, until all have finished.
func (p *tcpPair) slide(sizes []int, window int, memory []byte, post func(Buffer) (*Request, error)) {
	p.Helper()
	var inFlight []*Request
	endsLarge := sizes[len(sizes)-1] == spreadSize
	for len(sizes) > 0 || len(inFlight) > 0 {
		p.must(p.ctx.Err())
		if len(sizes) > 0 && len(inFlight) < window {
			inFlight = append(inFlight, p.post(func() (*Request, error) {
				return post(Buffer{Addr: cmem.AddrOfBytes(memory), Size: sizes[0]})
			}))
			memory, sizes = memory[sizes[0]:], sizes[1:]
			continue
		}
		if endsLarge && len(sizes) == 0 && len(inFlight) == 1 {
			time.Sleep(100 * time.Microsecond) // an extra stream may finish the last one without the caller
		}
		done, err := inFlight[0].Test(nil)
		p.must(err)
		if done {
			inFlight = inFlight[1:]
		}
	}
}

func TestFinishedSendsAreNotHeldBack(t *testing.T) {
	// Otherwise a slow machine would seldom hold anything back.
	defer func(usual time.Duration) { tcp.CorkSpan = usual }(tcp.CorkSpan)
	tcp.CorkSpan = time.Hour
	for name, tail := range map[string][]int{"small": nil, "ending on another stream": {spreadSize}} {
		t.Run(name, func(t *testing.T) {
			p := newTCPPair(t, 1, nil, nil)
			p.connect()
			random := rand.New(rand.NewPCG(seed.Value(), 0))
			_, _ = rand.NewChaCha8([32]byte{}).Read(p.from[:2*spreadSize])
			// A passing acknowledgement also pushes data out, so only a few rounds would meet the timer.
			const rounds, timer = 5 * heldRepeats, 150 * time.Millisecond
			var stalled time.Duration
			watch := stopwatch.Start()
			for range rounds {
				sizes := make([]int, 20+random.IntN(20))
				for i := range sizes {
					sizes[i] = random.IntN(200)
				}
				sizes = append(sizes, tail...)
				total := 0
				for _, size := range sizes {
					total += size
				}
				clear(p.to[:total])
				p.slide(sizes, 3+random.IntN(3), p.from, p.sender.Send)
				sent := time.Now()
				p.slide(sizes, 8, p.to, func(b Buffer) (*Request, error) { return p.receiver.Receive(b) })
				if took := time.Since(sent); took > timer {
					stalled += took
				}
				if !bytes.Equal(p.from[:total], p.to[:total]) {
					t.Fatalf("messages of %v bytes arrived damaged", sizes)
				}
			}
			if watch.Discount(stalled) > heldBound {
				t.Errorf("receiving what has been sent stalled for %v in all", stalled)
			}
			p.must(errors.Join(p.sender.Close(), p.receiver.Close(), p.listener.Close()))
		})
	}
}

// connectAsThePlugin makes a connection whose closing notices are held back.
func (p *tcpPair) connectAsThePlugin() {
	p.connect()
	p.sender.comm.HoldsNotice = true
	p.receiver.comm.HoldsNotice = true
}

func TestWhoeverNeedsAClosingNoticeGetsItAtOnce(t *testing.T) {
	waits := map[string]func(p *tcpPair) error{
		"a receive": func(p *tcpPair) error {
			waiting := p.receive(1)
			p.must(p.sender.Close())
			return p.finish(waiting)
		},
		"a send": func(p *tcpPair) error {
			waiting := p.send(len(p.from))
			p.must(p.receiver.Close())
			return p.finish(waiting)
		},
	}
	for name, wait := range waits {
		for _, recovery := range []string{"60", "0"} {
			t.Run(name+"/recovery="+recovery, func(t *testing.T) {
				p := newTCPPair(t, 0, nil, map[string]string{"NCCL_KEEL_RECOVERY_TIMEOUT": recovery, "NCCL_SOCKET_NTHREADS": "0"})
				stopwatch.Within(t, heldBound, "ending the waits", func() {
					for range heldRepeats {
						p.connectAsThePlugin()
						if err := wait(p); !errors.Is(err, peer.ErrLeft) {
							t.Errorf("got %v, want the peer's orderly close", err)
						}
						p.must(errors.Join(p.sender.Close(), p.receiver.Close()))
					}
				})
				p.must(p.listener.Close())
			})
		}
	}
}

// The peer asks for the notice once, when the stream ends. That may be before the notice has been written.
func TestAClosingNoticeThatWasAskedForIsNotHeldBack(t *testing.T) {
	for _, recovery := range []string{"60", "0"} {
		t.Run("recovery="+recovery, func(t *testing.T) {
			p := newTCPPair(t, 0, nil, map[string]string{"NCCL_KEEL_RECOVERY_TIMEOUT": recovery, "NCCL_SOCKET_NTHREADS": "0"})
			stopwatch.Within(t, 3*heldBound, "ending the waits", func() {
				for range heldRepeats {
					p.connectAsThePlugin()
					waiting := p.receive(1)
					// Close waits for the connection's goroutines between the two.
					c := p.sender.comm
					c.Tasks.Go(func() {
						<-c.Over
						time.Sleep(5 * time.Millisecond)
					})
					closed := make(chan error)
					go func() { closed <- p.sender.Close() }()
					if err := p.finish(waiting); !errors.Is(err, peer.ErrLeft) {
						t.Errorf("got %v, want the peer's orderly close", err)
					}
					p.must(errors.Join(<-closed, p.receiver.Close()))
				}
			})
			p.must(p.listener.Close())
		})
	}
}

func TestAnIdleSenderHearsOfAClose(t *testing.T) {
	p := newTCPPair(t, 0, nil, map[string]string{"NCCL_SOCKET_NTHREADS": "0"})
	p.connectAsThePlugin()
	p.must(p.receiver.Close())
	stopwatch.Within(t, time.Second, "the notice", func() {
		select {
		case <-p.sender.Done():
		case <-p.ctx.Done():
		}
	})
	if err := p.sender.Err(); !errors.Is(err, peer.ErrLeft) {
		t.Errorf("got %v, want the peer's orderly close", err)
	}
	p.must(errors.Join(p.sender.Close(), p.listener.Close()))
}

func TestAProgramThatWaitsForACloseHearsOfItAtOnce(t *testing.T) {
	p := newTCPPair(t, 0, nil, nil)
	stopwatch.Within(t, heldBound, "the notices", func() {
		for range heldRepeats {
			p.connect()
			p.must(p.receiver.Close())
			select {
			case <-p.sender.Done():
			case <-p.ctx.Done():
			}
			p.must(p.sender.Close())
		}
	})
	p.must(p.listener.Close())
}

// Small payloads are copied by Keel, and larger ones by the kernel.
func TestSendingUnreadableMemoryIsAnErrorAtAnySize(t *testing.T) {
	p := newTCPPair(t, 0, nil, nil)
	p.must(unix.Mprotect(p.from, unix.PROT_NONE))
	for _, size := range []int{1, 128, 129, 1 << 20} {
		p.connect()
		r, err := p.sender.Send(Buffer{Addr: cmem.AddrOfBytes(p.from), Size: size})
		if err == nil {
			err = p.finish(r)
		}
		if err == nil || !strings.Contains(err.Error(), unix.EFAULT.Error()) {
			t.Errorf("%d bytes gave %v, want a bad address", size, err)
		}
		p.must(errors.Join(p.sender.Close(), p.receiver.Close()))
	}
	p.must(p.listener.Close())
}
