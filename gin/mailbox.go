package gin

import (
	"context"
	"errors"
	"sync/atomic"
	"time"
	"unsafe"

	"keel/gin/internal/engine"
	"keel/internal/cmem"
	"keel/internal/datapath"
	"keel/internal/errs"
)

// An exchange needs no collective step. A rank sends each peer a descriptor, which
// also says that it is ready. On receiving one it moves that peer's block, and then
// sends a notice. It is done with a peer when it has sent its notice and got the
// peer's. So each pair passes four messages, and a put's notice rides with its data.
//
// A rank that cancels says so instead of, or after, its notice. It need not wait for a
// peer that has not started, since that one will see the cancellation first. To find
// out, it reads the peer's started word once the cancellation has landed.

// descriptor is a rank's side of one exchange with one peer.
type descriptor struct {
	// block is the one that the peer accesses.
	block         datapath.Remote
	send, receive uint64
	algorithm     uint64
}

// mark is a kind of word that holds the number of the latest exchange to get that far.
type mark int

const (
	markReady mark = iota
	markDone
	markCancelled
	marks
)

// box is where one peer writes, and where what is sent to it lies.
type box struct {
	marks   [marks]atomic.Uint64
	in, out descriptor
	// started is this rank's own, in its own box. seen is the peer's, as last read.
	started, seen atomic.Uint64
}

const (
	boxSize        = int(unsafe.Sizeof(box{}))
	descriptorSize = int(unsafe.Sizeof(descriptor{}))
)

// run is one start of an Alltoall.
type run struct {
	*Alltoall
	number           uint64
	begun, cancelled bool
	// done says that the buffers are free. A cancelled run may still have peers to tell.
	// Once it is set, the caller reads err without the lock.
	done atomic.Bool
	err  error
}

// stage is how far a run has got.
type stage struct {
	run        *run
	unfinished int
}

// fail keeps the first error.
func (r *run) fail(err error) {
	if r.err == nil {
		r.err = err
	}
}

// mailbox runs a context's exchanges. The context's lock guards it and its runs.
type mailbox struct {
	context *Context
	boxes   []box
	window  *Window
	// blocks has, as each peer's part, the block that its descriptor names.
	blocks *Window
	// raised is what this rank has made of each peer's marks.
	raised [][marks]uint64

	runs       []*run // the first is the one in progress
	started    uint64
	legs       []leg
	unfinished []int // the peers that it has not finished with
	moving     int
	// waning times an exchange that goes on in a group that has failed.
	waning unchanged[stage]
}

func (m *mailbox) open(ctx context.Context, c *Context) (err error) {
	g := c.group
	m.context, m.boxes, m.raised, m.legs = c, make([]box, g.size), make([][marks]uint64, g.size), make([]leg, g.size)
	var w *Window
	if m.blocks, err = g.hold(nil, engine.Private, false); err == nil {
		w, err = g.hold(unsafe.Slice(&cmem.BytesOf(&m.boxes[0])[0], g.size*boxSize), engine.Strict, false)
	}
	m.window, err = g.share(ctx, w, err)
	return err
}

func (m *mailbox) close() (err error) {
	for _, w := range [...]*Window{m.window, m.blocks} {
		if w != nil {
			err = errs.Join(err, w.Close())
		}
	}
	return err
}

// start queues a run, which with an error only tells the peers that it is off.
func (m *mailbox) start(a *Alltoall, err error) *run {
	m.context.mu.Lock()
	defer m.context.mu.Unlock()
	m.context.exchanging.Store(true)
	m.started++
	r := &run{Alltoall: a, number: m.started, cancelled: err != nil, err: err}
	r.done.Store(err != nil)
	m.runs = append(m.runs, r)
	m.advance()
	return r
}

func (m *mailbox) cancel(r *run, cause error) {
	m.context.mu.Lock()
	defer m.context.mu.Unlock()
	if !r.done.Load() && !r.cancelled {
		r.cancelled = true
		r.fail(cause)
		r.done.Store(!r.begun)
		m.advance()
	}
}

// awaited returns a rank that the exchange in progress is waiting for.
func (m *mailbox) awaited() int {
	m.context.mu.Lock()
	defer m.context.mu.Unlock()
	if len(m.unfinished) == 0 {
		return m.context.group.rank
	}
	return m.unfinished[0]
}

// wait repeats check, and names the rank that keeps the exchanges from ending in time.
func (m *mailbox) wait(ctx context.Context, check func() (bool, error)) error {
	bounded, cancel := m.context.group.deadline(ctx, 0)
	defer cancel()
	err := m.context.wait(bounded, check)
	if ctx.Err() == nil && bounded.Err() != nil && errors.Is(err, context.Cause(bounded)) {
		return &RankError{Rank: m.awaited(), Err: err}
	}
	return err
}

// drain waits until no peer needs this rank's progress.
func (m *mailbox) drain(ctx context.Context) error {
	if !m.context.exchanging.Load() {
		return nil
	}
	return m.wait(ctx, func() (bool, error) {
		err := m.context.Progress()
		return !m.context.exchanging.Load(), err
	})
}

// advance takes the exchanges as far as they can go now. It needs the lock.
func (m *mailbox) advance() {
	for len(m.runs) > 0 {
		r := m.runs[0]
		if !r.begun {
			m.begin(r)
		}
		failure := m.cutOff(r)
		left := m.unfinished[:0]
		for _, peer := range m.unfinished {
			if !m.step(r, peer, failure) {
				left = append(left, peer)
			}
		}
		if m.unfinished = left; len(left) > 0 {
			return
		}
		r.done.Store(true)
		m.runs[0], m.runs = nil, m.runs[1:]
		m.context.exchanging.Store(len(m.runs) > 0)
	}
}

// cutOff returns the group's failure if that ends the exchange with all its peers. A
// rank that died after doing its part need not spoil it. But the others may have given
// it up, and cannot say so, so it goes on only while it keeps finishing with peers.
func (m *mailbox) cutOff(r *run) error {
	const patience = 200 * time.Millisecond
	g := m.context.group
	failure := g.Err()
	if failure == nil {
		return nil
	}
	culprit, _ := errors.AsType[*RankError](failure)
	if culprit == nil || culprit.Rank == g.rank || r.err != nil || m.waning.observe(stage{r, len(m.unfinished)}) >= patience {
		return failure
	}
	return nil
}

func (m *mailbox) begin(r *run) {
	g := m.context.group
	r.begun, m.moving = true, 0
	m.boxes[g.rank].started.Store(r.number)
	// Each rank starts with another peer, so that they do not all pick on one.
	for i := 1; i < g.size; i++ {
		peer := (g.rank + i) % g.size
		if m.legs[peer], m.unfinished = (leg{}), append(m.unfinished, peer); !r.cancelled {
			m.invite(r, peer)
		}
	}
	if !r.cancelled {
		copy(r.receive.block(g.rank), r.send.block(g.rank))
	}
}
