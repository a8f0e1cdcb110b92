package path

import (
	"cmp"
	"math"
	"slices"
	"time"

	"keel/internal/clock"
	"keel/internal/fabric"
	"keel/internal/settings"
)

const (
	// fruitlessRepairs is how many paths may break without any progress before a connection can be given up.
	fruitlessRepairs = 3
	// A pair that goes silent so many times, each within so many stall timeouts of a move, is a suspect.
	silentRelapses, relapseTimeouts = 3, 20
)

// history is what a leader has learnt from its moves. A link can pass its trial
// and still fail under load, and only this tells such a link from a sound one.
type history struct {
	settings *settings.Settings
	moved    clock.Instant // zero on the first path
	backOff  int
	// suspects failed soon after a move, and no path has lasted since.
	suspects []candidateID
	silences int

	// These count the repairs since the traffic last advanced, to done.
	done      uint32
	fruitless int
	since     clock.Instant
}

// age returns how long ago the path was taken.
func (h *history) age(now clock.Instant) time.Duration {
	if h.moved == 0 {
		return math.MaxInt64
	}
	return now.Sub(h.moved)
}

// held returns how long the path is known to have worked. A silent fault is older
// than the NIC's report of it by the NIC's retries.
func (h *history) held(now clock.Instant) time.Duration {
	return h.age(now) - h.settings.IB.RetryTime()
}

// broke records a fault of the path, on the blamed candidates, with the traffic's progress at done.
func (h *history) broke(now clock.Instant, blamed []candidateID, done uint32) {
	held := h.held(now)
	if held < 2*h.delay() {
		h.hesitate()
	}
	// A path that has outlived the NIC's retries twice over was not broken from the start.
	relapse := held <= h.settings.IB.RetryTime()+time.Second
	if relapse {
		h.suspect(blamed)
	} else {
		h.suspects = nil
	}
	if !relapse || h.fruitless == 0 || h.done != done {
		h.done = done
		h.fruitless = 0
		h.since = now
	}
	h.fruitless++
}

// wentSilent records that the path is being left because some candidates did not answer. A fresh
// queue pair takes another route through the switches, so the same NICs get more than one chance.
func (h *history) wentSilent(now clock.Instant, blamed []candidateID) {
	if h.age(now) < 2*h.delay() {
		h.hesitate()
	}
	if h.age(now) > relapseTimeouts*h.settings.StallTimeout {
		h.silences = 0
	}
	h.silences++
	if h.silences >= silentRelapses {
		h.suspect(blamed)
	}
}

func (h *history) suspect(blamed []candidateID) {
	h.suspects = slices.DeleteFunc(h.suspects, func(id candidateID) bool { return slices.Contains(blamed, id) })
	h.suspects = append(h.suspects, blamed...)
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

// sift takes the suspects out of a choice, and puts last the others that share most NICs with them.
func (h *history) sift(ch choice) (sound, suspect choice) {
	suspect, sound = ch.split(func(c Candidate) bool { return slices.Contains(h.suspects, c.id()) })
	shared := func(c Candidate) (n int) {
		for _, id := range h.suspects {
			if id.local == c.Local.NIC || id.remote == c.Remote.NIC {
				n++
			}
		}
		return n
	}
	slices.SortStableFunc(sound.others, func(a, b Candidate) int { return cmp.Compare(shared(a), shared(b)) })
	return sound, suspect
}
