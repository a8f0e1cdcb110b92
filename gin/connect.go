package gin

import (
	"context"
	"errors"
	"fmt"
	"slices"

	"keel/gin/internal/engine"
	"keel/gin/internal/presence"
	"keel/gin/internal/rdma"
	"keel/gin/internal/tcp"
	"keel/internal/cmem"
	"keel/internal/errs"
	"keel/internal/identity"
	"keel/internal/mem"
	"keel/internal/task"
	"keel/internal/wire"
	"keel/ncclnet"
)

// Connect forms a group from handles that the ranks have exchanged by their own
// means; [Join] does that part too. l is this rank's listener on net. The caller
// closes it afterwards, and net after the group.
func Connect(ctx context.Context, net *ncclnet.Net, l *ncclnet.Listener, handles []ncclnet.Handle, rank int) (_ *Group, err error) {
	if net == nil || l == nil {
		return nil, errs.Argument.Errorf("connect needs a network and a listener")
	}
	if rank < 0 || rank >= len(handles) {
		err := errs.Argument.Errorf("connect was given rank %d in a group of %d", rank, len(handles))
		return nil, errs.Join(err, l.Refuse(err))
	}
	in := net.Internals()
	if err := in.Hold(); err != nil {
		return nil, err
	}
	g := &Group{rank: rank, size: len(handles), in: in, contexts: map[*Context]struct{}{}}
	g.undo.Push(in.Close)
	g.life, g.end = context.WithCancelCause(context.Background())
	g.open, g.close = context.WithCancel(context.Background())
	g.tasks = task.Group{Ledger: in.Ledger, Panicked: func(err error) { _ = g.fail(g.rank, err) }}
	g.links = make([]roundLink, rounds(g.size))
	if err = g.connect(ctx, net, l, handles); err == nil {
		err = g.introduce(ctx)
	} else {
		err = fmt.Errorf("connecting %s failed: %w", g, err)
	}
	if err != nil {
		// Ranks that are yet to come hear of the culprit from the listener.
		return nil, errs.Join(err, l.Refuse(context.Cause(g.life)), g.Close())
	}
	return g, nil
}

// introduce has the ranks exchange what they need to learn of each other's departure.
// Like any collective call, it returns once all have begun it.
func (g *Group) introduce(ctx context.Context) error {
	m := &member{group: g}
	g.mu.Lock()
	tracker, err := presence.New(g.in.Node, g.engine.Device.Interface, &g.tasks, m, g.rank, g.size)
	g.presence = tracker
	g.mu.Unlock()
	if err != nil {
		return g.fail(g.rank, err)
	}
	g.watch()
	own, self := tracker.Handle(), g.in.Node.Self().Identity()
	blocks, err := g.allgather(ctx, callConnect, wire.Encode(&own, &self))
	if err != nil {
		return err
	}
	handles := make([]presence.Handle, g.size)
	processes := make([]identity.Process, g.size)
	for rank, block := range blocks {
		if err := wire.Decode(block, &handles[rank], &processes[rank]); err != nil || len(handles[rank].Addrs) == 0 {
			return g.fail(rank, errs.Remote.Errorf("its handle is damaged"))
		}
	}
	g.processes.Store(&processes)
	var neighbours []int
	for round := range g.links {
		neighbours = append(neighbours, g.below(round))
	}
	tracker.Start(handles, neighbours)
	g.tasks.Go(m.patrol)
	return nil
}

// connect makes the links, and the engine.
func (g *Group) connect(ctx context.Context, net *ncclnet.Net, l *ncclnet.Listener, handles []ncclnet.Handle) (err error) {
	// Every link is dialled even after a failure, which is how the others learn of it.
	var blamed int
	for round := range g.links {
		to, failure := net.Dial(l.Device(), handles[g.below(round)], ncclnet.DialOptions{Label: uint64(g.rank)})
		g.links[round].to = to
		if err == nil {
			blamed, err = g.below(round), failure
		}
	}
	if err != nil {
		return g.blame(blamed, err)
	}
	if err := g.startEngine(l.Device()); err != nil {
		return g.fail(g.rank, err)
	}
	patience := g.patienceFor(0)
	var awaited int
	err = task.Poll(ctx, func() (done bool, err error) {
		awaited, done, err = g.acceptLinks(l)
		if !done && err == nil {
			err = patience.check()
		}
		return done, err
	})
	if err != nil {
		return g.blame(awaited, err)
	}
	scratch := mem.Of(g.scratch)
	for round := range g.links {
		ln := &g.links[round]
		if ln.toRegion, err = ln.to.Register(scratch); err == nil {
			ln.fromRegion, err = ln.from.Register(scratch)
		}
		if err != nil {
			return g.fail(g.rank, err)
		}
	}
	return nil
}

// startEngine also maps the scratch of the collective calls, which the engine makes.
func (g *Group) startEngine(index int) error {
	device, err := g.in.Device(index)
	if err != nil {
		return err
	}
	var domain engine.Domain = new(tcp.Domain)
	if g.in.Fabric != nil {
		domain = rdma.NewDomain(g.in, device)
	}
	g.engine, err = engine.New(engine.Config{
		Instance: g.in, Device: device, Domain: domain, Rank: g.rank, Size: g.size, Group: view{g},
		ForWindows: agreement{g, callRegister}, ForContexts: agreement{g, callContext},
	})
	if err != nil {
		return err
	}
	if g.scratch, err = cmem.Map(g.in.Ledger, 2*pieceSize); err == nil {
		g.undo.Push(func() error { return cmem.Unmap(g.in.Ledger, g.scratch) })
	}
	return err
}

// acceptLinks takes the links that are ready. It returns a rank that is awaited or at fault.
func (g *Group) acceptLinks(l *ncclnet.Listener) (rank int, done bool, err error) {
	r, err := l.Accept()
	for ; r != nil; r, err = l.Accept() {
		if round := g.roundFrom(r.Label); round >= 0 && g.links[round].from == nil {
			g.links[round].from = r
			continue
		}
		err := errs.Usage.Errorf("a peer connected as rank %d, which does not fit a group of %d in which this is rank %d; check that all ranks have the same size and handles", r.Label, g.size, g.rank)
		r.Abort(err)
		return g.rank, false, errs.Join(err, r.Close())
	}
	if failed := (*ncclnet.SetupError)(nil); errors.As(err, &failed) {
		return int(failed.Label), false, err
	}
	rank, done = g.rank, true
	for round, ln := range slices.Backward(g.links) {
		switch ready, _ := ln.to.Connected(); {
		case ln.to.Err() != nil:
			return g.below(round), false, ln.to.Err()
		case ln.from == nil:
			rank, done = g.above(round), false
		case ln.from.Err() != nil:
			return g.above(round), false, ln.from.Err()
		case !ready && done:
			rank, done = g.below(round), false
		}
	}
	return rank, done, err
}

func (g *Group) roundFrom(label uint64) int {
	for round := range g.links {
		if uint64(g.above(round)) == label {
			return round
		}
	}
	return -1
}
