package ncclnet_test

import (
	"bytes"
	"cmp"
	"context"
	"errors"
	"io"
	"maps"
	"math/rand/v2"
	"net"
	"testing"
	"time"

	"golang.org/x/sys/unix"

	"keel/internal/ledger"
	"keel/internal/mem"
	"keel/internal/task"
	"keel/ncclnet"
	"keel/tests/simnic"
	"keel/tests/stopwatch"
)

// rig is the settings of a wire.
type rig map[string]string

func tcp() rig { return rig{"NCCL_KEEL_TRANSPORT": "tcp"} }

func simulated(t testing.TB, config simnic.Config) rig {
	return rig{"NCCL_KEEL_TRANSPORT": "verbs", "SYSFS_PATH": simnic.Start(t, config).Sysfs()}
}

func onEachRig(t *testing.T, test func(*testing.T, rig)) {
	t.Run("tcp", func(t *testing.T) { test(t, tcp()) })
	t.Run("verbs", func(t *testing.T) { test(t, simulated(t, simnic.Default())) })
}

func check(tb testing.TB, err error) {
	tb.Helper()
	if err != nil {
		tb.Fatal(err)
	}
}

// open returns a network that must hold nothing once the test has ended.
func (r rig) open(tb testing.TB, log func(warning bool, line string)) *ncclnet.Net {
	env := map[string]string{"NCCL_SOCKET_IFNAME": "lo", "NCCL_KEEL_STAT": "0"}
	maps.Copy(env, r)
	l := new(ledger.Ledger)
	n, err := ncclnet.Open(ncclnet.Options{Env: env, Ledger: l, Log: log})
	check(tb, err)
	tb.Cleanup(func() {
		check(tb, n.Close())
		if held := l.Held(); len(held) > 0 {
			tb.Errorf("still held: %v", held)
		}
	})
	return n
}

// connect returns both ends of a connection between instances that must not warn.
func (r rig) connect(tb testing.TB) (*ncclnet.Sender, *ncclnet.Receiver) {
	quiet := func(warning bool, line string) {
		if warning {
			tb.Errorf("a warning: %s", line)
		}
	}
	l, err := r.open(tb, quiet).Listen(0)
	check(tb, err)
	sender, err := r.open(tb, quiet).DialContext(tb.Context(), 0, l.Handle(), ncclnet.DialOptions{})
	check(tb, err)
	receiver, err := l.AcceptContext(tb.Context())
	check(tb, err)
	return sender, receiver
}

func noise(size int) []byte {
	b := make([]byte, size)
	_, _ = rand.NewChaCha8([32]byte{byte(size)}).Read(b)
	return b
}

// later runs f beside the test, and returns a function that waits for its error.
func later(f func() error) func() error {
	result := make(chan error, 1)
	go func() { result <- f() }()
	return func() error { return <-result }
}

func briefly(t *testing.T) context.Context {
	ctx, cancel := context.WithTimeout(t.Context(), 20*time.Millisecond)
	t.Cleanup(cancel)
	return ctx
}

func TestMessagesOfAnySizeArriveWholeAndThenTheEnd(t *testing.T) {
	const first, chunk = 32<<10 - 16, 1 << 20
	sizes := []int{0, 1, first - 1, first, first + 1, first + chunk, 0, first + chunk + 1, 9<<20 + 3, 5}
	onEachRig(t, func(t *testing.T, r rig) {
		sender, receiver := r.connect(t)
		sent := later(func() (err error) {
			for _, size := range sizes {
				b := noise(size)
				err = cmp.Or(err, sender.SendBytes(t.Context(), b))
				clear(b)
			}
			return cmp.Or(err, sender.Close())
		})
		for _, size := range sizes {
			b := make([]byte, size+3)
			n, err := receiver.ReceiveBytes(t.Context(), b)
			check(t, err)
			if n != size || !bytes.Equal(b, append(noise(size), 0, 0, 0)) {
				t.Fatalf("a message of %d bytes has arrived as %d, or wrong", size, n)
			}
		}
		for range 2 {
			if _, err := receiver.ReceiveBytes(t.Context(), nil); err != io.EOF { //nolint:errorlint // as for an io.Reader
				t.Errorf("got %v after the last message", err)
			}
		}
		check(t, sent())
	})
}

