// Package engine says what a one-sided transport does for a group.
package engine

import (
	"context"

	"keel/internal/core"
	"keel/internal/gate"
	"keel/internal/wire"
	"keel/verbs"
)

// Exposure is who may reach registered memory.
type Exposure uint8

// The exposures. Strict is Shared without relaxed ordering.
const (
	Shared Exposure = iota
	Strict
	Private
)

// Domain is a transport's part of a group.
type Domain interface {
	// Expose registers m, and puts its keys in w and in own. Once release has
	// returned, no peer reaches the memory.
	Expose(m verbs.Memory, e Exposure, w *gate.Window, own *gate.Remote) (release func() error, err error)
	// NewContext builds the local side of the lanes that have a peer.
	NewContext(s *Spec) (Context, error)
}

// Context is a transport's part of a context.
type Context interface {
	gate.Handler
	// Offer returns what a peer needs in order to connect.
	Offer(peer int) wire.Message
	// Connect takes a peer's offer.
	Connect(ctx context.Context, peer int, offer []byte) error
	// Prove tries the lanes, once every rank has connected.
	Prove(ctx context.Context) error
	// Route names both ends of the way to a peer.
	Route(peer int) (nic, peerNIC string)
	// Halt stops a lane and fails it with err. It needs the gate's lock.
	Halt(lane *gate.Lane, err error, quiet bool)
	// Shun keeps a peer, whose lanes are halted, from this rank's memory.
	Shun(peer int)
	// Forget drops what it remembers of a window. spare is another in GPU memory,
	// or nil. It needs the gate's lock.
	Forget(w, spare *gate.Window)
	// Close waits for no peer.
	Close() error
}

// Tally is what a context has submitted to one peer.
type Tally struct{ Ops, Bytes uint64 }

// Spec describes a context.
type Spec struct {
	*core.Instance
	Device               *core.Device
	Gate                 *gate.Context
	Rank, Ranks, Indices int
	// Ordinal counts the indices of the group's earlier contexts.
	Ordinal      int
	TrafficClass int
	// Tallies is by peer. The gate's lock guards it.
	Tallies []Tally
}

// Lane returns the lane of an index to a peer.
func (s *Spec) Lane(index, peer int) *gate.Lane { return &s.Gate.Lanes[index*s.Ranks+peer] }

// Locked runs f with the gate locked.
func (s *Spec) Locked(f func()) {
	s.Gate.Lock()
	defer s.Gate.Unlock()
	f()
}
