package watch

import (
	"cmp"
	"fmt"
	"slices"
	"time"

	"keel/internal/identity"
	"keel/internal/peer"
	"keel/internal/stat"
)

type view struct {
	Time      time.Time  `json:"time"`
	Processes []*process `json:"processes"`
	Verdicts  []verdict  `json:"attention"`
	// Unheard counts the processes of a job of which nothing is known, so that the findings may be incomplete.
	Unheard int `json:"unheard,omitempty"`

	// job says that it is of a whole job, and not of this host.
	job  bool
	byID map[identity.ID]*process
	// byName has nil for a name that two containers share.
	byName map[string]*process
}

// process sums up the instances in one process.
type process struct {
	PID       int    `json:"pid"`
	Rank      int    `json:"rank"`
	Host      string `json:"host"`
	Release   string `json:"release"`
	Transport string `json:"transport"`
	// Error says why it has given no report, and Withheld that NCCL_KEEL_STAT=0 has left that empty.
	Error    string `json:"error,omitempty"`
	Withheld bool   `json:"withheld,omitempty"`
	stat.Activity
	Ledger map[string]int64 `json:"ledger"`
	Links  []*link          `json:"links"`

	absence absence
	// anonymous says that its ID is not known.
	anonymous bool
	// asked is the neighbours that did not answer its query, and unreached those whose hosts did not either.
	asked, unreached []*process
}

type link struct {
	stat.Link
	// PeerRank is the launcher's, for a peer among those shown, and otherwise -1.
	PeerRank int `json:"peer_rank"`

	// from is the process that has reported the link, and to its peer, if that is among those shown.
	from, to *process
}

func newView() *view {
	return &view{Time: time.Now(), Processes: []*process{}, byID: map[identity.ID]*process{}, byName: map[string]*process{}}
}

// nameOf returns what a process's peers call it.
func nameOf(p identity.Process) string { return peer.Peer{Host: p.Host, PID: uint32(p.PID)}.String() }

func (v *view) addProcess(self identity.Process) *process {
	p := &process{PID: self.PID, Rank: self.Rank, Host: self.Host, Ledger: map[string]int64{}, Links: []*link{}}
	v.Processes = append(v.Processes, p)
	if _, taken := v.byName[nameOf(self)]; taken {
		v.byName[nameOf(self)] = nil
	} else {
		v.byName[nameOf(self)] = p
	}
	return p
}

// compare returns the later sample of this host, with rates since the earlier.
func compare(before, now []*instance) *view {
	v := newView()
	// In a container, a process's own number is not the one that is shown.
	byPID := map[[2]int]*process{}
	for _, in := range now {
		pids := [2]int{in.pid, in.socket.PID}
		p := byPID[pids]
		if p == nil {
			p = v.addProcess(identity.Process{Host: cmp.Or(in.report.Host, in.host), PID: in.socket.PID, Rank: in.rank})
			p.PID = in.pid
			byPID[pids] = p
		}
		if in.err != nil {
			p.absence, p.Error = stopped, in.err.Error()
			continue
		}
		earlier := in
		if i := slices.IndexFunc(before, func(b *instance) bool { return b.socket == in.socket && b.err == nil }); i >= 0 {
			earlier = before[i]
		}
		v.addSummary(p, stat.Summarize(&earlier.report, &in.report, in.at.Sub(earlier.at)))
	}
	v.findPeers()
	v.addTargets()
	v.Verdicts = v.judge()
	return v
}

// findPeers joins each link to the process at its other end.
func (v *view) findPeers() {
	for _, p := range v.Processes {
		for _, l := range p.Links {
			l.to = v.byID[l.Process.ID]
			// A process that is stopped, or of the first release, has given no ID.
			if named := v.byName[cmp.Or(l.processName(), l.Peer)]; l.to == nil && named != nil && (named.absence != present || l.Process.ID == "") {
				l.to = named
			}
			if l.to != nil {
				l.PeerRank = l.to.Rank
			}
		}
	}
}

