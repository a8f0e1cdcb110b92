package rdma

// There are two kinds of probe. One asks whether the peer lives, for package peer. The other asks
// whether each lane still carries, for package path. A probe that cannot be posted costs only itself.

import (
	"slices"
	"time"

	"keel/internal/path"
	"keel/internal/peer"
)

const (
	// congestion is how many times longer than at line rate queued data is allowed to take.
	congestion = 4
	// maxLaneProbes is how many of the path's probes may be unanswered on a lane.
	maxLaneProbes = 4
)

// Witness implements [comm.Transport].
func (l *verbsLink) Witness() peer.Witness { return peer.Witness{Probe: l.probePeer} }

// probePeer implements [peer.Witness]. The peer's NIC answers an empty write for as long as
// the queue pair exists, whether or not the process runs.
func (l *verbsLink) probePeer(limit int) peer.Probing {
	l.data.Lock()
	defer l.data.Unlock()
	if l.path == nil || l.halted {
		return peer.Probing{}
	}
	l.data.Poll()
	probes, done := l.data.Probes(), l.data.Done()
	p := peer.Probing{Path: peer.Working, Answered: probes.Load() < l.probesThen || done != l.doneThen, Backlog: l.backlog()}
	switch {
	case slices.ContainsFunc(l.path, (*path.Pair).Outdated):
		p.Path = peer.Down
	case l.exhausted:
		p.Path = peer.Broken
	case !l.carries():
		p.Path = peer.Fenced
	case probes.Load() < limit:
		if l.lanes[0].Post(path.EmptyWrite, probes.ID()) == nil {
			probes.Add(1)
		}
	}
	l.probesThen = probes.Load()
	l.doneThen = done
	p.InFlight = l.probesThen
	return p
}

// carries reports whether the path takes work. It needs the owner word.
func (l *verbsLink) carries() bool { return !l.fenced && !l.halted && l.fault.Err == nil }

// backlog returns how long the unfinished sends may hold up a probe. It needs the owner word.
func (l *verbsLink) backlog() time.Duration {
	if l.receives() {
		return 0
	}
	var bits int64
	for m := range l.data.Unfinished {
		bits += 8 * int64(m.Size())
	}
	return time.Duration(congestion*bits/int64(max(l.comm.Device.Speed, 1))) * time.Microsecond
}

// Progress implements [path.Traffic]. It counts groups.
func (l *verbsLink) Progress() path.Progress {
	// In this order, no more can be done than was submitted.
	p := path.Progress{Done: l.data.Done()}
	p.Submitted = l.data.Submitted()
	// A group counts as submitted only with its last piece.
	if l.data.Pieces().Load() > 0 {
		p.Submitted++
	}
	return p
}

// Probe implements [path.Traffic].
func (l *verbsLink) Probe(kind path.Probe) {
	l.data.Lock()
	defer l.data.Unlock()
	if !l.carries() {
		return
	}
	for i, lane := range l.lanes {
		unanswered := l.data.LaneProbes(i)
		if unanswered.Load() < maxLaneProbes && lane.Post(kind, unanswered.ID()) == nil {
			unanswered.Add(1)
		}
	}
}

// Unanswered implements [path.Traffic].
func (l *verbsLink) Unanswered() (pairs path.PairSet) {
	l.data.Lock()
	defer l.data.Unlock()
	l.data.Poll()
	for i := range l.lanes {
		if l.data.LaneProbes(i).Load() > 0 {
			pairs |= 1 << l.pairOf(i)
		}
	}
	return pairs
}
