package rdma

import (
	"context"
	"fmt"
	"math"

	"keel/internal/cmem"
	"keel/internal/datapath"
	"keel/internal/errs"
	"keel/internal/path"
	"keel/internal/settings"
	"keel/internal/wire"
	"keel/ncclnet/internal/comm"
	"keel/verbs"
)

// checkpoint is where a sender is to go on from.
type checkpoint struct {
	// delivered is the first group that the receiver has not completed.
	delivered uint32
	// credits are the open ones from that group on, with the new path's keys.
	credits []byte
}

func (p *checkpoint) Code(c *wire.Coder) {
	wire.Int(c, &p.delivered)
	c.Bytes(&p.credits, datapath.Credits*datapath.CreditSize)
}

func parseCheckpoint(b []byte) (p checkpoint, err error) {
	if err := wire.Decode(b, &p); err != nil {
		return p, comm.Garbled(err)
	}
	if len(p.credits)%datapath.CreditSize != 0 {
		return p, comm.Garbled(fmt.Errorf("%d bytes of credits", len(p.credits)))
	}
	return p, nil
}

// Switch implements [path.Traffic].
func (l *verbsLink) Switch(ctx context.Context, next path.Path, received []byte) (sent []byte, err error) {
	var from checkpoint
	if !l.receives() {
		from, err = parseCheckpoint(received)
	}
	if err != nil {
		return nil, err
	}
	l.comm.Registering.Lock()
	defer l.comm.Registering.Unlock()
	// Memory may have been registered since the path was prepared. If that cannot be
	// had, the path breaks at once, and the search goes on.
	lack := l.Prepare(ctx, next)
	l.stopping.Lock()
	defer l.stopping.Unlock()
	if l.path == nil {
		l.data.LockBeforeUse()
	} else {
		l.data.Lock()
	}
	defer l.data.Unlock()
	if l.halted || l.data.Failed() {
		return nil, context.Canceled
	}
	l.attach(next)
	if lack != nil {
		l.breakPath(path.Fault{Err: lack, Local: true})
	} else {
		for handle, r := range l.comm.Regions.All {
			setKeys(next, handle, r)
		}
	}
	if l.receives() {
		return l.reissue(), nil
	}
	l.resend(from)
	return nil, nil
}

// reissue returns the checkpoint, or nil if the path has broken already. It needs the owner word.
func (l *verbsLink) reissue() []byte {
	if l.fault.Err != nil {
		return nil
	}
	p := checkpoint{delivered: l.data.Done()}
	p.credits = l.data.Reissue()
	if l.fault.Err != nil || l.data.Failed() {
		return nil
	}
	return wire.Encode(&p)
}

// resend needs the owner word.
func (l *verbsLink) resend(from checkpoint) {
	if !l.data.Settle(from.delivered) {
		l.comm.Fail(errs.Remote.Errorf("the peer has lost messages that its NIC acknowledged (it is at %d, this end at %d); see its dmesg", from.delivered, l.data.Done()))
		return
	}
	l.data.Resend(from.credits)
}

// attach gives the data path the queue pairs of a path. It needs all the locks that guard l.path.
func (l *verbsLink) attach(next path.Path) {
	if l.path == nil {
		l.data.SetRings(cmem.At[datapath.Rings](next[0].Shared.Addr))
	}
	l.path = next
	l.lanes = nil
	l.lanesStopped = false
	l.loopbacksStopped = false
	l.fenced = false
	l.fault = path.Fault{}
	l.broken.Store(false)
	l.exhausted = false

	// The pairs take turns, so that a run of lanes covers them evenly.
	var lanes []datapath.Lane
	for i := range next[0].Lanes {
		for position, p := range next {
			l.lanes = append(l.lanes, p.Lanes[i])
			lanes = append(lanes, datapath.Lane{
				QP: p.Lanes[i].QP.QP, Pair: position, PeerRings: p.PeerShared.Addr, LKey: p.Shared.Key, RKey: p.PeerShared.Key,
				AdaptiveAbove: adaptiveAbove(&l.comm.Instance.Settings.IB, p), MaxWrite: p.Lanes[i].MaxMessage,
			})
		}
	}
	var cqs []*verbs.CQ
	for _, p := range next {
		cqs = append(cqs, p.CQ.CQ)
	}
	stripes := len(next)
	if l.split {
		stripes = len(lanes)
	}
	l.data.Attach(cqs, lanes, stripes)
	l.attachLoopbacks()
}

// pairOf returns the position in the path of a lane's pair.
func (l *verbsLink) pairOf(lane int) int { return lane % len(l.path) }

func adaptiveAbove(ib *settings.IB, p *path.Pair) uint32 {
	if ib.AdaptiveRouting == 1 || ib.AdaptiveRouting < 0 && p.Address.Link == verbs.InfiniBand {
		return uint32(min(ib.AdaptiveThreshold, math.MaxUint32))
	}
	return math.MaxUint32
}

// attachLoopbacks gives the data path the queue pairs for flushes. It needs the owner word.
func (l *verbsLink) attachLoopbacks() {
	for position, p := range l.path {
		if qp := p.Loopback(); qp != nil {
			sink := p.Lanes[0].Scratch
			l.data.AttachLoopback(position, qp.QP, sink.Addr, sink.Key)
		}
	}
}
