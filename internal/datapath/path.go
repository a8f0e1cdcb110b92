package datapath

// #include "net.h"
import "C"

import (
	"math"
	"unsafe"

	"keel/internal/cmem"
	"keel/verbs"
)

// This file is how Go gives a connection over verbs its queue pairs, and replaces them.
// All of it needs the owner word.

const (
	// MaxLanes is how many queue pairs a connection may have.
	MaxLanes = C.KEEL_LANES
	// Credits is the length of the ring of credits, which MaxRecvGroups full groups fill.
	Credits = C.KEEL_CREDITS
	// CreditSize is the size of one.
	CreditSize = C.sizeof_struct_keel_credit
	// MaxCreditWrites is how many writes of credits may be in the send queue. The last post may add two.
	MaxCreditWrites = C.KEEL_SIGNAL_EVERY*C.KEEL_MAX_SIGNALLED + 2
)

// Rings is the memory that the two ends' NICs use for the protocol itself. It must be
// registered with strict ordering.
type Rings C.struct_keel_rings

func (r *Rings) credit(position uint32) []byte { return cmem.BytesOf(&r.credits[position%Credits]) }

// RingsSize is the size of [Rings].
const RingsSize = C.sizeof_struct_keel_rings

// SetRings is called once, before the first path is attached.
func (n *Net) SetRings(r *Rings) { n.c.rings = (*C.struct_keel_rings)(r) }

// Lane is one of a connection's queue pairs.
type Lane struct {
	QP *verbs.QP
	// Pair is the position of its pair of NICs in the path.
	Pair int
	// PeerRings is the other end's [Rings]. The keys are to those of the two ends.
	PeerRings  cmem.Addr
	LKey, RKey uint32
	// AdaptiveAbove is the size above which a write may be routed packet by packet.
	AdaptiveAbove uint32
	// MaxWrite is the most that both ports take in one work request. Larger messages are split.
	MaxWrite uint32
}

// Attach replaces the path, whose old queue pairs must be drained, and resumes submitting. There
// is one CQ for each pair of NICs, and a receiver stripes each group over so many lanes.
func (n *Net) Attach(cqs []*verbs.CQ, lanes []Lane, stripes int) {
	c := n.c
	// Like stripes, pieces keep each line of LL128 whole.
	const line = 128
	piece := uint32(math.MaxUint32)
	for _, l := range lanes {
		piece = min(piece, max(l.MaxWrite&^(line-1), line))
	}
	c.max_piece = C.uint32_t(piece)
	c.pieces_sent = 0
	c.large = c.max_piece
	if len(cqs) > 1 {
		c.large = min(c.large, C.KEEL_TIMED_BYTES)
	}
	c.uneven = false
	c.meter.lanes = 0
	for i, l := range lanes {
		// A message that is split also ends with a write of its own.
		l.AdaptiveAbove = min(l.AdaptiveAbove, piece)
		c.lanes[i] = C.struct_keel_net_lane{
			qp: rawQP(l.QP), pair: C.uint32_t(l.Pair), max_inline: C.uint32_t(l.QP.MaxInline), adaptive_above: C.uint32_t(l.AdaptiveAbove),
			peer_rings: C.uint64_t(l.PeerRings), lkey: C.uint32_t(l.LKey), rkey: C.uint32_t(l.RKey),
		}
	}
	c.nlanes = C.uint32_t(len(lanes))
	c.stripes = C.uint32_t(stripes)
	c.turn = 0
	c.credit_writes = 0
	clear(c.counters[:])
	clear(c.lane_probes[:])
	clear(c.loopbacks[:])
	n.SetCQs(cqs)
	c.paused = false
	c.flushless = false
}

// AttachLoopback gives the pair at a position a queue pair for flushes, which read into sink.
func (n *Net) AttachLoopback(pair int, qp *verbs.QP, sink cmem.Addr, lkey uint32) {
	n.c.loopbacks[pair] = C.struct_keel_loopback{qp: rawQP(qp), sink: C.uint64_t(sink), lkey: C.uint32_t(lkey)}
}

