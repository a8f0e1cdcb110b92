package tcp

// Waking a target's goroutine takes longer than a small put does. So a caller that is waiting
// anyway reads the streams itself, and mutes them meanwhile. Their goroutines stay where they are,
// and go on as soon as the caller leaves. It takes only the streams that have had traffic lately,
// so a look costs no more than that traffic did, however many ranks there are.

import (
	"slices"
	"sync"
	"sync/atomic"
)

const (
	// mostIdleLooks is how often in a row a stream is read in vain before it is left to its goroutine.
	mostIdleLooks = 1 << 12
	// quietLooks is how often before the eager puts that it has brought are acknowledged.
	quietLooks = 1 << 8
)

// attendance is the targets that a waiting caller reads.
type attendance struct {
	// muting says that Leave has something to do.
	muting atomic.Bool

	// mu is taken after a target's, which its holder may only try.
	mu      sync.Mutex
	targets []*target
}

func (a *attendance) add(t *target) {
	if t.active.Load() {
		return
	}
	a.mu.Lock()
	defer a.mu.Unlock()
	t.active.Store(true)
	t.idleLooks = 0
	a.targets = append(a.targets, t)
	if a.muting.Load() {
		t.stream.Mute(true)
	}
}

// Serve applies what has arrived for this rank, and reports whether there was anything. It does not
// wait, and needs no owner word. From then on operations may wait for the next Serve or [Transport.Leave].
func (tr *Transport) Serve() (moved bool) {
	a := &tr.attendance
	if !a.mu.TryLock() {
		return false
	}
	defer a.mu.Unlock()
	if !a.muting.Load() {
		a.mute(true)
	}
	a.targets = slices.DeleteFunc(a.targets, func(t *target) bool {
		t.idleLooks++
		if t.look() {
			moved = true
			t.idleLooks = 0
		}
		if t.idleLooks%quietLooks == quietLooks-1 {
			t.confirm()
		}
		if t.idleLooks < mostIdleLooks {
			return false
		}
		t.active.Store(false)
		t.stream.Mute(false)
		return true
	})
	return moved
}

// Leave gives the streams back to their goroutines. Whoever has called [Transport.Serve] calls it
// before it sleeps, and before it returns to code that may make no further call.
func (tr *Transport) Leave() {
	a := &tr.attendance
	if !a.muting.Load() {
		return
	}
	a.mu.Lock()
	defer a.mu.Unlock()
	a.mute(false)
	for _, t := range a.targets {
		t.confirm()
	}
}

// mute needs a.mu.
func (a *attendance) mute(on bool) {
	a.muting.Store(on)
	for _, t := range a.targets {
		t.stream.Mute(on)
	}
}

// look reads the stream once, unless its goroutine is at work. That goroutine does all the waiting.
func (t *target) look() (moved bool) {
	if !t.mu.TryLock() {
		return false
	}
	defer t.mu.Unlock()
	if t.err != nil || !t.stream.Out.Idle() {
		return false
	}
	defer t.handOverWaiting()
	return t.advance(1)
}

// confirm sends the replies that have been withheld. A goroutine that is at work does that by itself.
func (t *target) confirm() {
	if !t.mu.TryLock() {
		return
	}
	defer t.mu.Unlock()
	t.sendWithheld()
	t.handOverWaiting()
}

// handOverWaiting wakes the goroutine if there is more to wait for than input. It needs t.mu.
func (t *target) handOverWaiting() {
	if t.err != nil || !t.stream.Out.Idle() {
		t.stream.Wake()
	}
}
