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
	g, free := s.Gate, s.wrs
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
		if m, ln := group.First, &s.lanes[index]; stripes == 1 && m.Size > 0 && ln.endsWithData(group) {
			// The usual group has no need of spread's loops, which cost as much as the rest.
			group.Lanes = 1 << uint(index&63)
			ln.write(g, &free[0], verbs.WriteImm, gate.SendID(index, seq), m, credit, 0, m.Size)
			free = free[1:]
		} else {
			free = s.spread(free, seq, index, uint32(stripes))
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

// spread gives each of a run of lanes its share of a group, and returns the requests left.
func (s *Sender) spread(free []verbs.WR, seq uint32, index int, stripes uint32) []verbs.WR {
	group := s.Gate.Group(seq)
	group.Lanes = 0
	for stripe := range stripes {
		ln, id := &s.lanes[index], gate.SendID(index, seq)
		group.Lanes |= 1 << uint(index&63)
		opcode := verbs.Write
		for m, position := group.First, group.Position; m != nil; m, position = m.Next(), position+1 {
			share := ((m.Size+stripes-1)/stripes + stripeUnit - 1) &^ (stripeUnit - 1)
			offset := min(stripe*share, m.Size)
			if offset == m.Size {
				continue
			}
			if ln.endsWithData(group) {
				opcode = verbs.WriteImm
			}
			ln.write(s.Gate, &free[0], opcode, id, m, &s.block.credits[position%gate.Credits], offset, min(share, m.Size-offset))
			free = free[1:]
		}
		if opcode != verbs.WriteImm {
			s.complete(&free[0], group, id, ln, stripe == 0)
			free = free[1:]
		}
		if index++; index == len(s.lanes) {
			index = 0
		}
	}
	return free
}

// endsWithData reports whether the write of a group's data may also complete it. A plain
// write may be routed packet by packet; one with an immediate may not.
func (ln *lane) endsWithData(group *gate.Group) bool {
	return group.Width == 1 && group.First.Size <= ln.adaptiveAbove
}

// write adds a piece of m to the chain.
func (ln *lane) write(g *gate.Net, w *verbs.WR, op verbs.Opcode, id uint64, m *gate.Message, to *gate.Credit, offset, size uint32) {
	pair := uint(ln.pair) % gate.MaxNICs
	w.Set(op, id, m.Addr+cmem.Addr(offset), m.Region.LKeys[pair], to.Addr+cmem.Addr(offset), to.RKeys[pair], size)
	if w.Imm = m.Size; size <= ln.inline && m.Region.GPU == 0 {
		w.Flags = verbs.Inline
	}
	ln.chain(g, w)
}

// complete ends a lane's share with a write of its own. For a group of several
// buffers, the first lane's carries their sizes.
func (s *Sender) complete(w *verbs.WR, group *gate.Group, id uint64, ln *lane, first bool) {
	at := group.Position % gate.Credits
	var size uint32
	if first && group.Width > 1 {
		for m := group.First; m != nil; m, size = m.Next(), size+4 {
			s.block.sizes[at+size/4] = m.Size
		}
	}
	w.Set(verbs.WriteImm, id, cmem.AddrOf(&s.block.sizes[at]), ln.lkey, ln.peerBlock+sizesAt+cmem.Addr(4*at), ln.rkey, size)
	if w.Imm = group.First.Size; size > 0 && size <= ln.inline {
		w.Flags = verbs.Inline
	}
	ln.chain(s.Gate, w)
}

func (ln *lane) chain(g *gate.Net, w *verbs.WR) {
	if ln.last == nil {
		g.Ring(ln.qp, w)
	} else {
		ln.last.Chain(w)
	}
	ln.last = w
}
