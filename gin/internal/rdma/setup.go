package rdma

// Set-up goes in rounds. In each, every rank tells every peer how far its ends of their lanes have
// come, and then takes each lane one step further:
//
//  1. Both ends are built at home, before the first round.
//  2. They connect. If their ECE options differ, the leader, which is the lower rank, waits to hear what the other has agreed to.
//  3. Both prove the lane, once they know that the other is connected.
//
// So it takes three rounds, and the last only shows that all is well. After a failure at either end,
// both destroy their queue pairs and survey their ports. The leader's [path.Search] then names the next
// pair of NICs, or has it wait for a port. It builds its end, the other follows, and they go on from step 2.

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"slices"
	"time"

	"keel/internal/clock"
	"keel/internal/datapath"
	"keel/internal/errs"
	"keel/internal/fabric"
	"keel/internal/path"
	"keel/internal/settings"
	"keel/internal/task"
	"keel/internal/wire"
)

// idlePause is the rest between rounds in which this rank only waits for a port.
const idlePause = 20 * time.Millisecond

// setUp is what a context needs only until its lanes start.
type setUp struct {
	attempts []attempt // by the positions of the lanes
	round    int
	trials   int // rounds that have had proofs
	// survey is this rank's ports, or nil until the present round needs them.
	survey []path.Port
	// unresolved has the addresses that have timed out in this round, which takes a second each time.
	unresolved map[neighbour]error
	// waits says that a search has found nothing to try in this round.
	waits bool
}

type neighbour struct {
	nic *fabric.NIC
	gid [16]byte
}

// attempt is the set-up of one end of a lane.
type attempt struct {
	stage stage
	fresh bool
	// err is why the present queue pair will not do, and cause why the first did not.
	err, cause error
	// provable says that both ends are connected.
	provable bool
	// onSpare says that this end is not on one of the device's own NICs.
	onSpare         bool
	home, candidate path.Candidate
	search          *path.Search // a leader's, from its first failure on
}

func (c *Context) buildAtHome() error {
	c.setUp = &setUp{attempts: make([]attempt, c.FlushLane(0)), unresolved: map[neighbour]error{}}
	ports := path.Survey(c.Device.NICs, nil)
	for position := range c.dataLanes {
		c.lanes[position].peer = position % c.Ranks
		if err := c.build(context.Background(), position, ports[c.homeOf(position)]); err != nil {
			return err
		}
	}
	return nil
}

// note takes the outcome of a step of a lane. It returns a fault of this host at home, which another NIC would only hide.
func (a *attempt) note(err error, reached stage) error {
	switch {
	case err == nil:
		a.stage = reached
	case fabric.Unreachable(err) || errors.As(err, new(path.Failure)) || a.onSpare && errs.ClassOf(err) != errs.Internal:
		a.err = err
	default:
		return err
	}
	return nil
}

// build makes this end of a lane on a port.
func (c *Context) build(ctx context.Context, position int, port path.Port) error {
	a := &c.setUp.attempts[position]
	a.fresh = true
	a.onSpare = !port.Member
	c.lanes[position].near = laneEnd{Port: port}
	if port.Failure.Kind != path.NoFailure {
		return a.note(port.Failure, built)
	}
	acquire := func() error { return c.acquire(ctx, position, port) }
	if a.onSpare {
		return a.note(acquire(), built)
	}
	return a.note(c.Fabric.WithRecall(acquire), built)
}

// acquire gives a lane its queue pair, and with the first on a NIC that member's queue.
func (c *Context) acquire(ctx context.Context, position int, port path.Port) error {
	member, err := c.memberOn(ctx, c.Fabric.Ports[port.NIC])
	if err != nil {
		return err
	}
	if err := c.newQP(ctx, position, member, port); err != nil {
		return errs.Join(err, c.closeIfIdle(member))
	}
	c.members[member].lanes++
	return nil
}

func (c *Context) ports() []path.Port {
	if c.setUp.survey == nil {
		spares := slices.DeleteFunc(c.domain.spares(), func(nic *fabric.NIC) bool { return nic.Device.MaxWRs < c.depth })
		c.setUp.survey = path.Survey(c.Device.NICs, spares)
		// NCCL registers GPU memory only after it has created the context.
		for i, spare := range spares {
			c.setUp.survey[len(c.Device.NICs)+i].LastResort = (c.Device.PeerMemory || c.Device.DMABuf) && c.domain.checkGPU(spare) != nil
		}
	}
	return c.setUp.survey
}

// Offer implements [engine.Context].
func (c *Context) Offer(peer int) wire.Message {
	o := &offer{Lanes: make([]laneReport, c.Indices)}
	for index := range o.Lanes {
		position := c.Position(index, peer)
		a, ln := &c.setUp.attempts[position], &c.lanes[position]
		o.Lanes[index] = laneReport{Stage: a.stage, Failure: path.FailureOf(a.err), Fresh: a.fresh, End: ln.near, Wanted: a.candidate.Remote.NIC}
		if ln.qp != nil {
			o.Lanes[index].ECE = ln.qp.Local.ECE
		}
		if a.stage == idle {
			o.Ports = c.ports()
		}
	}
	return o
}

