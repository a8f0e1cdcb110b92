package fabric

// To connect a RoCE queue pair, the kernel resolves the peer's address with ARP. If nobody
// answers, the call takes a second and fails with ETIMEDOUT. Hundreds of connections to one dead
// address must not each spend that second of a worker, so they take turns and share the outcome.

import (
	"context"
	"errors"
	"sync"
	"time"

	"golang.org/x/sys/unix"

	"keel/internal/worker"
	"keel/verbs"
)

// unresolvedFor is how long an address that keeps timing out is remembered for it.
const unresolvedFor = time.Minute

// neighbours is the peers' addresses that one port has been connected to.
type neighbours struct {
	// turns leaves half of the workers to other ports, should this one reach nobody.
	turns worker.Pool

	mu    sync.Mutex
	byGID map[[16]byte]*neighbour
}

type neighbour struct {
	turn worker.Pool
	// The lock of the neighbours guards these.
	resolved bool
	timeouts int // in a row
	timedOut time.Time
	err      error // of the last timeout
}

func (ns *neighbours) init() {
	ns.turns = make(worker.Pool, cap(worker.Connect)/2)
	ns.byGID = map[[16]byte]*neighbour{}
}

func (ns *neighbours) at(gid verbs.GID) *neighbour {
	ns.mu.Lock()
	defer ns.mu.Unlock()
	if ns.byGID[gid.Raw] == nil {
		ns.byGID[gid.Raw] = &neighbour{turn: make(worker.Pool, 1)}
	}
	return ns.byGID[gid.Raw]
}

// resolve runs connect, unless a call for the same address times out while this one waits for its turn.
func (ns *neighbours) resolve(ctx context.Context, agent worker.Agent, gid verbs.GID, connect func() error) error {
	nb := ns.at(gid)
	asked := time.Now()
	call := func() error { return ns.record(nb, connect()) }
	if !agent.Queues() {
		return call()
	}
	return nb.turn.Try(ctx, func() error {
		if err := ns.timeoutSince(nb, asked); err != nil {
			return err
		}
		return ns.turns.Try(ctx, func() error { return worker.Connect.Try(ctx, call) })
	})
}

func (ns *neighbours) timeoutSince(nb *neighbour, since time.Time) error {
	ns.mu.Lock()
	defer ns.mu.Unlock()
	if nb.timedOut.After(since) {
		return nb.err
	}
	return nil
}

// record notes the outcome of a call, and returns it.
func (ns *neighbours) record(nb *neighbour, err error) error {
	ns.mu.Lock()
	defer ns.mu.Unlock()
	nb.resolved = err == nil
	switch {
	case err == nil:
		nb.timeouts = 0
	case errors.Is(err, unix.ETIMEDOUT):
		nb.timeouts++
		nb.timedOut = time.Now()
		nb.err = err
	}
	return err
}

// NoteUnresolved records that a peer's port has timed out on the address of this one.
func (n *NIC) NoteUnresolved(remote Address) {
	_ = n.neighbours.record(n.neighbours.at(remote.GID), unix.ETIMEDOUT) // it returns its argument
}

// Unresolvable reports whether an address has timed out more than once of late, with no success since.
// One timeout means little: ARP loses requests when a large job starts.
func (n *NIC) Unresolvable(remote Address) bool { return n.Timeouts(remote) > 1 }

// Timeouts returns how often in a row an address has timed out of late.
func (n *NIC) Timeouts(remote Address) int {
	ns := &n.neighbours
	ns.mu.Lock()
	defer ns.mu.Unlock()
	nb := ns.byGID[remote.GID.Raw]
	if nb == nil || time.Since(nb.timedOut) >= unresolvedFor {
		return 0
	}
	return nb.timeouts
}

// HasResolved reports whether the last try at an address has succeeded.
func (n *NIC) HasResolved(remote Address) bool {
	ns := &n.neighbours
	ns.mu.Lock()
	defer ns.mu.Unlock()
	nb := ns.byGID[remote.GID.Raw]
	return nb != nil && nb.resolved
}
