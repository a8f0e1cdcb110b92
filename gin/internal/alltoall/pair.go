package alltoall

import (
	"cmp"
	"errors"
	"time"

	"keel/gin/internal/engine"
	"keel/gin/internal/presence"
	"keel/internal/clock"
	"keel/internal/cmem"
	"keel/internal/datapath"
	"keel/internal/errs"
)

// pair is how far an exchange has got with one peer. All that is in this file needs the queue's lock.
type pair struct {
	pending  int // operations
	err      error
	failedAt clock.Instant

	sentDescriptor, sentNotice, sentCancellation bool
	// served says that the peer's descriptor has been acted on, or that none will come.
	served bool
	// moving says that its block counts against MaxInFlight.
	moving bool
}

// Finished implements [engine.Observer].
func (p *pair) Finished(_ engine.Kind, _ int, err error) {
	p.pending--
	p.err = cmp.Or(p.err, err)
}

// news is what is known of a peer's side of an exchange.
type news struct{ broken, left, ready, cancelled, done bool }

// look reads the news. The order matters. A descriptor counts only if no cancellation came before it,
// a cancellation only if no notice did, and a departure or a failure only if neither did.
func (m *Mailbox) look(x *exchange, peer int) (n news) {
	counters := &m.slots[peer].counters
	n.broken = m.queue.Lanes().Lane(0, peer).Failed()
	n.left = m.group.Left(peer)
	n.ready = counters[ready].Load() >= x.number
	n.cancelled = counters[cancelled].Load() >= x.number
	n.done = counters[done].Load() >= x.number
	return n
}

// letGo reports whether the peer has said that it will not touch this rank's buffers again.
func (n news) letGo() bool { return n.done || n.cancelled }

// step does what can be done with a peer now, and reports whether that was the last.
// failure is what cutOff says.
func (m *Mailbox) step(x *exchange, peer int, failure error) (finished bool) {
	p, theirs := &m.pairs[peer], m.look(x, peer)
	if p.moving && p.pending == 0 {
		p.moving = false
		m.moving--
	}
	if p.err == nil {
		p.err = m.obstacle(peer, theirs, failure)
	}
	switch {
	case p.err != nil:
		return m.giveUp(x, peer)
	case x.cancelled:
		return p.pending == 0 && m.withdraw(x, peer, theirs.letGo())
	case p.served:
	case theirs.cancelled:
		p.served = true
		x.fail(cancelledBy(peer))
	case theirs.ready && m.moving < x.plan.options.MaxInFlight:
		p.served = true
		m.moveBlock(x, peer)
	}
	if p.served && !p.sentNotice && p.pending == 0 {
		p.sentNotice = true
		m.raise(x, peer, done, engine.Span{}, engine.Span{})
	}
	if !p.sentNotice || p.pending > 0 || p.err != nil || !theirs.letGo() {
		return false
	}
	if !theirs.done {
		x.fail(cancelledBy(peer))
	}
	return true
}

// obstacle returns why the exchange with a peer cannot be finished, or nil.
func (m *Mailbox) obstacle(peer int, theirs news, failure error) error {
	p := &m.pairs[peer]
	needsLane := !theirs.done || !p.sentNotice
	switch {
	// A peer that has given this rank up takes no notice any more, and a NIC would go on retrying it.
	case theirs.broken && needsLane, failure != nil && (needsLane || p.pending > 0):
		return cmp.Or(m.queue.Lanes().Data.Cause(peer), failure)
	case theirs.left && !theirs.letGo():
		return m.group.Fail(peer, presence.Gone("without finishing an alltoall with %s", m.group))
	}
	return nil
}

// giveUp ends the exchange with a peer after an error, and reports whether the buffers are free of it.
func (m *Mailbox) giveUp(x *exchange, peer int) bool {
	p := &m.pairs[peer]
	if m.awaitsReason(peer) {
		return false
	}
	x.fail(p.err)
	// The peer cannot be told through the mailbox, so it hears through the group.
	// Cutting the way to it also keeps it from the buffers.
	_ = m.group.Blame(peer, p.err)
	m.queue.Lanes().Abandon(peer, p.err)
	return p.pending == 0
}