func TestAReceiverThatComesLateGetsWhatWasSentAndThenTheEnd(t *testing.T) {
	onEachRig(t, func(t *testing.T, r rig) {
		sender, receiver := r.connect(t)
		// Only TCP takes a message that no receive is waiting for.
		buffered := r["NCCL_KEEL_TRANSPORT"] == "tcp"
		if buffered {
			check(t, sender.SendBytes(t.Context(), noise(5)))
		}
		check(t, sender.Close())
		time.Sleep(50 * time.Millisecond) // for the news to arrive first
		if buffered {
			got := make([]byte, 5)
			_, err := receiver.ReceiveBytes(t.Context(), got)
			if err != nil || !bytes.Equal(got, noise(5)) {
				t.Errorf("got %v, %v", got, err)
			}
		}
		if _, err := receiver.ReceiveBytes(t.Context(), nil); !errors.Is(err, io.EOF) {
			t.Errorf("got %v", err)
		}
	})
}

func TestAnIdleReceiverSleeps(t *testing.T) {
	onEachRig(t, func(t *testing.T, r rig) {
		_, receiver := r.connect(t)
		ctx, cancel := context.WithTimeout(t.Context(), 500*time.Millisecond)
		defer cancel()
		share := stopwatch.LeastShare(100*time.Millisecond, func() { _, _ = receiver.ReceiveBytes(ctx, nil) })
		if share > 0.05 {
			t.Errorf("it uses %.0f%% of a core", 100*share)
		}
	})
}

func TestALargeMessageFitsASmallLimitOnLockedMemoryAndMayBeReadOnly(t *testing.T) {
	config := simnic.Default()
	config.MaxPinned = 10 << 20 // for both ends
	sender, receiver := simulated(t, config).connect(t)
	from, err := unix.Mmap(-1, 0, 24<<20, unix.PROT_READ, unix.MAP_PRIVATE|unix.MAP_ANONYMOUS)
	check(t, err)
	defer func() { check(t, unix.Munmap(from)) }()
	sent := later(func() error { return sender.SendBytes(t.Context(), from) })
	if _, err := receiver.ReceiveBytes(t.Context(), from); !errors.Is(err, ncclnet.ErrArgument) {
		t.Errorf("receiving into read-only memory gave %v", err)
	}
	to := bytes.Repeat([]byte{1}, len(from))
	_, err = receiver.ReceiveBytes(t.Context(), to)
	check(t, cmp.Or(err, sent()))
	if !bytes.Equal(from, to) {
		t.Error("wrong bytes")
	}
}

func TestAReceiveThatIsRefusedOrGivenUpLosesNoMessage(t *testing.T) {
	onEachRig(t, func(t *testing.T, r rig) {
		sender, receiver := r.connect(t)
		if _, err := receiver.ReceiveBytes(briefly(t), nil); !errors.Is(err, context.DeadlineExceeded) {
			t.Fatalf("got %v", err)
		}
		want := noise(100000)
		sent := later(func() error { return sender.SendBytes(t.Context(), want) })
		size, err := receiver.ReceiveBytes(t.Context(), make([]byte, 10))
		if size != len(want) || !errors.Is(err, io.ErrShortBuffer) || !errors.Is(err, ncclnet.ErrArgument) {
			t.Fatalf("got %d, %v", size, err)
		}
		got := make([]byte, size)
		_, err = receiver.ReceiveBytes(t.Context(), got)
		check(t, cmp.Or(err, sent()))
		if !bytes.Equal(got, want) {
			t.Error("wrong bytes")
		}
	})
}

