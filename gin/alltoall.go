package gin

import (
	"cmp"
	"context"
	"fmt"
	"sync"
	"time"

	"keel/gin/internal/alltoall"
	"keel/gin/internal/engine"
	"keel/internal/clock"
	"keel/internal/errs"
)

// Algorithm is how an alltoall moves its data. All ranks use the same.
type Algorithm uint8

// The algorithms.
const (
	// Automatic takes ByPut, except for large equal blocks between many ranks over RDMA.
	Automatic = Algorithm(alltoall.Automatic)
	// ByPut has each rank write its blocks. The notice rides with the data.
	ByPut = Algorithm(alltoall.ByPut)
	// ByGet has each rank read its blocks, so that no rank is sent more than it asked for.
	ByGet = Algorithm(alltoall.ByGet)
)

func (a Algorithm) String() string { return alltoall.Algorithm(a).String() }

const (
	defaultInFlight = 32
	// Gets cost one more message delay. That is worth paying once more senders than
	// the cap would otherwise converge on a port with blocks beyond its buffers.
	getFrom = 256 << 10
	// closeGrace is how long closing waits for peers even though its context has ended.
	closeGrace = 250 * time.Millisecond
)

// ErrCancelled is the error of an alltoall that this rank or a peer has given up.
var ErrCancelled = alltoall.ErrCancelled

// AlltoallOptions adjust an alltoall. The zero AlltoallOptions are valid.
type AlltoallOptions struct {
	Algorithm Algorithm
	// MaxInFlight caps the blocks that this rank moves at once. 0 means 32.
	MaxInFlight int
}

// Alltoall exchanges a block with every rank, as often as it is started.
//
// Its buffers may be any memory, and what is sent may be read-only. Small blocks are copied, and
// leave at once whatever the algorithm. For the others, a buffer that does not lie in a window is
// registered for as long as the Alltoall lives, and is open to peers only if they access it.
//
// Every rank starts a context's exchanges, and calls its Fence, in the same order. An
// exchange advances inside calls on its context, and inside any call of the group that waits.
type Alltoall struct {
	context *Context
	plan    *alltoall.Plan
	// closing makes a second caller of Close wait until the buffers are free.
	closing sync.Mutex
}

// NewAlltoall prepares to exchange size bytes with each rank. The blocks lie in the
// buffers in the order of the ranks. It does not communicate, and what is wrong with
// its arguments is reported by [Alltoall.Start].
func (c *Context) NewAlltoall(send, receive []byte, size int, o AlltoallOptions) *Alltoall {
	blocks := make([]engine.Segment, c.group.size)
	for rank := range blocks {
		blocks[rank] = engine.Segment{Offset: rank * size, Size: size}
	}
	if o.Algorithm == Automatic && c.group.in.Fabric != nil && size >= getFrom && c.group.size > defaultInFlight {
		o.Algorithm = ByGet
	}
	return c.newAlltoall(send, blocks, receive, blocks, o)
}

// NewAlltoallv is NewAlltoall with a place and size of its own for each rank's block.
// Sizes may be 0. Blocks to send may overlap each other; no others may.
func (c *Context) NewAlltoallv(send []byte, sendBlocks []Segment, receive []byte, receiveBlocks []Segment, o AlltoallOptions) *Alltoall {
	return c.newAlltoall(send, copySegments(sendBlocks), receive, copySegments(receiveBlocks), o)
}

func (c *Context) newAlltoall(send []byte, sendBlocks []engine.Segment, receive []byte, receiveBlocks []engine.Segment, o AlltoallOptions) *Alltoall {
	options := alltoall.Options{Algorithm: alltoall.Algorithm(cmp.Or(o.Algorithm, ByPut)), MaxInFlight: cmp.Or(o.MaxInFlight, defaultInFlight)}
	return &Alltoall{context: c, plan: c.mailbox.NewPlan(send, sendBlocks, receive, receiveBlocks, options)}
}

