package engine

import (
	"context"
	"fmt"
	"slices"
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
	transport Transport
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
	// settled says that all of the rank's lanes work.
	settled   bool
	transport []byte
}

func (o *offer) Code(c *wire.Coder) {
	wire.Int(c, &o.indices, &o.stride)
	c.Bool(&o.settled)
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
	spec := Spec{Instance: e.Instance, Device: e.Device, Rank: e.Rank, Ranks: e.Size, Indices: indices, Ordinal: e.indices, TrafficClass: trafficClass, Wake: e.wake}
	e.mu.Unlock()
	spec.GroupErr = e.Group.Err
	spec.Lost = func(peer int, err error) {
		e.tasks.Go(func() { _ = e.Group.Fail(peer, err) })
	}
	l := &Lanes{Spec: spec, engine: e, queue: q}
	if err := l.setUp(ctx, stride); err != nil {
		return nil, errs.Join(fmt.Errorf("creating a context: %w", err), l.Close())
	}
	l.undo.Do(l.Instance.Monitor.Track(l.flows))
	l.undo.Do(l.recordClosing)
	e.mu.Lock()
	defer e.mu.Unlock()
	e.indices += indices
	if q != nil {
		q.lanes = l
		q.server, _ = l.transport.(Server)
		e.addQueue(q)
	}
	return l, nil
}

// setUp makes the same collective calls on every rank, whichever fails. No operation may
// arrive before its lane is ready, and none may be promised on a path that does not work.
func (l *Lanes) setUp(ctx context.Context, stride int) error {
	mine := l.build(stride)
	prover, proves := l.transport.(Prover)
	for settled := false; ; {
		offers, err := l.exchange(ctx, stride, settled, mine)
		if err != nil {
			return err
		}
		if !slices.ContainsFunc(offers, func(o offer) bool { return !o.settled }) {
			break
		}
		mine = l.connect(ctx, offers)
		settled = true
		if mine == nil && proves {
			settled, mine = prover.Prove(ctx)
		}
	}
	if proves {
		prover.Start()
	}
	return l.enrol()
}

// exchange is the collective call of one round. It returns the other ranks' offers, by rank.
func (l *Lanes) exchange(ctx context.Context, stride int, settled bool, mine error) ([]offer, error) {
	blocks := make([][]byte, l.Ranks)
	for peer := range blocks {
		o := offer{indices: uint32(l.Indices), stride: uint32(stride), settled: settled}
		if mine == nil && l.Lane(0, peer).Connected() {
			o.transport = wire.Encode(l.transport.Offer(peer))
		}
		blocks[peer] = wire.Encode(&o)
	}
	blocks, err := l.engine.ForContexts.Scatter(ctx, blocks, mine)
	if err != nil {
		return nil, err
	}
	offers := make([]offer, l.Ranks)
	for peer, block := range blocks {
		theirs := &offers[peer]
		if err := wire.Decode(block, theirs); err != nil {
			return nil, l.engine.Group.Fail(peer, errs.Remote.Errorf("its offer is damaged: %w", err))
		}
		// If any two ranks disagree, every rank disagrees with one of them, and so all return here.
		if int(theirs.indices) != l.Indices || int(theirs.stride) != stride {
			return nil, errs.Usage.Errorf("connecting to rank %d: it asks for %d indices with a stride of %d, and rank %d for %d with %d",
				peer, theirs.indices, theirs.stride, l.Rank, l.Indices, stride)
		}
	}
	return offers, nil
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
	config := datapath.ContextConfig{Team: e.team, Indices: l.Indices, Rank: l.Rank, Ranks: l.Ranks, Software: l.Instance.Fabric == nil}
	if l.Data, err = datapath.NewContext(l.Instance.Ledger, l.Instance.Log, config); err != nil {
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
	if l.transport, err = e.Domain.NewTransport(&l.Spec); err != nil {
		return err
	}
	l.undo.Push(l.transport.Close)
	return nil
}

func (l *Lanes) connect(ctx context.Context, offers []offer) error {
	for peer, theirs := range offers {
		if !l.Lane(0, peer).Connected() {
			continue
		}
		if err := l.transport.Connect(ctx, peer, theirs.transport); err != nil {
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
