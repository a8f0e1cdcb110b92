package stream

// Only a fresh dial shows whether a way works now. All streams on a way share one, and those dials
// count against the budget, so that an outage does not multiply the job's descriptors. A dial that has
// connected stays until it is answered, so a paused peer's backlog gets only one.

import (
	"context"
	"errors"
	"maps"
	"time"

	"keel/internal/clock"
	"keel/internal/peer"
	"keel/internal/sock"
	"keel/internal/task"
)

const (
	// A way is dialled this often while it is asked about. With more than quickWays, each waits longer.
	wayPeriod, quickWays = stallAfter, 64
	// An answer shows that a way works for answerLife. A way is forgotten once nobody has asked for wayLife.
	answerLife, wayLife = 2 * wayPeriod, 2 * time.Second
	// headStart is that of each way over the next.
	headStart = 100 * time.Millisecond
)

// finding is what is known of a way.
type finding uint8

const (
	unknown finding = iota
	works
	fails
)

// wayProbe is the dials on one way. The hub's lock guards it.
type wayProbe struct {
	// finding is that of the last dial, which ended at found.
	finding             finding
	asked, began, found clock.Instant
	// cancel ends the dial that is under way, and is nil if none is.
	cancel context.CancelFunc
}

// askWay returns whether a way leads to the process behind a handle, and has it dialled again when that is due.
func (h *Hub) askWay(way peer.Way, to peer.Handle) finding {
	h.mu.Lock()
	defer h.mu.Unlock()
	p := h.wayProbes[way]
	if p == nil {
		p = new(wayProbe)
		h.wayProbes[way] = p
	}
	p.asked = clock.Now()
	period := wayPeriod * time.Duration(1+len(h.wayProbes)/quickWays)
	if p.cancel == nil && (p.began == 0 || clock.Since(p.began) >= period) && borrow(h.dialling == 0) {
		h.dialWay(p, way, to)
	}
	if p.finding == works && clock.Since(p.found) >= answerLife {
		return unknown
	}
	return p.finding
}

// dialWay takes over a socket's part of the budget. It needs h.mu.
func (h *Hub) dialWay(p *wayProbe, way peer.Way, to peer.Handle) {
	ctx, cancel := context.WithCancel(h.life)
	p.began, p.cancel = clock.Now(), cancel
	h.dialling++
	// The caller's stream is open, so the hub is too.
	h.tasks.Go(func() {
		defer repay()
		defer cancel()
		err := h.node.TryWay(ctx, to, way)
		h.mu.Lock()
		defer h.mu.Unlock()
		h.dialling--
		p.found, p.cancel = clock.Now(), nil
		switch {
		case err == nil:
			p.finding = works
		case sock.Shortage(err), errors.Is(err, context.Canceled):
			p.finding = unknown
		default:
			p.finding = fails
		}
	})
}

// awaitWay returns one of some ways that works. The earlier have a head start.
func (h *Hub) awaitWay(ctx context.Context, ways []peer.Way, to peer.Handle) (peer.Way, error) {
	const shortestPause = 2 * time.Millisecond
	for start := clock.Now(); ; {
		waited := clock.Since(start)
		for _, way := range ways[:min(len(ways), 1+int(waited/headStart))] {
			if h.askWay(way, to) == works {
				return way, nil
			}
		}
		if err := task.Sleep(ctx, min(max(waited/4, shortestPause), patrolPeriod)); err != nil {
			return peer.Way{}, err
		}
	}
}

// forgetWays drops those that nobody asks about any more, or all.
func (h *Hub) forgetWays(all bool) {
	h.mu.Lock()
	defer h.mu.Unlock()
	maps.DeleteFunc(h.wayProbes, func(_ peer.Way, p *wayProbe) bool {
		over := all || clock.Since(p.asked) >= wayLife
		if over && p.cancel != nil {
			p.cancel()
		}
		return over
	})
}
