package report

// Hosts' clocks differ by more than the time that a failure takes to spread, so the earliest error need not
// be the first. Each process's first failure is therefore followed to the peer that it blames, and from there
// on, until it ends: at an error of a process's own, at a process without a dump, or in a circle.
// The clocks only choose among ends that have nothing to do with each other.

import (
	"cmp"
	"fmt"
	"slices"
	"time"

	"keel/internal/identity"
	"keel/internal/journal"
)

// cause is where a chain of failures begins.
type cause struct {
	// Kind is "failed", "died", "left", "unreachable", "link", "stalled", "deadlock" or "aborted".
	Kind    string           `json:"kind"`
	Process identity.Process `json:"process"`
	// Peer is the other end of a link.
	Peer identity.Process `json:"peer,omitzero"`
	// Dumped says whether the process has left a dump.
	Dumped bool      `json:"dumped"`
	Time   time.Time `json:"time"`
	Text   string    `json:"text"`
	// Evidence is the event that shows it.
	Evidence *entry `json:"evidence"`
}

// history is what one dump says about failures.
type history struct {
	first *entry
	waits []*entry
	// cause is where its chain ends, once that is known. visiting says that it lies on the chain being followed.
	cause    *cause
	visiting bool
	// interrupted says that its first failure is only the news of another's abort.
	interrupted bool
}

// leastWait is how long a process must have waited for its abort to be taken for a watchdog's.
const leastWait = 250 * time.Millisecond

// inquiry is all dumps, by their processes.
type inquiry struct {
	histories map[identity.ID]*history
	// lost has, for each process, the others that it could not reach or that could not reach it.
	lost map[identity.ID]map[identity.ID]bool
	// dead is those that some process has found dead. Others may only have found them silent.
	dead map[identity.ID]bool
}

// firstCause takes the events of each dump in their order. Failures that were outlived count only if there are no others.
func firstCause(events []*entry) *cause {
	var final []*entry
	resumed := map[identity.ID]bool{}
	for _, e := range slices.Backward(events) {
		if e.Kind == journal.Resumed {
			resumed[e.Process.ID] = true
		} else if !resumed[e.Process.ID] {
			final = append(final, e)
		}
	}
	slices.Reverse(final)
	first := firstAmong(final)
	if first == nil {
		return firstAmong(events)
	}
	first.Dumped = first.Dumped || resumed[first.Process.ID]
	return first
}

func firstAmong(events []*entry) (first *cause) {
	in := &inquiry{histories: map[identity.ID]*history{}, lost: map[identity.ID]map[identity.ID]bool{}, dead: map[identity.ID]bool{}}
	var failed []*history
	for _, e := range events {
		h := in.histories[e.Process.ID]
		if h == nil {
			h = new(history)
			in.histories[e.Process.ID] = h
		}
		switch {
		case e.Kind == journal.Waiting && e.Peer.ID != "" && e.Peer.ID != e.Process.ID:
			h.waits = append(h.waits, e)
		case e.Kind.Failure() && h.first == nil:
			h.first = e
			failed = append(failed, h)
		}
		if e.Cause == journal.Died {
			in.dead[e.Peer.ID] = true
		}
		if e.Cause == journal.Unreachable && e.Peer.ID != "" {
			in.lose(e.Process.ID, e.Peer.ID)
			in.lose(e.Peer.ID, e.Process.ID)
		}
	}
	in.markInterrupted(failed)
	for _, h := range failed {
		if h.interrupted {
			continue
		}
		if c := in.follow(h); first == nil || c.precedes(first) {
			first = c
		}
	}
	return first
}

// markInterrupted follows each abort as it spreads.
func (in *inquiry) markInterrupted(failed []*history) {
	told := map[identity.ID][]*history{}
	var queue []*history
	for _, h := range failed {
		switch e := h.first; {
		case e.Kind == journal.Abort:
			queue = append(queue, h)
		case e.Cause != journal.Local && e.Cause != journal.Unreachable:
			told[e.Peer.ID] = append(told[e.Peer.ID], h)
		}
	}
	for ; len(queue) > 0; queue = queue[1:] {
		for _, h := range told[queue[0].first.Process.ID] {
			h.interrupted = true
			queue = append(queue, h)
		}
	}
}

// precedes puts an abort last, since that is how a job answers any other cause.
func (c *cause) precedes(other *cause) bool {
	weak := func(c *cause) int { return slices.Index([]string{"deadlock", "aborted"}, c.Kind) }
	return cmp.Or(cmp.Compare(weak(c), weak(other)), c.Time.Compare(other.Time)) < 0
}

