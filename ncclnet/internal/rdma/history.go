package rdma

import (
	"cmp"
	"math"
	"slices"
	"time"

	"keel/internal/clock"
	"keel/internal/fabric"
	"keel/internal/settings"
)

const fruitlessRepairs = 3

// history is what a receiver has learnt from its moves. A link can pass its trial
// and still fail under load, and only this tells such a link from a sound one.
type history struct {
	settings *settings.Settings
	moved    clock.Instant // zero on the first path
	backOff  int
	// suspects failed soon after a move, and no path has lasted since.
	suspects []coupleID

	// These count the repairs since a message was last delivered.
	done      uint32
	fruitless int
	since     clock.Instant
}

// held returns how long the path is known to have worked. A silent fault is older
// than its report by the NIC's retries.
func (h *history) held(now clock.Instant) time.Duration {
	if h.moved == 0 {
		return math.MaxInt64
	}
	return now.Sub(h.moved) - h.settings.IB.RetryTime()
}

// broke records a fault of the path, on the blamed couples, with the groups before done delivered.
func (h *history) broke(now clock.Instant, blamed []coupleID, done uint32) {
	held := h.held(now)
	if held < 2*h.delay() {
		h.hesitate()
	}
	// A path that has outlived the NIC's retries twice over was not broken from the start.
	relapse := held <= h.settings.IB.RetryTime()+time.Second
	if relapse {
		h.suspects = append(slices.DeleteFunc(h.suspects, func(id coupleID) bool { return slices.Contains(blamed, id) }), blamed...)
	} else {
		h.suspects = nil
	}
	if !relapse || h.fruitless == 0 || h.done != done {
		h.done, h.fruitless, h.since = done, 0, now
	}
	h.fruitless++
}

// hopeless reports whether paths keep passing their trial and failing under load.
func (h *history) hopeless(now clock.Instant) bool {
	return h.fruitless > fruitlessRepairs && now.Sub(h.since) >= h.settings.RecoveryTimeout
}

// move records that the path has been replaced.
func (h *history) move(now clock.Instant) {
	if h.held(now) > h.settings.FailbackDelay<<(fabric.MaxBackOff+1) {
		h.backOff = 0
	}
	h.moved = now
}

// delay returns how long to wait before looking for a better path.
func (h *history) delay() time.Duration { return h.settings.FailbackDelay << h.backOff }

// hesitate doubles the delay.
func (h *history) hesitate() { h.backOff = min(h.backOff+1, fabric.MaxBackOff) }

// sift takes the suspects out of some couples, and puts last those that share most NICs with them.
func (h *history) sift(cs []couple) (sound, suspect []couple) {
	for _, c := range cs {
		if slices.Contains(h.suspects, c.id()) {
			suspect = append(suspect, c)
		} else {
			sound = append(sound, c)
		}
	}
	shared := func(c couple) (n int) {
		for _, id := range h.suspects {
			if !c.home && (id.local == c.local.NIC || id.remote == c.remote.NIC) {
				n++
			}
		}
		return n
	}
	slices.SortStableFunc(sound, func(a, b couple) int { return cmp.Compare(shared(a), shared(b)) })
	return sound, suspect
}
