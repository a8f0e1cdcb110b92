package tcp

import (
	"slices"
	"sync"
	"time"

	"keel/internal/stream"
	"keel/internal/task"
)

const (
	// chunkUnit keeps each of LL128's lines, whose flag vouches for it, on one stream.
	chunkUnit    = 128
	largestChunk = 1 << 20
	// A stream that has left a chunk to faster ones looks again after this long.
	deferral = time.Millisecond
)

func leastChunk(minStripe int) uint32 {
	return uint32(min(minStripe, 1<<29)+chunkUnit-1) &^ (chunkUnit - 1)
}

// memberState is where an extra stream is in its life. It only grows.
type memberState uint8

const (
	active memberState = iota
	// retiring takes chunks only while no active stream is there to take them.
	retiring
	// finished takes no more, and waits to hear that all it took has arrived.
	finished
	// dismissed has heard that, and is no longer in the pool.
	dismissed
)

// member is an extra stream in the pool, whose lock guards all but the first fields.
type member struct {
	label  label
	stream *stream.Stream
	rail   *rail
	wake   task.Signal

	state memberState
	// assigned is where the last chunk that it has taken ends.
	assigned stream.Position
	gauge    gauge
}

// pool is the large messages that wait for the extra streams. Each stream takes the next chunk
// when it is ready for one. While a message waits, some stream that can take it stays.
type pool struct {
	least uint32 // bytes in a chunk

	mu sync.Mutex
	// rails has an entry for each member of the device that reaches the peer.
	rails   []*rail
	jobs    []job
	members []*member
	stopped bool
	sizing
}

// fused reports whether the streams run on several interfaces. It needs the owner word or p.mu.
func (p *pool) fused() bool { return len(p.rails) > 1 }

// offer reports whether the pool has taken what is left of a message. Without a stream
// on the first rail, the main stream is the better choice.
func (p *pool) offer(j job) bool {
	p.mu.Lock()
	defer p.mu.Unlock()
	if len(p.rails) == 0 || p.rails[0].active == 0 {
		return false
	}
	p.jobs = append(p.jobs, j)
	p.used = true
	p.wakeAll()
	return true
}

// wakeAll needs p.mu.
func (p *pool) wakeAll() {
	for _, m := range p.members {
		m.wake.Raise()
	}
}

// count returns how many members are no further than a state. It needs p.mu.
func (p *pool) count(most memberState) (n int) {
	for _, m := range p.members {
		if m.state <= most {
			n++
		}
	}
	return n
}

// turn is what a stream is to do next.
type turn uint8

const (
	sendChunk turn = iota
	awaitWork
	yieldToOthers
	leave
)

// take returns a stream's next turn, and its chunk if it has one.
func (p *pool) take(m *member) (job, turn) {
	p.mu.Lock()
	defer p.mu.Unlock()
	if m.state == retiring && (len(p.jobs) == 0 || p.count(active) > 0) {
		m.state = finished
	}
	switch {
	case p.stopped || m.state >= finished:
		return job{}, leave
	case len(p.jobs) == 0:
		return job{}, awaitWork
	}
	first := &p.jobs[0]
	size := min(first.total/uint32(p.count(retiring)), largestChunk)
	if p.fused() && m.state == active {
		share, due := p.share(m)
		if !due {
			return job{}, yieldToOthers
		}
		size = min(share, largestChunk)
	}
	chunk := first.cut(max(p.least, (size+chunkUnit-1)&^(chunkUnit-1)))
	if first.offset == first.total {
		p.jobs = slices.Delete(p.jobs, 0, 1)
	}
	m.assigned += stream.Position(headerSize) + stream.Position(chunk.size)
	return chunk, sendChunk
}

// join adds a stream, unless the pool has stopped. It needs p.mu.
func (p *pool) join(m *member) {
	p.members = append(p.members, m)
	m.rail.active++
}

// retire needs p.mu.
func (p *pool) retire(m *member) {
	if m.state == active {
		m.state = retiring
		m.rail.active--
		m.wake.Raise()
	}
}

// dismiss removes a stream whose socket has ended after some bytes, if the messages can do
// without it. Otherwise it returns the stream, which has to be resumed. It needs p.mu.
func (p *pool) dismiss(l label, received stream.Position) (needed *member) {
	at := slices.IndexFunc(p.members, func(m *member) bool { return m.label == l })
	if at < 0 {
		return nil
	}
	m := p.members[at]
	last := m.state <= retiring && p.count(retiring) == 1
	if received != m.assigned || last && len(p.jobs) > 0 {
		return m
	}
	p.retire(m)
	m.state = dismissed
	p.members = slices.Delete(p.members, at, at+1)
	p.delivered += uint64(received)
	m.wake.Raise()
	return nil
}

// isDismissed also reports true once the pool has stopped.
func (p *pool) isDismissed(m *member) bool {
	p.mu.Lock()
	defer p.mu.Unlock()
	return p.stopped || m.state == dismissed
}

func (p *pool) stop() {
	p.mu.Lock()
	defer p.mu.Unlock()
	p.stopped = true
	p.wakeAll()
	if p.tuning != nil {
		p.tuning.Close()
		p.tuning = nil
	}
}
