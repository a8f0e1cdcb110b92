package rdma

import (
	"context"
	"fmt"
	"math"
	"slices"
	"strings"
	"unsafe"

	"keel/internal/cmem"
	"keel/internal/datapath"
	"keel/internal/errs"
	"keel/internal/fabric"
	"keel/internal/peer"
	"keel/internal/settings"
	"keel/internal/undo"
	"keel/verbs"
)

const (
	proofSize = 4096 // a packet of any MTU

	// A group takes a write for each buffer and one to complete it. The rest is for
	// probes and the marker that ends a drain.
	senderDepth = datapath.MaxGroups*(datapath.MaxGroup+1) + peer.MaxProbes + 1
	spareDepth  = 6
	creditDepth = datapath.MaxCreditWrites + spareDepth + peer.MaxProbes
	// Receives are posted a window at a time, when the last ones are all spoken for.
	receiveDepth = 2*datapath.MaxGroups + 2
	flushDepth   = datapath.MaxGroups
)

// block is the memory that the two ends' NICs use for the protocol itself. It is
// registered with strict ordering.
type block struct {
	// rings comes first, so that the block's address is theirs too.
	rings datapath.Rings
	proof [proofSize]byte
}

const proofAt = cmem.Addr(unsafe.Offsetof(block{}.proof))

// pair is the queue pairs between one local NIC and one of the peer's.
type pair struct {
	nic     *fabric.NIC
	address fabric.Address
	peer    half
	// senderNIC is the index of the sender's NIC, at both ends.
	senderNIC uint8
	home      bool
	cq        *verbs.CQ
	qps       []*fabric.QP
	flush     *fabric.QP // a receiver's, once it has GPU memory
	block     *verbs.MR
	undo      undo.Stack
}

// newPair builds this end's half on a NIC.
func (l *link) newPair(nic *fabric.NIC, senderNIC uint8, lanes int) (_ *pair, err error) {
	p := &pair{nic: nic, senderNIC: senderNIC}
	defer p.undo.OnError(&err)
	if p.address, err = nic.Address(); err != nil {
		return nil, err
	}
	if p.block, err = l.lease.Register(nic.PD); err != nil {
		return nil, err
	}
	first := verbs.QPConfig{Sends: senderDepth, Receives: 1, Access: verbs.RemoteWrite | verbs.RemoteRead}
	rest, extra := first, 0
	if l.Kind == datapath.Receive {
		first = verbs.QPConfig{Sends: creditDepth, Receives: receiveDepth, Access: verbs.RemoteWrite}
		rest, extra = first, flushDepth
		rest.Sends = spareDepth
	}
	// After an error every request completes, signalled or not.
	if p.cq, err = nic.Device.NewCQ(first.Sends + (lanes-1)*rest.Sends + lanes*first.Receives + extra); err != nil {
		return nil, err
	}
	p.undo.Push(p.cq.Close)
	for config := first; len(p.qps) < lanes; config = rest {
		config.CQ = p.cq
		qp, err := nic.NewQP(config)
		if err != nil {
			return nil, err
		}
		p.undo.Push(qp.Close)
		p.qps = append(p.qps, qp)
	}
	return p, nil
}

// half returns what the peer needs to know.
func (l *link) half(p *pair) half {
	h := half{NIC: p.senderNIC, Address: p.address, Block: cmem.AddrOf(l.block), Key: p.block.RKey}
	for _, qp := range p.qps {
		h.Lanes = append(h.Lanes, qp.Local)
	}
	return h
}

// connect joins a pair to the peer's half.
// Unless patient, it tries only once to resolve the peer's address.
func (l *link) connect(ctx context.Context, p *pair, theirs half, class fabric.Class, patient bool) error {
	ctx, cancel := l.Channel.Context(ctx)
	defer cancel()
	if !patient {
		cancel()
	}
	if len(theirs.Lanes) != len(p.qps) {
		return errs.Remote.Errorf("the peer has %d queue pairs for %d", len(theirs.Lanes), len(p.qps))
	}
	if err := fabric.Compatible(p.address, theirs.Address); err != nil {
		return err
	}
	p.peer = theirs
	for i, qp := range p.qps {
		if err := qp.Negotiate(theirs.Lanes[i].ECE); err != nil {
			return err
		}
		if err := qp.Connect(ctx, p.address, theirs.Address, theirs.Lanes[i], class); err != nil {
			return err
		}
	}
	return nil
}

