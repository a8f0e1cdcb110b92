package tcp

import (
	"errors"
	"slices"
	"sync"

	"keel/internal/cmem"
)

const (
	// chunkUnit keeps each of LL128's lines, whose flag vouches for it, on one stream.
	chunkUnit    = 128
	largestChunk = 1 << 20
)

// job is a message, or a chunk of one.
type job struct {
	header
	addr cmem.Addr // of the message
}

// member is an extra stream, from its joining the pool until its receipt. The pool's
// lock guards it.
type member struct {
	taken uint64 // chunks
	left  bool   // it takes no more
	ended chan struct{}
}

// pool is the large messages that wait for the extra streams. Each stream takes
// the next chunk when it is ready for one.
type pool struct {
	least uint32 // bytes in a chunk

	mu      sync.Mutex
	changed sync.Cond
	jobs    []job
	members map[streamID]*member
	// stillborn is the streams that have ended without joining, since the last dial began.
	stillborn []streamID
	// streams counts the members that have not left. Those beyond the wanted ones leave,
	// the last of them once no job waits.
	streams, wanted int
	stopped         bool
}

func (p *pool) init(minStripe int) {
	p.least = uint32(min(minStripe, 1<<29)+chunkUnit-1) &^ (chunkUnit - 1)
	p.changed.L = &p.mu
	p.members = map[streamID]*member{}
}

// offer reports whether the pool has taken a message.
func (p *pool) offer(j job) bool {
	p.mu.Lock()
	defer p.mu.Unlock()
	if p.wanted == 0 {
		return false
	}
	j.size = max(p.least, min(j.total/uint32(p.wanted)+chunkUnit-1, largestChunk)&^(chunkUnit-1))
	p.jobs = append(p.jobs, j)
	p.changed.Broadcast()
	return true
}

// take waits for a chunk, and returns false once the stream has left.
func (p *pool) take(m *member) (job, bool) {
	p.mu.Lock()
	defer p.mu.Unlock()
	for len(p.jobs) == 0 && p.streams <= p.wanted && !p.stopped && !m.left {
		p.changed.Wait()
	}
	if m.left || p.stopped || p.streams > p.wanted && (len(p.jobs) == 0 || p.streams > 1 && p.wanted > 0) {
		p.leave(m)
		return job{}, false
	}
	first := &p.jobs[0]
	chunk := *first
	chunk.size = min(chunk.size, chunk.total-chunk.offset)
	first.offset += chunk.size
	if first.offset == first.total {
		p.jobs = slices.Delete(p.jobs, 0, 1)
	}
	m.taken++
	return chunk, true
}

// leave needs p.mu.
func (p *pool) leave(m *member) {
	if !m.left {
		m.left = true
		p.streams--
		p.wanted = min(p.wanted, p.streams)
	}
}

// want keeps at most n streams, and returns how many that is.
func (p *pool) want(n int) int {
	p.mu.Lock()
	defer p.mu.Unlock()
	p.wanted = min(n, p.streams)
	p.changed.Broadcast()
	return p.wanted
}

// expect precedes each dial, whose stream may end before it has joined.
func (p *pool) expect() {
	p.mu.Lock()
	defer p.mu.Unlock()
	p.stillborn = nil
}

// join adds a stream that is wanted.
func (p *pool) join(id streamID) (*member, error) {
	p.mu.Lock()
	defer p.mu.Unlock()
	if p.members[id] != nil || slices.Contains(p.stillborn, id) {
		return nil, errors.New("the stream ended as it was opened")
	}
	m := &member{ended: make(chan struct{})}
	p.members[id] = m
	p.streams++
	p.wanted++
	return m, nil
}

// end removes a stream, and reports whether every message can still arrive.
func (p *pool) end(r receipt) bool {
	p.mu.Lock()
	defer p.mu.Unlock()
	m := p.members[r.stream]
	if m == nil {
		p.stillborn = append(p.stillborn, r.stream)
		return true
	}
	delete(p.members, r.stream)
	p.leave(m)
	close(m.ended)
	p.changed.Broadcast()
	return m.taken == r.chunks && (p.streams > 0 || len(p.jobs) == 0)
}

func (p *pool) stop() {
	p.mu.Lock()
	defer p.mu.Unlock()
	p.stopped = true
	p.changed.Broadcast()
}
