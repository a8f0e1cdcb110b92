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

	// inline says that this rank's block has gone with its descriptor, and that it expects the same.
	inline                           bool
	sentDescriptor, sentCancellation bool
	// notified says that the peer has been sent the notice, or needs none.
	notified bool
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
type news struct {
	broken, left, ready, cancelled, done bool
	// inbox has the descriptor, if that is ready.
	inbox int
}

// look reads the news. The order matters. A descriptor counts only if no cancellation came before it,
// a cancellation only if no notice did, and a departure or a failure only if neither did.
func (m *Mailbox) look(x *exchange, peer int) (n news) {
	counters := &m.slots.head(peer).counters
	n.broken = m.queue.Lanes().Lane(0, peer).Failed()
	n.left = m.group.Left(peer)
	for inbox := range inboxes {
		if counters[ready+counter(inbox)].Load() == x.number {
			n.ready = true
			n.inbox = inbox
		}
	}
	n.cancelled = counters[cancelled].Load() >= x.number
	n.done = counters[done].Load() >= x.number
	if p := &m.pairs[peer]; p.inline {
		// A cancellation behind a notice is of a later exchange. And a block that has come needs no notice.
		n.cancelled = n.cancelled && !n.done
		n.done = p.served || n.ready && !n.cancelled
	}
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
		p.notified = false
		x.fail(cancelledBy(peer))
	case theirs.ready && (p.inline || m.moving < x.plan.options.MaxInFlight):
		p.served = true
		m.serve(x, peer, theirs.inbox)
	}
	if p.served && !p.notified && p.pending == 0 {
		p.notified = true
		m.tell(peer, done, x.number)
	}
	if !p.served || !p.notified || p.pending > 0 || p.err != nil || !theirs.letGo() {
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
	needsLane := !theirs.done || !p.notified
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
	plan, p := x.plan, &m.pairs[peer]
	d, room := m.slots.open(peer, outbox)
	*d = descriptor{sendSize: uint64(plan.send.blocks[peer].Size), receiveSize: uint64(plan.receive.blocks[peer].Size), algorithm: uint64(plan.options.Algorithm)}
	shared, _ := plan.sides()
	var inline int
	switch block := shared.blocks[peer]; {
	case plan.inline(peer):
		p.inline = true
		p.notified = true
		inline = copy(room, plan.send.block(peer))
	case block.Size > 0:
		own := shared.window.Data().On(m.rank)
		d.block = datapath.Remote{Addr: own.Addr + cmem.Addr(shared.base+block.Offset), Size: uint64(block.Size), RKeys: own.RKeys}
	}
	p.sentDescriptor = true
	inbox := m.peers[peer].inbox
	m.raise(peer, ready+counter(inbox), x.number, m.span(m.slots.box(m.rank, inbox, inline)), m.span(m.slots.box(peer, outbox, inline)))
}

// serve is step 2. It acts on the peer's descriptor, if the two ranks agree.
func (m *Mailbox) serve(x *exchange, peer, inbox int) {
	p, state := &m.pairs[peer], &m.peers[peer]
	state.inbox = (state.inbox + 1) % inboxes
	arrived, inline := m.slots.open(peer, inbox)
	theirs := *arrived
	err := m.compare(x, peer, &theirs)
	if err == nil && p.inline {
		err = x.plan.admit()
	}
	if err == nil && p.inline {
		copy(x.plan.receive.block(peer), inline)
	}
	// A peer whose block is inline waits for nobody when it cancels, and may have been refilling
	// the inbox. The store keeps the reads above before the second look, on any processor.
	m.slots.head(m.rank).started.Store(x.number)
	if m.look(x, peer).cancelled {
		err = cancelledBy(peer)
	}
	switch {
	case err != nil:
		x.fail(err)
		p.notified = false
	case p.inline:
		state.settled = x.number
	case theirs.block.Size > 0:
		m.moveBlock(x, peer, theirs.block)
	}
}

// compare returns how a peer's descriptor differs from what this rank's own leads it to expect.
func (m *Mailbox) compare(x *exchange, peer int, theirs *descriptor) error {
	mine, _ := m.slots.open(peer, outbox)
	_, private := x.plan.sides()
	switch {
	case mine.sendSize != theirs.receiveSize:
		return mismatch(m.rank, peer, mine.sendSize, theirs.receiveSize)
	case theirs.sendSize != mine.receiveSize:
		return mismatch(peer, m.rank, theirs.sendSize, mine.receiveSize)
	case mine.algorithm != theirs.algorithm || !m.pairs[peer].inline && theirs.block.Size != uint64(private.blocks[peer].Size):
		return errs.Usage.Errorf("rank %d exchanges by %s and rank %d by %s", m.rank, Algorithm(mine.algorithm), peer, Algorithm(theirs.algorithm))
	}
	return nil
}

// moveBlock puts into or gets from the block that the peer has named.
func (m *Mailbox) moveBlock(x *exchange, peer int, block datapath.Remote) {
	p := &m.pairs[peer]
	_, private := x.plan.sides()
	m.blocks.Data().SetOn(peer, block)
	far := m.blocks.Span(0, int(block.Size))
	p.moving = true
	m.moving++
	if x.plan.options.Algorithm == ByGet {
		m.post(engine.Get(peer, private.span(peer), far))
		return
	}
	p.notified = true
	m.raise(peer, done, x.number, far, private.span(peer))
}

// withdraw tells a peer of a cancellation, and reports whether it has let go of the buffers.
func (m *Mailbox) withdraw(x *exchange, peer int, letGo bool) bool {
	p, state := &m.pairs[peer], &m.peers[peer]
	mayAccess := p.sentDescriptor && !p.inline && !letGo
	if p.sentCancellation {
		return !mayAccess || m.slots.head(peer).peerStarted.Load() < x.number
	}
	p.sentCancellation = true
	// The peer may still be in an exchange that has gone well here. Its notice is due now, or that would seem cancelled too.
	if state.settled > state.raised[done] {
		m.tell(peer, done, state.settled)
	}
	m.tell(peer, cancelled, x.number)
	if mayAccess {
		m.post(engine.Get(peer, m.span(m.slots.peerStarted(peer)), m.span(m.slots.started(peer))))
	}
	return false
}
