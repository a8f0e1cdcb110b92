package rdma

import (
	"slices"
	"time"

	"keel/internal/gate"
	"keel/internal/peer"
)

// congestion is how many times longer than at line rate queued data is allowed to take.
const congestion = 4

// Witness implements [comm.Transport].
func (l *link) Witness() peer.Witness { return peer.Witness{Probe: l.probe} }

// probe implements [peer.Witness]. The peer's NIC answers an empty write for as long as
// the queue pair exists, whether or not the process runs.
func (l *link) probe(limit int) peer.Probing {
	l.Gate.Lock()
	defer l.Gate.Unlock()
	if l.path == nil || l.halted {
		return peer.Probing{}
	}
	l.Gate.Poll()
	probes, done := &l.counters.probes, l.Gate.Done.Load()
	p := peer.Probing{Path: peer.Working, Answered: probes.Load() < l.probesThen || done != l.doneThen, Backlog: l.backlog()}
	switch {
	case slices.ContainsFunc(l.path, (*pair).outdated):
		p.Path = peer.Down
	case l.fenced || l.halted || l.trouble != nil:
		p.Path = peer.Broken
	case int(probes.Load()) < limit:
		// A probe that cannot be posted costs only itself.
		if l.poke(&l.lanes[0], probes) == nil {
			probes.Add(1)
		}
	}
	l.probesThen, l.doneThen = probes.Load(), done
	p.InFlight = int(l.probesThen)
	return p
}

// backlog returns how long the unfinished sends may hold up a probe. It needs the gate's lock.
func (l *link) backlog() time.Duration {
	if l.Kind != gate.Send {
		return 0
	}
	var bits int64
	for m := range l.Gate.Unfinished {
		bits += 8 * int64(m.Size)
	}
	return time.Duration(congestion*bits/int64(max(l.Device.Speed, 1))) * time.Microsecond
}
