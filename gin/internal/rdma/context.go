package rdma

import (
	"context"
	"fmt"
	"os"
	"time"

	"keel/gin/internal/engine"
	"keel/internal/clock"
	"keel/internal/cmem"
	"keel/internal/errs"
	"keel/internal/fabric"
	"keel/internal/gate"
	"keel/internal/settings"
	"keel/internal/task"
	"keel/internal/undo"
	"keel/internal/wire"
	"keel/verbs"
)

const (
	// Send queues get shallower as lanes get more, and the lanes of a NIC share
	// its CQ's room. What does not fit waits in the lane.
	deepest, shallowest = 256, 32
	largestBudget       = 16384
	scratchSize         = 256
	// A NIC repeats a lost packet after 4.3 s by default.
	proofTimeout = 10 * time.Second
)

// member is a context's share of one NIC.
type member struct {
	nic     *fabric.NIC
	address fabric.Address
	cq      *verbs.CQ
	sink    *verbs.MR
	// readBack is where the NIC last put the result of a get into GPU memory.
	readBack gate.Place
}

// lane is the transport's side of a [gate.Lane].
type lane struct {
	qp   *fabric.QP
	raw  cmem.Addr
	peer int
	// What the peer offered for it.
	far       farEnd
	maxPiece  uint64
	inline    uint64
	submitted uint64 // bytes of the first waiting operation
	// status is that of the completion that failed it, if one did.
	status verbs.Status
}

// farEnd is a lane as its other end needs to know it.
type farEnd struct {
	Member   uint8
	Address  fabric.Address
	Endpoint fabric.Endpoint
	Sink     cmem.Addr
	SinkKey  uint32
}

func (f *farEnd) Code(c *wire.Coder) {
	wire.Int(c, &f.Member)
	f.Address.Code(c)
	f.Endpoint.Code(c)
	wire.Int(c, &f.Sink)
	wire.Int(c, &f.SinkKey)
}

// offer is a context's lanes to one peer, by index.
type offer []farEnd

func (o offer) Code(c *wire.Coder) {
	for i := range o {
		o[i].Code(c)
	}
}

// Context implements [engine.Context].
type Context struct {
	*engine.Spec
	members []member
	lanes   []lane
	depth   uint32
	// sink takes what is written only to be discarded: old values and flushes.
	sink  cmem.Addr
	wrs   []verbs.WR
	later []*gate.Lane
	undo  undo.Stack
}

// NewContext implements [engine.Domain].
func (d Domain) NewContext(s *engine.Spec) (_ engine.Context, err error) {
	c := &Context{Spec: s, members: make([]member, len(d.Device.NICs)), lanes: make([]lane, len(s.Gate.Lanes))}
	defer c.undo.OnError(&err)
	if c.wrs, err = cmem.Make[verbs.WR](s.Ledger, scratchSize); err != nil {
		return nil, err
	}
	c.undo.Do(func() { cmem.Free(s.Ledger, &c.wrs[0]) })
	page, err := cmem.Map(s.Ledger, os.Getpagesize())
	if err != nil {
		return nil, err
	}
	c.undo.Push(func() error { return cmem.Unmap(s.Ledger, page) })
	c.sink = cmem.AddrOfBytes(page)

	load := c.assign((d.Device.PeerMemory || d.Device.DMABuf) && !s.Settings.IB.NoFlush)
	var cqs []*verbs.CQ
	for i, nic := range d.Device.NICs {
		if err := c.equip(i, nic, load[i]); err != nil {
			return nil, err
		}
		cqs = append(cqs, c.members[i].cq)
	}
	s.Gate.SetCQs(cqs)
	for i := range s.Gate.Lanes {
		if err := c.build(&s.Gate.Lanes[i]); err != nil {
			return nil, err
		}
	}
	c.watch()
	return c, nil
}

// assign spreads the lanes over the members, the same way at both ends, and
// returns how many each has. All lanes of an index use one member, because an
// addition is atomic only against those through the same NIC.
func (c *Context) assign(flushes bool) (load [gate.MaxNICs]int) {
	regular, most := c.Indices*c.Ranks, 1
	for i := range c.Gate.Lanes[:regular+len(c.members)] {
		l := &c.Gate.Lanes[i]
		if c.lanes[i].peer, l.NIC = i%c.Ranks, uint32((c.Ordinal+i/c.Ranks)%len(c.members)); i >= regular {
			if c.lanes[i].peer, l.NIC = c.Rank, uint32(i-regular); flushes {
				l.Peer = 1
			}
		}
		load[l.NIC] += int(l.Peer)
		most = max(most, load[l.NIC])
	}
	c.depth = uint32(min(max(largestBudget/most, shallowest), deepest))
	return load
}

func (c *Context) equip(i int, nic *fabric.NIC, lanes int) (err error) {
	m := &c.members[i]
	m.nic, c.depth = nic, min(c.depth, uint32(nic.Device.MaxWRs))
	if m.address, err = nic.Address(); err != nil {
		return err
	}
	// A failed lane gives its share back at once, while its flushed requests may still
	// be arriving. The slack is for those.
	size := min(max(lanes, 1)*int(c.depth), largestBudget+4*deepest, nic.Device.MaxCQEs)
	if c.Gate.Budgets[i] = uint32(size); size < lanes*int(c.depth) {
		c.Gate.Budgets[i] -= uint32(min(4*deepest, size/4))
	}
	if m.cq, err = nic.Device.NewCQ(size); err != nil {
		return err
	}
	c.undo.Push(m.cq.Close)
	if m.sink, err = nic.PD.Register(verbs.Memory{Addr: c.sink, Size: 8}, verbs.LocalWrite|verbs.RemoteWrite); err != nil {
		return err
	}
	c.undo.Push(m.sink.Close)
	return nil
}

