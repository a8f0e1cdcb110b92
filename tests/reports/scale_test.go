package reports

import (
	"fmt"
	"runtime"
	"slices"
	"testing"

	"keel/tests/harness"
)

// NVIDIA/nccl-tests#78. A paused receiver stands in for a long link: every handshake has
// to begin before any can end, and then all arrive together.
func TestOneThreadMakesThousandsOfConnections(t *testing.T) {
	count := 2000
	if testing.Short() {
		count = 500
	}
	runtime.LockOSThread()
	defer runtime.UnlockOSThread()
	s := simulation{harness.New(t, harness.TCP)}
	s.Patience *= 3
	child := s.Spawn(harness.Options{})
	from, to := s.open(), child.Open(harness.NewestNet)
	handshakes := make([]*harness.Handshake, count)
	for i := range handshakes {
		var err error
		handshakes[i], err = s.Handshake(from, 0, to, 0)
		s.Must(err)
	}
	child.Pause()
	for _, h := range handshakes {
		c, err := h.Dial.Connect()
		s.assert(c == nil && err == nil, "connect to a paused peer returned %v, %v", c, err)
	}
	child.Resume()
	for _, h := range handshakes {
		s.Must(s.Poll(h.Step))
	}
	for h := range slices.Chunk(handshakes, 100) {
		h[0].Prove(100)
	}
	sockets := s.Process(0).Held()["socket"]
	s.assert(sockets < int64(count+10), "%d connections hold %d sockets", count, sockets)
}

// NVIDIA/nccl#450
func TestSendersSocketCountApplies(t *testing.T) {
	for _, c := range []struct{ sender, receiver int }{{6, 2}, {2, 6}, {0, 4}, {4, 0}} {
		t.Run(fmt.Sprintf("%dTo%d", c.sender, c.receiver), func(t *testing.T) {
			s := simulation{harness.New(t, harness.TCP)}
			open := func(sockets int) *harness.Plugin {
				env := []string{fmt.Sprint("NCCL_SOCKET_NTHREADS=", sockets/2), "NCCL_NSOCKS_PERTHREAD=2"}
				return s.Spawn(harness.Options{Env: env}).Open(harness.NewestNet)
			}
			from, to := open(c.sender), open(c.receiver)
			s.Connect(from, 0, to, 0)
			before := to.Process.Held()["socket"]
			link := s.Connect(from, 0, to, 0)
			for _, size := range []int{1, 100, 4<<20 + 1} {
				link.Prove(size)
			}
			added := to.Process.Held()["socket"] - before
			s.assert(added == int64(1+c.sender), "a connection took %d sockets", added)
		})
	}
}
