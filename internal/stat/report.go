// Package stat shows a running instance from outside, and warns of stuck requests.
//
// The data path keeps counts and reads no clock. Ages, and the time spent waiting, come from sampling them.
package stat

import (
	"fmt"

	"keel/internal/identity"
	"keel/internal/journal"
)

// Report is an instance at one moment.
type Report struct {
	Release   string           `json:"release"`
	Host      string           `json:"host"`
	PID       int              `json:"pid"`
	Transport string           `json:"transport"`
	Ledger    map[string]int64 `json:"ledger"`
	// Errors and Recoveries count since the start, closed connections included.
	Errors     uint64 `json:"errors"`
	Recoveries uint64 `json:"recoveries"`
	Flows      []Flow `json:"flows"`

	// Self is zero in the reports of the first release, as is all that follows.
	Self identity.Process `json:"self"`
	// Incarnation is the same for the instances of one process, and differs from every other's.
	Incarnation string `json:"incarnation"`
	Times
	Waits []Wait `json:"waits"`
}

// Times add up what the samples have found since the start.
type Times struct {
	Samples        uint64  `json:"samples"`
	SampledSeconds float64 `json:"sampled_seconds"`
	// WaitSeconds is the part in which any request was pending, or any data on its way.
	WaitSeconds float64 `json:"wait_seconds"`
}

// Wait is the time in which requests were pending with one peer. It lasts as long as a flow to that peer.
type Wait struct {
	// Peer is as in [Flow].
	Peer    string           `json:"peer"`
	Process identity.Process `json:"peer_process,omitzero"`
	Seconds float64          `json:"seconds"`
}

// The kinds of flow.
const (
	Send    = "send"
	Receive = "receive"
	// OneSided is a context's operations on one peer, and Target that peer's on this process.
	OneSided = "one-sided"
	Target   = "target"
	// Signal is a context's waits for a signal, which any rank may send.
	Signal = "signal"
)

// Flow is one end of a connection, or one context's traffic with one peer.
type Flow struct {
	// ID, Rank and Kind together name the flow within its instance.
	ID   uint64 `json:"id"`
	Kind string `json:"kind"`
	// Peer is its host and process. Rank is its number in a group, or -1.
	Peer    string           `json:"peer"`
	Rank    int              `json:"rank"`
	Process identity.Process `json:"peer_process,omitzero"`
	// Device is the one that the flow was opened on, and NIC what carries it now.
	Device  string `json:"device"`
	NIC     string `json:"nic"`
	PeerNIC string `json:"peer_nic"`
	Avoided
	// State is "connecting", "ok", "rerouted", "recovering", "suspect", "closed" or "failed".
	State      string        `json:"state"`
	Error      string        `json:"error,omitempty"`
	Cause      journal.Cause `json:"cause,omitempty"`
	Bytes      uint64        `json:"bytes"`
	Requests   uint64        `json:"requests"`
	Pending    uint64        `json:"pending"`
	Recoveries uint64        `json:"recoveries"`
	// Culprit is set where this process has only passed on another's failure.
	Culprit identity.Process `json:"culprit,omitzero"`
	// OldestSeconds is how long the oldest request has been pending, at least.
	OldestSeconds float64 `json:"oldest_seconds"`
	// TransitSeconds is the time in which data that the peer had room for was on its way. Of the flows
	// that share a route only one counts each moment, so their sum is the time in which that route was busy.
	TransitSeconds float64 `json:"transit_seconds"`

	// Finished changes whenever the oldest request does.
	Finished uint64 `json:"-"`
	// InTransit, if set, asks the transport whether data is on its way, which may take a system call.
	// Otherwise that is so while a send or a one-sided operation is pending.
	InTransit func() bool `json:"-"`
}

// Name tells the flow from the others of its instance.
func (f *Flow) Name() string {
	switch {
	case f.Kind == Target:
		return fmt.Sprint(f.ID, "/from", f.Rank)
	case f.Rank < 0:
		return fmt.Sprint(f.ID)
	}
	return fmt.Sprint(f.ID, "/", f.Rank)
}

// waiting reports whether the flow has a request that can still finish.
func (f *Flow) waiting() bool { return f.Pending > 0 && f.Error == "" }

// party is a peer as flows name it.
type party struct {
	name string
	id   identity.ID
}

func (f *Flow) party() party { return party{f.Peer, f.Process.ID} }

// route is what flows have in common whose data takes the same way.
type route struct {
	party
	kind, nic, peerNIC string
}

func (f *Flow) route() route { return route{f.party(), f.Kind, f.NIC, f.PeerNIC} }

// Avoided names the NICs that a connection has found wanting. Several are joined by "+".
type Avoided struct {
	// These are the NICs that it has left in its last move for a fault. They stay after its return.
	LeftNIC     string `json:"left_nic,omitempty"`
	LeftPeerNIC string `json:"left_peer_nic,omitempty"`
	// These are the members of a fused device that get a smaller share, because they are slow.
	SlowNIC     string `json:"slow_nic,omitempty"`
	SlowPeerNIC string `json:"slow_peer_nic,omitempty"`
}
