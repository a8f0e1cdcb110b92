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

func (tr *Transport) buildAtHome() error {
	tr.setUp = &setUp{attempts: make([]attempt, tr.spec.FlushLane(0)), unresolved: map[neighbour]error{}}
	ports := path.Survey(tr.spec.Device.NICs, nil)
	for position := range tr.dataLanes {
		tr.lanes[position].peer = position % tr.spec.Ranks
		if err := tr.build(context.Background(), position, ports[tr.homeOf(position)]); err != nil {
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
func (tr *Transport) build(ctx context.Context, position int, port path.Port) error {
	a := &tr.setUp.attempts[position]
	a.fresh = true
	a.onSpare = !port.Member
	tr.lanes[position].near = laneEnd{Port: port}
	if port.Failure.Kind != path.NoFailure {
		return a.note(port.Failure, built)
	}
	acquire := func() error { return tr.acquire(ctx, position, port) }
	if a.onSpare {
		return a.note(acquire(), built)
	}
	return a.note(tr.spec.Instance.Fabric.WithRecall(acquire), built)
}

// acquire gives a lane its queue pair, and with the first on a NIC that member's queue.
func (tr *Transport) acquire(ctx context.Context, position int, port path.Port) error {
	member, err := tr.memberOn(ctx, tr.spec.Instance.Fabric.Ports[port.NIC])
	if err != nil {
		return err
	}
	if err := tr.newQP(ctx, position, member, port); err != nil {
		return errs.Join(err, tr.closeIfIdle(member))
	}
	tr.members[member].lanes++
	return nil
}

func (tr *Transport) ports() []path.Port {
	if tr.setUp.survey == nil {
		spares := slices.DeleteFunc(tr.domain.spares(), func(nic *fabric.NIC) bool { return nic.Device.MaxWRs < tr.depth })
		tr.setUp.survey = path.Survey(tr.spec.Device.NICs, spares)
		// NCCL registers GPU memory only after it has created the context.
		for i, spare := range spares {
			tr.setUp.survey[len(tr.spec.Device.NICs)+i].LastResort = (tr.spec.Device.PeerMemory || tr.spec.Device.DMABuf) && tr.domain.checkGPU(spare) != nil
		}
	}
	return tr.setUp.survey
}

// Offer implements [engine.Transport].
func (tr *Transport) Offer(peer int) wire.Message {
	o := &offer{Lanes: make([]laneReport, tr.spec.Indices)}
	for index := range o.Lanes {
		position := tr.spec.Position(index, peer)
		a, ln := &tr.setUp.attempts[position], &tr.lanes[position]
		o.Lanes[index] = laneReport{Stage: a.stage, Failure: path.FailureOf(a.err), Fresh: a.fresh, End: ln.near, Wanted: a.candidate.Remote.NIC}
		if ln.qp != nil {
			o.Lanes[index].ECE = ln.qp.Local.ECE
		}
		if a.stage == idle {
			o.Ports = tr.ports()
		}
	}
	return o
}

// Connect implements [engine.Transport].
func (tr *Transport) Connect(ctx context.Context, peer int, b []byte) error {
	o := offer{Lanes: make([]laneReport, tr.spec.Indices)}
	if err := wire.Decode(b, &o); err != nil {
		return errs.Remote.Errorf("its offer is damaged: %w", err)
	}
	for index, theirs := range o.Lanes {
		if theirs.End.Member >= datapath.MaxNICs {
			return errs.Remote.Errorf("its offer names member %d", theirs.End.Member)
		}
		if err := tr.advance(ctx, tr.spec.Position(index, peer), theirs, o.Ports); err != nil {
			return err
		}
	}
	return nil
}

// advance takes a lane one step further, given the peer's report and survey. A lane to this rank hears its own.
func (tr *Transport) advance(ctx context.Context, position int, theirs laneReport, ports []path.Port) error {
	a, ln := &tr.setUp.attempts[position], &tr.lanes[position]
	first, leads := tr.setUp.round == 0, tr.spec.Rank <= ln.peer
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
		return tr.retreat(position, theirs.Failure)
	case a.stage == idle && leads:
		return tr.tryNext(ctx, position, ports)
	case a.stage == idle && theirs.Stage == built:
		return tr.follow(ctx, position, theirs.Wanted)
	case a.stage == built:
		if first && ln.peer != tr.spec.Rank {
			a.err = path.Obstacle(tr.spec.Instance, a.home)
		}
		agreed := theirs.Stage == connected || theirs.Stage == built && theirs.ECE == ln.qp.Local.ECE
		if a.err == nil && (agreed || !leads) {
			return tr.connect(ctx, position)
		}
	case a.stage == connected:
		a.provable = theirs.Stage >= connected
	}
	return nil
}

// retreat makes a lane idle, after a failure here or at the peer.
func (tr *Transport) retreat(position int, theirs path.Failure) error {
	a, ln := &tr.setUp.attempts[position], &tr.lanes[position]
	if theirs.Kind == path.Unresolved && a.err == nil && ln.qp != nil && tr.setUp.round > 1 {
		ln.qp.NIC.NoteUnresolved(ln.far.Port.Address)
	}
	err := cmp.Or(a.err, theirs.AtPeer())
	if theirs.Kind == path.Rejected {
		err = theirs.AtPeer()
	}
	a.cause = cmp.Or(a.cause, err)
	a.stage = idle
	a.err = nil
	if tr.spec.Rank <= ln.peer {
		if a.search == nil {
			a.search = path.NewSearch(tr.spec.Instance)
		}
		a.search.Failed(a.candidate, err)
	}
	return tr.closeLane(position)
}

// tryNext builds a leader's end on the next candidate, if it is time for one.
func (tr *Transport) tryNext(ctx context.Context, position int, theirs []path.Port) error {
	a := &tr.setUp.attempts[position]
	loops := tr.lanes[position].peer == tr.spec.Rank
	for {
		next, found, err := a.search.Next(a.home, tr.ports(), theirs)
		if !found {
			tr.setUp.waits = true
			return err
		}
		// A lane to this rank is one queue pair.
		if !loops || next.Local.NIC == next.Remote.NIC {
			a.candidate = next
			return tr.build(ctx, position, next.Local)
		}
	}
}

// follow builds and connects the end that a leader has asked for.
func (tr *Transport) follow(ctx context.Context, position int, wanted uint8) error {
	a := &tr.setUp.attempts[position]
	i := slices.IndexFunc(tr.ports(), func(p path.Port) bool { return p.NIC == wanted })
	if i < 0 {
		return a.note(errNoKeys, built)
	}
	if err := tr.build(ctx, position, tr.ports()[i]); err != nil || a.err != nil {
		return err
	}
	return tr.connect(ctx, position)
}

func (tr *Transport) connect(ctx context.Context, position int) error {
	a, ln := &tr.setUp.attempts[position], &tr.lanes[position]
	near, far := fabric.Agree(ln.near.Port.Address, ln.far.Port.Address)
	if err := fabric.Compatible(near, far); err != nil {
		return err
	}
	tc := tr.spec.Instance.Settings.IB.OneSidedTC
	if tc == settings.Unset {
		tc = tr.spec.Instance.Settings.IB.TC
	}
	to := neighbour{nic: ln.qp.NIC, gid: far.GID.Raw}
	err := tr.setUp.unresolved[to]
	switch {
	case err != nil:
	case ln.peer == tr.spec.Rank:
		err = ln.qp.Loop(ctx, near)
	default:
		err = ln.qp.Connect(ctx, near, far, ln.far.Endpoint, tr.spec.Instance.Fabric.ClassFor(tc, tr.spec.TrafficClass))
	}
	if fabric.IsUnresolved(err) {
		tr.setUp.unresolved[to] = err
	}
	return a.note(err, connected)
}

// Prove implements [engine.Prover].
func (tr *Transport) Prove(ctx context.Context) (settled bool, err error) {
	s := tr.setUp
	if err := tr.proveLanes(ctx); err != nil {
		return false, err
	}
	if tr.allProven() && tr.flushes {
		if err := tr.addFlushLanes(ctx); err != nil {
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
	return tr.allProven(), err
}

func (tr *Transport) allProven() bool {
	for position := range tr.dataLanes {
		if a := &tr.setUp.attempts[position]; a.stage != proven || a.err != nil {
			return false
		}
	}
	return true
}

// proveLanes runs the proofs of all lanes whose ends are connected, side by side.
func (tr *Transport) proveLanes(ctx context.Context) error {
	provers := map[int]*path.Prover{}
	proofs := map[int]*path.Proof{}
	for position := range tr.dataLanes {
		a, ln := &tr.setUp.attempts[position], &tr.lanes[position]
		if !a.provable {
			continue
		}
		a.provable = false
		m := tr.members[ln.member()]
		if provers[ln.member()] == nil {
			provers[ln.member()] = &path.Prover{CQ: m.cq}
		}
		scratch := path.Target{Addr: tr.scratch, Key: m.scratch.LKey}
		proofs[position] = provers[ln.member()].Add(path.Lane{QP: ln.qp, Scratch: scratch, PeerScratch: ln.far.Scratch, MaxMessage: ln.maxMessage()})
	}
	if len(proofs) == 0 {
		return nil
	}
	if err := tr.await(ctx, provers); err != nil {
		return err
	}
	for position, proof := range proofs {
		a := &tr.setUp.attempts[position]
		if proof.Passed() {
			a.stage = proven
		} else if a.err == nil {
			a.err = proof.Err(tr.lanes[position].String(), true)
		}
	}
	return nil
}

// await steps the provers of some members until they have finished, or none of their proofs ends any more.
func (tr *Transport) await(ctx context.Context, provers map[int]*path.Prover) error {
	patience := path.ProofTime(tr.setUp.trials)
	tr.setUp.trials++
	var unchanged clock.Unchanged[int]
	return task.Poll(ctx, func() (bool, error) {
		left := 0
		for member, prover := range provers {
			if err := prover.Step(); err != nil {
				delete(provers, member)
				return false, tr.failMember(member, err)
			}
			left += prover.Left()
		}
		return left == 0 || unchanged.Observe(left) > patience, tr.spec.GroupErr()
	})
}

// failMember has the lanes of a member look for another, unless err is a fault of this host.
func (tr *Transport) failMember(member int, err error) error {
	for position := range tr.dataLanes {
		if ln := &tr.lanes[position]; ln.qp == nil || ln.member() != member {
			continue
		}
		if err := tr.setUp.attempts[position].note(err, idle); err != nil {
			return err
		}
	}
	return nil
}

// addFlushLanes gives each member a queue pair by which it reads this host's memory.
func (tr *Transport) addFlushLanes(ctx context.Context) error {
	for member, m := range tr.members {
		position := tr.spec.FlushLane(member)
		ln := &tr.lanes[position]
		if m == nil || ln.qp != nil {
			continue
		}
		address, err := m.nic.Address()
		if err == nil {
			err = tr.spec.Instance.Fabric.WithRecall(func() error { return tr.newQP(ctx, position, member, path.Port{Address: address}) })
		}
		if err == nil {
			err = ln.qp.Loop(ctx, address)
		}
		if err != nil {
			return tr.failMember(member, errs.Join(err, tr.closeQP(position)))
		}
		ln.peer = tr.spec.Rank
		ln.far = ln.near
	}
	return nil
}

// announceDetours logs one line if some lanes are not at home.
func (tr *Transport) announceDetours() {
	var example string
	detours, mixed := 0, false
	for position := range tr.dataLanes {
		a, ln := &tr.setUp.attempts[position], &tr.lanes[position]
		mixed = mixed || ln.member() != tr.lanes[tr.spec.Position(position/tr.spec.Ranks, tr.spec.Rank)].member()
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
	tr.spec.Instance.Log.Warnf("%s: %d lanes are on other NICs for good, using %s", tr.spec.Data.Anchor().Name(), detours, example)
}
