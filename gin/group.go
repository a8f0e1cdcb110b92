package gin

import (
	"context"
	"fmt"
	"maps"
	"math/bits"
	"slices"
	"sync"
	"sync/atomic"

	"keel/gin/internal/engine"
	"keel/gin/internal/presence"
	"keel/internal/core"
	"keel/internal/errs"
	"keel/internal/identity"
	"keel/internal/task"
	"keel/internal/undo"
	"keel/ncclnet"
)

// roundLink is one round's connections: to the rank 2^round below, and from the one as far above.
type roundLink struct {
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
	engine     *engine.Engine
	tasks      task.Group
	undo       undo.Stack
	closing    sync.Once

	// collective is held during a collective call, and guards these.
	collective sync.Mutex
	links      []roundLink
	scratch    []byte
	// finished counts the calls that have succeeded here, and calls those begun. Anyone may read calls.
	finished uint64
	calls    atomic.Uint64

	// life ends when the group fails or is closed, with that as its cause.
	life context.Context
	end  context.CancelCauseFunc
	// open ends only when it is closed.
	open  context.Context
	close context.CancelFunc

	// presence knows which ranks have left. It is set under mu.
	presence *presence.Tracker
	// processes is by rank, and nil until the ranks have been introduced.
	processes atomic.Pointer[[]identity.Process]

	// mu is taken after a context's lock, and before any owner word.
	mu       sync.Mutex
	contexts map[*Context]struct{}
	closed   bool
}

// rounds returns how many a collective call takes. In each, a rank sends to the one 2^round below it.
func rounds(size int) int { return bits.Len(uint(size - 1)) }

func below(rank, size, round int) int { return (rank - 1<<round + size) % size }

func (g *Group) below(round int) int { return below(g.rank, g.size, round) }
func (g *Group) above(round int) int { return (g.rank + 1<<round) % g.size }

// conns yields each connection that exists, with the rank at its other end.
func (g *Group) conns(yield func(int, *ncclnet.Conn) bool) {
	for round, ln := range g.links {
		if ln.to != nil && !yield(g.below(round), &ln.to.Conn) || ln.from != nil && !yield(g.above(round), &ln.from.Conn) {
			return
		}
	}
}

func (g *Group) addContext(c *Context) error {
	g.mu.Lock()
	defer g.mu.Unlock()
	if g.closed {
		return engine.ErrClosed
	}
	g.contexts[c] = struct{}{}
	return nil
}

func (g *Group) removeContext(c *Context) {
	g.mu.Lock()
	defer g.mu.Unlock()
	delete(g.contexts, c)
}

// openContexts returns those of this moment. Any of them may be closed the next.
func (g *Group) openContexts() []*Context {
	g.mu.Lock()
	defer g.mu.Unlock()
	return slices.Collect(maps.Keys(g.contexts))
}

// Internals is for Keel's own packages. It may change in any release.
func (g *Group) Internals() *engine.Engine { return g.engine }

// Rank returns this rank's number, from 0.
func (g *Group) Rank() int { return g.rank }

// Size returns the number of ranks.
func (g *Group) Size() int { return g.size }

// Transport returns "verbs" or "tcp".
func (g *Group) Transport() string { return g.in.Transport.String() }

func (g *Group) String() string {
	return fmt.Sprintf("rank %d of %d on %s", g.rank, g.size, g.in.Node.Self())
}

// Close releases the group, with its contexts and windows. Like [Context.Close] it finishes
// no operation, so ranks that need theirs finished call [Context.Fence] before it.
// Other ranks may go on without this one: only their waits that need it fail.
func (g *Group) Close() (err error) {
	if g == nil {
		return nil
	}
	// A second caller waits too, since it may be about to unmap a window's memory.
	g.closing.Do(func() { err = g.release() })
	return err
}

func (g *Group) release() (err error) {
	g.mu.Lock()
	g.closed = true
	g.end(engine.ErrClosed)
	g.close()
	g.mu.Unlock()
	for _, c := range g.openContexts() {
		err = errs.Join(err, c.Close())
	}
	if g.engine != nil {
		err = errs.Join(err, g.engine.Close())
	}
	g.collective.Lock()
	defer g.collective.Unlock()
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
