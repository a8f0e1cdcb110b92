package stream

// The number of extra streams is found by trying. Clouds cap each flow, and one core cannot fill
// a fast link; elsewhere more streams only cost CPU and descriptors. On a shared bottleneck a
// connection with more streams gains just what its siblings lose. So one tuner sets the number
// for all busy connections to a peer, and judges by their total.

import (
	"errors"
	"maps"
	"slices"
	"time"

	"keel/internal/clock"
	"keel/internal/peer"
	"keel/internal/task"
)

const (
	// A first trial adds at least firstTrial streams in all. Each further one doubles a connection's, up to mostStreams.
	firstTrial, mostStreams = 4, 16
	// More streams must gain this much to stay, which is well above the noise of a
	// busy host. Fewer stay unless they lose as much.
	worthwhile = 1.3

	tick, restingTick = 4 * time.Millisecond, 250 * time.Millisecond
	// These count only time in which data moved. A slow link is measured for longer, since its bursts are coarse.
	settleFor, measureFor, longestMeasure = 24 * time.Millisecond, 48 * time.Millisecond, time.Second
	measuredBytes                         = 16 << 20
	// A trial goes ahead without the streams that take longer than this to open.
	longestResize          = time.Second
	firstRest, longestRest = 2 * time.Second, time.Minute
	// A connection that has had nothing to send for this long gives its extra streams back.
	idleAfter = 2 * time.Second
)

// Flow is a connection that can spread its data over extra streams. Its methods do not wait
// for the peer, and may be called after it has been closed.
type Flow interface {
	// Progress returns how many bytes the peer's kernel has acknowledged on all its streams, and
	// whether it has had anything since the last call that extra streams could carry.
	Progress() (bytes uint64, busy bool)
	// Resize begins to open or retire extra streams until there are n, and Resizing reports whether that goes on.
	Resize(n int)
	Resizing() bool
	// Rest retires all extra streams. The tuner has dropped the flow, until [Tuning.Wake].
	Rest()
}

// tuner serves the flows to one peer process.
type tuner struct {
	hub *Hub

	// The hub's lock guards these.
	users   int
	flows   map[Flow]*sample
	running bool

	// These belong to the goroutine, and outlast it: a job's bursts need not find their level again.
	streams   int
	upwards   bool
	rest      time.Duration
	nextTrial time.Time
}

// sample is a flow's last progress. It belongs to the tuner's goroutine.
type sample struct {
	bytes uint64
	busy  time.Time // zero until the first
}

// Tuning is a flow's place with the tuner of its peer.
type Tuning struct {
	tuner *tuner
	peer  peer.Token
	flow  Flow
}

// Tune returns the tuning of a flow to a process, which is to be closed.
func (h *Hub) Tune(process peer.Token, f Flow) *Tuning {
	h.mu.Lock()
	defer h.mu.Unlock()
	t := h.tuners[process]
	if t == nil {
		t = &tuner{hub: h, flows: map[Flow]*sample{}, upwards: true, rest: firstRest}
		h.tuners[process] = t
	}
	t.users++
	return &Tuning{t, process, f}
}

// Wake says that the flow has more to send than its sockets take.
func (g *Tuning) Wake() {
	t := g.tuner
	t.hub.mu.Lock()
	defer t.hub.mu.Unlock()
	if t.flows[g.flow] == nil {
		t.flows[g.flow] = new(sample)
	}
	if !t.running {
		t.running = true
		t.hub.spawn(t.run)
	}
}

// Close takes the flow from the tuner.
func (g *Tuning) Close() {
	t := g.tuner
	t.hub.mu.Lock()
	defer t.hub.mu.Unlock()
	delete(t.flows, g.flow)
	t.users--
	if t.users == 0 {
		delete(t.hub.tuners, g.peer)
	}
}

var errIdle = errors.New("no flow is busy")

// run returns once no flow is busy.
func (t *tuner) run() {
	for t.hub.life.Err() == nil {
		var err error
		if time.Now().Before(t.nextTrial) {
			err = t.pause()
		} else {
			err = t.explore()
		}
		if err != nil && t.stop() {
			return
		}
	}
}

