package watch

import (
	"fmt"
	"math"
	"slices"
	"time"

	"keel/internal/stat"
)

const (
	// longWait is the age from which a request is worth pointing at.
	longWait = time.Second
	// leastLead is the share of the time in which a slow rank must keep another waiting, and leastSamples what shares must rest on.
	leastLead    = 0.3
	leastSamples = 10
	// falseAlarms is about how many views of a balanced job there are for one in which sampling makes a rank look slow.
	falseAlarms = 1000
)

// wait is one process's for another's program. A one-sided operation needs none, and so is no wait.
type wait struct {
	*link
	// on is the link's peer, or for a signal the one process that can be holding it up.
	on *process
}

// waits yields those of a process for others that are shown.
func (p *process) waits(yield func(wait) bool) {
	for _, l := range p.Links {
		var on []*process
		if l.twoSided() && l.to != nil {
			on = []*process{l.to}
		} else if l.Kind == stat.Signal {
			on = soleSuspect(p.signallers(), l.Waited)
		}
		for _, other := range on {
			if other != p && !yield(wait{l, other}) {
				return
			}
		}
	}
}

// signallers returns the processes that have put to this one, or if there are none all its peers.
func (p *process) signallers() []*process {
	var origins, peers []*process
	for _, l := range p.Links {
		if l.to != nil && l.Kind == stat.Target {
			origins = append(origins, l.to)
		} else if l.to != nil {
			peers = append(peers, l.to)
		}
	}
	if origins == nil {
		return peers
	}
	return origins
}

// soleSuspect leaves out those who are waiting too. If several are left, nothing shows whose signal is missing.
func soleSuspect(signallers []*process, waited float64) []*process {
	if len(signallers) > 1 {
		signallers = slices.DeleteFunc(signallers, func(p *process) bool { return p.known() && p.Waiting > waited-leastLead })
	}
	// A peer may have several links.
	if slices.ContainsFunc(signallers, func(p *process) bool { return p != signallers[0] }) {
		return nil
	}
	return signallers
}

// demand is the worst that others have to say of waiting for a process.
type demand struct {
	longest time.Duration
	share   float64
	samples uint64
}

func (v *view) demands() map[*process]demand {
	all := map[*process]demand{}
	for _, p := range v.Processes {
		for w := range p.waits {
			d := all[w.on]
			d.longest = max(d.longest, w.age())
			if w.Waited > d.share {
				d.share, d.samples = w.Waited, p.Samples
			}
			all[w.on] = d
		}
	}
	return all
}

// idle reports whether others have long been waiting for a process that has asked nothing of the network.
func (p *process) idle(d demand) bool {
	sending := slices.ContainsFunc(p.Links, func(l *link) bool { return l.InTransit > 0.5 })
	return p.known() && d.longest >= longWait && p.Pending == 0 && !sending
}

const isIdle = " is waited for, and has asked nothing of the network; see what its program is doing"

// slow reports whether another spends much more time waiting for a process than that does waiting for anything.
// The difference is time in which its own program holds the other up. Those who merely pass a wait on have none.
func (p *process) slow(d demand, processes int) bool {
	samples := float64(min(p.Samples, d.samples))
	if !p.known() || samples < leastSamples {
		return false
	}
	variance := func(share float64) float64 { return max(share*(1-share), 1/samples) / samples }
	deviations := math.Sqrt(2 * math.Log(float64(processes)*falseAlarms))
	return d.share-p.Waiting >= max(leastLead, deviations*math.Sqrt(variance(d.share)+variance(p.Waiting)))
}

func (p *process) isSlow(d demand) string {
	return fmt.Sprintf(" is waited for %s of the time, and itself waits %s; see its program, its GPU and its host's load", percent(d.share), percent(p.Waiting))
}

func percent(share float64) string { return fmt.Sprintf("%.0f%%", 100*share) }

// longestWait returns the link with the oldest request, or nil if none is old.
func (p *process) longestWait() (longest *link) {
	for _, l := range p.Links {
		if l.age() >= longWait && (longest == nil || l.OldestSeconds > longest.OldestSeconds) {
			longest = l
		}
	}
	return longest
}

// mostWaited returns a link to the peer for which it has spent the most time waiting, or nil.
func (p *process) mostWaited() (most *link) {
	for _, l := range p.Links {
		if l.Waited > 0 && (most == nil || l.Waited > most.Waited) {
			most = l
		}
	}
	return most
}