// addSummary adds one of the process's instances.
func (v *view) addSummary(p *process, s *stat.Summary) {
	if s.Self.ID != "" {
		v.byID[s.Self.ID] = p
	}
	p.Release, p.Transport, p.Withheld = s.Release, s.Transport, s.Withheld
	p.Errors += s.Errors
	p.Recoveries += s.Recoveries
	p.Pending += s.Pending
	p.SendRate += s.SendRate
	p.ReceiveRate += s.ReceiveRate
	p.OmittedLinks += s.OmittedLinks
	p.Waiting = max(p.Waiting, s.Waiting)
	p.Samples = max(p.Samples, s.Samples)
	for kind, n := range s.Ledger {
		p.Ledger[kind] += n
	}
	type route struct {
		peer, kind, nic, peerNIC, state string
		avoided                         stat.Avoided
	}
	routeOf := func(l *stat.Link) route { return route{l.Peer, l.Kind, l.NIC, l.PeerNIC, l.State, l.Avoided} }
	// Only links of different instances are joined: within one, those that look alike lead to different peers.
	earlier := map[route]*link{}
	for _, l := range p.Links {
		earlier[routeOf(&l.Link)] = l
	}
	for _, l := range s.Links {
		if same := earlier[routeOf(&l)]; same != nil {
			same.add(&l)
		} else {
			p.Links = append(p.Links, &link{Link: l, PeerRank: identity.NoRank, from: p})
		}
	}
	slices.SortStableFunc(p.Links, func(a, b *link) int {
		return cmp.Or(cmp.Compare(a.Peer, b.Peer), cmp.Compare(a.NIC, b.NIC), cmp.Compare(a.Kind, b.Kind))
	})
}

func (l *link) add(other *stat.Link) {
	l.Flows += other.Flows
	l.Bytes += other.Bytes
	l.BytesPerSecond += other.BytesPerSecond
	l.RequestsPerSecond += other.RequestsPerSecond
	l.Pending += other.Pending
	l.Recoveries += other.Recoveries
	l.OldestSeconds = max(l.OldestSeconds, other.OldestSeconds)
	l.Waited = max(l.Waited, other.Waited)
	l.InTransit = max(l.InTransit, other.InTransit)
	l.Error = cmp.Or(l.Error, other.Error)
	l.Cause = cmp.Or(l.Cause, other.Cause)
	l.Culprit = cmp.Or(l.Culprit, other.Culprit)
}

// String names a process of this host.
func (p *process) String() string {
	if p.Rank < 0 {
		return fmt.Sprintf("pid %d", p.PID)
	}
	return fmt.Sprintf("rank %d (pid %d)", p.Rank, p.PID)
}

// fullName names it among those of a job.
func (p *process) fullName() string {
	return identity.Process{Host: p.Host, PID: p.PID, Rank: p.Rank}.String()
}

// known reports whether the process's counters are.
func (p *process) known() bool { return p != nil && p.absence == present && !p.Withheld }

func (l *link) processName() string {
	if l.Process.PID == 0 {
		return ""
	}
	return nameOf(l.Process)
}

// peer names the other end, in the view of this host.
func (l *link) peer() string {
	switch {
	case l.to != nil:
		return l.to.String()
	case l.twoSided() && l.Process.ID != "" && l.Process.Rank >= 0:
		return fmt.Sprintf("%s (rank %d)", l.Peer, l.Process.Rank)
	}
	return l.Peer
}

func (l *link) twoSided() bool { return l.Kind == stat.Send || l.Kind == stat.Receive }
func (l *link) outgoing() bool { return l.Kind == stat.Send || l.Kind == stat.OneSided }

func (l *link) age() time.Duration {
	return time.Duration(l.OldestSeconds * float64(time.Second)).Round(100 * time.Millisecond)
}
