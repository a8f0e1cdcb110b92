package rdma

import (
	"context"
	"fmt"
	"os"
	"time"

	"keel/gin/internal/engine"
	"keel/internal/clock"
	"keel/internal/cmem"
	"keel/internal/datapath"
	"keel/internal/errs"
	"keel/internal/fabric"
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
	// slack is room in a CQ that is not budgeted: a queue pair may take part of a chain that it refuses.
	slack = 4 * datapath.MaxChain
	// A NIC repeats a lost packet after 4.3 s by default.
	proofTimeout = 10 * time.Second
)

// member is a context's share of one NIC.
type member struct {
	nic     *fabric.NIC
	address fabric.Address
	cq      *verbs.CQ
	sink    *verbs.MR
	// unpollable says that its CQ has refused a poll. The owner word guards it.
	unpollable bool
}

// lane is the transport's side of a [datapath.RMALane].
type lane struct {
	qp     *fabric.QP
	peer   int
	member int
	// far is what the peer offered for it.
	far farEnd

	// The owner word guards these.

	// status is that of the completion that failed it, if one did.
	status verbs.Status
	// stopping is why it is being halted, which its flushed requests cannot say.
	stopping error
	harmless bool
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
	depth   int
	// sink takes what is written only to be discarded: old values and flushes.
	sink cmem.Addr
	undo undo.Stack

	// repairs is what the data path has left to the watching goroutine, which wake rouses. The owner word guards it.
	repairs []func()
	wake    task.Signal
}

// NewContext implements [engine.Domain].
func (d Domain) NewContext(s *engine.Spec) (_ engine.Context, err error) {
	c := &Context{Spec: s, members: make([]member, len(d.Device.NICs)), lanes: make([]lane, len(s.Data.Lanes))}
	defer c.undo.OnError(&err)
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
	s.Data.SetCQs(cqs)
	for i := range s.Data.Lanes {
		if err := c.build(i); err != nil {
			return nil, err
		}
	}
	s.Data.Anchor().OnFault = c.onFault
	c.watch()
	return c, nil
}

// assign spreads the lanes over the members, the same way at both ends, and
// returns how many each has. All lanes of an index use one member, because an
// addition is atomic only against those through the same NIC.
func (c *Context) assign(flushes bool) (load [datapath.MaxNICs]int) {
	most := 1
	for position := range c.FlushLane(len(c.members)) {
		ln := &c.lanes[position]
		if position < c.FlushLane(0) {
			ln.peer = position % c.Ranks
			ln.member = (c.Ordinal + position/c.Ranks) % len(c.members)
		} else if flushes {
			ln.peer = c.Rank
			ln.member = position - c.FlushLane(0)
			c.Data.Lanes[position].Connect()
		}
		if c.Data.Lanes[position].Connected() {
			load[ln.member]++
			most = max(most, load[ln.member])
		}
	}
	c.depth = min(max(largestBudget/most, shallowest), deepest)
	return load
}

func (c *Context) equip(i int, nic *fabric.NIC, lanes int) (err error) {
	m := &c.members[i]
	m.nic = nic
	c.depth = min(c.depth, nic.Device.MaxWRs)
	if m.address, err = nic.Address(); err != nil {
		return err
	}
	size := min(max(lanes, 1)*c.depth, largestBudget+slack, nic.Device.MaxCQEs)
	budget := size
	if size < lanes*c.depth {
		budget -= min(slack, size/4)
	}
	if m.cq, err = nic.Device.NewCQ(size); err != nil {
		return err
	}
	c.undo.Push(m.cq.Close)
	if m.sink, err = nic.PD.Register(verbs.Memory{Addr: c.sink, Size: 8}, verbs.LocalWrite|verbs.RemoteWrite); err != nil {
		return err
	}
	c.undo.Push(m.sink.Close)
	c.Data.AttachNIC(i, budget, datapath.Target{Addr: c.sink, Key: m.sink.LKey})
	return nil
}

func (c *Context) build(position int) error {
	if !c.Data.Lanes[position].Connected() {
		return nil
	}
	ln := &c.lanes[position]
	m := &c.members[ln.member]
	qp, err := m.nic.NewQP(verbs.QPConfig{CQ: m.cq, Sends: c.depth, Receives: 1, Access: verbs.RemoteWrite | verbs.RemoteRead | verbs.RemoteAtomic})
	if err != nil {
		return err
	}
	c.undo.Push(qp.Close)
	ln.qp = qp
	c.Data.Lanes[position].AttachQP(qp.QP, ln.member, c.depth)
	if ln.peer != c.Rank {
		return nil
	}
	c.attachPeer(position, c.nearEnd(position))
	return qp.Loop(context.Background(), m.address)
}

func (c *Context) nearEnd(position int) farEnd {
	ln := &c.lanes[position]
	m := &c.members[ln.member]
	return farEnd{uint8(ln.member), m.address, ln.qp.Local, c.sink, m.sink.RKey}
}

func (c *Context) attachPeer(position int, far farEnd) {
	ln := &c.lanes[position]
	ln.far = far
	largest := min(c.members[ln.member].address.MaxMessage, far.Address.MaxMessage)
	c.Data.Lanes[position].AttachPeer(int(far.Member), datapath.Target{Addr: far.Sink, Key: far.SinkKey}, largest)
}

// Offer implements [engine.Context].
func (c *Context) Offer(peer int) wire.Message {
	o := make(offer, c.Indices)
	for index := range o {
		o[index] = c.nearEnd(c.Position(index, peer))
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
		ln := &c.lanes[c.Position(index, peer)]
		m := &c.members[ln.member]
		if far.Member >= datapath.MaxNICs {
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
		c.attachPeer(c.Position(index, peer), far)
	}
	return nil
}

// Prove implements [engine.Context]. It sends an empty write between each two NICs.
func (c *Context) Prove(ctx context.Context) error {
	type proof struct {
		op   *datapath.Op
		lane *lane
	}
	var proofs []proof
	for peer := range c.Ranks {
		var tried [datapath.MaxNICs][datapath.MaxNICs]bool
		for index := range c.Indices {
			l := &c.lanes[c.Position(index, peer)]
			if done := &tried[l.member][l.far.Member]; l.qp != nil && peer != c.Rank && !*done {
				op, err := c.Data.Issue(index, peer, datapath.Put, new(datapath.Transfer), false, false)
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
		if err := c.Data.Progress(); err != nil {
			return false, err
		}
		for ; len(proofs) > 0; proofs = proofs[1:] {
			p := proofs[0]
			if p.op.Pending() {
				if late {
					return false, c.unproven(p.lane, "got no answer")
				}
				return false, nil
			}
			if err := c.Data.Reap(p.op); err != nil {
				if status := p.lane.status; status.BlamesPath() {
					err = c.unproven(p.lane, "failed with "+status.String())
				}
				return false, err
			}
		}
		return true, nil
	})
}

func (c *Context) unproven(l *lane, outcome string) error {
	return errs.Remote.Errorf("a trial transfer %s on %s, %s", outcome, c.describe(l), fabric.NeverWorked)
}

func (c *Context) describe(ln *lane) string {
	return fmt.Sprintf("%s QP %d to rank %d's %s QP %d", c.members[ln.member].address, ln.qp.Number, ln.peer, ln.far.Address, ln.far.Endpoint.QP)
}

// Route implements [engine.Context].
func (c *Context) Route(peer int) (nic, peerNIC string) {
	ln := &c.lanes[c.Position(0, peer)]
	return c.members[ln.member].nic.Name, ln.far.Address.Name
}

// Close implements [engine.Context].
func (c *Context) Close() error { return c.undo.Run() }