// stop reports false if a flow has come meanwhile.
func (t *tuner) stop() bool {
	t.hub.mu.Lock()
	defer t.hub.mu.Unlock()
	t.running = len(t.flows) > 0
	return !t.running
}

func (t *tuner) snapshot() (flows map[Flow]*sample) {
	t.hub.locked(func() { flows = maps.Clone(t.flows) })
	return flows
}

// pause keeps the flows at their level for a moment, or at less if the budget has shrunk.
func (t *tuner) pause() error {
	if t.streams > 0 && Overdrawn() {
		t.streams = t.step(false)
	}
	t.resize(t.streams)
	_, _, err := t.sample(restingTick, t.streams)
	return err
}

// step returns the next number of streams for each flow, in a direction.
func (t *tuner) step(upwards bool) int {
	least := max(firstTrial/max(len(t.snapshot()), 1), 2)
	switch {
	case upwards:
		return min(max(2*t.streams, least), mostStreams)
	case t.streams/2 < least:
		return 0
	}
	return t.streams / 2
}

// explore goes on in one direction for as long as that pays. The next time it tries the other.
func (t *tuner) explore() error {
	if t.streams == 0 || t.streams == mostStreams {
		t.upwards = t.streams == 0
	}
	rate, err := t.measure(t.streams)
	for next := t.step(t.upwards); err == nil && next != t.streams; next = t.step(t.upwards) {
		var tried float64
		tried, err = t.measure(next)
		if err != nil || t.upwards && tried < rate*worthwhile || !t.upwards && tried*worthwhile < rate {
			break
		}
		t.streams, rate = next, tried
	}
	if err != nil {
		return err
	}
	t.upwards, t.nextTrial = !t.upwards, time.Now().Add(t.rest)
	t.rest = min(2*t.rest, longestRest)
	return nil
}

func (t *tuner) resize(n int) (flows []Flow) {
	flows = slices.Collect(maps.Keys(t.snapshot()))
	for _, f := range flows {
		f.Resize(n)
	}
	return flows
}

// measure returns the bytes for each second in which any moved, with n streams for each flow.
func (t *tuner) measure(n int) (float64, error) {
	flows := t.resize(n)
	for began := time.Now(); slices.ContainsFunc(flows, Flow.Resizing) && time.Since(began) < longestResize; {
		if err := task.Sleep(t.hub.life, tick); err != nil {
			return 0, err
		}
	}
	if _, err := t.observe(n, settleFor, 0); err != nil {
		return 0, err
	}
	return t.observe(n, measureFor, measuredBytes)
}

// observe returns the rate over some time and some bytes.
func (t *tuner) observe(n int, span time.Duration, enough uint64) (float64, error) {
	const idleTicks = 64
	var moving time.Duration
	var total uint64
	for idle := 0; moving < span || total < enough && moving < longestMeasure; {
		pause, began := tick, time.Now()
		if idle >= idleTicks {
			pause = restingTick
		}
		bytes, busy, err := t.sample(pause, n)
		if err != nil {
			return 0, err
		}
		// A tick without progress says that the receiver is late, not that the path is slow.
		idle++
		if bytes > 0 {
			idle = 0
		}
		if bytes > 0 && busy && pause == tick {
			moving += time.Since(began)
			total += bytes
		}
	}
	return float64(total) / moving.Seconds(), nil
}

// sample sleeps, and returns what the flows have moved since the last call and whether any was
// busy. It gives newcomers n streams, and drops the flows that have been idle.
func (t *tuner) sample(pause time.Duration, n int) (moved uint64, busy bool, err error) {
	if err := task.Sleep(t.hub.life, clock.OnBeat(pause)); err != nil {
		return 0, false, err
	}
	flows, now := t.snapshot(), time.Now()
	if len(flows) == 0 {
		return 0, false, errIdle
	}
	for f, last := range flows {
		bytes, due := f.Progress()
		switch {
		case last.busy.IsZero():
			f.Resize(n)
			last.busy = now
		case due:
			moved += bytes - last.bytes
			last.busy = now
		case now.Sub(last.busy) >= idleAfter:
			t.hub.locked(func() { delete(t.flows, f) })
			f.Rest()
		}
		last.bytes, busy = bytes, busy || due
	}
	return moved, busy, nil
}
