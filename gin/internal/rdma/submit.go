package rdma

import (
	"keel/internal/cmem"
	"keel/internal/gate"
	"keel/verbs"
)

// stepRoom is the most that one step of building takes: a piece of data, and a signal.
const stepRoom = 2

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
	at     cmem.Addr // 0 if none waits
	key    uint32
	value  uint64
	behind uint64 // bytes that it vouches for
}

// chain turns a lane's waiting operations into requests, and returns how many.
// Only the last is signalled. Its loop makes no call, which would spill every register.
func (c *Context) chain(l *gate.Lane, wrs []verbs.WR) uint32 {
	ln, m := &c.lanes[l.Index], &c.members[l.NIC]
	id, near, far := gate.LaneID(l.Index, 0, 0), l.NIC%gate.MaxNICs, ln.far.Member%gate.MaxNICs
	var sum addition
	var n int
	var ops uint32
	var bytes uint64
	op := l.Waiting
	for op != nil && n+stepRoom <= len(wrs) && ops < gate.MaxLaneSlots {
		w, size := &wrs[n], op.Size-ln.submitted
		switch {
		case size > 0:
			local, remote, piece := op.Local.Window, op.Remote.Window.On(ln.peer), min(size, ln.maxPiece)
			w.Set(verbs.Write, id, local.Addr+cmem.Addr(op.Local.Offset+ln.submitted), local.LKeys[near],
				remote.Addr+cmem.Addr(op.Remote.Offset+ln.submitted), remote.RKeys[far], uint32(piece))
			if op.Kind == gate.Get {
				w.Opcode = verbs.Read
				c.noteGet(l, op)
			} else if piece <= ln.inline && local.Opaque == 0 {
				w.Flags = verbs.Inline
			}
			if n, bytes = n+1, bytes+piece; piece < size {
				ln.submitted += piece
				continue
			}
			ln.submitted = 0
		case op.Kind == gate.ReadBack && m.readBack.Window != nil:
			from := m.readBack
			w.Set(verbs.Read, id, c.sink, m.sink.LKey, from.Window.Addr+cmem.Addr(from.Offset), from.Window.On(c.Rank).RKeys[near], 1)
			n++
		case !op.Signals: // it does nothing but complete in its turn
			w.Set(verbs.Write, id, c.sink, m.sink.LKey, ln.far.Sink, ln.far.SinkKey, 0)
			n++
		}
		if op.Signals {
			signal := op.Signal.Window.On(ln.peer)
			sum.at, sum.key, sum.value = signal.Addr+cmem.Addr(op.Signal.Offset), signal.RKeys[far], sum.value+op.Value
		}
		next := op.Next()
		if ops++; sum.at != 0 {
			if sum.behind += op.Size; next == nil || op.Signals && !op.Hinted || !sum.takes(next, ln.peer) {
				wrs[n].SetFetchAdd(id, c.sink, m.sink.LKey, sum.at, sum.key, sum.value)
				sum, n = addition{}, n+1
			}
		}
		op = next
	}
	if l.Waiting = op; sum.at != 0 {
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

// takes reports whether the addition may wait until after op.
func (a addition) takes(op *gate.Op, peer int) bool {
	return (!op.Signals || op.Signal.Window.On(peer).Addr+cmem.Addr(op.Signal.Offset) == a.at) &&
		op.Kind == gate.Put && a.behind+op.Size <= gate.EagerBytes
}

// noteGet records a get that the next flush must read back.
func (c *Context) noteGet(l *gate.Lane, op *gate.Op) {
	if op.Local.Window.GPU != 0 && c.Gate.Lanes[c.Indices*c.Ranks].Peer != 0 {
		c.members[l.NIC].readBack = op.Local
		c.Gate.Unflushed |= 1 << l.NIC
	}
}
