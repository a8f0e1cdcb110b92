package engine

import (
	"context"
	"fmt"
	"sync"

	"keel/internal/datapath"
	"keel/internal/errs"
	"keel/internal/stat"
	"keel/internal/undo"
	"keel/internal/wire"
)

const (
	maxIndices = 1024
	// maxOffer is far more than a transport needs for that many.
	maxOffer = 1 << 24
)

// Lanes are one context's ways to the other ranks. Their creator closes them, or else the engine does.
type Lanes struct {
	Spec
	engine    *Engine
	transport Context
	queue     *Queue // nil where NCCL is the caller

	// mu is held for reading by those who are not the context's caller, which keeps the lanes open.
	mu     sync.RWMutex
	closed bool
	undo   undo.Stack

	// stalls belongs to the caller of [Engine.CheckStalls].
	stalls stalls
}

// offer is what one rank tells another of a new context.
type offer struct {
	indices, stride uint32
	transport       []byte
}

func (o *offer) Code(c *wire.Coder) {
	wire.Int(c, &o.indices, &o.stride)
	c.Bytes(&o.transport, maxOffer)
}

// NewLanes connects a context, and is collective. Each of its indices has a lane to every rank that is
// congruent to this one modulo stride. The traffic class applies on RDMA where the settings name none.
func (e *Engine) NewLanes(ctx context.Context, indices, stride, trafficClass int) (*Lanes, error) {
	return e.newLanes(ctx, indices, stride, trafficClass, nil)
}

// newLanes makes the lanes of a queue, unless that is nil.
func (e *Engine) newLanes(ctx context.Context, indices, stride, trafficClass int, q *Queue) (*Lanes, error) {
	if err := e.enter(); err != nil {
		return nil, err
	}
	defer e.constructors.Done()
	ctx, cancel := context.WithCancelCause(ctx)
	defer cancel(nil)
	defer context.AfterFunc(e.open, func() { cancel(ErrClosed) })()

	e.mu.Lock()
	spec := Spec{Instance: e.Instance, Device: e.Device, Rank: e.Rank, Ranks: e.Size, Indices: indices, Ordinal: e.indices, TrafficClass: trafficClass}
	e.mu.Unlock()
	l := &Lanes{Spec: spec, engine: e, queue: q}
	if err := l.setUp(ctx, stride); err != nil {
		return nil, errs.Join(fmt.Errorf("creating a context: %w", err), l.Close())
	}
	l.undo.Do(l.Monitor.Track(l.flows))
	e.mu.Lock()
	defer e.mu.Unlock()
	e.indices += indices
	if q != nil {
		q.lanes = l
		e.addQueue(q)
	}
	return l, nil
}

// setUp makes the same collective calls on every rank, whichever fails.
func (l *Lanes) setUp(ctx context.Context, stride int) error {
	together := l.engine.ForContexts
	mine := l.build(stride)
	offers := make([][]byte, l.Ranks)
	for peer := range offers {
		o := offer{indices: uint32(l.Indices), stride: uint32(stride)}
		if mine == nil && l.Lane(0, peer).Connected() {
			o.transport = wire.Encode(l.transport.Offer(peer))
		}
		offers[peer] = wire.Encode(&o)
	}
	offers, err := together.Scatter(ctx, offers, mine)
	if err != nil {
		return err
	}
	// No operation may arrive before its queue pair is ready, and none may be promised
	// on a path that does not work.
	if _, err := together.Gather(ctx, nil, l.connect(ctx, stride, offers)); err != nil {
		return err
	}
	if err := l.enrol(); err != nil || l.Fabric == nil {
		return err
	}
	_, err = together.Gather(ctx, nil, l.transport.Prove(ctx))
	return err
}

