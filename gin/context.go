package gin

import (
	"cmp"
	"context"
	"sync/atomic"
	"time"

	"keel/gin/internal/alltoall"
	"keel/gin/internal/engine"
	"keel/internal/errs"
	"keel/internal/ledger"
)

// Context is an ordered queue of operations to each rank.
//
// Its operations return once they are under way, and have finished after [Context.Flush]
// or [Context.Fence], which also report their failures. They wait only while the
// rank's queue is full, and go on whatever the caller does next. To follow a single
// operation, use a [Request].
type Context struct {
	group   *Group
	queue   *engine.Queue
	mailbox *alltoall.Mailbox
	// lastAlltoall spares a call of Alltoall on the same buffers its set-up. It keeps no slice of the user's alive.
	lastAlltoall atomic.Pointer[Alltoall]

	// The queue's lock guards the rest.
	failures failures
	// due is the requests that have finished, and whose callbacks are yet to run.
	due      requestList
	requests int // that the ledger counts
	// signalWait is the call of WaitSignal in progress, or nil. activity counts
	// those calls and the operations posted.
	signalWait *signalWait
	activity   uint64
}

// ContextOptions adjust a context. The zero ContextOptions are valid.
type ContextOptions struct {
	// TrafficClass applies on RDMA where the settings name none.
	TrafficClass int
}

// NewContext returns a context. It is collective.
func (g *Group) NewContext(ctx context.Context, o ContextOptions) (*Context, error) {
	queue, err := g.engine.NewQueue(ctx, o.TrafficClass)
	if err != nil {
		return nil, err
	}
	mailbox, err := alltoall.Open(ctx, view{g}, queue)
	if err != nil {
		return nil, errs.Join(err, queue.Close())
	}
	c := &Context{group: g, queue: queue, mailbox: mailbox, failures: failures{}}
	if err := g.addContext(c); err != nil {
		return nil, errs.Join(err, c.Close())
	}
	return c, nil
}

// holds returns what a condition on the guarded fields says.
func (c *Context) holds(condition func() bool) bool {
	c.queue.Lock()
	defer c.queue.Unlock()
	return condition()
}

// Put copies from local memory to a rank's. The two spans have the same size, in any layouts.
func (c *Context) Put(ctx context.Context, rank int, to, from Span) error {
	return c.do(ctx, engine.Put(rank, to.span, from.span))
}

// PutSignal is Put, after which value is added to the rank's signal. The spans may be empty.
func (c *Context) PutSignal(ctx context.Context, rank int, to, from Span, signal Word, value uint64) error {
	return c.do(ctx, engine.PutSignal(rank, to.span, from.span, signal.word, value))
}

// Get copies from a rank's memory to local memory.
func (c *Context) Get(ctx context.Context, rank int, to, from Span) error {
	return c.do(ctx, engine.Get(rank, to.span, from.span))
}

// Accumulate adds value to a rank's word, and more to the words that follow it. Each
// addition is atomic against those of all ranks. On a fused device that holds only
// within one context, since another may use another NIC.
func (c *Context) Accumulate(ctx context.Context, rank int, to Word, value uint64, more ...uint64) error {
	return c.do(ctx, engine.Accumulate(rank, to.word, value, more))
}

// do holds the caller back while the rank's queue is full, which keeps memory flat.
func (c *Context) do(ctx context.Context, o engine.Operation) error {
	if full, err := c.postUnlessFull(&o); !full {
		return err
	}
	rank := o.Rank
	if err := c.until(ctx, func() bool { return !c.queue.Full(rank) }); err != nil {
		return err
	}
	c.queue.Lock()
	defer c.queue.Unlock()
	return c.post(&o, c.failures)
}

func (c *Context) postUnlessFull(o *engine.Operation) (full bool, err error) {
	c.queue.Lock()
	defer c.queue.Unlock()
	if c.queue.Full(o.Rank) {
		return true, nil
	}
	return false, c.post(o, c.failures)
}