// Start begins an exchange, and does not wait. From now until it is done the buffers
// are not the caller's. If it returns an error, the peers' exchanges fail too.
func (a *Alltoall) Start() error { return a.plan.Start() }

// Test makes progress and reports whether the exchange is done, after which the caller
// may reuse both buffers. If so, the error is its outcome.
func (a *Alltoall) Test() (done bool, err error) {
	done, err = a.poll()
	if !done && err == nil {
		a.context.queue.Polled()
	}
	return done, err
}

func (a *Alltoall) poll() (done bool, err error) {
	done, err = a.plan.Outcome()
	if done || err != nil {
		return done, err
	}
	if err := a.context.progress(); err != nil {
		return false, err
	}
	return a.plan.Outcome()
}

// Wait is Test until the exchange is done. If ctx ends or a rank does not arrive within
// NCCL_KEEL_SETUP_TIMEOUT, it goes on until it is cancelled.
func (a *Alltoall) Wait(ctx context.Context) error { return a.context.awaitExchange(ctx, a.poll) }

// awaitExchange repeats check, and names the rank that keeps the exchanges from ending in time.
func (c *Context) awaitExchange(ctx context.Context, check func() (bool, error)) error {
	patience := c.group.patienceFor(0)
	return c.queue.Wait(ctx, func() (bool, error) {
		if done, err := check(); done || err != nil {
			return done, err
		}
		if err := patience.check(); err != nil {
			return false, &RankError{Rank: c.mailbox.Awaited(), Err: err}
		}
		return false, nil
	})
}

// Cancel gives the exchange up, unless it is done. It is done, with [ErrCancelled], once
// the peers that have started it have let go of the buffers. Theirs fail too, unless
// they had finished with this rank. The context stays usable.
func (a *Alltoall) Cancel() { a.plan.Cancel() }

// Close cancels an unfinished exchange, waits until it is done, and releases everything.
//
// If ctx ends first, Close withdraws its own registrations and returns an error. A
// late peer's access then fails, and with it the context between the two ranks. A
// buffer that lies in a window stays open to that peer, like the rest of the window.
func (a *Alltoall) Close(ctx context.Context) (err error) {
	a.closing.Lock()
	defer a.closing.Unlock()
	if !a.plan.Retire() {
		return nil
	}
	if a.plan.Running() {
		err = a.awaitPeers(ctx)
	}
	return errs.Join(err, a.plan.Release())
}

// awaitPeers waits until they have let go of the buffers. It runs no callback, since any goroutine may be closing.
func (a *Alltoall) awaitPeers(ctx context.Context) error {
	c, start := a.context, clock.Now()
	patience := c.group.patienceFor(0)
	return c.queue.Wait(context.WithoutCancel(ctx), func() (bool, error) {
		c.queue.Locked(func() { _ = c.queue.Advance() }) // a closed context has let go too
		if !a.plan.Running() {
			return true, nil
		}
		if over := cmp.Or(context.Cause(ctx), patience.check()); over != nil && clock.Since(start) > closeGrace {
			return false, fmt.Errorf("rank %d has not let go of an alltoall's buffers: %w", c.mailbox.Awaited(), over)
		}
		return false, nil
	})
}

// Alltoall exchanges equal blocks, which fill both buffers, and waits until that is done.
func (c *Context) Alltoall(ctx context.Context, send, receive []byte) error {
	a := c.lastAlltoall.Swap(nil)
	if a == nil || !a.plan.Resume(send, receive) {
		// Rounding up makes buffers that differ, or that do not divide, short ones.
		size := (max(len(send), len(receive)) + c.group.size - 1) / c.group.size
		a = c.NewAlltoall(send, receive, size, AlltoallOptions{})
	}
	err := a.Start()
	if err == nil {
		err = a.Wait(ctx)
	}
	if err == nil && a.plan.Suspend() {
		c.lastAlltoall.Store(a)
		return nil
	}
	return errs.Join(err, a.Close(ctx))
}