// Connect implements [engine.Context].
func (c *Context) Connect(ctx context.Context, peer int, b []byte) error {
	o := offer{Lanes: make([]laneReport, c.Indices)}
	if err := wire.Decode(b, &o); err != nil {
		return errs.Remote.Errorf("its offer is damaged: %w", err)
	}
	for index, theirs := range o.Lanes {
		if theirs.End.Member >= datapath.MaxNICs {
			return errs.Remote.Errorf("its offer names member %d", theirs.End.Member)
		}
		if err := c.advance(ctx, c.Position(index, peer), theirs, o.Ports); err != nil {
			return err
		}
	}
	return nil
}

// advance takes a lane one step further, given the peer's report and survey. A lane to this rank hears its own.
func (c *Context) advance(ctx context.Context, position int, theirs laneReport, ports []path.Port) error {
	a, ln := &c.setUp.attempts[position], &c.lanes[position]
	first, leads := c.setUp.round == 0, c.Rank <= ln.peer
	a.fresh = false
	if theirs.Fresh {
		ln.far = theirs.End
	}
	ln.far.Endpoint.ECE = theirs.ECE
	if first {
		a.home = path.Candidate{Local: ln.near.Port, Remote: ln.far.Port}
		a.candidate = a.home
	}
	switch {
	case a.err != nil || theirs.Failure.Kind != path.NoFailure:
		return c.retreat(position, theirs.Failure)
	case a.stage == idle && leads:
		return c.tryNext(ctx, position, ports)
	case a.stage == idle && theirs.Stage == built:
		return c.follow(ctx, position, theirs.Wanted)
	case a.stage == built:
		if first && ln.peer != c.Rank {
			a.err = path.Obstacle(c.Instance, a.home)
		}
		agreed := theirs.Stage == connected || theirs.Stage == built && theirs.ECE == ln.qp.Local.ECE
		if a.err == nil && (agreed || !leads) {
			return c.connect(ctx, position)
		}
	case a.stage == connected:
		a.provable = theirs.Stage >= connected
	}
	return nil
}

// retreat makes a lane idle, after a failure here or at the peer.
func (c *Context) retreat(position int, theirs path.Failure) error {
	a, ln := &c.setUp.attempts[position], &c.lanes[position]
	if theirs.Kind == path.Unresolved && a.err == nil && ln.qp != nil && c.setUp.round > 1 {
		ln.qp.NIC.NoteUnresolved(ln.far.Port.Address)
	}
	err := cmp.Or(a.err, theirs.AtPeer())
	if theirs.Kind == path.Rejected {
		err = theirs.AtPeer()
	}
	a.cause = cmp.Or(a.cause, err)
	a.stage = idle
	a.err = nil
	if c.Rank <= ln.peer {
		if a.search == nil {
			a.search = path.NewSearch(c.Instance)
		}
		a.search.Failed(a.candidate, err)
	}
	return c.closeLane(position)
}

// tryNext builds a leader's end on the next candidate, if it is time for one.
func (c *Context) tryNext(ctx context.Context, position int, theirs []path.Port) error {
	a := &c.setUp.attempts[position]
	loops := c.lanes[position].peer == c.Rank
	for {
		next, found, err := a.search.Next(a.home, c.ports(), theirs)
		if !found {
			c.setUp.waits = true
			return err
		}
		// A lane to this rank is one queue pair.
		if !loops || next.Local.NIC == next.Remote.NIC {
			a.candidate = next
			return c.build(ctx, position, next.Local)
		}
	}
}

// follow builds and connects the end that a leader has asked for.
func (c *Context) follow(ctx context.Context, position int, wanted uint8) error {
	a := &c.setUp.attempts[position]
	i := slices.IndexFunc(c.ports(), func(p path.Port) bool { return p.NIC == wanted })
	if i < 0 {
		return a.note(errNoKeys, built)
	}
	if err := c.build(ctx, position, c.ports()[i]); err != nil || a.err != nil {
		return err
	}
	return c.connect(ctx, position)
}

func (c *Context) connect(ctx context.Context, position int) error {
	a, ln := &c.setUp.attempts[position], &c.lanes[position]
	near, far := fabric.Agree(ln.near.Port.Address, ln.far.Port.Address)
	if err := fabric.Compatible(near, far); err != nil {
		return err
	}
	tc := c.Settings.IB.OneSidedTC
	if tc == settings.Unset {
		tc = c.Settings.IB.TC
	}
	to := neighbour{nic: ln.qp.NIC, gid: far.GID.Raw}
	err := c.setUp.unresolved[to]
	switch {
	case err != nil:
	case ln.peer == c.Rank:
		err = ln.qp.Loop(ctx, near)
	default:
		err = ln.qp.Connect(ctx, near, far, ln.far.Endpoint, c.Fabric.ClassFor(tc, c.TrafficClass))
	}
	if fabric.IsUnresolved(err) {
		c.setUp.unresolved[to] = err
	}
	return a.note(err, connected)
}

