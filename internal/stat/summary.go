package stat

import (
	"cmp"
	"encoding/json"
	"math"
	"slices"
	"time"

	"keel/internal/gather"
	"keel/internal/identity"
	"keel/internal/journal"
)

// briefLinks is how many links a process reports in a query of the whole job. With all of
// them, the answer for a job in which every rank talks to every other would grow as its square.
const briefLinks = 24

// Summary is what an instance has done between two reports.
type Summary struct {
	Self        identity.Process `json:"self"`
	Incarnation string           `json:"incarnation"`
	Release     string           `json:"release"`
	Transport   string           `json:"transport"`
	// Withheld says that NCCL_KEEL_STAT=0 keeps the rest back.
	Withheld bool             `json:"withheld,omitempty"`
	Ledger   map[string]int64 `json:"ledger,omitempty"`
	Activity
	Links []Link `json:"links"`
}

// Activity sums up all of a process's links, also those that are left out.
type Activity struct {
	Errors     uint64 `json:"errors"`
	Recoveries uint64 `json:"recoveries"`
	Pending    uint64 `json:"pending"`
	// Waiting is the share of the time in which any request was pending, or any data on its way.
	// Samples is how many samples this and the links' shares rest on.
	Waiting      float64 `json:"waiting"`
	Samples      uint64  `json:"samples"`
	SendRate     float64 `json:"sent_bytes_per_second"`
	ReceiveRate  float64 `json:"received_bytes_per_second"`
	OmittedLinks int     `json:"omitted_links,omitempty"`
}

// Link sums up the flows that have the same route and state.
type Link struct {
	Peer              string           `json:"peer"`
	Kind              string           `json:"kind"`
	NIC               string           `json:"nic"`
	PeerNIC           string           `json:"peer_nic"`
	State             string           `json:"state"`
	Device            string           `json:"device"`
	Process           identity.Process `json:"peer_process,omitzero"`
	Flows             int              `json:"flows"`
	Bytes             uint64           `json:"bytes"`
	BytesPerSecond    float64          `json:"bytes_per_second"`
	RequestsPerSecond float64          `json:"requests_per_second"`
	Pending           uint64           `json:"pending"`
	OldestSeconds     float64          `json:"oldest_seconds"`
	Recoveries        uint64           `json:"recoveries"`
	// Waited is the share of the time in which a request was pending with this peer, on any link.
	// InTransit is that in which data was on its way over this link.
	Waited    float64          `json:"waited"`
	InTransit float64          `json:"in_transit"`
	Error     string           `json:"error,omitempty"`
	Cause     journal.Cause    `json:"cause,omitempty"`
	Culprit   identity.Process `json:"culprit,omitzero"`
	Avoided
}

// Troubled reports whether the link's state needs attention.
func (l *Link) Troubled() bool {
	return l.State != "ok" && l.State != "closed" && l.State != "connecting"
}

// Summarize returns the later report, with rates and shares for the time since the earlier one.
func Summarize(before, after *Report, elapsed time.Duration) *Summary {
	s := &Summary{Self: after.Self, Incarnation: after.Incarnation, Release: after.Release, Transport: after.Transport, Ledger: after.Ledger, Links: []Link{}}
	share := func(seconds float64) float64 {
		if sampled := after.SampledSeconds - before.SampledSeconds; sampled > 0 {
			return math.Round(min(max(seconds/sampled, 0), 1)*1000) / 1000
		}
		return 0
	}
	s.Activity = Activity{Errors: after.Errors, Recoveries: after.Recoveries, Samples: after.Samples - before.Samples, Waiting: share(after.WaitSeconds - before.WaitSeconds)}
	waited := map[party]float64{}
	for _, w := range after.Waits {
		waited[party{w.Peer, w.Process.ID}] += w.Seconds
	}
	for _, w := range before.Waits {
		waited[party{w.Peer, w.Process.ID}] -= w.Seconds
	}
	old := map[string]Flow{}
	for _, f := range before.Flows {
		old[f.Name()] = f
	}
	type key struct {
		route
		device, state string
		avoided       Avoided
	}
	positions := map[key]int{}
	for _, f := range after.Flows {
		k := key{f.route(), f.Device, f.State, f.Avoided}
		if _, known := positions[k]; !known {
			positions[k] = len(s.Links)
			s.Links = append(s.Links, Link{
				Peer: f.Peer, Kind: f.Kind, NIC: f.NIC, PeerNIC: f.PeerNIC, State: f.State, Device: f.Device, Process: f.Process, Waited: share(waited[f.party()]),
				Avoided: f.Avoided,
			})
		}
		s.Links[positions[k]].add(&f, old[f.Name()], elapsed)
	}
	for i := range s.Links {
		l := &s.Links[i]
		l.InTransit = share(l.InTransit)
		s.Pending += l.Pending
		if l.Kind == Send || l.Kind == OneSided {
			s.SendRate += l.BytesPerSecond
		} else {
			s.ReceiveRate += l.BytesPerSecond
		}
	}
	return s
}

// add leaves InTransit in seconds.
func (l *Link) add(f *Flow, was Flow, elapsed time.Duration) {
	l.Flows++
	l.Bytes += f.Bytes
	l.Pending += f.Pending
	l.Recoveries += f.Recoveries
	l.OldestSeconds = max(l.OldestSeconds, f.OldestSeconds)
	l.InTransit += f.TransitSeconds - was.TransitSeconds
	if l.Error == "" {
		l.Error, l.Cause, l.Culprit = f.Error, f.Cause, f.Culprit
	}
	if elapsed > 0 {
		l.BytesPerSecond += float64(f.Bytes-min(was.Bytes, f.Bytes)) / elapsed.Seconds()
		l.RequestsPerSecond += float64(f.Requests-min(was.Requests, f.Requests)) / elapsed.Seconds()
	}
}

// brief returns the summary as JSON, with only the links that are likeliest to matter.
func (s *Summary) brief() json.RawMessage {
	weight := func(l *Link) float64 {
		switch {
		case l.Cause == journal.Died, l.Cause == journal.Local:
			return 4
		case l.Troubled(), l.SlowNIC != "":
			return 3
		}
		return l.Waited + l.InTransit
	}
	slices.SortStableFunc(s.Links, func(a, b Link) int {
		return cmp.Or(cmp.Compare(weight(&b), weight(&a)), cmp.Compare(b.OldestSeconds, a.OldestSeconds), cmp.Compare(b.BytesPerSecond, a.BytesPerSecond))
	})
	all := len(s.Links)
	for most := briefLinks; ; most /= 2 {
		s.Links = s.Links[:min(len(s.Links), most)]
		s.OmittedLinks = all - len(s.Links)
		text, _ := json.Marshal(s) // all of its numbers are finite
		if len(text) <= gather.MaxReport || most == 0 {
			return text
		}
	}
}
