// Package stat shows a running instance from outside, and warns of stuck requests.
//
// The data path keeps counts and reads no clock. Ages come from sampling them.
package stat

import "fmt"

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
}

// Flow is one end of a connection, or one context's traffic to one peer.
type Flow struct {
	// ID and Rank together name the flow within its instance.
	ID uint64 `json:"id"`
	// Kind is "send", "receive" or "one-sided".
	Kind string `json:"kind"`
	// Peer is its host and process. Rank is its number in a group, or -1.
	Peer    string `json:"peer"`
	Rank    int    `json:"rank"`
	NIC     string `json:"nic"`
	PeerNIC string `json:"peer_nic"`
	// State is "connecting", "ok", "rerouted", "recovering", "suspect", "closed" or "failed".
	State      string `json:"state"`
	Error      string `json:"error,omitempty"`
	Bytes      uint64 `json:"bytes"`
	Requests   uint64 `json:"requests"`
	Pending    uint64 `json:"pending"`
	Recoveries uint64 `json:"recoveries"`
	// OldestSeconds is how long the oldest request has been pending, at least.
	OldestSeconds float64 `json:"oldest_seconds"`
	// Finished changes whenever the oldest request does.
	Finished uint64 `json:"-"`
}

// Name tells the flow from the others of its instance.
func (f *Flow) Name() string {
	if f.Rank < 0 {
		return fmt.Sprint(f.ID)
	}
	return fmt.Sprint(f.ID, "/", f.Rank)
}
