// Package engine is one rank's means of one-sided communication in a group.
//
//   - A [Window] is memory that operations can name.
//   - [Lanes] are one context's ways to the other ranks. NCCL posts on them directly, through the data path.
//   - A [Queue] posts on lanes for callers in Go, whose operations may be strided and have callbacks.
//
// The engine knows no wire and makes no collective call by itself. Its [Config] brings both.
package engine

import (
	"context"
	"fmt"
	"maps"
	"math/rand/v2"
	"slices"
	"sync"
	"sync/atomic"

	"keel/internal/core"
	"keel/internal/errs"
	"keel/internal/identity"
	"keel/internal/task"
	"keel/verbs"
)

// Group is the ranks for which an engine works. It prints as this rank.
type Group interface {
	fmt.Stringer
	// Err returns why the group has failed, or nil.
	Err() error
	// Fail ends the group, unless it has ended, and returns its first failure.
	Fail(culprit int, err error) error
	// Process names a rank's. It takes no lock.
	Process(rank int) identity.Process
}

// Collectives are the calls that set-up makes on all ranks at once. In each, a rank also says how its
// own part has gone, and a failure of any rank is an error on all. The group stays usable after that.
type Collectives interface {
	// Gather returns every rank's body, by rank.
	Gather(ctx context.Context, body []byte, mine error) ([][]byte, error)
	// Scatter gives each rank its own block and returns theirs, both by rank.
	Scatter(ctx context.Context, blocks [][]byte, mine error) ([][]byte, error)
}

// Config is what an engine needs.
type Config struct {
	Instance   *core.Instance
	Device     *core.Device
	Domain     Domain
	Rank, Size int
	Group      Group
	// These are apart so that ranks notice when one makes a window while another makes a context.
	ForWindows, ForContexts Collectives
}

// Engine owns a rank's windows and lanes. Any goroutine may close it, or any of those.
//
// Locks are taken in this order: a queue's, the group's, that of lanes, the engine's or an owner word.
type Engine struct {
	Config
	// team tells this group's windows from those of others.
	team uint64
	// wake is raised for a call that is blocked in a wait; see [Spec.Wake].
	wake   task.Signal
	waiter task.Waiter

	// open ends with Close, which then waits for the constructors and the goroutine.
	open         context.Context
	close        context.CancelCauseFunc
	constructors sync.WaitGroup
	tasks        task.Group

	// queues is replaced under mu, posted raised when one of them gets work, and leased when one gets a lease.
	queues atomic.Pointer[[]*Queue]
	posted task.Signal
	leased task.Signal

	// redirecting is held while a window in GPU memory hands the flushes over to another.
	redirecting sync.Mutex

	// mu is held only briefly.
	mu      sync.Mutex
	lanes   map[*Lanes]struct{}
	windows windowSet
	indices int          // of all contexts so far
	refused verbs.Memory // the dma-buf that the last registration failed on
}

// ErrClosed is the error of calls on a group that has been closed.
var ErrClosed = errs.Usage.Errorf("the group has been closed")

// New returns an engine without windows or lanes.
func New(c Config) (*Engine, error) {
	for _, nic := range c.Device.NICs {
		if !nic.Device.Atomics {
			return nil, errs.Usage.Errorf("%s has no RDMA atomics, which signals need", nic.Name)
		}
	}
	e := &Engine{Config: c, team: rand.Uint64(), wake: task.NewSignal(), posted: task.NewSignal(), leased: task.NewSignal(), lanes: map[*Lanes]struct{}{}}
	e.open, e.close = context.WithCancelCause(context.Background())
	e.tasks = task.Group{Ledger: c.Instance.Ledger, Panicked: func(err error) { _ = c.Group.Fail(c.Rank, err) }}
	return e, nil
}

// enter keeps the engine open for a constructor, which calls e.constructors.Done when it returns.
func (e *Engine) enter() error {
	e.mu.Lock()
	defer e.mu.Unlock()
	if e.open.Err() != nil {
		return ErrClosed
	}
	e.constructors.Add(1)
	return nil
}

// allLanes returns those of this moment. Any of them may be closed the next.
func (e *Engine) allLanes() []*Lanes {
	e.mu.Lock()
	defer e.mu.Unlock()
	return slices.Collect(maps.Keys(e.lanes))
}

// Contexts returns how many contexts are open.
func (e *Engine) Contexts() int {
	e.mu.Lock()
	defer e.mu.Unlock()
	return len(e.lanes)
}

// Abandon fails every operation on a rank with err, and keeps that rank from this one's memory.
func (e *Engine) Abandon(rank int, err error) {
	for _, l := range e.allLanes() {
		l.Abandon(rank, err)
	}
}

// Close releases all lanes and windows, and waits for no peer. The group's collective calls must be failing by now.
func (e *Engine) Close() (err error) {
	e.mu.Lock()
	e.close(ErrClosed)
	e.mu.Unlock()
	e.constructors.Wait()
	e.tasks.Wait()
	e.waiter.Close()
	for _, l := range e.allLanes() {
		err = errs.Join(err, l.Close())
	}
	e.mu.Lock()
	windows := slices.Collect(maps.Keys(e.windows.all))
	e.mu.Unlock()
	for _, w := range windows {
		err = errs.Join(err, w.Close())
	}
	return err
}
