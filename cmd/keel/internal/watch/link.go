package watch

import (
	"cmp"
	"fmt"
	"maps"
	"slices"

	"keel/cmd/keel/internal/ui"
)

const (
	// A slow link moves its data slowFactor times slower than others, and is busy at least twice as long.
	slowFactor = 4
	// leastBusy is the share of the time that slow links of one process must fill, and leastEach that of any one.
	leastBusy, leastEach = 0.4, 0.15
	// leastMessage is the size below which a link's rate shows its latency and not its speed.
	leastMessage = 1 << 10
)

// fault is some links that have the same trouble, and whom they accuse.
type fault struct {
	links []*link
	// common is the one process that they all touch, or nil if they run between just two.
	common *process
}

// byCommonEnd takes the process whose links to the most others are among those given, until none is left.
func byCommonEnd(links []*link) (faults []fault) {
	touching := map[*process][]*link{}
	peers := map[*process]map[*process]bool{}
	var ends []*process
	for _, l := range links {
		for _, pair := range [][2]*process{{l.from, l.to}, {l.to, l.from}} {
			if peers[pair[0]] == nil {
				peers[pair[0]] = map[*process]bool{}
				ends = append(ends, pair[0])
			}
			peers[pair[0]][pair[1]] = true
			touching[pair[0]] = append(touching[pair[0]], l)
		}
	}
	taken := map[*link]bool{}
	for len(ends) > 0 {
		end := slices.MaxFunc(ends, func(a, b *process) int { return cmp.Compare(len(peers[a]), len(peers[b])) })
		ends = slices.DeleteFunc(ends, func(p *process) bool { return p == end })
		f := fault{links: slices.DeleteFunc(touching[end], func(l *link) bool { return taken[l] })}
		if len(f.links) == 0 {
			break
		}
		if len(peers[end]) > 1 {
			f.common = end
		}
		for _, l := range f.links {
			taken[l] = true
		}
		for other := range maps.Clone(peers[end]) {
			delete(peers[other], end)
		}
		faults = append(faults, f)
	}
	return faults
}

// subject returns the process to name first, and the words for where the fault lies. worst is one of its links.
func (f fault) subject(worst *link) (*process, string) {
	switch f.common {
	case nil:
		return worst.from, fmt.Sprintf(": its link from %s to %s on %s", worst.NIC, worst.PeerNIC, worst.to.Host)
	case worst.from:
		return f.common, ": its link " + worst.NIC
	}
	// Its own end of the link has the name by which its host knows the port.
	for _, l := range f.common.Links {
		if l.to == worst.from {
			return f.common, ": its link " + l.NIC
		}
	}
	return f.common, ": its link " + worst.PeerNIC
}

// speed is the link's rate while it has data on its way. For one that was never found busy, that is a lower bound.
func (l *link) speed() float64 { return l.BytesPerSecond / max(l.InTransit, 1/float64(l.from.Samples)) }

// withinHost reports whether both ends use the same port, so that their traffic meets no cable.
func (l *link) withinHost() bool {
	return l.from.Host == l.to.Host && slices.ContainsFunc(l.to.Links, func(back *link) bool { return back.to == l.from && back.PeerNIC == l.PeerNIC })
}

// awaited reports whether the far end waits for the link's data.
func (l *link) awaited() bool {
	return !l.twoSided() || slices.ContainsFunc(l.to.Links, func(back *link) bool { return back.to == l.from && back.Waited >= l.InTransit/2 })
}

// slowLinks compares each link with the others of its kind and job. Where all are busy alike, the job is as fast as its network.
func (v *view) slowLinks() (verdicts []verdict) {
	type class struct {
		job             *process
		kind, transport string
		withinHost      bool
	}
	part := v.parts()
	classes := map[class][]*link{}
	var all []*link
	for _, p := range v.Processes {
		for _, l := range p.Links {
			if l.outgoing() && l.to.known() && l.to != p && p.Samples >= leastSamples && (l.BytesPerSecond > 0 || l.InTransit > 0) {
				c := class{part[p], l.Kind, p.Transport, l.withinHost()}
				classes[c] = append(classes[c], l)
				all = append(all, l)
			}
		}
	}
	usual := map[*link]float64{}
	for _, links := range classes {
		// The quartiles are sound even when one of three hosts is slow, and with it most links.
		slices.SortFunc(links, func(a, b *link) int { return cmp.Compare(a.speed(), b.speed()) })
		speed := links[len(links)*3/4].speed()
		slices.SortFunc(links, func(a, b *link) int { return cmp.Compare(b.InTransit, a.InTransit) })
		busy := links[len(links)*3/4].InTransit
		for _, l := range links {
			if l.speed()*slowFactor < speed && l.InTransit >= max(2*busy, leastEach) && l.BytesPerSecond >= l.RequestsPerSecond*leastMessage && l.awaited() {
				usual[l] = speed
			}
		}
	}
	for _, f := range byCommonEnd(slices.DeleteFunc(all, func(l *link) bool { return usual[l] == 0 })) {
		var busy float64
		for _, l := range f.links {
			busy += l.InTransit
		}
		if busy < leastBusy {
			continue
		}
		worst := slices.MaxFunc(f.links, func(a, b *link) int { return cmp.Compare(a.InTransit, b.InTransit) })
		p, where := f.subject(worst)
		verdicts = append(verdicts, v.verdict("slow", p, fmt.Sprintf("%s is busy %s of the time and moves %s then, where others move %s or more",
			where, percent(worst.InTransit), ui.Rate(worst.speed()), ui.Rate(usual[worst]))))
	}
	return verdicts
}
