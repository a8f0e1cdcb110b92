package watch

import (
	"cmp"
	"fmt"
	"os"
	"slices"
	"time"

	"keel/internal/peer"
	"keel/internal/stat"
)

type view struct {
	Time      time.Time  `json:"time"`
	Processes []*process `json:"processes"`
	Verdicts  []verdict  `json:"attention"`
}

// process sums up the instances in one process.
type process struct {
	PID        int              `json:"pid"`
	Rank       int              `json:"rank"`
	Host       string           `json:"host"`
	Release    string           `json:"release"`
	Transport  string           `json:"transport"`
	Error      string           `json:"error,omitempty"`
	Errors     uint64           `json:"errors"`
	Recoveries uint64           `json:"recoveries"`
	Ledger     map[string]int64 `json:"ledger"`
	Links      []*link          `json:"links"`

	// ownPID is what it calls itself to its peers. In a container that is not PID.
	ownPID int
}

type route struct {
	Peer    string `json:"peer"`
	Kind    string `json:"kind"`
	NIC     string `json:"nic"`
	PeerNIC string `json:"peer_nic"`
	State   string `json:"state"`
}

// link sums up the flows that have the same route and state.
type link struct {
	route
	// PeerRank is the launcher's, for a peer on this host, and otherwise -1.
	PeerRank          int     `json:"peer_rank"`
	Flows             int     `json:"flows"`
	Bytes             uint64  `json:"bytes"`
	BytesPerSecond    float64 `json:"bytes_per_second"`
	RequestsPerSecond float64 `json:"requests_per_second"`
	Pending           uint64  `json:"pending"`
	OldestSeconds     float64 `json:"oldest_seconds"`
	Recoveries        uint64  `json:"recoveries"`
	Error             string  `json:"error,omitempty"`

	// local is the peer, if it is among the processes shown.
	local *process
}

// compare returns the later sample, with rates since the earlier.
func compare(before, now []*instance) *view {
	v := &view{Time: time.Now(), Processes: []*process{}}
	for _, in := range now {
		i := slices.IndexFunc(v.Processes, func(p *process) bool { return p.PID == in.pid && p.ownPID == in.socket.PID })
		if i < 0 {
			i, v.Processes = len(v.Processes), append(v.Processes, &process{PID: in.pid, ownPID: in.socket.PID, Rank: in.rank, Ledger: map[string]int64{}, Links: []*link{}})
		}
		earlier := in
		if j := slices.IndexFunc(before, func(b *instance) bool { return b.socket == in.socket && b.err == nil }); j >= 0 {
			earlier = before[j]
		}
		v.Processes[i].add(earlier, in)
	}
	v.findPeers()
	v.Verdicts = v.judge()
	return v
}

// findPeers gives ranks to the peers on this host. NCCL tells a plugin none.
func (v *view) findPeers() {
	here, _ := os.Hostname() // for a process that did not answer
	byName := map[string]*process{}
	for _, p := range v.Processes {
		name := peer.Peer{Host: cmp.Or(p.Host, here), PID: uint32(p.ownPID)}.String()
		if _, taken := byName[name]; taken {
			p = nil // two containers share the name
		}
		byName[name] = p
	}
	for _, p := range v.Processes {
		for _, l := range p.Links {
			if l.local = byName[l.Peer]; l.local != nil {
				l.PeerRank = l.local.Rank
			}
		}
	}
}

func (p *process) add(earlier, in *instance) {
	if in.err != nil {
		p.Error = in.err.Error()
		return
	}
	r := &in.report
	p.Host, p.Release, p.Transport, p.Errors, p.Recoveries = r.Host, r.Release, r.Transport, p.Errors+r.Errors, p.Recoveries+r.Recoveries
	for kind, n := range r.Ledger {
		p.Ledger[kind] += n
	}
	old := map[string]stat.Flow{}
	for _, f := range earlier.report.Flows {
		old[f.Name()] = f
	}
	links := map[route]*link{}
	for _, l := range p.Links {
		links[l.route] = l
	}
	for _, f := range r.Flows {
		key := route{f.Peer, f.Kind, f.NIC, f.PeerNIC, f.State}
		l := links[key]
		if l == nil {
			l = &link{route: key, PeerRank: -1}
			links[key], p.Links = l, append(p.Links, l)
		}
		l.Flows, l.Bytes, l.Pending, l.Recoveries = l.Flows+1, l.Bytes+f.Bytes, l.Pending+f.Pending, l.Recoveries+f.Recoveries
		l.OldestSeconds, l.Error = max(l.OldestSeconds, f.OldestSeconds), cmp.Or(l.Error, f.Error)
		if was, seconds := old[f.Name()], in.at.Sub(earlier.at).Seconds(); seconds > 0 {
			l.BytesPerSecond += float64(f.Bytes-min(was.Bytes, f.Bytes)) / seconds
			l.RequestsPerSecond += float64(f.Requests-min(was.Requests, f.Requests)) / seconds
		}
	}
	slices.SortStableFunc(p.Links, func(a, b *link) int {
		return cmp.Or(cmp.Compare(a.Peer, b.Peer), cmp.Compare(a.NIC, b.NIC), cmp.Compare(a.Kind, b.Kind))
	})
}

func (p *process) String() string {
	if p.Rank < 0 {
		return fmt.Sprintf("pid %d", p.PID)
	}
	return fmt.Sprintf("rank %d (pid %d)", p.Rank, p.PID)
}

func (l *link) peer() string {
	if l.local == nil {
		return l.Peer
	}
	return l.local.String()
}

func (l *link) age() time.Duration {
	return time.Duration(l.OldestSeconds * float64(time.Second)).Round(100 * time.Millisecond)
}
