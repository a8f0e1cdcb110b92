//go:build rxe

package rxe

import (
	"errors"
	"syscall"
	"testing"
	"time"

	"keel/tests/harness"
)

// A process that finds its peer at one of its own addresses asks the kernel whether it is
// still there. With an interface each, they need the probes, as on two hosts.
func TestKilledPeerOnAnotherHost(t *testing.T) {
	shell(t, "for i in 0 1; do ip link add control$i type dummy; ip addr add 10.77.$i.1/24 dev control$i; ip link set control$i up; done")
	t.Cleanup(func() { shell(t, "ip link del control0; ip link del control1") })
	for name, forks := range map[string]bool{"Alone": false, "WithAForkedChild": true} {
		t.Run(name, func(t *testing.T) {
			// The NIC's retries outlast the test, so they cannot be what ends it.
			w := newWorld(t, "NCCL_IB_HCA=rxe0", "NCCL_IB_TIMEOUT=22", "NCCL_SOCKET_IFNAME=control0")
			w.Patience = 30 * time.Second
			sender := w.Spawn(harness.Options{Env: []string{"NCCL_SOCKET_IFNAME=control1"}})
			link := w.Connect(sender.Open(harness.NewestNet), 0, w.Process(0).Open(harness.NewestNet), 0)
			link.Prove(100)
			receive, err := link.Recv.Expect(link.Recv.Memory(100, harness.Host).Span)
			w.Must(err)
			if forks {
				var child forkSleeper
				w.Must(sender.Do(&child))
				t.Cleanup(func() { w.Must(syscall.Kill(child.PID, syscall.SIGKILL)) })
			}
			sender.Kill()
			start := time.Now()
			err = w.Finish(receive)
			t.Logf("reported after %v", time.Since(start))
			// The processor is emulated.
			if !errors.Is(err, harness.RemoteError) || time.Since(start) > 10*time.Second {
				t.Fatalf("got %v", err)
			}
			w.AwaitWarning("has died")
		})
	}
}