// Pause stops submitting until the next path is attached.
func (n *Net) Pause() { n.c.paused = true }

// PauseFlushes does the same for flushes.
func (n *Net) PauseFlushes() { n.c.flushless = true }

// FlushesPaused reports whether [Net.PauseFlushes] has been called for this path.
func (n *Net) FlushesPaused() bool { return bool(n.c.flushless) }

// rewind makes every unfinished group wait to be submitted again, and returns the position of the first.
func (n *Net) rewind() uint32 {
	store32(&n.c.submitted, n.Done())
	return uint32(n.c.done_position)
}

// Reissue readies a receiver's new path for all unfinished receives and flushes. It
// returns the credits, which must reach the sender before it resumes.
func (n *Net) Reissue() (credits []byte) {
	position := n.rewind()
	for i := range uint32(C.keel_make_credits(n.c)) {
		credits = append(credits, (*Rings)(n.c.rings).credit(position+i)...)
	}
	for m := range n.flushes {
		C.keel_post_flush(n.c, (*C.struct_keel_message)(m))
	}
	return credits
}

// Resend sends every unfinished group again, whole, against what [Net.Reissue] returned at the peer.
func (n *Net) Resend(credits []byte) {
	for position := n.rewind(); len(credits) > 0; position++ {
		credits = credits[copy((*Rings)(n.c.rings).credit(position), credits):]
	}
	n.Submit()
}

// SendOf returns the first buffer of the unfinished group that a work request served, or nil.
func (n *Net) SendOf(id uint64) *Message {
	seq, done := uint32(id>>32), n.Done()
	if id == n.Pieces().ID() {
		seq = n.Submitted()
	} else if id&C.KEEL_ID_MASK != C.KEEL_ID_SEND {
		return nil
	}
	if seq-done >= n.Posted()-done {
		return nil
	}
	return n.Group(seq).First()
}

// Counter counts outstanding work requests. One that is posted with its ID lowers it by succeeding.
type Counter C.uint32_t

// CreditWrites counts the signalled writes of credits.
func (n *Net) CreditWrites() *Counter { return (*Counter)(&n.c.counters[C.KEEL_CREDIT_WRITES]) }

// Probes counts the writes that ask whether the peer's queue pair exists.
func (n *Net) Probes() *Counter { return (*Counter)(&n.c.counters[C.KEEL_PROBES]) }

// LaneProbes counts the probes that ask whether one lane still carries.
func (n *Net) LaneProbes(lane int) *Counter { return (*Counter)(&n.c.lane_probes[lane]) }

// IsProbe reports whether a work request belongs to a probe of either kind.
func (n *Net) IsProbe(id uint64) bool {
	return id == n.Probes().ID() || id >= n.LaneProbes(0).ID() && id <= n.LaneProbes(MaxLanes-1).ID()
}

// Markers counts the requests that show when a queue has been drained.
func (n *Net) Markers() *Counter { return (*Counter)(&n.c.counters[C.KEEL_MARKERS]) }

// Pieces counts the lanes that are writing a leading piece of the first group which is not submitted.
func (n *Net) Pieces() *Counter { return (*Counter)(&n.c.counters[C.KEEL_PIECES]) }

// ID returns the id for a work request.
func (c *Counter) ID() uint64 { return uint64(cmem.AddrOf(c)) }

// Load needs no owner word.
func (c *Counter) Load() int { return int(load32((*C.uint32_t)(c))) }

// Add raises or lowers the count.
func (c *Counter) Add(n int) { store32((*C.uint32_t)(c), uint32(c.Load()+n)) }

// stamp returns what a credit with these first words must end with.
func stamp(words [C.KEEL_STAMPED_WORDS]uint64) uint64 {
	return uint64(C.keel_stamp((*C.keel_word)(unsafe.Pointer(&words))))
}
