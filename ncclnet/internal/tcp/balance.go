package tcp

// The members of a fused device may differ in speed. A slow one that took a chunk whenever its
// socket had room would still be sending it long after the fast ones had finished, and the
// message would wait. So each stream takes only as much as lets all of them finish together.

import (
	"time"

	"keel/internal/stream"
)

const (
	// A rate is measured over this much sending, which is some ticks of the kernel's clock.
	gaugeSpan = 40 * time.Millisecond
	// A stream that has had no chunk for this long gets a small one, in case it has become faster.
	regaugeAfter = time.Second
)

// gauge follows how fast a stream delivers.
type gauge struct {
	// rate is in bytes a second, or 0 until it is known.
	rate         float64
	acknowledged stream.Position
	// start is where the present measurement began.
	start stream.Load
	fed   time.Time
}

func (g *gauge) update(now stream.Load) {
	g.acknowledged = now.Acknowledged
	elapsed := now.Sending - g.start.Sending
	if elapsed >= 0 && elapsed < gaugeSpan {
		return
	}
	if elapsed > 0 && now.Acknowledged > g.start.Acknowledged { // or else it has a new socket, or has stalled
		rate := float64(now.Acknowledged-g.start.Acknowledged) / elapsed.Seconds()
		if g.rate > 0 {
			rate = (rate + g.rate) / 2
		}
		g.rate = rate
	}
	g.start = now
}

// share returns how many bytes a stream should take now, and whether it should take any. It needs p.mu.
func (p *pool) share(m *member) (bytes uint32, due bool) {
	var total, rates float64
	for _, j := range p.jobs {
		total += float64(j.total - j.offset)
	}
	for _, other := range p.members {
		if other.state != active {
			continue
		}
		// One that is in the middle of a write is judged by its last reading.
		if load, ok := other.stream.Load(false); ok {
			other.gauge.update(load)
		}
		if other.gauge.rate > 0 {
			total += other.backlog()
			rates += other.gauge.rate
		}
	}
	now := time.Now()
	if m.gauge.rate == 0 || now.Sub(m.gauge.fed) >= regaugeAfter {
		m.gauge.fed = now
		return p.least, true
	}
	horizon := total / rates
	room := m.room(horizon)
	// Less than a chunk is left to the stream that has most room.
	if room < float64(p.least) {
		for _, other := range p.members {
			if other.state == active && other.gauge.rate > 0 && other.room(horizon) > room {
				return 0, false
			}
		}
	}
	m.gauge.fed = now
	return uint32(min(max(room, 0), largestChunk)), true
}

// backlog returns the bytes that the stream has taken and not delivered.
func (m *member) backlog() float64 { return float64(m.assigned - m.gauge.acknowledged) }

// room returns how many more bytes the stream would deliver within some seconds.
func (m *member) room(seconds float64) float64 { return m.gauge.rate*seconds - m.backlog() }
