package gin

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"slices"
	"time"

	"keel/gin/internal/engine"
	"keel/internal/clock"
	"keel/internal/cmem"
	"keel/internal/errs"
)

// Algorithm is how an alltoall moves its data. All ranks use the same.
type Algorithm uint8

// The algorithms.
const (
	// Automatic takes ByPut, except for large equal blocks between many ranks over RDMA.
	Automatic Algorithm = iota
	// ByPut has each rank write its blocks. The notice rides with the data.
	ByPut
	// ByGet has each rank read its blocks, so that no rank is sent more than it asked for.
	ByGet
)

func (a Algorithm) String() string {
	if names := [...]string{"automatic", "put", "get"}; int(a) < len(names) {
		return names[a]
	}
	return fmt.Sprintf("algorithm %d", uint8(a))
}

const (
	defaultInFlight = 32
	// Gets cost one more message delay. That is worth paying once more senders than
	// the cap would otherwise converge on a port with blocks beyond its buffers.
	getFrom = 256 << 10
	// closeGrace is how long closing waits for peers even though its context has ended.
	closeGrace = 250 * time.Millisecond
)

// ErrCancelled is the error of an alltoall that this rank or a peer has given up.
var ErrCancelled = errors.New("the alltoall was cancelled")

// AlltoallOptions adjust an alltoall. The zero AlltoallOptions are valid.
type AlltoallOptions struct {
	Algorithm Algorithm
	// MaxInFlight caps the blocks that this rank moves at once. 0 means 32.
	MaxInFlight int
}

// side is the send or the receive buffer.
type side struct {
	bytes  []byte
	blocks []Segment
	window *Window
	base   int  // of bytes in window
	own    bool // the window was made for it
}

func (s *side) span(rank int) Span {
	if s.blocks[rank].Size == 0 {
		return Span{}
	}
	return s.window.Span(s.base+s.blocks[rank].Offset, s.blocks[rank].Size)
}

func (s *side) block(rank int) []byte { return s.bytes[s.blocks[rank].Offset:][:s.blocks[rank].Size] }

// Alltoall exchanges a block with every rank, as often as it is started.
//
// Its buffers may be any memory. One that does not lie in a window is registered for
// as long as the Alltoall lives, and is open to peers only if they access it.
//
// Every rank starts a context's exchanges, and calls its Fence, in the same order. An
// exchange advances inside calls on its context, and inside any call of the group that waits.
type Alltoall struct {
	context       *Context
	options       AlltoallOptions
	send, receive side
	// invalid is for Start to report, since the peers must hear of it in its turn.
	invalid error
	run     *run // the latest
	closed  bool
}

// NewAlltoall prepares to exchange size bytes with each rank. The blocks lie in the
// buffers in the order of the ranks. It does not communicate, and what is wrong with
// its arguments is reported by [Alltoall.Start].
func (c *Context) NewAlltoall(send, receive []byte, size int, o AlltoallOptions) *Alltoall {
	blocks := make([]Segment, c.group.size)
	for rank := range blocks {
		blocks[rank] = Segment{rank * size, size}
	}
	if o.Algorithm == Automatic && c.group.in.Fabric != nil && size >= getFrom && c.group.size > defaultInFlight {
		o.Algorithm = ByGet
	}
	return c.NewAlltoallv(send, blocks, receive, blocks, o)
}

// NewAlltoallv is NewAlltoall with a place and size of its own for each rank's block.
// Sizes may be 0. Blocks to send may overlap each other; no others may.
func (c *Context) NewAlltoallv(send []byte, sendBlocks []Segment, receive []byte, receiveBlocks []Segment, o AlltoallOptions) *Alltoall {
	o.Algorithm, o.MaxInFlight = cmp.Or(o.Algorithm, ByPut), cmp.Or(o.MaxInFlight, defaultInFlight)
	a := &Alltoall{context: c, options: o, send: side{bytes: send, blocks: slices.Clone(sendBlocks)}, receive: side{bytes: receive, blocks: slices.Clone(receiveBlocks)}}
	err := a.check()
	if err == nil {
		shared, private := a.sides()
		if err = shared.attach(c.group, engine.Shared); err == nil {
			err = private.attach(c.group, engine.Private)
		}
	}
	if err != nil {
		a.invalid = errs.Join(fmt.Errorf("alltoall on rank %d: %w", c.group.rank, err), a.detach())
	}
	return a
}