func TestHalfAMessageIsAnErrorAndNeverTheEnd(t *testing.T) {
	onEachRig(t, func(t *testing.T, r rig) {
		for _, closes := range []bool{false, true} {
			sender, receiver := r.connect(t)
			ctx, cancel := context.WithCancel(t.Context())
			defer cancel()
			// No socket takes so much.
			b := make([]byte, 128<<20)
			sent := later(func() error { return sender.SendBytes(ctx, b) })
			if _, err := receiver.ReceiveBytes(t.Context(), nil); !errors.Is(err, io.ErrShortBuffer) {
				t.Fatal(err)
			}
			if closes {
				check(t, sender.Close())
			}
			cancel()
			if sent() == nil {
				t.Error("the send has succeeded")
			}
			if sender.SendBytes(t.Context(), nil) == nil {
				t.Error("a later send has succeeded")
			}
			for range 2 {
				_, err := receiver.ReceiveBytes(t.Context(), b)
				if !errors.Is(err, ncclnet.ErrRemote) || errors.Is(err, io.EOF) || errors.Is(err, ncclnet.ErrPeerClosed) {
					t.Errorf("got %v", err)
				}
			}
		}
	})
}

func TestAPlainSendIsNotTakenForAMessage(t *testing.T) {
	sender, receiver := tcp().connect(t)
	m, unpin := mem.Pin(noise(64))
	defer unpin()
	request, err := sender.Send(ncclnet.Buffer{Addr: m.Addr, Size: 64})
	check(t, err)
	check(t, task.Poll(t.Context(), func() (bool, error) { return request.Test(nil) }))
	if _, err := receiver.ReceiveBytes(t.Context(), make([]byte, 64)); !errors.Is(err, ncclnet.ErrUsage) {
		t.Errorf("got %v", err)
	}
}

func TestAnIdleListenerOutlastsTheSetupTimeout(t *testing.T) {
	r := tcp()
	r["NCCL_KEEL_SETUP_TIMEOUT"] = "1"
	l, err := r.open(t, nil).Listen(0)
	check(t, err)
	ctx, cancel := context.WithTimeout(t.Context(), 1200*time.Millisecond)
	defer cancel()
	if _, err := l.AcceptContext(ctx); !errors.Is(err, context.DeadlineExceeded) {
		t.Errorf("got %v", err)
	}
	accepted := later(func() error { _, err := l.AcceptContext(t.Context()); return err })
	check(t, l.Close())
	if err := accepted(); !errors.Is(err, ncclnet.ErrUsage) {
		t.Errorf("got %v from a closed listener", err)
	}
}

// The ratio is of the times, over runs in alternation.
func BenchmarkBlockingCallsAgainstNetConn(b *testing.B) {
	from, to := noise(256<<20), noise(256<<20)
	sender, receiver := tcp().connect(b)
	l, err := net.Listen("tcp", "127.0.0.1:0")
	check(b, err)
	defer l.Close()
	dialled, err := net.Dial("tcp", l.Addr().String())
	check(b, err)
	defer dialled.Close()
	accepted, err := l.Accept()
	check(b, err)
	defer accepted.Close()
	timed := func(send, receive func() error) time.Duration {
		start := time.Now()
		sent := later(send)
		check(b, cmp.Or(receive(), sent()))
		return time.Since(start)
	}
	var keel, plain time.Duration
	for b.Loop() {
		keel += timed(
			func() error { return sender.SendBytes(b.Context(), from) },
			func() error { _, err := receiver.ReceiveBytes(b.Context(), to); return err })
		plain += timed(
			func() error { _, err := dialled.Write(from); return err },
			func() error { _, err := io.ReadFull(accepted, to); return err })
	}
	b.ReportMetric(float64(keel)/float64(plain), "ratio")
	b.ReportMetric(float64(b.N*len(from))/keel.Seconds()/1e6, "MB/s")
}
