package engine

import (
	"context"

	"keel/internal/core"
	"keel/internal/datapath"
	"keel/internal/mem"
	"keel/internal/task"
	"keel/internal/wire"
)

// Domain is a transport's part of a group.
type Domain interface {
	// Expose readies a region for operations, and puts its keys in w and in own. Once withdraw
	// has returned and the region is closed, no peer reaches the memory.
	Expose(r *mem.Region, w *datapath.Window, own *datapath.Remote) (withdraw func(), err error)
	// NewTransport builds the local side of the lanes that have a peer.
	NewTransport(s *Spec) (Transport, error)
}

// Prover is a [Transport] whose lanes take several rounds of Offer and Connect.
type Prover interface {
	// Prove ends each round. It reports whether all lanes work at this end.
	Prove(ctx context.Context) (settled bool, err error)
	// Start hands the lanes to the data path, once all ranks have been settled after the same round.
	Start()
}

// Transport carries one context's lanes, on verbs or on TCP. Its constructor sets the anchor's Handler or OnFault.
type Transport interface {
	// Offer returns what a peer needs in order to connect.
	Offer(peer int) wire.Message
	// Connect takes a peer's offer.
	Connect(ctx context.Context, peer int, offer []byte) error
	// Route names both ends of the way to a peer.
	Route(peer int) (nic, peerNIC string)
	// Halt stops the lane at a position, and fails it with err. A harmless error is one that the
	// caller has brought on itself. Halt may block, and so must not be given the owner word.
	Halt(lane int, err error, harmless bool)
	// Shun keeps a peer, whose lanes are halted, from this rank's memory.
	Shun(peer int)
	// Close waits for no peer.
	Close() error
}

// Recovering is a [Transport] whose lanes outlive their paths.
type Recovering interface {
	// Recovery returns the state of the way to a peer in the words of keel stat, and how often it has been replaced.
	Recovery(peer int) (state string, recoveries uint64)
}

// Server is a [Transport] in which this rank's CPU applies its peers' operations. Goroutines do
// that by themselves. But waking one costs more than a small message, so a call that waits does it too.
// Any goroutine may call these, until the context is closed.
type Server interface {
	// Serve applies what has arrived and reports whether bytes have moved. It never waits.
	// From then on the goroutines may stand by.
	Serve() (moved bool)
	// Leave has the goroutines take over again.
	Leave()
}

// Spec describes a context.
type Spec struct {
	Instance             *core.Instance
	Device               *core.Device
	Data                 *datapath.Context
	Rank, Ranks, Indices int
	// Ordinal counts the indices of the group's earlier contexts.
	Ordinal      int
	TrafficClass int
	// GroupErr returns why the group has failed, or nil.
	GroupErr func() error
	// Wake is for a transport to raise when one of its goroutines has applied or finished an operation.
	Wake task.Signal
	// Lost fails the group for an eager put that has finished and may not have arrived. It does not wait.
	Lost func(peer int, err error)
}

// Position returns that of the lane of an index to a peer.
func (s *Spec) Position(index, peer int) int { return index*s.Ranks + peer }

// FlushLane returns the position of the lane for a member NIC's flushes. Those follow all others.
func (s *Spec) FlushLane(member int) int { return s.Indices*s.Ranks + member }

// Lane returns the lane of an index to a peer.
func (s *Spec) Lane(index, peer int) *datapath.RMALane { return &s.Data.Lanes[s.Position(index, peer)] }

// Locked runs f with the owner word.
func (s *Spec) Locked(f func()) {
	s.Data.Lock()
	defer s.Data.Unlock()
	f()
}
