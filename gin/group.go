package gin

import (
	"context"
	"errors"
	"fmt"
	"maps"
	"math/bits"
	"math/rand/v2"
	"runtime"
	"slices"
	"sync"
	"sync/atomic"

	"keel/gin/internal/engine"
	"keel/gin/internal/presence"
	"keel/gin/internal/rdma"
	"keel/gin/internal/tcp"
	"keel/internal/cmem"
	"keel/internal/core"
	"keel/internal/errs"
	"keel/internal/task"
	"keel/internal/undo"
	"keel/internal/wire"
	"keel/ncclnet"
	"keel/verbs"
)

// link is one round's connections: to the rank 2^round below, and from the one as far above.
type link struct {
	to                   *ncclnet.Sender
	from                 *ncclnet.Receiver
	toRegion, fromRegion *ncclnet.Region
}

// Group is a set of ranks that can reach each other's windows.
//
// Its collective calls are to be made by every rank in the same order, one at a
// time. If a rank dies or gives one up halfway, the group has failed on all ranks,
// and what is left is to close it.
type Group struct {
	rank, size int
	in         *core.Instance
	device     *core.Device
	domain     engine.Domain
	team       uint64
	tasks      task.Group
	undo       undo.Stack
	// spin waits on the data path.
	spin func(context.Context, func() (bool, error)) error

	// collective is held during a collective call, and guards these.
	collective sync.Mutex
	links      []link
	scratch    []byte
	// finished counts the calls that have succeeded here, and calls those begun. Anyone may read calls.
	finished uint64
	calls    atomic.Uint64

	// Only collective calls touch these.
	indices int          // of all contexts so far
	refused verbs.Memory // the dma-buf that the last registration failed on

	// life ends when the group fails or is closed, with that as its cause.
	life context.Context
	end  context.CancelCauseFunc
	// open ends only when it is closed.
	open  context.Context
	close context.CancelFunc

	// contexts is replaced under mu, and posted raised when one of them gets work.
	contexts atomic.Pointer[[]*Context]
	posted   task.Signal

	// presence knows which ranks have left. It is set under mu.
	presence *presence.Tracker

	// mu is taken after a context's lock, and before any owner word.
	mu      sync.Mutex
	gates   map[*Gate]struct{}
	windows map[*Window]struct{}
	closed  bool
}

var errClosed = errs.Usage.Errorf("the group has been closed")

// Connect forms a group from handles that the ranks have exchanged by their own
// means; [Join] does that part too. l is this rank's listener on net. The caller
// closes it afterwards, and net after the group.
func Connect(ctx context.Context, net *ncclnet.Net, l *ncclnet.Listener, handles []ncclnet.Handle, rank int) (_ *Group, err error) {
	if rank < 0 || rank >= len(handles) {
		err := errs.Argument.Errorf("connect was given rank %d in a group of %d", rank, len(handles))
		return nil, errs.Join(err, l.Refuse(err))
	}
	in := net.Internals()
	g := &Group{rank: rank, size: len(handles), in: in, team: rand.Uint64(), gates: map[*Gate]struct{}{}, windows: map[*Window]struct{}{}}
	g.life, g.end = context.WithCancelCause(context.Background())
	g.open, g.close = context.WithCancel(context.Background())
	g.posted = task.NewSignal()
	g.tasks = task.Group{Ledger: in.Ledger, Panicked: func(err error) { _ = g.fail(g.rank, err) }}
	g.links = make([]link, rounds(g.size))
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
	tracker, err := presence.New(g.in.Node, g.device.Interface, &g.tasks, m, g.rank, g.size)
	g.presence = tracker
	g.mu.Unlock()
	if err != nil {
		return g.fail(g.rank, err)
	}
	g.watch()
	own := tracker.Handle()
	blocks, err := g.allgather(ctx, callConnect, wire.Encode(&own))
	if err != nil {
		return err
	}
	handles := make([]presence.Handle, g.size)
	for rank, block := range blocks {
		if err := wire.Decode(block, &handles[rank]); err != nil || len(handles[rank].Addrs) == 0 {
			return g.fail(rank, errs.Remote.Errorf("its handle is damaged"))
		}
	}
	var neighbours []int
	for round := range g.links {
		neighbours = append(neighbours, g.below(round))
	}
	tracker.Start(handles, neighbours)
	g.tasks.Go(m.patrol)
	return nil
}

// rounds returns how many a collective call takes. In each, a rank sends to the one 2^round below it.
func rounds(size int) int { return bits.Len(uint(size - 1)) }

