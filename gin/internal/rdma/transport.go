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

// Transport implements [engine.Transport] and [engine.Prover].
type Transport struct {
	spec    *engine.Spec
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

// NewTransport implements [engine.Domain].
func (d *Domain) NewTransport(s *engine.Spec) (_ engine.Transport, err error) {
	tr := &Transport{spec: s, domain: d, lanes: make([]lane, len(s.Data.Lanes)), wake: task.NewSignal()}
	defer tr.undo.OnError(&err)
	tr.flushes = (d.device.PeerMemory || d.device.DMABuf) && !s.Instance.Settings.IB.NoFlush
	page, err := cmem.Map(s.Instance.Ledger, path.ScratchSize)
	if err != nil {
		return nil, err
	}
	tr.undo.Push(func() error { return cmem.Unmap(s.Instance.Ledger, page) })
	tr.scratch = cmem.AddrOfBytes(page)
	tr.undo.Push(tr.closeLanes)
	tr.events = s.Instance.Fabric.Watch(tr.wake)
	tr.undo.Do(tr.events.Close)
	tr.plan()
	s.Data.Anchor().OnFault = tr.onFault
	if err := tr.buildAtHome(); err != nil {
		return nil, err
	}
	return tr, nil
}

// homeOf returns which of the device's NICs a lane is meant for, in the same way at both ends. All lanes of
// an index have the same, because an addition is atomic only against those through the same NIC.
func (tr *Transport) homeOf(position int) int {
	return (tr.spec.Ordinal + position/tr.spec.Ranks) % len(tr.spec.Device.NICs)
}

// dataLanes yields the position of each lane that leads to a rank.
func (tr *Transport) dataLanes(yield func(position int) bool) {
	for position := range tr.spec.FlushLane(0) {
		if tr.spec.Data.Lanes[position].Connected() && !yield(position) {
			return
		}
	}
}

// plan sets the depth of the queues.
func (tr *Transport) plan() {
	var loads [datapath.MaxNICs]int
	for position := range tr.dataLanes {
		loads[tr.homeOf(position)]++
	}
	tr.load = tr.withFlushLane(slices.Max(loads[:]))
	tr.depth = min(max(largestBudget/tr.load, shallowest), deepest)
	for _, nic := range tr.spec.Device.NICs {
		tr.depth = min(tr.depth, nic.Device.MaxWRs)
	}
}

func (tr *Transport) withFlushLane(lanes int) int {
	if tr.flushes {
		return lanes + 1
	}
	return lanes
}

// memberOn returns the member on a NIC, which it makes if need be.
func (tr *Transport) memberOn(ctx context.Context, nic *fabric.NIC) (_ int, err error) {
	if known := slices.IndexFunc(tr.members[:], func(m *member) bool { return m != nil && m.nic == nic }); known >= 0 {
		return known, nil
	}
	index, err := tr.domain.use(nic)
	if err != nil {
		return 0, err
	}
	m := &member{nic: nic}
	defer m.undo.OnError(&err)
	m.undo.Do(func() { tr.domain.leave(index) })
	// The thread that creates the context is there anyway, and needs no worker.
	m.cq, err = nic.NewCQ(ctx, worker.Agent{}, min(tr.load*tr.depth, largestBudget+slack, nic.Device.MaxCQEs))
	if err != nil {
		return 0, err
	}
	m.undo.Push(m.cq.Close)
	m.scratch, err = nic.PD.Register(verbs.Memory{Addr: tr.scratch, Size: path.ScratchSize}, verbs.LocalWrite|verbs.RemoteWrite|verbs.RemoteRead)
	if err != nil {
		return 0, err
	}
	m.undo.Push(m.scratch.Close)
	tr.members[index] = m
	return index, nil
}

// newQP gives the lane at a position a queue pair on a member, whose port is as given.
func (tr *Transport) newQP(ctx context.Context, position, member int, port path.Port) error {
	m := tr.members[member]
	qp, err := m.cq.NewQP(ctx, verbs.QPConfig{Sends: tr.depth, Receives: 1, Access: verbs.RemoteWrite | verbs.RemoteRead | verbs.RemoteAtomic})
	if err != nil {
		return err
	}
	ln := &tr.lanes[position]
	ln.qp = qp
	ln.near = laneEnd{Port: port, Member: uint8(member), Endpoint: qp.Local, Scratch: path.Target{Addr: tr.scratch, Key: m.scratch.RKey}}
	return nil
}

func (tr *Transport) closeQP(position int) error {
	ln := &tr.lanes[position]
	qp := ln.qp
	if qp == nil {
		return nil
	}
	ln.qp = nil
	return qp.Close()
}

// closeLane destroys the queue pair of a lane that leads to a rank, and with the last of those its member.
func (tr *Transport) closeLane(position int) error {
	ln := &tr.lanes[position]
	if ln.qp == nil {
		return nil
	}
	tr.members[ln.member()].lanes--
	return errs.Join(tr.closeQP(position), tr.closeIfIdle(ln.member()))
}

func (tr *Transport) closeIfIdle(member int) error {
	m := tr.members[member]
	if m.lanes > 0 {
		return nil
	}
	tr.members[member] = nil
	return errs.Join(tr.closeQP(tr.spec.FlushLane(member)), m.undo.Run())
}

func (tr *Transport) closeLanes() (err error) {
	for position := range tr.spec.FlushLane(0) {
		err = errs.Join(err, tr.closeLane(position))
	}
	return err
}

// Start implements [engine.Prover].
func (tr *Transport) Start() {
	tr.announceDetours()
	tr.setUp = nil
	var cqs []*verbs.CQ
	for index, m := range tr.members {
		if m == nil {
			continue
		}
		// Some NICs keep the completions of a proof that was given up, which the data path would take for its own.
		for found := true; found; {
			_, found, _ = m.cq.Poll() // the data path reports a CQ that cannot be polled
		}
		budget := m.cq.Depth
		if budget < tr.withFlushLane(m.lanes)*tr.depth {
			budget -= min(slack, budget/4)
		}
		tr.spec.Data.AttachNIC(index, budget, datapath.Target{Addr: tr.scratch, Key: m.scratch.LKey})
		cqs = append(cqs, m.cq.CQ)
		tr.polled = append(tr.polled, index)
	}
	tr.spec.Data.SetCQs(cqs)
	for position := range tr.lanes {
		ln, data := &tr.lanes[position], &tr.spec.Data.Lanes[position]
		if ln.qp == nil {
			continue
		}
		data.Connect()
		data.AttachQP(ln.qp.QP, ln.member(), tr.depth)
		data.AttachPeer(int(ln.far.Member), datapath.Target{Addr: ln.far.Scratch.Addr, Key: ln.far.Scratch.Key}, ln.maxMessage())
	}
	tr.watch()
}

func (ln *lane) maxMessage() uint32 {
	return min(ln.near.Port.Address.MaxMessage, ln.far.Port.Address.MaxMessage)
}

func (ln *lane) String() string {
	near, far := fabric.Agree(ln.near.Port.Address, ln.far.Port.Address)
	return fmt.Sprintf("%s QP %d to rank %d's %s QP %d", near, ln.qp.Number, ln.peer, far, ln.far.Endpoint.QP)
}

// Route implements [engine.Transport].
func (tr *Transport) Route(peer int) (nic, peerNIC string) {
	ln := &tr.lanes[tr.spec.Position(0, peer)]
	return ln.near.Port.Address.Name, ln.far.Port.Address.Name
}

// Close implements [engine.Transport].
func (tr *Transport) Close() error { return tr.undo.Run() }
