//go:build rxe

package rxe

import (
	"errors"
	"testing"
	"time"

	"keel/tests/harness"
)

func newWorld(t *testing.T, env ...string) *harness.World {
	w := harness.New(t, harness.SoftRoCE.With(shortRetries).With(env...))
	w.Patience = time.Minute
	w.AllowWarnings()
	return w
}

func refused(w *harness.World, from, to *harness.Plugin) {
	w.T.Helper()
	h, err := w.Handshake(from, 0, to, 0)
	w.Must(err)
	if err := w.Poll(h.Step); !errors.Is(err, harness.RemoteError) {
		w.T.Fatalf("got %v, want a remote error", err)
	}
}

// NVIDIA/nccl#1755 and #426
func TestIsolatedRailsAreNamedOrAvoided(t *testing.T) {
	t.Run("Named", func(t *testing.T) {
		w := newWorld(t, "NCCL_IB_HCA=rxe0")
		refused(w, w.Process(0).Open(harness.NewestNet), w.Spawn(harness.Options{Env: []string{"NCCL_IB_HCA=rxe1"}}).Open(harness.NewestNet))
		w.AwaitWarning("127.77.1.1.*127.77.0.1|127.77.0.1.*127.77.1.1")
	})
	t.Run("Avoided", func(t *testing.T) {
		w := newWorld(t)
		ends := w.Open(harness.NewestNet, 2)
		w.Connect(ends[0], 0, ends[1], 1).Prove(100000)
		w.AwaitWarning("using (rxe0-rxe0|rxe1-rxe1)")
	})
}

// NVIDIA/nccl#2157
func TestAddressThatReturnsUnderAnotherIndex(t *testing.T) {
	w := newWorld(t, "NCCL_IB_HCA=rxe0")
	link := w.Link(harness.NewestNet)
	link.Prove(100)
	fault{
		"ip addr del 127.77.0.1/24 dev rail0; sleep 1; ip addr add 127.77.9.1/24 dev rail0 scope global; sleep 1; ip addr add 127.77.0.1/24 dev rail0 scope global; sleep 1",
		"ip addr del 127.77.9.1/24 dev rail0",
	}.inflict(t)
	link.Prove(100000)
	w.Connect(link.Send.Plugin, 0, link.Recv.Plugin, 0).Prove(100000)
}

// NVIDIA/nccl-tests#206
func TestMemlockLimitIsExplained(t *testing.T) {
	w := newWorld(t)
	p := w.Spawn(harness.Options{Wrapper: []string{"prlimit", "--memlock=1048576", "setpriv", "--bounding-set=-ipc_lock", "--inh-caps=-ipc_lock"}})
	link := w.Connect(w.Process(0).Open(harness.NewestNet), 0, p.Open(harness.NewestNet), 0)
	if _, err := link.Recv.Register(p.Alloc(4<<20, harness.Host).Span); !errors.Is(err, harness.SystemError) {
		t.Fatalf("got %v, want a system error", err)
	}
	w.AwaitWarning("4194304 bytes.*1048576 bytes.*ulimit -l")
	link.Prove(65536)
}

func TestPeerKilledDuringRecovery(t *testing.T) {
	w := newWorld(t, "NCCL_IB_HCA=rxe0")
	sender := w.Process(1)
	link := w.Connect(sender.Open(harness.NewestNet), 0, w.Process(0).Open(harness.NewestNet), 0)
	to := link.Recv.Memory(100, harness.Host)
	linkDown.inflict(t)
	receive, err := link.Recv.Expect(to.Span)
	w.Must(err)
	// The credit's retries run out meanwhile.
	for end := time.Now().Add(4 * time.Second); time.Now().Before(end); time.Sleep(10 * time.Millisecond) {
		_, err := receive.Test()
		w.Must(err)
	}
	sender.Kill()
	start := time.Now()
	if err := w.Finish(receive); !errors.Is(err, harness.RemoteError) || time.Since(start) > 10*time.Second {
		t.Fatalf("got %v after %v", err, time.Since(start))
	}
	w.AwaitWarning("has died")
}
