package tcp

import (
	"bytes"
	"context"
	"encoding/binary"
	"io"
	"slices"
	"sync"
	"testing"
	"time"

	"keel/gin/internal/engine"
	"keel/internal/cmem"
	"keel/internal/core"
	"keel/internal/datapath"
	"keel/internal/errs"
	"keel/internal/ledger"
	"keel/internal/mem"
	"keel/internal/peer"
	"keel/internal/sock"
	"keel/internal/task"
	"keel/internal/wire"
	"keel/verbs"
)

const (
	// The window lies at this offset of a block that is aligned to its size. The rest is a guard.
	windowAt, windowSize, blockSize = 256, 256, 1 << 16
	// In inputs this stands for the upper six bytes of the block's address.
	placeholder  = "WINDOW"
	longestInput = 8 << 10
)

func must(t testing.TB, err error) {
	if t.Helper(); err != nil {
		t.Fatal(err)
	}
}

// bench is an instance and a guarded window.
type bench struct {
	*core.Instance
	block  []byte
	window verbs.Memory
}

func newBench(f *testing.F) *bench {
	in, err := core.Open(map[string]string{"NCCL_SOCKET_IFNAME": "lo", "NCCL_KEEL_TRANSPORT": "tcp"}, new(ledger.Ledger), nil)
	must(f, err)
	pages, err := cmem.Map(nil, 2*blockSize)
	must(f, err)
	f.Cleanup(func() { must(f, errs.Join(in.Close(), cmem.Unmap(nil, pages))) })
	block := pages[-cmem.AddrOfBytes(pages)%blockSize:][:blockSize]
	return &bench{in, block, verbs.Memory{Addr: cmem.AddrOf(&block[windowAt]), Size: windowSize}}
}

// serve returns the handle of a peer that writes data on a stream, and says no more.
func (b *bench) serve(t *testing.T, data []byte) peer.Handle {
	tasks := task.Group{Panicked: func(err error) { t.Error(err) }}
	var mu sync.Mutex // the race detector cannot see that the socket orders Go before Wait
	h, err := b.Node.Serve(peer.Service{Stream: func(s peer.Stream) {
		mu.Lock()
		defer mu.Unlock()
		tasks.Go(func() {
			defer s.Close()
			if s.Welcome() == nil && s.WriteAll(data[:min(len(data), longestInput)]) == nil {
				// Closing with bytes unread would reset the stream under the reader.
				s.StopWriting()
				_, _ = io.Copy(io.Discard, s)
			}
		})
	}}, 0)
	must(t, err)
	t.Cleanup(func() {
		b.Node.Withdraw(h.Token)
		mu.Lock()
		defer mu.Unlock()
		tasks.Wait()
	})
	return h
}

// checkGuards checks that only some bytes of the window were written.
func (b *bench) checkGuards(t *testing.T, size int) {
	clear(b.block[windowAt:][:size])
	if bytes.Count(b.block, []byte{0}) != blockSize {
		clear(b.block)
		t.Error("memory outside the window was written")
	}
}

func FuzzRequests(f *testing.F) {
	at := cmem.Addr(binary.LittleEndian.Uint64([]byte("\x00\x00"+placeholder))) + windowAt
	var script []byte
	for _, r := range []request{
		{kind: datapath.Put, key: 1, at: at, size: 16, signals: 1, signalKey: 1, signalAt: at + 16, value: 1},
		{kind: datapath.Get, key: 1, at: at, size: windowSize},
		{kind: datapath.Put, key: 1, at: at + windowSize - 8, size: 16},
		{kind: datapath.Put, signals: 1, signalKey: 1, signalAt: at + windowSize, value: 1},
		{kind: datapath.Put, key: 1, at: at + 8, size: 1<<64 - 4},
	} {
		one := slices.Clone(cmem.BytesOf(&r))
		if r.kind == datapath.Put {
			one = append(one, bytes.Repeat([]byte{1}, int(min(r.size, 16)))...)
		}
		script = append(script, one...)
		f.Add(one)
	}
	f.Add(script)
	b := newBench(f)
	var d Domain
	_, err := d.Expose(b.Memory.NewRegion(b.window, mem.Access{Reach: mem.Window}), nil, new(datapath.Remote))
	must(f, err)
	upper := binary.LittleEndian.AppendUint64(nil, uint64(b.window.Addr))[2:]
	f.Fuzz(func(t *testing.T, data []byte) {
		conn, err := b.Node.DialStream(t.Context(), b.serve(t, bytes.ReplaceAll(data, []byte(placeholder), upper)), 0)
		must(t, err)
		defer conn.Close()
		if err := d.serve(conn, new(bool)); sock.Local(err) {
			t.Error(err)
		}
		b.checkGuards(t, windowSize)
	})
}

func FuzzReplies(f *testing.F) {
	const size = 100
	encode := func(kind replyKind, n uint64) []byte { return cmem.BytesOf(&reply{kind, n}) }
	f.Add(slices.Concat(encode(replyDone, 1), encode(replyData, size), bytes.Repeat([]byte{1}, size), encode(replyDone, 1)))
	f.Add(slices.Concat(encode(replyDone, 1), encode(replyData, size+1), bytes.Repeat([]byte{1}, size+1)))
	f.Add(encode(replyData, size))
	f.Add(encode(replyDone, 1<<63))
	f.Add(encode(replyRefused, 0))
	b := newBench(f)
	window, err := datapath.NewWindow(nil, b.window, 0, 1)
	must(f, err)
	f.Cleanup(func() { window.Free(nil) })
	window.SetOn(0, datapath.Remote{Size: windowSize})
	f.Fuzz(func(t *testing.T, data []byte) {
		ctx, cancel := context.WithTimeout(t.Context(), 10*time.Second)
		defer cancel()
		g, err := datapath.NewContext(nil, nil, datapath.ContextConfig{Indices: 1, Ranks: 1, Software: true})
		must(t, err)
		defer g.Free()
		c, err := new(Domain).NewContext(&engine.Spec{Instance: b.Instance, Device: b.Devices()[0], Data: g, Ranks: 1, Indices: 1})
		must(t, err)
		defer c.Close()
		g.Lanes[0].Connect()
		peer := b.serve(t, data)
		must(t, c.Connect(ctx, 0, wire.Encode(&peer)))
		var ops []*datapath.Op
		for _, kind := range []datapath.Kind{datapath.Put, datapath.Get, datapath.Put} {
			op, err := g.Issue(0, 0, kind, &datapath.Transfer{Local: datapath.Place{Window: window}, Remote: datapath.Place{Window: window}, Size: size}, false, true)
			must(t, err)
			ops = append(ops, op)
		}
		for _, op := range ops {
			must(t, task.Poll(ctx, func() (bool, error) { return !op.Pending(), g.Progress() }))
			if err := g.Reap(op); err != nil && errs.ClassOf(err) != errs.Remote {
				t.Error(err)
			}
		}
		b.checkGuards(t, size)
	})
}
