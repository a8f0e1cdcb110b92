package gin

import (
	"context"
	"fmt"

	"keel/gin/internal/engine"
	"keel/internal/errs"
	"keel/internal/gate"
	"keel/internal/stat"
	"keel/internal/undo"
	"keel/internal/wire"
)

const maxIndices = 1024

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
		if mine == nil && x.Lane(0, peer).Peer != 0 {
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
	if x.Gate, err = gate.NewContext(x.Ledger, x.Log, g.team, x.Indices, g.size, x.Fabric == nil); err != nil {
		return err
	}
	x.undo.Do(x.Gate.Free)
	x.Tallies = make([]engine.Tally, g.size)
	for index := range x.Indices {
		for peer := g.rank % stride; peer < g.size; peer += stride {
			x.Lane(index, peer).Peer = 1
		}
	}
	x.Gate.Anchor().Name = func() string { return "one-sided traffic of " + g.String() }
	if x.transport, err = g.domain.NewContext(&x.Spec); err != nil {
		return err
	}
	x.undo.Push(x.transport.Close)
	x.Gate.Anchor().Handler = x.transport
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
		case x.Lane(0, peer).Peer != 0:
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

// abandon fails the lanes to a rank, after finishing what it had satisfied.
func (x *Gate) abandon(rank int, err error) {
	x.Locked(func() {
		x.Gate.Poll()
		for index := range x.Indices {
			x.transport.Halt(x.Lane(index, rank), err, false)
		}
	})
	x.transport.Shun(rank)
}

// eachUnfinished calls f, with the gate locked, for each lane to a rank that has unfinished operations.
func (x *Gate) eachUnfinished(f func(rank int, l *gate.Lane)) {
	if x.Gate.Taken.Load() == x.Gate.Returned.Load() {
		return
	}
	x.Locked(func() {
		x.Gate.Poll()
		for i := range x.Indices * x.Ranks {
			if l := &x.Gate.Lanes[i]; l.Oldest != nil {
				f(i%x.Ranks, l)
			}
		}
	})
}

// forget makes sure that no operation uses a window any more.
func (x *Gate) forget(w, spare *gate.Window) {
	x.Locked(func() {
		if x.Gate.Taken.Load() != x.Gate.Returned.Load() {
			x.Gate.Poll()
			for i := range x.Gate.Lanes {
				if l := &x.Gate.Lanes[i]; x.uses(l, w) {
					x.transport.Halt(l, engine.ErrDeregistered, true)
				}
			}
		}
		x.transport.Forget(w, spare)
	})
}

// uses needs the gate's lock. What a NIC has been given needs only its local window.
func (x *Gate) uses(l *gate.Lane, w *gate.Window) bool {
	given := x.Fabric != nil
	for op := l.Oldest; op != nil; op = op.Next() {
		if given = given && op != l.Waiting; op.Uses(w) && (!given || op.Local.Window == w) {
			return true
		}
	}
	return false
}

// Close releases the context and its requests, and waits for no peer.
func (x *Gate) Close() error { return x.undo.Run() }

// flows reports the peers that have had traffic.
func (x *Gate) flows() (flows []stat.Flow) {
	const mostCounted = 4096 // the data path waits for this walk
	x.Locked(func() {
		for peer, tally := range x.Tallies {
			f := stat.Flow{Kind: "one-sided", Rank: peer, State: "ok", Bytes: tally.Bytes, Requests: tally.Ops, Finished: tally.Ops}
			for index := range x.Indices {
				l, submitted := x.Lane(index, peer), true
				for op := l.Oldest; op != nil && f.Pending < mostCounted; op = op.Next() {
					if f.Pending++; submitted && op != l.Waiting {
						f.Finished--
					} else {
						submitted = false
					}
				}
				if l.Failed() {
					f.State, f.Error = "failed", x.Gate.Cause(int(l.Index)).Error()
				}
			}
			if f.Requests > 0 || f.Pending > 0 || f.Error != "" {
				f.Peer = fmt.Sprintf("rank %d", peer)
				f.NIC, f.PeerNIC = x.transport.Route(peer)
				flows = append(flows, f)
			}
		}
	})
	return flows
}