// awaitsReason reports whether a pair that has failed is to wait a little for the cause. A peer
// gives this rank up when the group fails there, and that can overtake the news of the culprit.
func (m *Mailbox) awaitsReason(peer int) bool {
	const patience = 250 * time.Millisecond
	p := &m.pairs[peer]
	if errs.ClassOf(p.err) != errs.Remote {
		return false
	}
	if failure, ok := errors.AsType[*engine.RankError](m.group.Err()); ok && failure.Rank != peer && failure.Rank != m.rank {
		p.err = failure
	}
	if p.failedAt == 0 {
		p.failedAt = clock.Now()
	}
	return m.group.Err() == nil && !m.group.Left(peer) && clock.Since(p.failedAt) < patience
}

func cancelledBy(peer int) error {
	return &engine.RankError{Rank: peer, Err: errs.Remote.Errorf("%w there, or was refused; see that rank's own error", ErrCancelled)}
}

// sendDescriptor is step 1.
func (m *Mailbox) sendDescriptor(x *exchange, peer int) {
	plan := x.plan
	d := descriptor{sendSize: uint64(plan.send.blocks[peer].Size), receiveSize: uint64(plan.receive.blocks[peer].Size), algorithm: uint64(plan.options.Algorithm)}
	shared, _ := plan.sides()
	if block := shared.blocks[peer]; block.Size > 0 {
		if err := m.queue.Admit(shared.window); err != nil {
			x.cancelled = true
			x.fail(err)
			return
		}
		own := shared.window.Data().On(m.rank)
		d.block = datapath.Remote{Addr: own.Addr + cmem.Addr(shared.base+block.Offset), Size: uint64(block.Size), RKeys: own.RKeys}
	}
	m.slots[peer].out = d
	m.pairs[peer].sentDescriptor = true
	m.raise(x, peer, ready, m.span(m.rank, inField), m.span(peer, outField))
}

// moveBlock is step 2. It moves the block that the peer's descriptor names, if the two ranks agree.
func (m *Mailbox) moveBlock(x *exchange, peer int) {
	p, algorithm := &m.pairs[peer], x.plan.options.Algorithm
	mine, theirs := m.slots[peer].out, m.slots[peer].in
	_, private := x.plan.sides()
	var err error
	switch {
	case mine.sendSize != theirs.receiveSize:
		err = mismatch(m.rank, peer, mine.sendSize, theirs.receiveSize)
	case theirs.sendSize != mine.receiveSize:
		err = mismatch(peer, m.rank, theirs.sendSize, mine.receiveSize)
	case mine.algorithm != theirs.algorithm || theirs.block.Size != uint64(private.blocks[peer].Size):
		err = errs.Usage.Errorf("rank %d exchanges by %s and rank %d by %s", m.rank, algorithm, peer, Algorithm(theirs.algorithm))
	}
	x.fail(err)
	if err != nil || theirs.block.Size == 0 {
		return
	}
	m.blocks.Data().SetOn(peer, theirs.block)
	far := m.blocks.Span(0, int(theirs.block.Size))
	p.moving = true
	m.moving++
	if algorithm == ByGet {
		m.post(engine.Get(peer, private.span(peer), far))
		return
	}
	p.sentNotice = true
	m.raise(x, peer, done, far, private.span(peer))
}

// withdraw tells a peer of a cancellation, and reports whether it has let go of the buffers.
func (m *Mailbox) withdraw(x *exchange, peer int, letGo bool) bool {
	p := &m.pairs[peer]
	mayAccess := p.sentDescriptor && !letGo
	if p.sentCancellation {
		return !mayAccess || m.slots[peer].peerStarted.Load() < x.number
	}
	p.sentCancellation = true
	m.raise(x, peer, cancelled, engine.Span{}, engine.Span{})
	if mayAccess {
		m.post(engine.Get(peer, m.span(peer, peerStartedField), m.span(peer, startedField)))
	}
	return false
}
