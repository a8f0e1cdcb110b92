package tcp

import (
	"context"
	"sync"

	"keel/internal/cmem"
	"keel/internal/gate"
	"keel/internal/sock"
)

const (
	// chunkUnit keeps each of LL128's lines, whose flag vouches for it, on one stream.
	chunkUnit    = 128
	largestChunk = 1 << 20
	// A stream that takes little ahead leaves the work to the others when it is slow.
	streamBacklog = 128 << 10
)

// job is a message, or a chunk of one.
type job struct {
	header
	addr cmem.Addr // of the message
}

// pool is the large messages that wait for the extra streams. Each stream takes
// the next chunk when it is ready for one.
type pool struct {
	least uint32 // bytes in a chunk

	mu      sync.Mutex
	changed sync.Cond
	jobs    []job
	// Streams beyond those wanted leave once no job waits.
	streams, wanted int
	stopped         bool
}

func (p *pool) init(minStripe int) {
	p.least, p.changed.L = uint32(min(minStripe, 1<<29)+chunkUnit-1)&^(chunkUnit-1), &p.mu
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

// take waits for a chunk, and returns false if the stream is to leave.
func (p *pool) take() (job, bool) {
	p.mu.Lock()
	defer p.mu.Unlock()
	for len(p.jobs) == 0 && p.streams <= p.wanted && !p.stopped {
		p.changed.Wait()
	}
	if p.stopped || p.streams > p.wanted && (len(p.jobs) == 0 || p.streams > 1 && p.wanted > 0) {
		p.streams--
		return job{}, false
	}
	chunk := p.jobs[0]
	chunk.size = min(chunk.size, chunk.total-chunk.offset)
	if p.jobs[0].offset += chunk.size; p.jobs[0].offset == chunk.total {
		p.jobs = p.jobs[:copy(p.jobs, p.jobs[1:])]
	}
	return chunk, true
}

// want sets the number of streams to at most n, adding one if more is set. It returns
// how many there then are.
func (p *pool) want(n int, more bool) int {
	p.mu.Lock()
	defer p.mu.Unlock()
	if more {
		p.streams++
	}
	p.wanted = min(n, p.streams)
	p.changed.Broadcast()
	return p.wanted
}

func (p *pool) stop() {
	p.mu.Lock()
	defer p.mu.Unlock()
	p.stopped = true
	p.changed.Broadcast()
}

// resize opens or closes extra streams until there are n.
func (s *Sender) resize(ctx context.Context, n int) error {
	for have := s.pool.want(n, false); have < n; {
		c, err := s.Node.DialStream(ctx, s.streams, extraLabel)
		if err != nil {
			return err
		}
		if err := c.Set([]sock.Option{sock.Backlog(streamBacklog)}); err != nil {
			_ = c.Close()
			return err
		}
		if !s.enrol(c) {
			return context.Canceled
		}
		have = s.pool.want(n, true)
		s.Tasks.Go(func() { s.dismiss(c, s.feed(c)) })
	}
	return nil
}

// feed sends chunks on an extra stream.
func (s *Sender) feed(c *sock.Conn) error {
	// The kernel reads this by its address, so it must not lie on a stack, which moves.
	// Passing its spans to a func value puts it on the heap.
	w := &struct {
		job
		spans [2]sock.Span
	}{}
	send := c.Sender(&s.sent)
	for {
		var ok bool
		if w.job, ok = s.pool.take(); !ok {
			return nil
		}
		w.spans = [2]sock.Span{sock.SpanOf(cmem.BytesOf(&w.header)), {Addr: w.addr + cmem.Addr(w.offset), Size: uint64(w.size)}}
		if err := send(w.spans[:]); err != nil {
			return err
		}
		s.Gate.Lock()
		left := &s.left[w.seq%gate.MaxGroups]
		if *left -= w.size; *left == 0 {
			s.Gate.Group(w.seq).Lanes = 0
		}
		s.Gate.Unlock()
	}
}
