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
	"keel/internal/stream"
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
	// welcomeSize zeros tell the end that dials of a new stream.
	welcomeSize = 17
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

// newContext returns that of a lone rank, which the test closes.
func (b *bench) newContext(t *testing.T, d *Domain) *Transport {
	data, err := datapath.NewContext(nil, nil, datapath.ContextConfig{Indices: 1, Ranks: 1, Software: true})
	must(t, err)
	t.Cleanup(data.Free)
	data.Lanes[0].Connect()
	c, err := d.NewTransport(&engine.Spec{Instance: b.Instance, Device: b.Devices()[0], Data: data, Ranks: 1, Indices: 1})
	must(t, err)
	return c.(*Transport)
}

// recite writes data, says no more, and waits for the other end to close.
func recite(conn *sock.Conn, data []byte) {
	defer conn.Close()
	if conn.WriteAll(data[:min(len(data), longestInput)]) == nil {
		// Closing with bytes unread would reset the stream under the reader.
		conn.FD().StopWriting()
		_, _ = io.Copy(io.Discard, conn)
	}
}

// serve returns the offer of a peer that recites data on each socket.
func (b *bench) serve(t *testing.T, data []byte) *stream.Offer {
	tasks := task.Group{Panicked: func(err error) { t.Error(err) }}
	var mu sync.Mutex // the race detector cannot see that the socket orders Go before Wait
	offer, err := b.Streams.Offer([]int{0}, func(s peer.Stream) {
		mu.Lock()
		defer mu.Unlock()
		_ = s.Welcome(make([]byte, welcomeSize)) // or else the next write fails too
		tasks.Go(func() { recite(s.Conn, data) })
	})
	must(t, err)
	t.Cleanup(func() {
		b.Node.Withdraw(offer.Handle.Token)
		mu.Lock()
		defer mu.Unlock()
		tasks.Wait()
	})
	return offer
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
		c := b.newContext(t, &d)
		conn, err := b.Node.DialStream(t.Context(), c.offer.Handle, 0)
		must(t, err)
		c.mu.Lock()
		c.targets[0].stream.Abandon()
		c.mu.Unlock()
		recite(conn, bytes.ReplaceAll(data, []byte(placeholder), upper))
		must(t, c.Close())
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
		c := b.newContext(t, new(Domain))
		defer c.Close()
		g := c.spec.Data
		must(t, c.Connect(ctx, 0, wire.Encode(b.serve(t, data))))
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