func (c *Context) build(l *gate.Lane) error {
	if l.Peer == 0 {
		return nil
	}
	m, ln := &c.members[l.NIC], &c.lanes[l.Index]
	qp, err := m.nic.NewQP(verbs.QPConfig{CQ: m.cq, Sends: int(c.depth), Receives: 1, Access: verbs.RemoteWrite | verbs.RemoteRead | verbs.RemoteAtomic})
	if err != nil {
		return err
	}
	c.undo.Push(qp.Close)
	ln.qp, ln.raw, ln.inline, l.Slots = qp, qp.Raw(), uint64(qp.MaxInline), c.depth
	if ln.peer != c.Rank {
		return nil
	}
	ln.far, ln.maxPiece = c.nearEnd(l), uint64(m.address.MaxMessage)
	return qp.Loop(context.Background(), m.address)
}

func (c *Context) nearEnd(l *gate.Lane) farEnd {
	m := &c.members[l.NIC]
	return farEnd{uint8(l.NIC), m.address, c.lanes[l.Index].qp.Local, c.sink, m.sink.RKey}
}

// Offer implements [engine.Context].
func (c *Context) Offer(peer int) wire.Message {
	o := make(offer, c.Indices)
	for index := range o {
		o[index] = c.nearEnd(c.Lane(index, peer))
	}
	return o
}

// Connect implements [engine.Context].
func (c *Context) Connect(ctx context.Context, peer int, b []byte) error {
	if peer == c.Rank {
		return nil
	}
	o := make(offer, c.Indices)
	if err := wire.Decode(b, o); err != nil {
		return errs.Remote.Errorf("its offer is damaged: %w", err)
	}
	tc := c.Settings.IB.OneSidedTC
	if tc == settings.Unset {
		tc = c.Settings.IB.TC
	}
	for index, far := range o {
		l := c.Lane(index, peer)
		m, ln := &c.members[l.NIC], &c.lanes[l.Index]
		if far.Member >= gate.MaxNICs {
			return errs.Remote.Errorf("its offer names member %d", far.Member)
		}
		if err := fabric.Compatible(m.address, far.Address); err != nil {
			return err
		}
		// Both ends act at once, so there is no room to settle on less than they offer.
		ece := far.Endpoint.ECE
		if ece != ln.qp.Local.ECE {
			ece = verbs.ECE{}
		}
		if err := ln.qp.Negotiate(ece); err != nil {
			return err
		}
		if err := ln.qp.Connect(ctx, m.address, far.Address, far.Endpoint, m.nic.ClassFor(tc, c.TrafficClass)); err != nil {
			return err
		}
		ln.far, ln.maxPiece = far, uint64(min(m.address.MaxMessage, far.Address.MaxMessage))
	}
	return nil
}

// Prove implements [engine.Context]. It sends an empty write between each two NICs.
func (c *Context) Prove(ctx context.Context) error {
	type proof struct {
		op   *gate.Op
		lane *gate.Lane
	}
	var proofs []proof
	for peer := range c.Ranks {
		var tried [gate.MaxNICs][gate.MaxNICs]bool
		for index := range c.Indices {
			l := c.Lane(index, peer)
			if done := &tried[l.NIC][c.lanes[l.Index].far.Member]; l.Peer != 0 && peer != c.Rank && !*done {
				op, err := c.Gate.Issue(index, peer, gate.Put, new(gate.Transfer), false, false)
				if err != nil {
					return err
				}
				*done, proofs = true, append(proofs, proof{op, l})
			}
		}
	}
	start := clock.Now()
	return task.Poll(ctx, func() (bool, error) {
		late := clock.Since(start) > proofTimeout
		if err := c.Gate.Progress(); err != nil {
			return false, err
		}
		for ; len(proofs) > 0; proofs = proofs[1:] {
			p := proofs[0]
			if p.op.Pending.Load() != 0 {
				if late {
					return false, c.unproven(p.lane, "got no answer")
				}
				return false, nil
			}
			if err := c.Gate.Reap(p.op); err != nil {
				if status := c.lanes[p.lane.Index].status; status.BlamesPath() {
					err = c.unproven(p.lane, "failed with "+status.String())
				}
				return false, err
			}
		}
		return true, nil
	})
}

func (c *Context) unproven(l *gate.Lane, outcome string) error {
	return errs.Remote.Errorf("a trial transfer %s on %s, %s", outcome, c.describe(l), fabric.NeverWorked)
}

func (c *Context) describe(l *gate.Lane) string {
	ln := &c.lanes[l.Index]
	return fmt.Sprintf("%s QP %d to rank %d's %s QP %d", c.members[l.NIC].address, ln.qp.Number, ln.peer, ln.far.Address, ln.far.Endpoint.QP)
}

// Route implements [engine.Context].
func (c *Context) Route(peer int) (nic, peerNIC string) {
	l := c.Lane(0, peer)
	return c.members[l.NIC].nic.Name, c.lanes[l.Index].far.Address.Name
}

// Close implements [engine.Context].
func (c *Context) Close() error { return c.undo.Run() }
