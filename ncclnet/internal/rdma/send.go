package rdma

import (
	"math/bits"

	"keel/internal/cmem"
	"keel/internal/errs"
	"keel/internal/gate"
	"keel/verbs"
)

// stripeUnit keeps each of LL128's lines, whose flag vouches for it, in one write.
const stripeUnit = 128

// Handle implements [gate.Handler].
func (s *Sender) Handle(e gate.Event) {
	if e == gate.Submit {
		s.submit()
	} else {
		s.exception(e)
	}
}

// submit builds one chain for each lane that the waiting groups use. Only the
// last request of a chain is signalled.
func (s *Sender) submit() {
	g := s.Gate
	free := s.wrs
	var used uint64
	seq := g.Submitted
	for posted := g.Posted.Load(); seq != posted; seq++ {
		group := g.Group(seq)
		credit := &s.block.credits[group.Position%gate.Credits]
		index, stripes := int(credit.FirstLane), int(credit.Lanes)
		if index >= len(s.lanes) || stripes == 0 || stripes > len(s.lanes) {
			s.Fail(errs.Remote.Errorf("the peer's credit names %d queue pairs from %d on, of %d", stripes, index, len(s.lanes)))
			break
		}
		if len(free) < stripes*int(group.Width+1) {
			g.Again()
			break
		}
		group.Lanes = 0
		for stripe := range stripes {
			group.Lanes |= 1 << uint(index&63)
			free = s.stripe(free, group, gate.SendID(index, seq), &s.lanes[index], uint32(stripe), uint32(stripes))
			if index++; index == len(s.lanes) {
				index = 0
			}
		}
		used |= group.Lanes
	}
	g.Submitted = seq
	for ; used != 0; used &= used - 1 {
		ln := &s.lanes[bits.TrailingZeros64(used)]
		ln.last.Flags |= verbs.Signaled
		ln.last = nil
	}
}

// stripe adds one lane's share of a group to its chain, and returns the requests left.
func (s *Sender) stripe(free []verbs.WR, group *gate.Group, id uint64, ln *lane, stripe, stripes uint32) []verbs.WR {
	position := group.Position
	for m := group.First; m != nil; m, position = m.Next(), position+1 {
		offset, size := uint32(0), m.Size
		if stripes > 1 {
			share := ((size+stripes-1)/stripes + stripeUnit - 1) &^ (stripeUnit - 1)
			offset = min(stripe*share, size)
			size = min(share, size-offset)
		}
		if size == 0 {
			continue
		}
		credit, w := &s.block.credits[position%gate.Credits], &free[0]
		free = free[1:]
		pair := ln.pair % gate.MaxNICs
		w.Set(verbs.Write, id, m.Addr+cmem.Addr(offset), m.Region.LKeys[pair], credit.Addr+cmem.Addr(offset), credit.RKeys[pair], size)
		if size <= ln.inline && m.Region.GPU == 0 {
			w.Flags = verbs.Inline
		}
		s.chain(ln, w)
		// A plain write may be routed packet by packet; one with an immediate may not.
		if group.Width == 1 && (!ln.adaptive || m.Size <= s.threshold) {
			w.Opcode, w.Imm = verbs.WriteImm, m.Size
			return free
		}
	}
	return s.complete(free, group, id, ln, stripe == 0)
}

// complete ends a lane's share with a write of its own. For a group of several
// buffers, the first lane's carries their sizes.
func (s *Sender) complete(free []verbs.WR, group *gate.Group, id uint64, ln *lane, first bool) []verbs.WR {
	at := group.Position % gate.Credits
	var size uint32
	if first && group.Width > 1 {
		for m := group.First; m != nil; m, size = m.Next(), size+4 {
			s.block.sizes[at+size/4] = m.Size
		}
	}
	w := &free[0]
	w.Set(verbs.WriteImm, id, cmem.AddrOf(&s.block.sizes[at]), ln.lkey, ln.peerBlock+sizesAt+cmem.Addr(4*at), ln.rkey, size)
	if w.Imm = group.First.Size; size > 0 && size <= ln.inline {
		w.Flags = verbs.Inline
	}
	s.chain(ln, w)
	return free[1:]
}

func (l *link) chain(ln *lane, w *verbs.WR) {
	if ln.last == nil {
		l.Gate.Ring(ln.qp, w)
	} else {
		ln.last.Chain(w)
	}
	ln.last = w
}
