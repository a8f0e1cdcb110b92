package faults

import (
	"fmt"
	"testing"

	"keel/internal/datapath"
	"keel/tests/harness"
)

// NVIDIA/nccl#898. Full queues straddle the wrap, and the rings go round after it.
func TestCountersWrap(t *testing.T) {
	const count, room = 320, 140 << 10
	sizes := []int{0, 1, 100, 9000, room}
	defer func(origin uint32) { datapath.Origin = origin }(datapath.Origin)
	for _, rig := range []harness.Rig{
		harness.TCP.With("NCCL_SOCKET_NTHREADS=1", "NCCL_NSOCKS_PERTHREAD=3"),
		harness.Sim,
		harness.Reordering.With("NCCL_IB_QPS_PER_CONNECTION=3", "NCCL_IB_SPLIT_DATA_ON_QPS=1"),
	} {
		for _, origin := range []uint32{1<<31 - 20, 1<<31 - 1, 1<<32 - 20, 1<<32 - 1} {
			t.Run(fmt.Sprintf("%s/%#x", rig.Name, origin), func(t *testing.T) {
				datapath.Origin = origin
				w := harness.New(t, rig)
				link := w.Link(harness.NewestNet)
				from, to := link.Send.Memory(harness.MaxRequests*room, harness.Host), link.Recv.Memory(harness.MaxRequests*room, harness.Host)
				for first := 0; first < count; first += harness.MaxRequests {
					var receives, all []*harness.Request
					for i := range harness.MaxRequests {
						receive, err := link.Recv.Expect(to.Slot(i, room))
						w.Must(err)
						receives, all = append(receives, receive), append(all, receive)
					}
					for i := range receives {
						message := from.Slice(i*room, sizes[(first+i)%len(sizes)])
						w.Must(message.Fill(harness.Seed(1 + first + i)))
						send, err := link.Send.Post(message, all...)
						w.Must(err)
						all = append(all, send)
					}
					w.Wait(all...)
					for i, receive := range receives {
						if want := sizes[(first+i)%len(sizes)]; receive.Sizes[0] != want {
							t.Fatalf("message %d has %d bytes, want %d", first+i, receive.Sizes[0], want)
						}
						w.Must(to.Slice(i*room, receive.Sizes[0]).Check(harness.Seed(1 + first + i)))
					}
				}
			})
		}
	}
}

func TestSignalsCarry(t *testing.T) {
	for _, rig := range []harness.Rig{harness.TCP, harness.Sim} {
		t.Run(rig.Name, func(t *testing.T) {
			w := harness.New(t, rig)
			l := newTeam(w, w.Open(harness.NewestRMA, 2), 8)
			var sum uint64
			for _, value := range []uint64{1<<31 - 1, 1, 1<<31 - 1, 1, 1 << 32, 1<<64 - 1} {
				r, err := l.contexts[0].Put(harness.Op{Rank: 1, SignalOp: harness.Add, Signal: l.windows[0].Word(0), Value: value})
				w.Must(err)
				w.Wait(r)
				sum += value
				if got, err := l.windows[1].Load(); err != nil || got != sum {
					t.Fatalf("the signal is %#x (%v), want %#x", got, err, sum)
				}
			}
		})
	}
}