// newFlushQP returns a queue pair by which the pair's NIC reads this host's memory.
func (p *pair) newFlushQP() (*fabric.QP, error) {
	qp, err := p.nic.NewQP(verbs.QPConfig{CQ: p.cq, Sends: flushDepth, Receives: 1, Access: verbs.RemoteRead})
	if err != nil {
		return nil, err
	}
	if err := qp.Loop(context.Background(), p.address); err != nil {
		return nil, errs.Join(err, qp.Close())
	}
	p.undo.Push(qp.Close)
	return qp, nil
}

func (p *pair) couple() coupleID { return coupleID{uint8(p.nic.Index), p.senderNIC} }

// outdated reports whether the pair's port is down or has another address now.
func (p *pair) outdated() bool { return !p.nic.Has(p.address) }

// describe names both ends of the queue pair with a number.
func (p *pair) describe(number uint32) string {
	if p.flush != nil && number == p.flush.Number {
		return fmt.Sprintf("%s QP %d, which is looped to itself", p.address, number)
	}
	qp := p.qps[max(slices.IndexFunc(p.qps, func(qp *fabric.QP) bool { return qp.Number == number }), 0)]
	return fmt.Sprintf("%s QP %d to the peer's %s QP %d", p.address, qp.Number, p.peer.Address, qp.Remote.QP)
}

// path is some pairs. A nil entry stands for one that could not be built.
type path []*pair

func (ps path) close() (err error) {
	for _, p := range ps {
		if p != nil {
			err = errs.Join(err, p.undo.Run())
		}
	}
	return err
}

// take moves the pairs at some positions to a path of their own.
func (ps path) take(positions []byte) (taken path, ok bool) {
	for _, i := range positions {
		if int(i) >= len(ps) || ps[i] == nil {
			return taken, false
		}
		taken, ps[i] = append(taken, ps[i]), nil
	}
	return taken, true
}

func (ps path) uses(pd *verbs.PD) bool {
	return slices.ContainsFunc(ps, func(p *pair) bool { return p != nil && p.nic.PD == pd })
}

// explains reports whether a verbs call failed because a port or NIC of the path is gone.
func (ps path) explains(err error) bool {
	return fabric.Unreachable(err) || slices.ContainsFunc(ps, func(p *pair) bool { return p.nic.Dead() })
}

// names returns the NICs at this end and at the peer's.
func (ps path) names() (local, remote string) {
	var here, there []string
	for _, p := range ps {
		if !slices.Contains(here, p.nic.Name) {
			here = append(here, p.nic.Name)
		}
		if !slices.Contains(there, p.peer.Address.Name) {
			there = append(there, p.peer.Address.Name)
		}
	}
	return strings.Join(here, "+"), strings.Join(there, "+")
}

// lanes interleaves the pairs, so that a run of lanes covers them evenly.
func (ps path) lanes(ib *settings.IB) (lanes []datapath.Lane) {
	for q := range ps[0].qps {
		for i, p := range ps {
			lane := datapath.Lane{QP: p.qps[q].QP, Pair: i, PeerRings: p.peer.Block, LKey: p.block.LKey, RKey: p.peer.Key, AdaptiveAbove: math.MaxUint32}
			lane.MaxWrite = min(p.address.MaxMessage, p.peer.Address.MaxMessage)
			if ib.AdaptiveRouting == 1 || ib.AdaptiveRouting < 0 && p.address.Link == verbs.InfiniBand {
				lane.AdaptiveAbove = uint32(min(ib.AdaptiveThreshold, math.MaxUint32))
			}
			lanes = append(lanes, lane)
		}
	}
	return lanes
}
