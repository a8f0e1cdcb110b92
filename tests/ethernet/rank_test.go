//go:build netns

package ethernet

// This file runs in the hosts' processes. A rank takes five commands: listen, start, stall, observe and stop.

import (
	"bytes"
	"context"
	"encoding/gob"
	"errors"
	"fmt"
	"math/rand/v2"
	"slices"
	"sync"
	"sync/atomic"
	"syscall"
	"time"

	"keel/gin"
	"keel/internal/cmem"
	"keel/internal/stat"
	"keel/internal/task"
	"keel/ncclnet"
)

func init() {
	for _, command := range []any{&listen{}, &start{}, &stall{}, &observe{}, &stop{}} {
		gob.Register(command)
	}
}

// work is what two ranks do, until they are stopped. Each checks every byte that it gets.
type work struct {
	// Devices is fused if it has several.
	Devices []int
	// Connections carry messages from rank 0 to rank 1. Without any, the ranks put, get and signal.
	Connections int
	// OnlyGets leaves the data out of the puts.
	OnlyGets bool
	// Size is that of each transfer. If it is 0, they have all sizes up to largestMixed.
	Size int
}

const (
	largest, largestMixed = 4 << 20, 512 << 10
	// Transfer i is cut from the noise at byte i, modulo this.
	offsets = 4096
)

var noise = sync.OnceValue(func() []byte {
	b, err := cmem.Map(nil, largest+offsets)
	if err != nil {
		panic(err)
	}
	_, _ = rand.NewChaCha8([32]byte{}).Read(b)
	return b
})

// payload returns what transfer i carries.
func (w work) payload(i int) []byte {
	size := w.Size
	if size == 0 {
		random := rand.New(rand.NewPCG(uint64(i), 0))
		size = 1 + random.IntN(largestMixed>>(5*random.IntN(3)))
	}
	return noise()[i%offsets:][:size]
}

// rank is the one of this process.
var rank struct {
	work
	net      *ncclnet.Net
	listener *ncclnet.Listener
	cancel   context.CancelFunc
	workers  sync.WaitGroup
	checked  atomic.Uint64
	// dialling makes the connections one after another.
	dialling sync.Mutex
	// stalled keeps the rank from going on with its next transfer.
	stalled atomic.Bool

	mu       sync.Mutex
	failure  error
	warnings []string
}

type listen struct {
	Work   work
	Handle ncclnet.Handle
}

func (l *listen) Run() (err error) {
	const nobody = 65534
	if err := syscall.Setresuid(nobody, nobody, nobody); err != nil {
		return err
	}
	rank.work, rank.failure, rank.warnings = l.Work, nil, nil
	rank.net, err = ncclnet.Open(ncclnet.Options{Log: func(warning bool, line string) {
		rank.mu.Lock()
		defer rank.mu.Unlock()
		if warning {
			rank.warnings = append(rank.warnings, line)
		}
	}})
	if err != nil {
		return err
	}
	device := l.Work.Devices[0]
	if len(l.Work.Devices) > 1 {
		device, err = rank.net.Fuse(l.Work.Devices...)
	}
	if err == nil {
		rank.listener, err = rank.net.Listen(device)
	}
	if err == nil {
		l.Handle = rank.listener.Handle()
	}
	return err
}

type start struct {
	Rank    int
	Handles []ncclnet.Handle
}

func (s *start) Run() error {
	ctx, cancel := context.WithCancel(context.Background())
	rank.cancel = cancel
	worker := s.exchange
	if rank.Connections > 0 {
		worker = [...]func(context.Context) error{s.send, receive}[s.Rank]
	}
	for range max(rank.Connections, 1) {
		rank.workers.Go(func() {
			err := worker(ctx)
			rank.mu.Lock()
			defer rank.mu.Unlock()
			rank.failure = errors.Join(rank.failure, err)
		})
	}
	return nil
}

type stall struct{ On bool }

func (s *stall) Run() error {
	rank.stalled.Store(s.On)
	return nil
}

type observe struct {
	// Checked counts the bytes that have arrived intact.
	Checked  uint64
	Failure  string
	Warnings []string
	Stat     stat.Report
}

func (o *observe) Run() error {
	o.Checked, o.Stat = rank.checked.Load(), rank.net.Internals().Monitor.Report()
	rank.mu.Lock()
	defer rank.mu.Unlock()
	o.Warnings = slices.Clone(rank.warnings)
	if rank.failure != nil {
		o.Failure = rank.failure.Error()
	}
	return nil
}

type stop struct{}

func (*stop) Run() error {
	rank.cancel()
	rank.stalled.Store(false)
	rank.workers.Wait()
	err := rank.net.Close()
	if held := rank.net.Internals().Ledger.Held(); len(held) > 0 {
		err = errors.Join(err, fmt.Errorf("still held: %v", held))
	}
	return err
}

