package gin

import (
	"cmp"
	"errors"
	"time"
	"unsafe"

	"keel/internal/clock"
	"keel/internal/cmem"
	"keel/internal/datapath"
	"keel/internal/errs"
)

// leg is how far an exchange has got with one peer. mailbox.go describes the protocol.
type leg struct {
	pending  int // operations
	err      error
	failedAt clock.Instant

	invited, served, moving, notified, warned bool
}

func (l *leg) finish(err error) { l.pending, l.err = l.pending-1, cmp.Or(l.err, err) }

func (m *mailbox) post(o operation) {
	l := &m.legs[o.rank]
	t, err := m.context.post(&o)
	if l.err = cmp.Or(l.err, err); err == nil {
		t.leg = l
		l.pending++
	}
}

// raise brings a mark at the peer up to the run's number, behind a put that may be empty.
func (m *mailbox) raise(r *run, peer int, k mark, to, from Span) {
	word := m.window.Word(m.context.group.rank*boxSize + int(k)*8)
	m.post(putSignal(peer, to, from, word, r.number-m.raised[peer][k]))
	m.raised[peer][k] = r.number
}

func (m *mailbox) field(rank int, offset uintptr, size int) Span {
	return m.window.Span(rank*boxSize+int(offset), size)
}

func (m *mailbox) invite(r *run, peer int) {
	me := m.context.group.rank
	d := descriptor{send: uint64(r.send.blocks[peer].Size), receive: uint64(r.receive.blocks[peer].Size), algorithm: uint64(r.options.Algorithm)}
	if shared, _ := r.sides(); shared.blocks[peer].Size > 0 {
		if err := m.context.group.owns(shared.window); err != nil {
			r.cancelled = true
			r.fail(err)
			return
		}
		own := shared.window.c.On(me)
		d.block = datapath.Remote{Addr: own.Addr + cmem.Addr(shared.base+shared.blocks[peer].Offset), Size: uint64(shared.blocks[peer].Size), RKeys: own.RKeys}
	}
	m.boxes[peer].out, m.legs[peer].invited = d, true
	m.raise(r, peer, markReady, m.field(me, unsafe.Offsetof(box{}.in), descriptorSize), m.field(peer, unsafe.Offsetof(box{}.out), descriptorSize))
}

// step does what can be done with a peer now, and reports whether that was the last.
// failure is what cutOff says.
func (m *mailbox) step(r *run, peer int, failure error) bool {
	l, b := &m.legs[peer], &m.boxes[peer]
	// The order matters. A descriptor counts only if no cancellation came before it,
	// a cancellation only if no notice did, and a departure or a failure only if neither did.
	broken := m.context.gate.Lane(0, peer).Failed() || failure != nil
	left := m.context.group.presence.Left(peer)
	ready := b.marks[markReady].Load() >= r.number
	cancelled := b.marks[markCancelled].Load() >= r.number
	heard := b.marks[markDone].Load() >= r.number
	if l.moving && l.pending == 0 {
		l.moving = false
		m.moving--
	}
	// A peer that has given this rank up takes no notice any more, and a NIC would go on retrying it.
	if l.err == nil && (broken && (!heard || !l.notified) || failure != nil && l.pending > 0) {
		l.err = cmp.Or(m.context.gate.Data.Cause(peer), failure)
	}
	if left && l.err == nil && !heard && !cancelled {
		l.err = m.context.group.fail(peer, gone("without finishing an alltoall with %s", m.context.group))
	}
	switch {
	case l.err != nil && m.awaitReason(peer):
		return false
	case l.err != nil:
		// The peer cannot be told through the mailbox, so it hears through the group.
		// Cutting the way to it also keeps it from the buffers.
		r.fail(l.err)
		_ = m.context.group.blame(peer, l.err)
		m.context.gate.abandon(peer, l.err)
		return l.pending == 0
	case r.cancelled:
		return l.pending == 0 && m.withdraw(r, peer, heard || cancelled)
	case l.served:
	case cancelled:
		l.served = true
		r.fail(cancelledBy(peer))
	case ready && m.moving < r.options.MaxInFlight:
		l.served = true
		m.serve(r, peer)
	}
	if l.served && !l.notified && l.pending == 0 {
		l.notified = true
		m.raise(r, peer, markDone, Span{}, Span{})
	}
	if !l.notified || l.pending > 0 || l.err != nil || !heard && !cancelled {
		return false
	}
	if !heard {
		r.fail(cancelledBy(peer))
	}
	return true
}

// awaitReason reports whether a leg that has failed is to wait a little for the cause. A peer
// gives this rank up when the group fails there, and that can overtake the news of the culprit.
func (m *mailbox) awaitReason(peer int) bool {
	const patience = 250 * time.Millisecond
	g, l := m.context.group, &m.legs[peer]
	if errs.ClassOf(l.err) != errs.Remote {
		return false
	}
	if failure, ok := errors.AsType[*RankError](g.Err()); ok && failure.Rank != peer && failure.Rank != g.rank {
		l.err = failure
	}
	if l.failedAt == 0 {
		l.failedAt = clock.Now()
	}
	return g.Err() == nil && !g.presence.Left(peer) && clock.Since(l.failedAt) < patience
}

func cancelledBy(peer int) error {
	return &RankError{Rank: peer, Err: errs.Remote.Errorf("%w there, or was refused; see that rank's own error", ErrCancelled)}
}

// serve moves the block that the peer's descriptor names, if the two ranks agree.
func (m *mailbox) serve(r *run, peer int) {
	me, l := m.context.group.rank, &m.legs[peer]
	mine, theirs := m.boxes[peer].out, m.boxes[peer].in
	_, private := r.sides()
	var err error
	switch size := uint64(private.blocks[peer].Size); {
	case mine.send != theirs.receive:
		err = mismatch(me, peer, mine.send, theirs.receive)
	case theirs.send != mine.receive:
		err = mismatch(peer, me, theirs.send, mine.receive)
	case mine.algorithm != theirs.algorithm || theirs.block.Size != size:
		err = errs.Usage.Errorf("rank %d exchanges by %s and rank %d by %s", me, r.options.Algorithm, peer, Algorithm(theirs.algorithm))
	}
	r.fail(err)
	if err != nil || theirs.block.Size == 0 {
		return
	}
	m.blocks.c.SetOn(peer, theirs.block)
	far := m.blocks.Span(0, int(theirs.block.Size))
	if l.moving, m.moving = true, m.moving+1; r.options.Algorithm == ByGet {
		m.post(get(peer, private.span(peer), far))
		return
	}
	l.notified = true
	m.raise(r, peer, markDone, far, private.span(peer))
}

// withdraw tells a peer of a cancellation, and reports whether it has let go of the buffers.
func (m *mailbox) withdraw(r *run, peer int, answered bool) bool {
	l := &m.legs[peer]
	if l.warned {
		return !l.invited || answered || m.boxes[peer].seen.Load() < r.number
	}
	l.warned = true
	m.raise(r, peer, markCancelled, Span{}, Span{})
	if l.invited && !answered {
		m.post(get(peer, m.field(peer, unsafe.Offsetof(box{}.seen), 8), m.field(peer, unsafe.Offsetof(box{}.started), 8)))
	}
	return false
}