// sides returns the buffer that peers access, and the other.
func (a *Alltoall) sides() (shared, private *side) {
	if a.options.Algorithm == ByGet {
		return &a.send, &a.receive
	}
	return &a.receive, &a.send
}

// attach finds a window that holds the buffer, or else makes one.
func (s *side) attach(g *Group, e engine.Exposure) (err error) {
	moved := 0
	for rank, b := range s.blocks {
		if rank != g.rank {
			moved += b.Size
		}
	}
	if moved == 0 {
		return nil
	}
	if s.window = g.windowAround(s.bytes, e); s.window != nil {
		s.base = int(cmem.AddrOfBytes(s.bytes) - s.window.memory.Addr)
		return nil
	}
	s.window, err = g.hold(s.bytes, e, false)
	s.own = err == nil
	return err
}

func (a *Alltoall) detach() (err error) {
	for _, s := range [...]*side{&a.send, &a.receive} {
		if s.own {
			err, s.own = errs.Join(err, s.window.Close()), false
		}
	}
	return err
}

// Start begins an exchange, and does not wait. From now until it is done the buffers
// are not the caller's. If it returns an error, the peers' exchanges fail too.
func (a *Alltoall) Start() error {
	switch {
	case a.closed || a.context.closed:
		return errs.Usage.Errorf("the alltoall or its context has been closed")
	case a.run != nil && !a.run.done.Load():
		return errs.Usage.Errorf("the alltoall is still running")
	}
	err := a.invalid
	for _, s := range [...]*side{&a.send, &a.receive} {
		if err == nil && s.window != nil {
			err = a.context.group.owns(s.window)
		}
	}
	a.run = a.context.mail.start(a, err)
	return err
}

// Test makes progress and reports whether the exchange is done, after which the caller
// may reuse both buffers. If so, the error is its outcome.
func (a *Alltoall) Test() (done bool, err error) {
	if a.run == nil {
		return false, errs.Usage.Errorf("the alltoall has not been started")
	}
	if !a.run.done.Load() {
		if err := a.context.Progress(); err != nil || !a.run.done.Load() {
			return false, err
		}
	}
	return true, a.run.err
}

// Wait is Test until the exchange is done. If ctx ends or a rank does not arrive within
// NCCL_KEEL_SETUP_TIMEOUT, it goes on until it is cancelled.
func (a *Alltoall) Wait(ctx context.Context) error { return a.context.mail.wait(ctx, a.Test) }

// Cancel gives the exchange up, unless it is done. It is done, with [ErrCancelled], once
// the peers that have started it have let go of the buffers. Theirs fail too, unless
// they had finished with this rank. The context stays usable.
func (a *Alltoall) Cancel() {
	if a.run != nil && !a.context.closed {
		a.context.mail.cancel(a.run, ErrCancelled)
	}
}

// Close cancels an unfinished exchange, waits until it is done, and releases everything.
//
// If ctx ends first, Close withdraws its own registrations and returns an error. A
// late peer's access then fails, and with it the context between the two ranks. A
// buffer that lies in a window stays open to that peer, like the rest of the window.
func (a *Alltoall) Close(ctx context.Context) (err error) {
	if a.closed {
		return nil
	}
	a.Cancel()
	if a.closed = true; a.run != nil && !a.run.done.Load() && !a.context.closed {
		start := clock.Now()
		bounded, cancel := a.context.group.deadline(ctx, 0)
		defer cancel()
		_ = a.context.wait(context.WithoutCancel(ctx), func() (bool, error) {
			err = errs.Join(err, a.context.Progress())
			if !a.run.done.Load() && bounded.Err() != nil && clock.Since(start) > closeGrace {
				err = errs.Join(fmt.Errorf("rank %d has not let go of an alltoall's buffers: %w", a.context.mail.awaited(), context.Cause(bounded)), err)
				return true, nil
			}
			return a.run.done.Load() || a.context.closed, nil
		})
	}
	return errs.Join(err, a.detach())
}

// Alltoall exchanges equal blocks, which fill both buffers, and waits until that is done.
func (c *Context) Alltoall(ctx context.Context, send, receive []byte) error {
	// Rounding up makes buffers that differ, or that do not divide, short ones.
	a := c.NewAlltoall(send, receive, (max(len(send), len(receive))+c.group.size-1)/c.group.size, AlltoallOptions{})
	err := a.Start()
	if err == nil {
		err = a.Wait(ctx)
	}
	return errs.Join(err, a.Close(ctx))
}
