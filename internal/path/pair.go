package path

import (
	"context"
	"fmt"
	"slices"
	"sync/atomic"

	"keel/internal/core"
	"keel/internal/errs"
	"keel/internal/fabric"
	"keel/internal/undo"
	"keel/internal/worker"
	"keel/verbs"
)

// Pair is the queue pairs between one local NIC and one of the peer's.
type Pair struct {
	NIC *fabric.NIC
	// These are the two ports as they were when the pair was built.
	Address, PeerAddress fabric.Address
	CQ                   *fabric.CQ
	Lanes                []Lane
	// Shared is this end's [Config.SharedSize] bytes, and PeerShared the other end's.
	Shared, PeerShared Target

	// followerNIC is the index of the follower's NIC, at both ends.
	followerNIC uint8
	crossed     bool   // as in [Candidate]
	scratchKey  uint32 // by which the peer reaches this end's memory
	queues      *Queues
	agent       worker.Agent
	loopback    atomic.Pointer[fabric.QP]
	undo        undo.Stack
}

// endpoints returns what the peer needs to know.
func (p *Pair) endpoints() endpoints {
	e := endpoints{FollowerNIC: p.followerNIC, Crossed: p.crossed, Address: p.Address, Scratch: Target{p.Lanes[0].Scratch.Addr, p.scratchKey}}
	for _, lane := range p.Lanes {
		e.QPs = append(e.QPs, lane.QP.Local)
	}
	return e
}

// connect joins the pair to the peer's queue pairs.
func (p *Pair) connect(ctx context.Context, theirs endpoints, class fabric.Class) error {
	if len(theirs.QPs) != len(p.Lanes) {
		return errs.Remote.Errorf("the peer has %d queue pairs for %d", len(theirs.QPs), len(p.Lanes))
	}
	if err := fabric.Compatible(p.Address, theirs.Address); err != nil {
		return err
	}
	p.PeerAddress = theirs.Address
	p.PeerShared = Target{theirs.Scratch.Addr + ScratchSize, theirs.Scratch.Key}
	for i := range p.Lanes {
		lane := &p.Lanes[i]
		lane.PeerScratch = theirs.Scratch
		lane.MaxMessage = min(p.Address.MaxMessage, theirs.Address.MaxMessage)
		if err := lane.QP.Connect(ctx, p.Address, theirs.Address, theirs.QPs[i], class); err != nil {
			return err
		}
	}
	return nil
}

// longShot is the one turn for pairs that cross rails to an address which has not resolved yet. Where rails
// are isolated, each of those takes a worker for a second, and must not keep it from a pair that can work.
var longShot = make(worker.Pool, 1)

// connectInTurn is connect, but has a long shot of a move wait for its turn.
func (p *Pair) connectInTurn(ctx context.Context, theirs endpoints, class fabric.Class, isMove bool) error {
	connect := func() error { return p.connect(ctx, theirs, class) }
	_, remote := fabric.Agree(p.Address, theirs.Address)
	if isMove && p.crossed && !p.NIC.HasResolved(remote) {
		return longShot.Try(ctx, connect)
	}
	return connect()
}

// AddLoopback gives the pair a queue pair by which its NIC reads this host's memory. The traffic
// may call it from any goroutine, but one at a time, and only until it has switched to another path.
func (p *Pair) AddLoopback(ctx context.Context) error {
	qp, err := p.CQ.NewQP(ctx, p.queues.Loopback)
	if err != nil {
		return err
	}
	if err := qp.Loop(ctx, p.Address); err != nil {
		return errs.Join(err, qp.Close())
	}
	p.undo.Push(qp.Close)
	p.loopback.Store(qp)
	return nil
}

// Loopback returns what [Pair.AddLoopback] has added, or nil.
func (p *Pair) Loopback() *fabric.QP { return p.loopback.Load() }

// IsLoopback reports whether that queue pair has a number.
func (p *Pair) IsLoopback(qpNumber uint32) bool {
	qp := p.Loopback()
	return qp != nil && qp.Number == qpNumber
}

// candidate identifies the pair at the leader.
func (p *Pair) candidate() candidateID {
	return candidateID{uint8(p.NIC.Index), p.followerNIC, p.Address.OnStock}
}

// Outdated reports whether the pair's port is down or has another address now.
func (p *Pair) Outdated() bool { return !p.NIC.Has(p.Address) }

func (p *Pair) lane(qpNumber uint32) int {
	return slices.IndexFunc(p.Lanes, func(l Lane) bool { return l.QP.Number == qpNumber })
}

// Describe names both ends of the queue pair with a number, or of the first if it has none such.
func (p *Pair) Describe(qpNumber uint32) string {
	if p.IsLoopback(qpNumber) {
		return fmt.Sprintf("%s QP %d, which is looped to itself", p.Address, qpNumber)
	}
	qp := p.Lanes[max(p.lane(qpNumber), 0)].QP
	local, remote := fabric.Agree(p.Address, p.PeerAddress)
	return fmt.Sprintf("%s QP %d to the peer's %s QP %d", local, qp.Number, remote, qp.Remote.QP)
}

// Path is some pairs, with equally many lanes. In a trial, nil stands for one that could not be built.
type Path []*Pair

func (ps Path) close() (err error) {
	for _, p := range ps {
		if p != nil {
			err = errs.Join(err, p.undo.Run())
		}
	}
	return err
}

// at returns the pairs at some positions, and the rest. It fails unless those are there, and rise.
func (ps Path) at(positions []byte) (chosen, rest Path, ok bool) {
	for i, p := range ps {
		if p != nil && len(chosen) < len(positions) && int(positions[len(chosen)]) == i {
			chosen = append(chosen, p)
		} else {
			rest = append(rest, p)
		}
	}
	return chosen, rest, len(chosen) == len(positions) && len(chosen) > 0
}

// Uses reports whether a NIC of the path belongs to a domain.
func (ps Path) Uses(pd *verbs.PD) bool {
	return slices.ContainsFunc(ps, func(p *Pair) bool { return p != nil && p.NIC.PD == pd })
}

// Find returns the queue pair that the data path knows by an address, and its pair.
func (ps Path) Find(raw verbs.Addr) (*Pair, *fabric.QP) {
	for _, p := range ps {
		if qp := p.Loopback(); qp != nil && qp.Raw() == raw {
			return p, qp
		}
		for _, lane := range p.Lanes {
			if lane.QP.Raw() == raw {
				return p, lane.QP
			}
		}
	}
	return nil, nil
}

// HasSpare reports whether a NIC of the path is not one of a device's own.
func (ps Path) HasSpare(d *core.Device) bool {
	return slices.ContainsFunc(ps, func(p *Pair) bool { return !slices.Contains(d.NICs, p.NIC) })
}

// Explains reports whether a verbs call failed because a port or NIC of the path is gone.
func (ps Path) Explains(err error) bool {
	return fabric.Unreachable(err) || slices.ContainsFunc(ps, func(p *Pair) bool { return p.NIC.Dead() })
}

// nics returns those at this end, each once.
func (ps Path) nics() (nics []*fabric.NIC) {
	for _, p := range ps {
		if !slices.Contains(nics, p.NIC) {
			nics = append(nics, p.NIC)
		}
	}
	return nics
}

func (ps Path) names() (n Names) {
	for _, p := range ps {
		n.add(p.NIC.Name, p.PeerAddress.Name)
	}
	return n
}