func (in *inquiry) lose(p, other identity.ID) {
	if in.lost[p] == nil {
		in.lost[p] = map[identity.ID]bool{}
	}
	in.lost[p][other] = true
}

// follow returns the end of a process's chain.
func (in *inquiry) follow(h *history) *cause {
	if h.cause == nil {
		h.visiting = true
		h.cause = in.explain(h)
		h.visiting = false
	}
	return h.cause
}

// failure returns the history of a process whose dump has one, or nil.
func (in *inquiry) failure(p identity.Process) *history {
	if h := in.histories[p.ID]; h != nil && h.first != nil {
		return h
	}
	return nil
}

const hasDied = "died; see its output, and its host's dmesg for the OOM killer"

func (in *inquiry) explain(h *history) *cause {
	e := h.first
	if e.Kind == journal.Abort {
		return in.explainAbort(h)
	}
	if h.interrupted {
		// Those who aborted were waiting for this process, which may itself have been waiting for a third.
		return in.explainWaits(h)
	}
	if e.Cause == journal.Local || e.Peer.ID == "" || e.Peer.ID == e.Process.ID {
		return in.blame("failed", e.Process, e, "failed by itself: "+e.Text)
	}
	peer := in.failure(e.Peer)
	if peer == nil && in.dead[e.Peer.ID] && e.Cause != journal.Reported {
		return in.blame("died", e.Peer, e, hasDied)
	}
	if e.Cause == journal.Unreachable && (peer == nil || peer.visiting || peer.first.Cause == journal.Unreachable) {
		return in.explainSilence(e)
	}
	if peer != nil && !peer.visiting {
		return in.follow(peer)
	}
	switch e.Cause {
	case journal.Died:
		return in.blame("died", e.Peer, e, hasDied)
	case journal.Left:
		return in.blame("left", e.Peer, e, "closed its connections or exited while others needed it; see its output")
	}
	return in.blame("failed", e.Peer, e, "failed: "+e.Text)
}

// explainSilence blames the end that has lost more peers.
func (in *inquiry) explainSilence(e *entry) *cause {
	const cut = "; its link was cut, or its host went down"
	here, there := len(in.lost[e.Process.ID]), len(in.lost[e.Peer.ID])
	switch {
	case here > there:
		return in.blame("unreachable", e.Process, e, fmt.Sprintf("lost %d of its peers; its link was cut", here))
	case here < there || in.failure(e.Peer) == nil:
		return in.blame("unreachable", e.Peer, e, "stopped answering"+cut)
	}
	c := in.blame("link", e.Process, e, fmt.Sprintf("and %s lost each other, between %s and %s", e.Peer, e.NIC, e.PeerNIC))
	c.Peer = e.Peer
	return c
}

func (in *inquiry) explainAbort(h *history) *cause {
	if !slices.ContainsFunc(h.waits, func(w *entry) bool { return w.Seconds >= leastWait.Seconds() }) {
		return in.blame("aborted", h.first.Process, h.first, "aborted, although nobody had kept it waiting: "+h.first.Text)
	}
	return in.explainWaits(h)
}

// explainWaits looks for the process at which the waits end. A watchdog aborts those who wait, and seldom the one at fault.
func (in *inquiry) explainWaits(h *history) *cause {
	if len(h.waits) == 0 {
		return in.blame("stalled", h.first.Process, h.first, "kept others waiting until they aborted, and was waiting for nobody; see what its program was doing")
	}
	best := in.blame("deadlock", h.first.Process, h.waits[0], "and its peers were waiting for each other when they aborted; see that all ranks make the same calls")
	for _, w := range h.waits {
		var c *cause
		switch peer := in.failure(w.Peer); {
		case peer == nil && in.dead[w.Peer.ID]:
			c = in.blame("died", w.Peer, w, hasDied)
		case peer == nil:
			c = in.blame("stalled", w.Peer, w, "kept others waiting until they aborted; it was hung in its own code, stopped, or waiting for another itself")
			c.Time = w.Time.Add(-time.Duration(min(w.Seconds, 1e9) * float64(time.Second)))
		case peer.visiting:
			continue
		default:
			c = in.follow(peer)
		}
		if c.precedes(best) {
			best = c
		}
	}
	return best
}

func (in *inquiry) blame(kind string, p identity.Process, evidence *entry, text string) *cause {
	return &cause{Kind: kind, Process: p, Dumped: in.histories[p.ID] != nil, Time: evidence.Time, Text: p.String() + " " + text, Evidence: evidence}
}
