package stream

// On a crowded link one socket can go unanswered for a while, and to move it to another network
// would only slow the job down. So while a socket is in doubt, the patrol dials the same way
// afresh. All sockets on that way share the dial and its answer.

import (
	"maps"

	"keel/internal/clock"
	"keel/internal/peer"
	"keel/internal/task"
)

// wayProbe is what fresh dials have shown of a way. The hub's lock guards it.
type wayProbe struct {
	// began is when the last dial did, and answered when the last did that got through, or 0.
	began, answered clock.Instant
}

// wayWorks reports whether a way has lately led to the process behind a handle, and has it dialled again.
func (h *Hub) wayWorks(way peer.Way, to peer.Handle) (works bool) {
	h.mu.Lock()
	defer h.mu.Unlock()
	last := h.wayProbes[way]
	if last == nil {
		last = new(wayProbe)
		h.wayProbes[way] = last
	}
	if last.began == 0 || clock.Since(last.began) >= stallAfter {
		began := clock.Now()
		last.began = began
		h.spawn(func() {
			ctx, cancel := task.Timeout(h.life, stallAfter, nil)
			defer cancel()
			if h.node.TryWay(ctx, to, way) == nil {
				h.locked(func() { last.answered = began })
			}
		})
	}
	return last.answered != 0 && clock.Since(last.answered) < answerLife
}

// forgetWays drops the ways on which no socket is in doubt any more.
func (h *Hub) forgetWays() {
	h.mu.Lock()
	defer h.mu.Unlock()
	maps.DeleteFunc(h.wayProbes, func(_ peer.Way, s *wayProbe) bool { return clock.Since(s.began) >= answerLife })
}
