package rdma

import (
	"keel/internal/cmem"
	"keel/internal/gate"
	"keel/verbs"
)

// stepRoom is the most that one step of building takes: a signal that was held
// back, a piece of data, and the operation's own signal.
const stepRoom = 3

// Handle implements [gate.Handler].
func (c *Context) Handle(e gate.Event) {
	if e == gate.Submit {
		c.submit()
	} else {
		c.exception(e)
	}
}

// submit builds one chain for each listed lane, of as much as there is room for.
func (c *Context) submit() {
	g := c.Gate
	free := c.wrs
	for l := g.Listed(); l != nil; l = g.Listed() {
		if l.Waiting == nil {
			continue
		}
		room := min(l.Slots, g.Budgets[l.NIC])
		if g.Rung() == gate.MaxBells || len(free) < stepRoom {
			g.List(l)
			g.Again()
			break
		}
		if room >= stepRoom {
			used := c.chain(l, free[:min(int(room), len(free))])
			free, room = free[used:], room-used
			l.Slots -= used
			g.Budgets[l.NIC] -= used
		}
		switch {
		case l.Waiting == nil, l.Slots < stepRoom: // its own completion lists it again
		case room >= stepRoom:
			c.later = append(c.later, l)
			g.Again()
		default:
			c.later = append(c.later, l)
		}
	}
	for _, l := range c.later {
		g.List(l)
	}
	c.later = c.later[:0]
}

// addition is a signal that waits for others to the same address.
type addition struct {
	held   bool
	key    uint32
	at     cmem.Addr
	value  uint64
	behind uint64 // bytes that it vouches for
}

// chain turns a lane's waiting operations into requests, and returns how many.
// Only the last is signalled.
func (c *Context) chain(l *gate.Lane, wrs []verbs.WR) uint32 {
	ln, m := &c.lanes[l.Index], &c.members[l.NIC]
	id, far := gate.LaneID(l.Index, 0, 0), ln.far.Member%gate.MaxNICs
	var sum addition
	var n int
	var ops uint32
	var bytes uint64
	op := l.Waiting
	for op != nil && n+stepRoom <= len(wrs) && ops < gate.MaxLaneSlots {
		var at cmem.Addr
		var signal *gate.Remote
		if op.Signals {
			signal = op.Signal.Window.On(ln.peer)
			at = signal.Addr + cmem.Addr(op.Signal.Offset)
		}
		if sum.held && (op.Kind != gate.Put || sum.behind+op.Size > gate.EagerBytes || op.Signals && at != sum.at) {
			wrs[n].SetFetchAdd(id, c.sink, m.sink.LKey, sum.at, sum.key, sum.value)
			sum, n = addition{}, n+1
		}
		if op.Size > 0 {
			piece := c.piece(&wrs[n], id, l, op)
			if n, bytes = n+1, bytes+piece; ln.submitted+piece < op.Size {
				ln.submitted += piece
				continue
			}
			ln.submitted = 0
		} else if !op.Signals {
			c.empty(&wrs[n], id, l, op.Kind)
			n++
		}
		if op.Signals {
			sum.held, sum.key, sum.at, sum.value = true, signal.RKeys[far], at, sum.value+op.Value
		}
		if sum.held {
			sum.behind += op.Size
		}
		if op.Signals && !op.Hinted {
			wrs[n].SetFetchAdd(id, c.sink, m.sink.LKey, sum.at, sum.key, sum.value)
			sum, n = addition{}, n+1
		}
		op, ops = op.Next(), ops+1
	}
	if l.Waiting = op; sum.held {
		wrs[n].SetFetchAdd(id, c.sink, m.sink.LKey, sum.at, sum.key, sum.value)
		n++
	}
	for i := 1; i < n; i++ {
		wrs[i-1].Chain(&wrs[i])
	}
	wrs[n-1].ID = gate.LaneID(l.Index, uint32(n), ops)
	wrs[n-1].Flags |= verbs.Signaled
	c.Gate.Ring(ln.raw, &wrs[0])
	tally := &c.Tallies[ln.peer]
	tally.Ops, tally.Bytes = tally.Ops+uint64(ops), tally.Bytes+bytes
	return uint32(n)
}

// piece makes w the next part of op that the ports can take, and returns its size.
func (c *Context) piece(w *verbs.WR, id uint64, l *gate.Lane, op *gate.Op) uint64 {
	ln := &c.lanes[l.Index]
	local, remote := op.Local.Window, op.Remote.Window.On(ln.peer)
	size := min(op.Size-ln.submitted, ln.maxPiece)
	w.Set(verbs.Write, id, local.Addr+cmem.Addr(op.Local.Offset+ln.submitted), local.LKeys[l.NIC%gate.MaxNICs],
		remote.Addr+cmem.Addr(op.Remote.Offset+ln.submitted), remote.RKeys[ln.far.Member%gate.MaxNICs], uint32(size))
	switch {
	case op.Kind == gate.Get:
		if w.Opcode = verbs.Read; local.GPU != 0 && c.Gate.Lanes[c.Indices*c.Ranks].Peer != 0 {
			c.members[l.NIC].readBack = op.Local
			c.Gate.Unflushed |= 1 << l.NIC
		}
	case local.GPU == 0 && size <= uint64(ln.qp.MaxInline):
		w.Flags = verbs.Inline
	}
	return size
}

// empty makes w a flush, or a request that does nothing but complete in its turn.
func (c *Context) empty(w *verbs.WR, id uint64, l *gate.Lane, kind gate.Kind) {
	m, ln := &c.members[l.NIC], &c.lanes[l.Index]
	if from := m.readBack; kind == gate.ReadBack && from.Window != nil {
		w.Set(verbs.Read, id, c.sink, m.sink.LKey, from.Window.Addr+cmem.Addr(from.Offset), from.Window.On(c.Rank).RKeys[l.NIC], 1)
	} else {
		w.Set(verbs.Write, id, c.sink, m.sink.LKey, ln.far.Sink, ln.far.SinkKey, 0)
	}
}