// build makes this rank's end of the lanes.
func (l *Lanes) build(stride int) (err error) {
	e := l.engine
	if l.Indices < 1 || l.Indices > maxIndices || stride < 1 {
		return errs.Argument.Errorf("%d context indices with a rank stride of %d; there may be 1 to %d, and the stride is at least 1", l.Indices, stride, maxIndices)
	}
	if err := e.Group.Err(); err != nil {
		return err
	}
	config := datapath.ContextConfig{Team: e.team, Indices: l.Indices, Rank: l.Rank, Ranks: l.Ranks, Software: l.Fabric == nil}
	if l.Data, err = datapath.NewContext(l.Ledger, l.Log, config); err != nil {
		return err
	}
	l.undo.Do(l.Data.Free)
	for index := range l.Indices {
		for peer := l.Rank % stride; peer < l.Ranks; peer += stride {
			l.Lane(index, peer).Connect()
		}
	}
	l.Data.Anchor().Name = func() string { return "one-sided traffic of " + e.Group.String() }
	l.Data.Anchor().Record = l.recordError
	if l.transport, err = e.Domain.NewContext(&l.Spec); err != nil {
		return err
	}
	l.undo.Push(l.transport.Close)
	return nil
}

func (l *Lanes) connect(ctx context.Context, stride int, offers [][]byte) error {
	for peer, encoded := range offers {
		var theirs offer
		err := wire.Decode(encoded, &theirs)
		switch {
		case err != nil:
			err = errs.Remote.Errorf("its offer is damaged: %w", err)
		case int(theirs.indices) != l.Indices || int(theirs.stride) != stride:
			err = errs.Usage.Errorf("it asks for %d indices with a stride of %d, and rank %d for %d with %d", theirs.indices, theirs.stride, l.Rank, l.Indices, stride)
		case l.Lane(0, peer).Connected():
			err = l.transport.Connect(ctx, peer, theirs.transport)
		}
		if err != nil {
			return fmt.Errorf("connecting to rank %d: %w", peer, err)
		}
	}
	return nil
}

// enrol has the engine pass failed ranks and closed windows on. It returns a failure that came before.
func (l *Lanes) enrol() error {
	e := l.engine
	e.mu.Lock()
	e.lanes[l] = struct{}{}
	e.mu.Unlock()
	return e.Group.Err()
}

// Close releases the lanes and their requests, and waits for no peer.
func (l *Lanes) Close() error {
	if l.queue != nil {
		l.queue.stop()
	}
	l.mu.Lock()
	defer l.mu.Unlock()
	l.closed = true
	err := l.undo.Run()
	// Until now, whoever closes a window had to find these lanes and wait for them.
	e := l.engine
	e.mu.Lock()
	defer e.mu.Unlock()
	delete(e.lanes, l)
	return err
}

// flows reports the peers that have had traffic. It reads counters, so a post never waits for it.
func (l *Lanes) flows() (flows []stat.Flow) {
	for peer := range l.Ranks {
		f := stat.Flow{Kind: "one-sided", Rank: peer, Device: l.Device.Name, State: "ok"}
		for index := range l.Indices {
			lane := l.Lane(index, peer)
			tally := lane.Tally()
			f.Bytes += tally.Bytes
			f.Requests += tally.Posted
			f.Finished += tally.Finished
			if lane.Failed() {
				f.State = "failed"
				err := l.Data.Cause(l.Position(index, peer))
				f.Error, f.Cause = err.Error(), causeOf(err)
			}
		}
		if f.Requests > 0 || f.Error != "" {
			f.Pending = f.Requests - f.Finished
			f.Peer = fmt.Sprintf("rank %d", peer)
			f.Process = l.engine.Group.Process(peer)
			f.NIC, f.PeerNIC = l.transport.Route(peer)
			if r, ok := l.transport.(Recovering); ok && f.Error == "" {
				f.State, f.Recoveries = r.Recovery(peer)
			}
			flows = append(flows, f)
		}
	}
	return l.appendSignalFlow(l.appendTargetFlows(flows))
}
