package presence

// A signal has no named sender, so a wait for one is hopeless only if no rank that remains
// can send it. They find that out together. They stand in a ring, and the last sends a
// probe round it, which only a stalled rank passes on, adding its count of activity. If
// a second lap comes back with the same sum, all were stalled at once between the two.

import "keel/internal/wire"

type lap uint8

const (
	noLap lap = iota
	firstLap
	secondLap
)

// tally is what a lap has met.
type tally struct{ ranks, activity uint64 }

type probe struct {
	lap    lap
	origin uint32
	// before is the first lap's result.
	sum, before tally
}

func (p *probe) Code(c *wire.Coder) {
	wire.Int(c, &p.lap)
	wire.Int(c, &p.origin)
	wire.Int(c, &p.sum.ranks, &p.sum.activity, &p.before.ranks, &p.before.activity)
}

// Probe is to be called regularly while this rank waits for a signal in a group that
// is not whole. It finds out whether any rank remains, and whether all that do are stalled.
func (t *Tracker) Probe() {
	if t.watchSuccessors() < t.rank {
		t.relay(probe{origin: uint32(t.rank)})
	}
}

// successor returns the next rank in the ring that may be there, which is this one if no other is.
func (t *Tracker) successor(rank int) int {
	for {
		rank = (rank + 1) % t.size
		if t.goneAt[rank].Load() == 0 {
			return rank
		}
	}
}

// watchSuccessors returns this rank's successor. Finding that a rank has gone takes most
// of a second, so for each that has not answered yet it dials a few that come after it.
func (t *Tracker) watchSuccessors() int {
	const widening = 3
	t.mu.Lock()
	defer t.mu.Unlock()
	first, dials, room := t.successor(t.rank), 1, maxUnanswered-t.unanswered()
	for rank := first; rank != t.rank && dials > 0 && room > 0; rank = t.successor(rank) {
		switch c := t.dialled[rank]; {
		case c == nil:
			t.dial(rank, true)
			dials--
			room--
		case c.answered:
			return first
		default:
			dials += widening
		}
	}
	return first
}

// relay passes a probe on, or judges it at its origin.
func (t *Tracker) relay(p probe) {
	activity, stalled := t.member.Stalled()
	if !stalled || t.Whole() || !t.Left(t.Latest()) || t.goneAt[p.origin].Load() != 0 {
		return
	}
	if int(p.origin) == t.rank {
		if p.lap == secondLap {
			if p.sum == p.before {
				t.member.Deadlocked()
			}
			return
		}
		p = probe{lap: p.lap + 1, origin: p.origin, before: p.sum}
	}
	p.sum = tally{p.sum.ranks + 1, p.sum.activity + activity}
	t.mu.Lock()
	defer t.mu.Unlock()
	if c := t.dialled[t.successor(t.rank)]; c != nil && p.lap >= c.probe.lap {
		c.probe = p
		t.inform(c)
	}
}