// until makes progress until done, which is called with the lock, holds.
func (c *Context) until(ctx context.Context, done func() bool) error {
	return c.queue.Wait(ctx, func() (bool, error) {
		err := c.progress()
		return err == nil && c.holds(done), err
	})
}

// Flush waits until every operation to a rank has finished. It returns the first
// that has failed since the last Flush.
func (c *Context) Flush(ctx context.Context, rank int) error {
	if c.queue.Closed() {
		return engine.ErrContextClosed
	}
	if rank < 0 || rank >= c.group.size {
		return errs.Argument.Errorf("rank %d; the group has %d ranks", rank, c.group.size)
	}
	// A callback that is due may post more.
	flushed := func() bool { return !c.queue.Unfinished(rank) && c.due.length == 0 }
	if !c.holds(flushed) {
		if err := c.until(ctx, flushed); err != nil {
			return err
		}
	}
	c.queue.Lock()
	defer c.queue.Unlock()
	if c.queue.Closed() {
		return engine.ErrContextClosed
	}
	defer delete(c.failures, rank)
	return c.failures[rank]
}

// Fence returns once every operation that any rank began before its own call has
// finished. It is collective, and a failure on one rank is an error on all. It also
// waits for the exchanges that have been started, which keep their own errors.
func (c *Context) Fence(ctx context.Context) error {
	var first error
	if c.mailbox.Busy() {
		first = c.awaitExchange(ctx, func() (bool, error) {
			err := c.progress()
			return !c.mailbox.Busy(), err
		})
	}
	for rank := range c.group.size {
		first = cmp.Or(first, c.Flush(ctx, rank))
	}
	_, err := agreement{c.group, callFence}.Gather(ctx, nil, first)
	return err
}

// WaitSignal waits until this rank's word has reached a value, and returns what it
// then holds. The puts that the signals vouch for are in place.
//
// It fails if the group has, or if ranks have left and none that remains can send a signal:
// either none remains, or every context of every one is waiting in this call too.
func (c *Context) WaitSignal(ctx context.Context, signal Word, atLeast uint64) (value uint64, err error) {
	value, err = c.load(signal)
	if err != nil || value >= atLeast {
		return value, err
	}
	deadline, bounded := ctx.Deadline()
	// A callback may be calling, from within another wait.
	outer := c.setSignalWait(&signalWait{word: signal.word, atLeast: atLeast, brief: bounded && time.Until(deadline) < briefWait})
	defer c.setSignalWait(outer)
	c.queue.BeginSignalWait()
	defer c.queue.EndSignalWait()
	err = c.queue.Wait(ctx, func() (done bool, err error) {
		// Looking at the failure first lets a signal count that came just before it.
		failure := cmp.Or(c.group.Err(), c.unsignallable())
		value, err = c.load(signal)
		if err != nil {
			return false, errs.Join(failure, err)
		}
		if value >= atLeast {
			return true, nil
		}
		return false, errs.Join(failure, c.progress())
	})
	return value, err
}

func (c *Context) load(signal Word) (uint64, error) {
	c.queue.Lock()
	defer c.queue.Unlock()
	return c.queue.Load(signal.word)
}

func (c *Context) setSignalWait(w *signalWait) (before *signalWait) {
	c.queue.Lock()
	defer c.queue.Unlock()
	before = c.signalWait
	c.signalWait = w
	c.activity++
	return before
}

// Close releases the context, with its requests and what is unfinished. It waits for no peer, but
// on TCP gives them up to half a second to confirm the small blocks of an exchange that is done.
func (c *Context) Close() error {
	if c == nil {
		return nil
	}
	err := errs.Join(c.queue.Close(), c.mailbox.Close())
	c.queue.Locked(func() {
		c.group.in.Ledger.Add(ledger.Request, -c.requests)
		c.requests = 0
		c.due = requestList{}
	})
	c.group.removeContext(c)
	return err
}
