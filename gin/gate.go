package gin

import (
	"context"
	"fmt"
	"time"

	"keel/gin/internal/engine"
	"keel/internal/datapath"
	"keel/internal/errs"
	"keel/internal/stat"
	"keel/internal/task"
	"keel/internal/undo"
	"keel/internal/wire"
)

const (
	maxIndices = 1024
	// flushPatience is far more than a read through a NIC's loopback takes.
	flushPatience = 500 * time.Millisecond
)

// Gate is a context without the conveniences of Go, as NCCL drives it. It is for
// Keel's own packages, and may change in any release.
type Gate struct {
	engine.Spec
	group     *Group
	transport engine.Context
	undo      undo.Stack
}

// shape is what all ranks must agree on, and a transport's offer.
type shape struct {
	indices, stride uint32
	offer           []byte
}

func (s *shape) Code(c *wire.Coder) {
	wire.Int(c, &s.indices, &s.stride)
	c.Bytes(&s.offer, maxRound)
}

// NewGate is for Keel's own packages. It is collective, and connects each of some
// indices to the ranks that are congruent to this one modulo stride.
func (g *Group) NewGate(ctx context.Context, indices, stride, trafficClass int) (_ *Gate, err error) {
	x := &Gate{group: g, Spec: engine.Spec{Instance: g.in, Device: g.device, Rank: g.rank, Ranks: g.size, Indices: indices, Ordinal: g.indices, TrafficClass: trafficClass}}
	defer x.undo.OnError(&err)
	mine := x.build(stride)
	blocks := make([][]byte, g.size)
	for peer := range blocks {
		s := shape{indices: uint32(indices), stride: uint32(stride)}
		if mine == nil && x.Lane(0, peer).Connected() {
			s.offer = wire.Encode(x.transport.Offer(peer))
		}
		blocks[peer] = verdictOf(wire.Encode(&s), mine)
	}
	if blocks, err = g.scatter(ctx, callContext, blocks); err == nil && mine == nil {
		err = tally(blocks)
	}
	// No operation may arrive before its queue pair is ready, and none may be promised
	// on a path that does not work.
	if err = errs.Join(mine, err); err == nil {
		_, err = g.agree(ctx, callContext, nil, x.connect(ctx, stride, blocks))
	}
	if err == nil {
		err = x.enrol()
	}
	if err == nil && g.in.Fabric != nil {
		_, err = g.agree(ctx, callContext, nil, x.transport.Prove(ctx))
	}
	if err != nil {
		return nil, fmt.Errorf("creating a context: %w", err)
	}
	g.indices += indices
	x.undo.Do(g.in.Monitor.Track(x.flows))
	return x, nil
}

func (x *Gate) build(stride int) (err error) {
	g := x.group
	if x.Indices < 1 || x.Indices > maxIndices || stride < 1 {
		return errs.Argument.Errorf("%d context indices with a rank stride of %d; there may be 1 to %d, and the stride is at least 1", x.Indices, stride, maxIndices)
	}
	if err := g.Err(); err != nil {
		return err
	}
	config := datapath.ContextConfig{Team: g.team, Indices: x.Indices, Rank: g.rank, Ranks: g.size, Software: x.Fabric == nil}
	if x.Data, err = datapath.NewContext(x.Ledger, x.Log, config); err != nil {
		return err
	}
	x.undo.Do(x.Data.Free)
	for index := range x.Indices {
		for peer := g.rank % stride; peer < g.size; peer += stride {
			x.Lane(index, peer).Connect()
		}
	}
	x.Data.Anchor().Name = func() string { return "one-sided traffic of " + g.String() }
	if x.transport, err = g.domain.NewContext(&x.Spec); err != nil {
		return err
	}
	x.undo.Push(x.transport.Close)
	return nil
}

