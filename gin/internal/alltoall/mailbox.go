// Package alltoall exchanges a block between every two ranks, by one-sided operations.
//
// An exchange needs no collective step. Each rank has a mailbox with a slot for every peer, and each pair goes its own pace:
//
//  1. A rank puts a descriptor into its slot at the peer. It names the block that the peer is to access, and says "ready".
//  2. On finding the peer's descriptor, it moves the block: it puts its own, or gets the peer's.
//  3. It sends a notice that it is done. A put's notice rides with the data.
//  4. It has finished with the peer when it has sent its notice and got the peer's.
//
// Where both blocks of a pair are small, each travels inline, behind its descriptor. Steps 2 and 3 then
// shrink to a copy out of the mailbox: the pair takes one message each way, and no registration.
//
// A rank that cancels says so instead of, or after, its notice. It need not wait for a
// peer that has not started, since that one will see the cancellation first. To find
// out, it reads the peer's started word once the cancellation has landed.
//
// Exchanges are numbered, and run one at a time. "Ready", "done" and "cancelled" are counters that
// signals bring up to the exchange's number, so nothing is reset between two exchanges.
package alltoall

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"sync/atomic"
	"time"

	"keel/gin/internal/engine"
	"keel/internal/clock"
	"keel/internal/errs"
	"keel/internal/mem"
)

// Group is the ranks that exchange.
type Group interface {
	engine.Group
	// Blame fails the group for an error in dealing with a rank, and finds whose fault it is.
	Blame(rank int, err error) error
	// Left reports whether a rank has left, and what it sent before has had time to arrive.
	Left(rank int) bool
}

// exchange is one start of a plan.
type exchange struct {
	plan             *Plan
	number           uint64
	begun, cancelled bool
	// done says that the buffers are free. A cancelled exchange may still have peers to tell.
	done bool
	err  error
}

// fail keeps the first error.
func (x *exchange) fail(err error) {
	if x.err == nil {
		x.err = err
	}
}

// peerState is what outlasts an exchange with a peer.
type peerState struct {
	// raised is what this rank has made of the peer's counters.
	raised [counters]uint64
	// inbox is the one at the peer that takes the next descriptor.
	inbox int
	// settled is the latest exchange in which this rank has taken the peer's inline block, and so sent no notice.
	settled uint64
}

// stage is how far an exchange has got.
type stage struct {
	exchange   *exchange
	unfinished int
}

// Mailbox runs a context's exchanges. Its creator closes it, after the queue.
type Mailbox struct {
	group      Group
	queue      *engine.Queue
	rank, size int
	// window holds the slots.
	window *engine.Window
	slots  slots
	// blocks has, as each peer's part, the block that its descriptor names.
	blocks *engine.Window
	// busy says that there are exchanges. It is written with the queue's lock.
	busy atomic.Bool

	// The queue's lock guards the rest.
	exchanges []*exchange // the first is the one in progress
	started   uint64
	peers     []peerState // by rank

	// These are of the exchange in progress.
	pairs      []pair // by rank
	unfinished []int  // the peers that it has not finished with
	moving     int    // blocks
	copied     int    // bytes of this rank's own block
	// stalled times an exchange that goes on in a group that has failed.
	stalled clock.Unchanged[stage]
}

// Open returns a queue's mailbox. It is collective.
func Open(ctx context.Context, g Group, q *engine.Queue) (*Mailbox, error) {
	e := q.Engine()
	m := &Mailbox{
		group: g, queue: q, rank: e.Rank, size: e.Size,
		slots: newSlots(e.Size, e.Instance.Fabric != nil), peers: make([]peerState, e.Size), pairs: make([]pair, e.Size),
	}
	var own *engine.Window
	var err error
	m.blocks, err = e.Pin(nil, mem.Access{Reach: mem.Private})
	if err == nil {
		own, err = e.Pin(m.slots.memory, mem.Access{Reach: mem.Window, Strict: true, Eager: true})
	}
	m.window, err = e.Share(ctx, own, err)
	if err != nil {
		return nil, errs.Join(err, m.Close())
	}
	q.Attach(m)
	return m, nil
}

// Close releases the mailbox.
func (m *Mailbox) Close() (err error) {
	for _, w := range [...]*engine.Window{m.window, m.blocks} {
		if w != nil {
			err = errs.Join(err, w.Close())
		}
	}
	return err
}

// Busy reports whether some peer needs this rank to advance.
func (m *Mailbox) Busy() bool { return m.busy.Load() }