func below(rank, size, round int) int { return (rank - 1<<round + size) % size }

func (g *Group) below(round int) int { return below(g.rank, g.size, round) }
func (g *Group) above(round int) int { return (g.rank + 1<<round) % g.size }

func (g *Group) connect(ctx context.Context, net *ncclnet.Net, l *ncclnet.Listener, handles []ncclnet.Handle) (err error) {
	// Every link is dialled even after a failure, which is how the others learn of it.
	var blamed int
	for round := range g.links {
		to, failure := net.Dial(l.Device(), handles[g.below(round)], ncclnet.DialOptions{Label: uint64(g.rank)})
		if g.links[round].to = to; err == nil {
			blamed, err = g.below(round), failure
		}
	}
	if err != nil {
		return g.blame(blamed, err)
	}
	if err := g.equip(l.Device()); err != nil {
		return g.fail(g.rank, err)
	}
	ctx, cancel := g.deadline(ctx, 0)
	defer cancel()
	var awaited int
	if err = task.Poll(ctx, func() (done bool, err error) {
		awaited, done, err = g.gather(l)
		return done, err
	}); err != nil {
		return g.blame(awaited, err)
	}
	scratch := verbs.Memory{Addr: cmem.AddrOfBytes(g.scratch), Size: uint64(len(g.scratch))}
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

func (g *Group) equip(device int) (err error) {
	if g.device, err = g.in.Device(device); err != nil {
		return err
	}
	if g.domain, g.spin = new(tcp.Domain), task.Spin; g.in.Fabric != nil {
		g.domain = rdma.Domain{Instance: g.in, Device: g.device}
	} else if runtime.GOMAXPROCS(0) == 1 { // as when a launcher binds each rank to a core
		g.spin = task.Doze
	}
	for _, nic := range g.device.NICs {
		if !nic.Device.Atomics {
			return errs.Usage.Errorf("%s has no RDMA atomics, which signals need", nic.Name)
		}
	}
	if g.scratch, err = cmem.Map(g.in.Ledger, 2*pieceSize); err == nil {
		g.undo.Push(func() error { return cmem.Unmap(g.in.Ledger, g.scratch) })
	}
	return err
}

// gather takes the links that are ready. It returns a rank that is awaited or at fault.
func (g *Group) gather(l *ncclnet.Listener) (rank int, done bool, err error) {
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

// conns yields each connection that exists, with the rank at its other end.
func (g *Group) conns(yield func(int, *ncclnet.Conn) bool) {
	for round, ln := range g.links {
		if ln.to != nil && !yield(g.below(round), &ln.to.Conn) || ln.from != nil && !yield(g.above(round), &ln.from.Conn) {
			return
		}
	}
}

// eachGate keeps the gates open while f runs.
func (g *Group) eachGate(f func(*Gate)) {
	g.mu.Lock()
	defer g.mu.Unlock()
	for x := range g.gates {
		f(x)
	}
}

// Rank returns this rank's number, from 0.
func (g *Group) Rank() int { return g.rank }

// Size returns the number of ranks.
func (g *Group) Size() int { return g.size }

// Transport returns "verbs" or "tcp".
func (g *Group) Transport() string { return g.in.Transport.String() }

func (g *Group) String() string {
	return fmt.Sprintf("rank %d of %d on %s", g.rank, g.size, g.in.Node.Self())
}

// Close releases the group, with its contexts and windows. It waits for no peer, so
// ranks that are to finish their operations first call [Context.Fence] before it.
// Other ranks may go on without this one: only their waits that need it fail.
func (g *Group) Close() (err error) {
	g.mu.Lock()
	again := g.closed
	g.closed = true
	g.end(errClosed)
	g.close()
	gates, windows := slices.Collect(maps.Keys(g.gates)), slices.Collect(maps.Keys(g.windows))
	g.mu.Unlock()
	if again {
		return nil
	}
	g.collective.Lock()
	defer g.collective.Unlock()
	for _, x := range gates {
		err = errs.Join(err, x.Close())
	}
	for _, w := range windows {
		err = errs.Join(err, w.Close())
	}
	// Peers hear of it only now, after all that they are owed for their operations.
	if g.presence != nil {
		g.presence.Close(g.finished)
	}
	g.tasks.Wait()
	for _, c := range g.conns {
		err = errs.Join(err, c.Close())
	}
	return errs.Join(err, g.undo.Run())
}
