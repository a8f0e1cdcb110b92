package rdma

import (
	"context"
	"fmt"
	"slices"

	"keel/gin/internal/engine"
	"keel/internal/cmem"
	"keel/internal/datapath"
	"keel/internal/errs"
	"keel/internal/fabric"
	"keel/internal/path"
	"keel/internal/task"
	"keel/internal/undo"
	"keel/internal/worker"
	"keel/verbs"
)

const (
	// Send queues get shallower as lanes get more, and the lanes of a NIC share
	// its CQ's room. What does not fit waits in the lane.
	deepest, shallowest = 256, 32
	largestBudget       = 16384
	// slack is room in a CQ that is not budgeted: a queue pair may take part of a chain that it refuses.
	slack = 4 * datapath.MaxChain
)

// member is a context's share of one NIC. It exists only while it has lanes.
type member struct {
	nic     *fabric.NIC
	cq      *fabric.CQ
	scratch *verbs.MR
	lanes   int // but for that of its flushes
	undo    undo.Stack
	// unpollable says that its CQ has refused a poll. The owner word guards it.
	unpollable bool
}

// lane is the transport's side of a [datapath.RMALane].
type lane struct {
	qp   *fabric.QP
	peer int
	// near is this end as the peer knows it, and far the peer's.
	near, far laneEnd

	// The owner word guards these.

	// stopping is why it is being halted, which its flushed requests cannot say.
	stopping error
	harmless bool
}

func (ln *lane) member() int { return int(ln.near.Member) }

// Context implements [engine.Context] and [engine.Prover].
type Context struct {
	*engine.Spec
	domain  *Domain
	members [datapath.MaxNICs]*member
	polled  []int // the member of each of the data path's CQs
	lanes   []lane
	depth   int
	// load is how many lanes the busiest of the device's NICs has, if all are at home.
	load    int
	flushes bool
	// scratch takes what is written only to be discarded: proofs, old values and flushes.
	scratch cmem.Addr
	setUp   *setUp // nil once the lanes have started
	undo    undo.Stack

	events *fabric.Watch
	// repairs is what the data path has left to the watching goroutine, which wake rouses. The owner word guards it.
	repairs []func()
	wake    task.Signal
}

// NewContext implements [engine.Domain].
func (d *Domain) NewContext(s *engine.Spec) (_ engine.Context, err error) {
	c := &Context{Spec: s, domain: d, lanes: make([]lane, len(s.Data.Lanes)), wake: task.NewSignal()}
	defer c.undo.OnError(&err)
	c.flushes = (d.device.PeerMemory || d.device.DMABuf) && !s.Settings.IB.NoFlush
	page, err := cmem.Map(s.Ledger, path.ScratchSize)
	if err != nil {
		return nil, err
	}
	c.undo.Push(func() error { return cmem.Unmap(s.Ledger, page) })
	c.scratch = cmem.AddrOfBytes(page)
	c.undo.Push(c.closeLanes)
	c.events = s.Fabric.Watch(c.wake)
	c.undo.Do(c.events.Close)
	c.plan()
	s.Data.Anchor().OnFault = c.onFault
	if err := c.buildAtHome(); err != nil {
		return nil, err
	}
	return c, nil
}

// homeOf returns which of the device's NICs a lane is meant for, in the same way at both ends. All lanes of
// an index have the same, because an addition is atomic only against those through the same NIC.
func (c *Context) homeOf(position int) int {
	return (c.Ordinal + position/c.Ranks) % len(c.Device.NICs)
}

// dataLanes yields the position of each lane that leads to a rank.
func (c *Context) dataLanes(yield func(position int) bool) {
	for position := range c.FlushLane(0) {
		if c.Data.Lanes[position].Connected() && !yield(position) {
			return
		}
	}
}

// plan sets the depth of the queues.
func (c *Context) plan() {
	var loads [datapath.MaxNICs]int
	for position := range c.dataLanes {
		loads[c.homeOf(position)]++
	}
	c.load = c.withFlushLane(slices.Max(loads[:]))
	c.depth = min(max(largestBudget/c.load, shallowest), deepest)
	for _, nic := range c.Device.NICs {
		c.depth = min(c.depth, nic.Device.MaxWRs)
	}
}

func (c *Context) withFlushLane(lanes int) int {
	if c.flushes {
		return lanes + 1
	}
	return lanes
}

