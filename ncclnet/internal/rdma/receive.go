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
		ln.chain(r.Gate, w)
		at, n = 0, n-run
	}
	ln.last = nil
}

// issue gives the groups up to end their lanes and receives, and puts their credits
// in this end's ring. It returns where those start, and how many they are.
func (r *Receiver) issue(end uint32) (at, n uint32) {
	g, credits, lanes := r.Gate, &r.block.credits, r.lanes
	seq, turn, stripes := g.Submitted, r.turn, r.stripes
	start := g.Group(seq).Position
	position := start
	for ; seq != end; seq++ {
		group, first := g.Group(seq), turn
		var awaited uint64
		for range stripes {
			ln := &lanes[turn]
			if ln.receives == 0 && !r.refill(turn) {
				return 0, 0
			}
			ln.receives--
			awaited |= 1 << uint(turn&63)
			if turn++; turn == len(lanes) {
				turn = 0
			}
		}
		shape := gate.Shape{Width: uint8(group.Width), FirstLane: uint8(first), Lanes: uint8(stripes)}
		for m := group.First; m != nil; m, position = m.Next(), position+1 {
			credits[position%gate.Credits].Offer(m, shape, position)
		}
		group.Lanes = awaited
	}
	g.Submitted, r.turn = seq, turn
	return start % gate.Credits, position - start
}

func (r *Receiver) refill(index int) bool {
	ln := &r.lanes[index]
	if err := ln.owner.PostReceives(gate.ReceiveID(index), gate.MaxGroups); err != nil {
		r.badPost("posting receives", r.path[ln.pair], ln.owner, err)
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