// Awaited returns a rank that the exchange in progress is waiting for.
func (m *Mailbox) Awaited() int {
	m.queue.Lock()
	defer m.queue.Unlock()
	if len(m.unfinished) == 0 {
		return m.rank
	}
	return m.unfinished[0]
}

// Everything below needs the queue's lock, and a queue that is open.

// start queues an exchange, which with an error only tells the peers that it is off.
func (m *Mailbox) start(p *Plan, refused error) *exchange {
	m.started++
	x := &exchange{plan: p, number: m.started, cancelled: refused != nil, done: refused != nil, err: refused}
	m.exchanges = append(m.exchanges, x)
	m.busy.Store(true)
	m.Advance()
	return x
}

// Advance implements [engine.Protocol].
func (m *Mailbox) Advance() {
	for len(m.exchanges) > 0 {
		x := m.exchanges[0]
		if !x.begun {
			m.begin(x)
		}
		failure := m.cutOff(x)
		left := m.unfinished[:0]
		for _, peer := range m.unfinished {
			if !m.step(x, peer, failure) {
				left = append(left, peer)
			}
		}
		m.unfinished = left
		m.copyOwn(x)
		if len(left) > 0 {
			return
		}
		x.done = true
		m.exchanges = slices.Delete(m.exchanges, 0, 1)
		m.busy.Store(len(m.exchanges) > 0)
	}
}

func (m *Mailbox) begin(x *exchange) {
	x.begun = true
	m.moving = 0
	m.copied = 0
	m.slots.head(m.rank).started.Store(x.number)
	if err := x.plan.admit(); err != nil {
		x.cancelled = true
		x.fail(err)
	}
	// Each rank starts with another peer, so that they do not all pick on one.
	for i := 1; i < m.size; i++ {
		peer := (m.rank + i) % m.size
		m.pairs[peer] = pair{}
		m.unfinished = append(m.unfinished, peer)
		if !x.cancelled {
			m.sendDescriptor(x, peer)
		}
	}
}

// copyOwn copies a piece of the block that this rank sends to itself, or all that is left once it has
// finished with its peers. So the copy fills the time in which it waits for them, and does not make them wait.
func (m *Mailbox) copyOwn(x *exchange) {
	const pieces, leastPiece = 32, 32 << 10
	if x.cancelled || m.copied == x.plan.send.blocks[m.rank].Size {
		return
	}
	from, to := x.plan.send.block(m.rank), x.plan.receive.block(m.rank)
	if err := x.plan.admit(); err != nil {
		m.copied = len(from)
		x.fail(err)
		return
	}
	if len(m.unfinished) > 0 {
		from = from[:min(len(from), m.copied+max(len(from)/pieces, leastPiece))]
	}
	m.copied += copy(to[m.copied:], from[m.copied:])
}

// cutOff returns the group's failure if that ends the exchange with all its peers. A
// rank that died after doing its part need not spoil it. But the others may have given
// it up, and cannot say so, so it goes on only while it keeps finishing with peers.
func (m *Mailbox) cutOff(x *exchange) error {
	const patience = 200 * time.Millisecond
	failure := m.group.Err()
	if failure == nil {
		return nil
	}
	culprit, _ := errors.AsType[*engine.RankError](failure)
	if culprit == nil || culprit.Rank == m.rank || x.err != nil || m.stalled.Observe(stage{exchange: x, unfinished: len(m.unfinished)}) >= patience {
		return failure
	}
	return nil
}

// span returns a part of the mailbox.
func (m *Mailbox) span(s engine.Segment) engine.Span { return m.window.Span(s.Offset, s.Size) }

// post starts an operation for the exchange with its rank.
func (m *Mailbox) post(o engine.Operation) {
	p := &m.pairs[o.Rank]
	p.pending++
	if err := m.queue.Post(&o, p); err != nil {
		p.Finished(o.Kind, o.Rank, fmt.Errorf("exchanging with rank %d: %w", o.Rank, err))
	}
}

// raise brings a counter at the peer up to an exchange's number, behind a put that may be empty.
func (m *Mailbox) raise(peer int, c counter, number uint64, to, from engine.Span) {
	raised := &m.peers[peer].raised[c]
	m.post(engine.PutSignal(peer, to, from, m.window.Word(m.slots.counterAt(m.rank, c)), number-*raised))
	*raised = number
}

// tell is raise without a put.
func (m *Mailbox) tell(peer int, c counter, number uint64) {
	m.raise(peer, c, number, engine.Span{}, engine.Span{})
}