// memberOn returns the member on a NIC, which it makes if need be.
func (c *Context) memberOn(ctx context.Context, nic *fabric.NIC) (_ int, err error) {
	if known := slices.IndexFunc(c.members[:], func(m *member) bool { return m != nil && m.nic == nic }); known >= 0 {
		return known, nil
	}
	index, err := c.domain.use(nic)
	if err != nil {
		return 0, err
	}
	m := &member{nic: nic}
	defer m.undo.OnError(&err)
	m.undo.Do(func() { c.domain.leave(index) })
	// The thread that creates the context is there anyway, and needs no worker.
	m.cq, err = nic.NewCQ(ctx, worker.Agent{}, min(c.load*c.depth, largestBudget+slack, nic.Device.MaxCQEs))
	if err != nil {
		return 0, err
	}
	m.undo.Push(m.cq.Close)
	m.scratch, err = nic.PD.Register(verbs.Memory{Addr: c.scratch, Size: path.ScratchSize}, verbs.LocalWrite|verbs.RemoteWrite|verbs.RemoteRead)
	if err != nil {
		return 0, err
	}
	m.undo.Push(m.scratch.Close)
	c.members[index] = m
	return index, nil
}

// newQP gives the lane at a position a queue pair on a member, whose port is as given.
func (c *Context) newQP(ctx context.Context, position, member int, port path.Port) error {
	m := c.members[member]
	qp, err := m.cq.NewQP(ctx, verbs.QPConfig{Sends: c.depth, Receives: 1, Access: verbs.RemoteWrite | verbs.RemoteRead | verbs.RemoteAtomic})
	if err != nil {
		return err
	}
	ln := &c.lanes[position]
	ln.qp = qp
	ln.near = laneEnd{Port: port, Member: uint8(member), Endpoint: qp.Local, Scratch: path.Target{Addr: c.scratch, Key: m.scratch.RKey}}
	return nil
}

func (c *Context) closeQP(position int) error {
	ln := &c.lanes[position]
	qp := ln.qp
	if qp == nil {
		return nil
	}
	ln.qp = nil
	return qp.Close()
}

// closeLane destroys the queue pair of a lane that leads to a rank, and with the last of those its member.
func (c *Context) closeLane(position int) error {
	ln := &c.lanes[position]
	if ln.qp == nil {
		return nil
	}
	c.members[ln.member()].lanes--
	return errs.Join(c.closeQP(position), c.closeIfIdle(ln.member()))
}

func (c *Context) closeIfIdle(member int) error {
	m := c.members[member]
	if m.lanes > 0 {
		return nil
	}
	c.members[member] = nil
	return errs.Join(c.closeQP(c.FlushLane(member)), m.undo.Run())
}

func (c *Context) closeLanes() (err error) {
	for position := range c.FlushLane(0) {
		err = errs.Join(err, c.closeLane(position))
	}
	return err
}

// Start implements [engine.Prover].
func (c *Context) Start() {
	c.announceDetours()
	c.setUp = nil
	var cqs []*verbs.CQ
	for index, m := range c.members {
		if m == nil {
			continue
		}
		// Some NICs keep the completions of a proof that was given up, which the data path would take for its own.
		for found := true; found; {
			_, found, _ = m.cq.Poll() // the data path reports a CQ that cannot be polled
		}
		budget := m.cq.Depth
		if budget < c.withFlushLane(m.lanes)*c.depth {
			budget -= min(slack, budget/4)
		}
		c.Data.AttachNIC(index, budget, datapath.Target{Addr: c.scratch, Key: m.scratch.LKey})
		cqs = append(cqs, m.cq.CQ)
		c.polled = append(c.polled, index)
	}
	c.Data.SetCQs(cqs)
	for position := range c.lanes {
		ln, data := &c.lanes[position], &c.Data.Lanes[position]
		if ln.qp == nil {
			continue
		}
		data.Connect()
		data.AttachQP(ln.qp.QP, ln.member(), c.depth)
		data.AttachPeer(int(ln.far.Member), datapath.Target{Addr: ln.far.Scratch.Addr, Key: ln.far.Scratch.Key}, ln.maxMessage())
	}
	c.watch()
}

func (ln *lane) maxMessage() uint32 {
	return min(ln.near.Port.Address.MaxMessage, ln.far.Port.Address.MaxMessage)
}

func (ln *lane) String() string {
	near, far := fabric.Agree(ln.near.Port.Address, ln.far.Port.Address)
	return fmt.Sprintf("%s QP %d to rank %d's %s QP %d", near, ln.qp.Number, ln.peer, far, ln.far.Endpoint.QP)
}

// Route implements [engine.Context].
func (c *Context) Route(peer int) (nic, peerNIC string) {
	ln := &c.lanes[c.Position(0, peer)]
	return ln.near.Port.Address.Name, ln.far.Port.Address.Name
}

// Close implements [engine.Context].
func (c *Context) Close() error { return c.undo.Run() }
