package gin

import (
	"cmp"
	"context"
	"sync"
	"sync/atomic"
	"time"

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
	group *Group
	gate  *Gate

	// These spare those who assist the context from taking its lock; see assist.go.
	// waiters counts the calls that are waiting on it.
	waiters               atomic.Int32
	operating, exchanging atomic.Bool

	// mu guards the rest, and makes its holder the thread that drives the data path. It is not
	// held during a callback, nor while a window is closed. The caller may read closed without it.
	mu    sync.Mutex
	peers []peer
	// busy is the peers with unfinished transfers.
	busy []*peer
	// finished is the transfers whose end is yet to be told. Those of requests move on
	// to due, since only the caller may tell them.
	finished, due transfers
	spare         *transfer
	allocated     int // transfers
	// held counts the transfers and requests that the ledger has.
	held int
	mail mailbox
	// signalWait is the call of WaitSignal in progress, if its word is set. activity counts
	// those calls and the operations posted.
	signalWait signalWait
	activity   uint64
	// attended is set by each call of Progress.
	attended, closed bool
}

// ContextOptions adjust a context. The zero ContextOptions are valid.
type ContextOptions struct {
	// TrafficClass applies on RDMA where the settings name none.
	TrafficClass int
}

var errContextClosed = errs.Usage.Errorf("the context has been closed")

// NewContext returns a context. It is collective.
func (g *Group) NewContext(ctx context.Context, o ContextOptions) (*Context, error) {
	x, err := g.NewGate(ctx, 1, 1, o.TrafficClass)
	if err != nil {
		return nil, err
	}
	c := &Context{group: g, gate: x, peers: make([]peer, g.size)}
	// The group may close the gate without this context being asked.
	x.undo.Do(func() {
		g.removeContext(c)
		c.mu.Lock()
		defer c.mu.Unlock()
		c.count(-c.held)
		c.closed, c.peers, c.busy, c.spare = true, nil, nil, nil
		c.finished, c.due = transfers{}, transfers{}
	})
	if err := c.mail.open(ctx, c); err != nil {
		return nil, errs.Join(err, c.Close())
	}
	g.addContext(c)
	return c, nil
}

func (c *Context) locked(f func()) {
	c.mu.Lock()
	defer c.mu.Unlock()
	f()
}

// holds returns what a condition on the guarded fields says.
func (c *Context) holds(condition func() bool) bool {
	c.mu.Lock()
	defer c.mu.Unlock()
	return condition()
}

func (c *Context) count(n int) {
	c.held += n
	c.group.in.Ledger.Add(ledger.Request, n)
}

// Put copies from local memory to a rank's. The two spans have the same size, in any layouts.
func (c *Context) Put(ctx context.Context, rank int, to, from Span) error {
	return c.do(ctx, put(rank, to, from))
}

// PutSignal is Put, after which value is added to the rank's signal. The spans may be empty.
func (c *Context) PutSignal(ctx context.Context, rank int, to, from Span, signal Word, value uint64) error {
	return c.do(ctx, putSignal(rank, to, from, signal, value))
}

// Get copies from a rank's memory to local memory.
func (c *Context) Get(ctx context.Context, rank int, to, from Span) error {
	return c.do(ctx, get(rank, to, from))
}

// Accumulate adds value to a rank's word, and more to the words that follow it. Each
// addition is atomic against those of all ranks. On a fused device that holds only
// within one context, since another may use another NIC.
func (c *Context) Accumulate(ctx context.Context, rank int, to Word, value uint64, more ...uint64) error {
	return c.do(ctx, accumulate(rank, to, value, more))
}

// do holds the caller back while earlier operations are parked, which keeps memory flat.
func (c *Context) do(ctx context.Context, o operation) error {
	if full, err := c.postUnlessFull(&o); !full {
		return err
	}
	p := &c.peers[o.rank]
	if err := c.until(ctx, func() bool { return p.parked.first == nil }); err != nil {
		return err
	}
	c.mu.Lock()
	defer c.mu.Unlock()
	_, err := c.post(&o)
	return err
}

func (c *Context) postUnlessFull(o *operation) (full bool, err error) {
	c.mu.Lock()
	defer c.mu.Unlock()
	if o.rank >= 0 && o.rank < len(c.peers) && c.peers[o.rank].parked.first != nil {
		return true, nil
	}
	_, err = c.post(o)
	return false, err
}

// wait repeats check, which is to make progress on the context.
func (c *Context) wait(ctx context.Context, check func() (bool, error)) error {
	c.waiters.Add(1)
	defer c.waiters.Add(-1)
	return c.group.spin(ctx, c.group.assisting(ctx, check))
}

// until makes progress until done, which is called with the lock, holds.
func (c *Context) until(ctx context.Context, done func() bool) error {
	return c.wait(ctx, func() (bool, error) {
		err := c.Progress()
		return err == nil && c.holds(done), err
	})
}

// Flush waits until every operation to a rank has finished. It returns the first
// that has failed since the last Flush.
func (c *Context) Flush(ctx context.Context, rank int) error {
	if c.closed {
		return errContextClosed
	}
	if rank < 0 || rank >= len(c.peers) {
		return errs.Argument.Errorf("rank %d; the group has %d ranks", rank, len(c.peers))
	}
	p := &c.peers[rank]
	if c.holds(func() bool { return p.unfinished > 0 }) {
		if err := c.until(ctx, func() bool { return p.unfinished == 0 }); err != nil {
			return err
		}
	}
	c.mu.Lock()
	defer c.mu.Unlock()
	err := p.err
	p.err = nil
	return err
}

// Fence returns once every operation that any rank began before its own call has
// finished. It is collective, and a failure on one rank is an error on all. It also
// waits for the exchanges that have been started, which keep their own errors.
func (c *Context) Fence(ctx context.Context) error {
	first := c.mail.drain(ctx)
	for rank := range c.group.size {
		if err := c.Flush(ctx, rank); first == nil {
			first = err
		}
	}
	_, err := c.group.agree(ctx, callFence, nil, first)
	return err
}

// WaitSignal waits until this rank's word has reached a value, and returns what it
// then holds. The puts that the signals vouch for are in place.
//
// It fails if the group has, or if ranks have left and none that remains can send a signal:
// either none remains, or every context of every one is waiting in this call too.
func (c *Context) WaitSignal(ctx context.Context, signal Word, atLeast uint64) (value uint64, err error) {
	word, err := signal.local(c.group)
	if err != nil {
		return 0, err
	}
	if value = word.Load(); value >= atLeast {
		return value, nil
	}
	deadline, bounded := ctx.Deadline()
	// A callback may be calling, from within another wait.
	outer := c.setSignalWait(signalWait{signal.window, word, atLeast, bounded && time.Until(deadline) < briefWait})
	defer c.setSignalWait(outer)
	err = c.wait(ctx, func() (bool, error) {
		// Looking at the failure first lets a signal count that came just before it.
		failure := cmp.Or(c.group.Err(), c.unsignallable())
		if value = word.Load(); value >= atLeast {
			return true, nil
		}
		return false, errs.Join(failure, c.Progress(), c.group.owns(signal.window))
	})
	return value, err
}

func (c *Context) setSignalWait(w signalWait) (before signalWait) {
	c.mu.Lock()
	defer c.mu.Unlock()
	before, c.signalWait = c.signalWait, w
	c.activity++
	return before
}

// Close releases the context, with its requests and what is unfinished. It waits for no peer.
func (c *Context) Close() error { return errs.Join(c.gate.Close(), c.mail.close()) }
