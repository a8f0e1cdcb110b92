package rdma

import (
	"slices"
	"time"

	"keel/internal/datapath"
	"keel/internal/peer"
)

// congestion is how many times longer than at line rate queued data is allowed to take.
const congestion = 4

// Witness implements [comm.Transport].
func (l *link) Witness() peer.Witness { return peer.Witness{Probe: l.probe} }

// probe implements [peer.Witness]. The peer's NIC answers an empty write for as long as
// the queue pair exists, whether or not the process runs.
func (l *link) probe(limit int) peer.Probing {
	l.Data.Lock()
	defer l.Data.Unlock()
	if l.path == nil || l.halted {
		return peer.Probing{}
	}
	l.Data.Poll()
	probes, done := l.Data.Probes(), l.Data.Done()
	p := peer.Probing{Path: peer.Working, Answered: probes.Load() < l.probesThen || done != l.doneThen, Backlog: l.backlog()}
	switch {
	case slices.ContainsFunc(l.path, (*pair).outdated):
		p.Path = peer.Down
	case l.fenced || l.halted || l.trouble != nil:
		p.Path = peer.Broken
	case probes.Load() < limit:
		// A probe that cannot be posted costs only itself.
		if l.poke(&l.lanes[0], probes) == nil {
			probes.Add(1)
		}
	}
	l.probesThen, l.doneThen = probes.Load(), done
	p.InFlight = l.probesThen
	return p
}

// backlog returns how long the unfinished sends may hold up a probe. It needs the owner word.
func (l *link) backlog() time.Duration {
	if l.Kind != datapath.Send {
		return 0
	}
	var bits int64
	for m := range l.Data.Unfinished {
		bits += 8 * int64(m.Size())
	}
	return time.Duration(congestion*bits/int64(max(l.Device.Speed, 1))) * time.Microsecond
}