func check(i int, got []byte) error {
	if want := rank.payload(i); !bytes.Equal(got, want) {
		return fmt.Errorf("transfer %d, of %d bytes, arrived damaged, with %d", i, len(want), len(got))
	}
	rank.checked.Add(uint64(len(got)))
	return nil
}

// pipeline keeps some requests of a connection in flight, each with a buffer of its own, and closes it.
func pipeline(ctx context.Context, conn *ncclnet.Conn, post func(i int, buffer []byte) (*ncclnet.Request, error), finish func(i int, buffer []byte) error) error {
	const depth = 4
	memory, err := cmem.Map(nil, depth*largest)
	if err != nil {
		return err
	}
	defer func() { _ = cmem.Unmap(nil, memory) }()
	defer conn.Close()
	buffer := func(i int) []byte { return memory[i%depth*largest:][:largest] }
	var requests [depth]*ncclnet.Request
	for posted, finished := 0, 0; ; finished++ {
		sizes := []int{0}
		err := task.Poll(ctx, func() (_ bool, err error) {
			for ; posted < finished+depth && !rank.stalled.Load(); posted++ {
				requests[posted%depth], err = post(posted, buffer(posted))
				if requests[posted%depth] == nil {
					return false, err
				}
			}
			if posted == finished {
				return false, nil
			}
			return requests[finished%depth].Test(sizes)
		})
		if err == nil {
			err = errors.Join(ctx.Err(), finish(finished, buffer(finished)[:sizes[0]]))
		}
		if err != nil {
			return err
		}
	}
}

func (s *start) send(ctx context.Context) error {
	rank.dialling.Lock()
	sender, err := rank.net.Dial(rank.listener.Device(), s.Handles[1], ncclnet.DialOptions{})
	if err == nil {
		err = task.Poll(ctx, sender.Connected)
	}
	rank.dialling.Unlock()
	if err != nil {
		return err
	}
	post := func(i int, buffer []byte) (*ncclnet.Request, error) {
		return sender.Send(ncclnet.Buffer{Addr: cmem.AddrOfBytes(buffer), Size: copy(buffer, rank.payload(i))})
	}
	// A send that has finished must not be repeated from its buffer.
	spoil := func(_ int, buffer []byte) error {
		clear(buffer)
		return nil
	}
	return pipeline(ctx, &sender.Conn, post, spoil)
}

func receive(ctx context.Context) error {
	var receiver *ncclnet.Receiver
	err := task.Poll(ctx, func() (_ bool, err error) {
		receiver, err = rank.listener.Accept()
		return receiver != nil, err
	})
	if err != nil {
		return err
	}
	post := func(_ int, buffer []byte) (*ncclnet.Request, error) {
		return receiver.Receive(ncclnet.Buffer{Addr: cmem.AddrOfBytes(buffer), Size: len(buffer)})
	}
	return pipeline(ctx, &receiver.Conn, post, check)
}

// exchange moves each transfer from rank 0 to rank 1 twice: by a put, and by a get.
func (s *start) exchange(ctx context.Context) error {
	const signalSize = 8
	g, err := gin.Connect(ctx, rank.net, rank.listener, s.Handles, s.Rank)
	if err != nil {
		return err
	}
	defer g.Close()
	c, err := g.NewContext(ctx, gin.ContextOptions{})
	if err != nil {
		return err
	}
	window, err := g.NewWindow(ctx, make([]byte, signalSize+largest))
	if err != nil {
		return err
	}
	// The ranks take turns, so a signal that is applied twice shows in the count.
	awaitTurn := func(i int) error {
		count, err := c.WaitSignal(ctx, window.Word(0), uint64(i)+1)
		if err == nil && count != uint64(i)+1 {
			err = fmt.Errorf("the signal is %d after %d additions", count, i+1)
		}
		return err
	}
	for i := 0; err == nil; i++ {
		for rank.stalled.Load() {
			time.Sleep(time.Millisecond)
		}
		payload := rank.payload(i)
		span, data := window.Span(signalSize, len(payload)), window.Bytes()[signalSize:][:len(payload)]
		put := func() error {
			copy(data, payload)
			if rank.OnlyGets {
				return c.Accumulate(ctx, 1, window.Word(0), 1)
			}
			return c.PutSignal(ctx, 1, span, span, window.Word(0), 1)
		}
		get := func() error {
			clear(data)
			return c.Get(ctx, 0, span, span)
		}
		await := func() error { return awaitTurn(i) }
		verify := func() error { return check(i, data) }
		flush := func() error { return c.Flush(ctx, 1-s.Rank) }
		answer := func() error { return c.Accumulate(ctx, 0, window.Word(0), 1) }
		steps := []func() error{put, flush, await}
		switch {
		case s.Rank == 1 && rank.OnlyGets:
			steps = []func() error{await, get, flush, verify, answer}
		case s.Rank == 1:
			steps = []func() error{await, verify, get, flush, verify, answer}
		}
		for _, step := range steps {
			if err == nil {
				err = step()
			}
		}
	}
	return err
}