func (x *Gate) connect(ctx context.Context, stride int, blocks [][]byte) error {
	for peer, block := range blocks {
		var s shape
		err := wire.Decode(block, &s)
		switch {
		case err != nil:
			err = errs.Remote.Errorf("its offer is damaged: %w", err)
		case int(s.indices) != x.Indices || int(s.stride) != stride:
			err = errs.Usage.Errorf("it asks for %d indices with a stride of %d, and rank %d for %d with %d", s.indices, s.stride, x.Rank, x.Indices, stride)
		case x.Lane(0, peer).Connected():
			err = x.transport.Connect(ctx, peer, s.offer)
		}
		if err != nil {
			return fmt.Errorf("connecting to rank %d: %w", peer, err)
		}
	}
	return nil
}

// enrol has the group pass failures and closed windows on.
func (x *Gate) enrol() error {
	g := x.group
	g.mu.Lock()
	defer g.mu.Unlock()
	if g.closed {
		return errClosed
	}
	g.gates[x] = struct{}{}
	x.undo.Do(func() {
		g.mu.Lock()
		defer g.mu.Unlock()
		delete(g.gates, x)
	})
	return g.Err()
}

// What follows looks over all lanes by their counters, which needs no lock: a post never waits for such a walk.

// abandon fails the lanes to a rank, after finishing what it had satisfied.
func (x *Gate) abandon(rank int, err error) {
	x.Locked(x.Data.Poll)
	for index := range x.Indices {
		x.transport.Halt(x.Position(index, rank), err, false)
	}
	x.transport.Shun(rank)
}

// busyLanes yields the position of each lane that has unfinished operations.
func (x *Gate) busyLanes(yield func(lane int) bool) {
	if x.Data.Taken() == x.Data.Returned() {
		return
	}
	x.Locked(x.Data.Poll)
	for lane := range x.Data.Lanes {
		if x.Data.Lanes[lane].Busy() && !yield(lane) {
			return
		}
	}
}

// forget makes sure that no operation uses a window any more. spare is another in GPU memory, or nil.
func (x *Gate) forget(w, spare *datapath.Window) {
	x.Locked(func() { x.Data.Redirect(w, spare) })
	for lane := range x.busyLanes {
		if lane >= x.FlushLane(0) {
			x.awaitFlushes(lane, w)
		}
		if x.uses(lane, w) {
			x.transport.Halt(lane, engine.ErrDeregistered, true)
		}
	}
}

// awaitFlushes waits for the flushes of a lane that are reading a window. They need no peer.
func (x *Gate) awaitFlushes(lane int, w *datapath.Window) {
	ctx, cancel := task.Timeout(context.Background(), flushPatience, nil)
	defer cancel()
	_ = task.Poll(ctx, func() (bool, error) { // the caller looks again
		x.Locked(x.Data.Poll)
		return !x.uses(lane, w), nil
	})
}

func (x *Gate) uses(lane int, w *datapath.Window) bool {
	x.Data.Lock()
	defer x.Data.Unlock()
	return x.Data.Uses(lane, w)
}

// Close releases the context and its requests, and waits for no peer.
func (x *Gate) Close() error { return x.undo.Run() }

// flows reports the peers that have had traffic.
func (x *Gate) flows() (flows []stat.Flow) {
	for peer := range x.Ranks {
		f := stat.Flow{Kind: "one-sided", Rank: peer, State: "ok"}
		for index := range x.Indices {
			lane := x.Lane(index, peer)
			tally := lane.Tally()
			f.Bytes += tally.Bytes
			f.Requests += tally.Posted
			f.Finished += tally.Finished
			if lane.Failed() {
				f.State = "failed"
				f.Error = x.Data.Cause(x.Position(index, peer)).Error()
			}
		}
		if f.Requests > 0 || f.Error != "" {
			f.Pending = f.Requests - f.Finished
			f.Peer = fmt.Sprintf("rank %d", peer)
			f.NIC, f.PeerNIC = x.transport.Route(peer)
			flows = append(flows, f)
		}
	}
	return flows
}
