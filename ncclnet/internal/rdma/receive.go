package rdma

import (
	"keel/internal/cmem"
	"keel/internal/gate"
	"keel/verbs"
)

// Handle implements [gate.Handler].
func (r *Receiver) Handle(e gate.Event) {
	switch e {
	case gate.Submit:
		r.submit()
	case gate.Flush:
		r.flush(r.Gate.Flush)
	default:
		r.exception(e)
	}
}

// submit sends the credits of all waiting groups in one write, or two if the ring wraps.
func (r *Receiver) submit() {
	if r.counters.credits.Load() >= maxSignalled {
		return
	}
	at, n := r.issue(r.Gate.Posted.Load())
	ln := &r.lanes[0]
	for i := 0; n > 0; i++ {
		run := min(n, gate.Credits-at)
		size, w := run*uint32(creditSize), &r.wrs[i]
		w.Set(verbs.Write, gate.CounterID(&r.counters.credits), cmem.AddrOf(&r.block.credits[at]), ln.lkey,
			ln.peerBlock+creditsAt+cmem.Addr(at)*cmem.Addr(creditSize), ln.rkey, size)
		if size <= ln.inline {
			w.Flags = verbs.Inline
		}
		if r.writes++; r.writes%signalEvery == 0 {
			w.Flags |= verbs.Signaled
			r.counters.credits.Add(1)
		}
		r.chain(ln, w)
		at, n = 0, n-run
	}
	ln.last = nil
}

// issue gives the groups up to end their lanes and receives, and puts their credits
// in this end's ring. It returns where those start, and how many they are.
func (r *Receiver) issue(end uint32) (at, n uint32) {
	g := r.Gate
	at = g.Group(g.Submitted).Position % gate.Credits
	for ; g.Submitted != end; g.Submitted++ {
		group, first := g.Group(g.Submitted), r.turn
		group.Lanes = 0
		for range r.stripes {
			ln := &r.lanes[r.turn]
			if ln.receives == 0 && !r.refill(ln) {
				return 0, 0
			}
			ln.receives--
			group.Lanes |= 1 << uint(r.turn&63)
			if r.turn++; r.turn == len(r.lanes) {
				r.turn = 0
			}
		}
		position := group.Position
		for m := group.First; m != nil; m, position = m.Next(), position+1 {
			c := &r.block.credits[position%gate.Credits]
			c.Addr, c.Size, c.Tag = m.Addr, m.Size, m.Tag
			if m.Region != nil {
				c.RKeys = m.Region.RKeys
			}
			c.Width, c.FirstLane, c.Lanes = uint8(group.Width), uint8(first), uint8(r.stripes)
			c.Seal(position)
		}
		n += group.Width
	}
	return at, n
}

func (r *Receiver) refill(ln *lane) bool {
	if err := ln.owner.PostReceives(gate.ReceiveID(r.turn), gate.MaxGroups); err != nil {
		r.badPost("posting receives", ln, err)
		return false
	}
	ln.receives = gate.MaxGroups
	return true
}

// flush reads a byte of m back through each NIC, which PCI orders behind that NIC's
// writes. If the path cannot do that, it waits for the next.
func (r *Receiver) flush(m *gate.Message) {
	if r.flushless {
		if r.halted {
			r.failFlushes()
		}
		return
	}
	var reads uint32
	for i, p := range r.path {
		if p.flush != nil {
			w := &r.wrs[reads]
			w.Set(verbs.Read, gate.CounterID(&m.Pending), cmem.AddrOf(r.block)+proofAt, p.block.LKey, m.Addr, m.Region.RKeys[i], 1)
			w.Flags = verbs.Signaled
			r.Gate.Ring(p.flush.Raw(), w)
			reads++
		}
	}
	m.Pending.Store(reads)
}