// Prove implements [engine.Prover].
func (c *Context) Prove(ctx context.Context) (settled bool, err error) {
	s := c.setUp
	if err := c.proveLanes(ctx); err != nil {
		return false, err
	}
	if c.allProven() && c.flushes {
		if err := c.addFlushLanes(ctx); err != nil {
			return false, err
		}
	}
	if s.waits {
		err = task.Sleep(ctx, idlePause)
	}
	s.round++
	s.survey = nil
	s.waits = false
	clear(s.unresolved)
	return c.allProven(), err
}

func (c *Context) allProven() bool {
	for position := range c.dataLanes {
		if a := &c.setUp.attempts[position]; a.stage != proven || a.err != nil {
			return false
		}
	}
	return true
}

// proveLanes runs the proofs of all lanes whose ends are connected, side by side.
func (c *Context) proveLanes(ctx context.Context) error {
	provers := map[int]*path.Prover{}
	proofs := map[int]*path.Proof{}
	for position := range c.dataLanes {
		a, ln := &c.setUp.attempts[position], &c.lanes[position]
		if !a.provable {
			continue
		}
		a.provable = false
		m := c.members[ln.member()]
		if provers[ln.member()] == nil {
			provers[ln.member()] = &path.Prover{CQ: m.cq}
		}
		scratch := path.Target{Addr: c.scratch, Key: m.scratch.LKey}
		proofs[position] = provers[ln.member()].Add(path.Lane{QP: ln.qp, Scratch: scratch, PeerScratch: ln.far.Scratch, MaxMessage: ln.maxMessage()})
	}
	if len(proofs) == 0 {
		return nil
	}
	if err := c.await(ctx, provers); err != nil {
		return err
	}
	for position, proof := range proofs {
		a := &c.setUp.attempts[position]
		if proof.Passed() {
			a.stage = proven
		} else if a.err == nil {
			a.err = proof.Err(c.lanes[position].String(), true)
		}
	}
	return nil
}

// await steps the provers of some members until they have finished, or none of their proofs ends any more.
func (c *Context) await(ctx context.Context, provers map[int]*path.Prover) error {
	patience := path.ProofTime(c.setUp.trials)
	c.setUp.trials++
	var unchanged clock.Unchanged[int]
	return task.Poll(ctx, func() (bool, error) {
		left := 0
		for member, prover := range provers {
			if err := prover.Step(); err != nil {
				delete(provers, member)
				return false, c.failMember(member, err)
			}
			left += prover.Left()
		}
		return left == 0 || unchanged.Observe(left) > patience, c.GroupErr()
	})
}

// failMember has the lanes of a member look for another, unless err is a fault of this host.
func (c *Context) failMember(member int, err error) error {
	for position := range c.dataLanes {
		if ln := &c.lanes[position]; ln.qp == nil || ln.member() != member {
			continue
		}
		if err := c.setUp.attempts[position].note(err, idle); err != nil {
			return err
		}
	}
	return nil
}

// addFlushLanes gives each member a queue pair by which it reads this host's memory.
func (c *Context) addFlushLanes(ctx context.Context) error {
	for member, m := range c.members {
		position := c.FlushLane(member)
		ln := &c.lanes[position]
		if m == nil || ln.qp != nil {
			continue
		}
		address, err := m.nic.Address()
		if err == nil {
			err = c.Fabric.WithRecall(func() error { return c.newQP(ctx, position, member, path.Port{Address: address}) })
		}
		if err == nil {
			err = ln.qp.Loop(ctx, address)
		}
		if err != nil {
			return c.failMember(member, errs.Join(err, c.closeQP(position)))
		}
		ln.peer = c.Rank
		ln.far = ln.near
	}
	return nil
}

// announceDetours logs one line if some lanes are not at home.
func (c *Context) announceDetours() {
	var example string
	detours, mixed := 0, false
	for position := range c.dataLanes {
		a, ln := &c.setUp.attempts[position], &c.lanes[position]
		mixed = mixed || ln.member() != c.lanes[c.Position(position/c.Ranks, c.Rank)].member()
		if a.home.Is(path.Candidate{Local: ln.near.Port, Remote: ln.far.Port}) {
			continue
		}
		detours++
		example = cmp.Or(example, fmt.Sprintf("%s-%s to rank %d, because %v", ln.near.Port.Address.Name, ln.far.Port.Address.Name, ln.peer, a.cause))
	}
	if detours == 0 {
		return
	}
	if mixed {
		example += "; signals now arrive through more than one NIC, so no two ranks may add to the same word at once unless the NICs use PCIe atomics"
	}
	c.Log.Warnf("%s: %d lanes are on other NICs for good, using %s", c.Data.Anchor().Name(), detours, example)
}
