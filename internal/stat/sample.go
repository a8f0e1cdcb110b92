package stat

import (
	"cmp"
	"context"
	"math/rand/v2"
	"time"

	"keel/internal/clock"
)

// Each sample stands for the time since the one before. Waking a thread beside a busy caller is not
// free, so samples are rare and fall on the beat that all timers share, except while keel stat is looking.
const (
	watchedPeriod = 50 * time.Millisecond
	activePeriod  = 500 * time.Millisecond
	// quietPeriod is for an instance in which nothing has moved or waited for that long.
	quietPeriod = 2 * time.Second
	// flowsPerSecond bounds the work of sampling, down to one sample in quietPeriod. Watching may take watchedFlowsPerSecond.
	flowsPerSecond        = 512
	watchedFlowsPerSecond = 1 << 16
	// longestGap bounds what a sample stands for. A process that was stopped was not waiting.
	longestGap = 2 * quietPeriod
)

// source is a connection or context.
type source struct {
	flows  Source
	seen   map[flowKey]*history
	warned bool
}

type flowKey struct {
	rank int
	kind string
}

// history is what earlier samples have found of a flow.
type history struct {
	requests, finished uint64
	// since is when the oldest request was first seen, or zero.
	since     time.Time
	inTransit bool
	transit   time.Duration
}

// peerWait is a [Wait], and the last samples that found its peer and counted for it.
type peerWait struct {
	Wait
	seen, counted uint64
}

// pass is one sample of all flows.
type pass struct {
	now    time.Time
	weight time.Duration
	// busy is the routes on which data is on its way.
	busy          map[route]bool
	waited, moved bool
	flows         int
}

func (m *Monitor) runSampler(ctx context.Context) {
	timer := time.NewTimer(0)
	defer timer.Stop()
	for {
		timer.Reset(m.untilNextSample())
		select {
		case <-timer.C:
			m.sample(func(Flow) {})
		case <-m.watched:
		case <-ctx.Done():
			return
		}
	}
}

func (m *Monitor) untilNextSample() time.Duration {
	m.mu.Lock()
	defer m.mu.Unlock()
	longest := max(min(quietPeriod, cmp.Or(m.settings.StuckAfter/2, quietPeriod)), time.Millisecond)
	work := time.Duration(m.flowCount) * time.Second
	switch now := time.Now(); {
	case now.Before(m.watchedUntil):
		return untilNextSlot(now, min(max(watchedPeriod, work/watchedFlowsPerSecond), longest))
	case now.Sub(m.lastActive) < quietPeriod:
		return clock.OnBeat(min(max(activePeriod, work/flowsPerSecond), longest))
	}
	return clock.OnBeat(longest)
}

// untilNextSlot puts one sample in each period of the time of day. Its place there varies, or it could keep
// step with the job. But it is the same in every process, so that ranks which do alike get the same figures.
func untilNextSlot(now time.Time, period time.Duration) time.Duration {
	for slot := now.UnixNano() / int64(period); ; slot++ {
		offset := rand.NewPCG(uint64(slot), 0).Uint64() % uint64(period)
		if wait := time.Duration(slot*int64(period) + int64(offset) - now.UnixNano()); wait > 0 {
			return wait
		}
	}
}

// watch has the samples come often for a while.
func (m *Monitor) watch(d time.Duration) {
	m.mu.Lock()
	defer m.mu.Unlock()
	if until := time.Now().Add(d); until.After(m.watchedUntil) {
		m.watchedUntil = until
	}
	m.watched.Raise()
}

// sample calls each for every flow, with the monitor's lock.
func (m *Monitor) sample(each func(Flow)) {
	m.mu.Lock()
	defer m.mu.Unlock()
	p := &pass{now: time.Now(), busy: map[route]bool{}}
	p.weight = min(p.now.Sub(m.lastSample), longestGap)
	m.lastSample = p.now
	m.times.Samples++
	m.times.SampledSeconds += p.weight.Seconds()
	for id, s := range m.sources {
		for _, f := range s.flows() {
			f.ID = id
			m.account(p, s, &f)
			each(f)
		}
	}
	for key, w := range m.waits {
		if w.seen != m.times.Samples {
			delete(m.waits, key)
		}
	}
	if p.waited {
		m.times.WaitSeconds += p.weight.Seconds()
	}
	if p.waited || p.moved {
		m.lastActive = p.now
	}
	if p.moved {
		m.events.NoteTraffic()
	}
	m.flowCount = p.flows
}

// account adds a flow to the sample, and fills in its times. It needs m.mu.
func (m *Monitor) account(p *pass, s *source, f *Flow) {
	key := flowKey{f.Rank, f.Kind}
	h := s.seen[key]
	if h == nil {
		h = new(history)
		s.seen[key] = h
	}
	moved := h.requests != f.Requests
	h.age(f, p.now)
	h.addTransit(p, f, moved)
	h.requests, h.finished = f.Requests, f.Finished
	m.addWait(p, f)
	p.flows++
	p.moved = p.moved || moved
	p.waited = p.waited || f.waiting() || h.inTransit

	// A signal may rightly take for ever.
	age := time.Duration(f.OldestSeconds * float64(time.Second))
	if limit := m.settings.StuckAfter; limit > 0 && age >= limit && !s.warned && f.Kind != Signal {
		s.warned = true
		m.log.Warnf("a %s request has been pending for %s with %s (%s to %s, %s); if the job is stuck, see what that process is waiting for with keel stat --job",
			f.Kind, age.Round(100*time.Millisecond), f.Peer, f.NIC, f.PeerNIC, f.State)
	}
}

func (h *history) age(f *Flow, now time.Time) {
	switch {
	case !f.waiting():
		h.since = time.Time{}
	case h.since.IsZero() || h.finished != f.Finished:
		h.since = now
	default:
		f.OldestSeconds = now.Sub(h.since).Seconds()
	}
}

func (h *history) addTransit(p *pass, f *Flow, moved bool) {
	if f.InTransit == nil {
		h.inTransit = f.waiting() && (f.Kind == Send || f.Kind == OneSided)
	} else {
		// A flow that has been quiet since it was last found empty need not be asked.
		h.inTransit = f.Error == "" && (moved || h.inTransit || f.waiting()) && f.InTransit()
	}
	if h.inTransit && !p.busy[f.route()] {
		p.busy[f.route()] = true
		h.transit += p.weight
	}
	f.TransitSeconds = h.transit.Seconds()
}

// addWait needs m.mu.
func (m *Monitor) addWait(p *pass, f *Flow) {
	w := m.waits[f.party()]
	if w == nil {
		w = &peerWait{Wait: Wait{Peer: f.Peer, Process: f.Process}}
		m.waits[f.party()] = w
	}
	w.seen = m.times.Samples
	if f.waiting() && w.counted != w.seen {
		w.counted = w.seen
		w.Seconds += p.weight.Seconds()
	}
}
