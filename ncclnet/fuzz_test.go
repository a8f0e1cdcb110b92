package ncclnet

import (
	"bytes"
	"context"
	"encoding/binary"
	"slices"
	"testing"
	"time"

	"keel/internal/cmem"
	"keel/internal/datapath"
	"keel/internal/errs"
	"keel/internal/peer"
	"keel/internal/settings"
	"keel/internal/stream"
	"keel/internal/task"
)

func chunk(seq, total, offset, size uint32) []byte {
	b, _ := binary.Append(nil, binary.LittleEndian, [...]uint32{datapath.Origin + seq, total, offset, size})
	return append(b, bytes.Repeat([]byte{1}, int(min(size, 300)))...)
}

// awaitOffer returns where the receiver behind a channel takes streams.
func awaitOffer(ctx context.Context, t *testing.T, ch *peer.Channel) peer.Handle {
	t.Helper()
	var offer *stream.Offer
	err := task.Poll(ctx, func() (_ bool, err error) {
		if b, _ := ch.Next(); b != nil {
			offer, err = stream.ParseOffer(b)
		}
		return offer != nil, err
	})
	if err != nil {
		t.Fatal(err)
	}
	return offer.Handle
}

// FuzzStreams plays a sender that writes anything on its main stream and on an extra one.
func FuzzStreams(f *testing.F) {
	const room, receives, most = 256, 3, 8 << 10
	f.Add(slices.Concat(chunk(0, 5, 0, 5), chunk(1, 0, 0, 0), chunk(2, room, 0, room)), []byte{})
	f.Add(chunk(0, room, 0, 128), slices.Concat(chunk(0, room, 128, 128), chunk(9, 1, 0, 1)))
	f.Add(chunk(0, room+1, 0, room+1), []byte{})
	f.Add(chunk(1, room, room-1, 2), chunk(0, 8, 1<<32-4, 8))
	f.Add(slices.Concat(chunk(0, 1, 0, 1), chunk(0, 1, 0, 1)), chunk(1, 8, 0, 8)[:20])
	f.Add([]byte{}, chunk(40, 1, 0, 1))
	must := func(t testing.TB, err error) {
		if t.Helper(); err != nil {
			t.Fatal(err)
		}
	}
	n, err := Open(Options{Env: map[string]string{"NCCL_SOCKET_IFNAME": "lo", "NCCL_KEEL_TRANSPORT": "tcp"}})
	must(f, err)
	memory, err := cmem.Map(nil, (2*receives+1)*room)
	must(f, err)
	f.Cleanup(func() { must(f, errs.Join(n.Close(), cmem.Unmap(nil, memory))) })
	l, err := n.Listen(0)
	must(f, err)

	f.Fuzz(func(t *testing.T, main, extra []byte) {
		ctx, cancel := context.WithTimeout(context.Background(), 10*time.Second)
		defer cancel()
		ch, err := n.in.Node.Open(l.handle, &opening{transport: settings.TCP})
		must(t, err)
		streams := awaitOffer(ctx, t, ch)
		for label, data := range [][]byte{main, extra} {
			c, err := n.in.Node.DialStream(ctx, streams, uint64(label))
			must(t, err)
			must(t, errs.Join(c.WriteAll(data[:min(len(data), most)]), c.Close()))
		}
		ch.Close(peer.Notice{})
		var r *Receiver
		must(t, task.Poll(ctx, func() (_ bool, err error) {
			r, err = l.Accept()
			return r != nil, err
		}))

		// Every other slot is a guard.
		clear(memory)
		var posted []*Request
		err = task.Poll(ctx, func() (bool, error) {
			request, err := r.Receive(Buffer{Addr: cmem.AddrOf(&memory[(2*len(posted)+1)*room]), Size: room})
			if request != nil {
				posted = append(posted, request)
			}
			return len(posted) == receives, err
		})
		for i := 0; i < len(posted) && err == nil; i++ {
			var size [1]int
			if err = task.Poll(ctx, func() (bool, error) { return posted[i].Test(size[:]) }); size[0] > room {
				t.Errorf("received %d bytes into %d", size[0], room)
			}
		}
		if class := errs.ClassOf(err); class != errs.None && class != errs.Remote && class != errs.Usage {
			t.Errorf("%v: %v", class, err)
		}
		must(t, r.Close())
		for slot := 0; slot <= 2*receives; slot += 2 {
			if !bytes.Equal(memory[slot*room:][:room], make([]byte, room)) {
				t.Errorf("guard %d was written", slot/2)
			}
		}
	})
}
