package tcp

// A packet costs the sender as much as fifty small messages do, and a caller has only a few in flight. So
// while batches of small messages follow each other without a break, the kernel collects them into fuller packets.
//
// Nobody may be left waiting for what it holds. Therefore the last send of such a batch stays unfinished,
// and its test either finds the next batch waiting, or pushes the packet out.

import (
	"time"

	"keel/internal/stream"
)

// CorkSpan is the longest time between two packets, while the caller keeps calling. Only tests change it.
var CorkSpan = 50 * time.Microsecond

// cork decides which batches the kernel may hold back. The owner word guards it.
type cork struct {
	// streaming says that the last batch had several small messages, and pushed is when one such last left.
	streaming bool
	pushed    time.Time
	// closed says that the kernel may be holding something back.
	closed bool
	// keeps says that the send numbered last has been written, and is kept unfinished.
	keeps bool
	last  uint32
}

// admits reports whether a batch that is about to be written may be held back.
func (c *cork) admits(batch []piece) bool {
	followed := c.streaming
	c.streaming = len(batch) > 1 && batch[len(batch)-1].total < stream.LeastLoan
	if !c.streaming || !followed {
		return false
	}
	now := time.Now()
	if now.Sub(c.pushed) < CorkSpan {
		return true
	}
	c.pushed = now
	return false
}

// flush writes what the main stream takes of the batch, and reports whether that was all.
func (s *Sender) flush() (done bool, err error) {
	c := &s.cork
	c.closed = c.admits(s.batch)
	if !c.closed {
		return s.main.Out.Flush()
	}
	done, err = s.main.Out.FlushMore()
	if done {
		s.finishKept()
		last := len(s.batch) - 1
		c.keeps, c.last = true, s.batch[last].seq
		s.batch = s.batch[:last]
	}
	return done, err
}

// finishKept lets the kept send finish. [Sender.uncork] follows, or the stream's end.
func (s *Sender) finishKept() {
	if s.cork.keeps {
		s.cork.keeps = false
		s.comm.Data.Group(s.cork.last).Finish()
	}
}

// uncork pushes out what the kernel holds, unless a kept send will bring the caller back.
func (s *Sender) uncork() {
	if c := &s.cork; c.closed && !c.keeps {
		c.closed = false
		s.main.Push()
	}
}
