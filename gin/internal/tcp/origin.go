package tcp

import (
	"cmp"
	"errors"
	"fmt"
	"slices"

	"keel/gin/internal/engine"
	"keel/internal/cmem"
	"keel/internal/datapath"
	"keel/internal/errs"
	"keel/internal/peer"
	"keel/internal/sock"
)

const batchSize = 64

// link is the stream to one target, which all of a context's lanes to it share.
// The owner word guards it.
type link struct {
	peer   int
	handle peer.Handle
	*stream
	// unwatch is set by the goroutine that dials.
	unwatch                 func()
	queue                   queue
	listed, waiting, closed bool
}

// stream is the part of a link that exists once it has been dialled.
type stream struct {
	conn *sock.Conn
	// exchange writes, and reads if reading is set. It is made once, so that it allocates nothing.
	exchange func() error
	reading  bool

	requests [batchSize]request
	spans    [2 * batchSize]sock.Span
	out      []sock.Span

	replies [256]byte
	staged  []byte
	// into is the rest of a get's data, while getting is set.
	into    sock.Span
	getting bool
	in      [2]sock.Span
}

func (l *link) close() {
	l.closed, l.queue = true, queue{}
	if l.stream != nil {
		_ = l.conn.Close() // the descriptor is gone whatever this says
	}
}

// Handle implements [datapath.Handler].
func (c *Context) Handle(e datapath.Event) {
	c.Data.Waiting(func(op *datapath.Op) {
		l := c.links[op.Lane()%c.Ranks]
		l.queue.push(op)
		if !l.listed {
			l.listed = true
			c.busy = append(c.busy, l)
		}
	})
	c.busy = slices.DeleteFunc(c.busy, func(l *link) bool {
		c.drive(l, e == datapath.Poll)
		l.listed = !l.queue.empty()
		return !l.listed
	})
}

// drive writes what the stream takes, and with read takes in the replies.
func (c *Context) drive(l *link, read bool) {
	if l.queue.empty() {
		return
	}
	if l.stream == nil {
		c.background(l, func() error { return c.dial(l) })
		return
	}
	l.reading = read
	switch err := l.exchange(); {
	case err != nil && !l.queue.empty():
		c.fail(l, err)
	case len(l.out) > 0:
		conn := l.conn
		c.background(l, conn.WaitWritable)
	}
}

func (c *Context) newStream(l *link, conn *sock.Conn) *stream {
	return &stream{conn: conn, exchange: conn.OnDemand(func(fd sock.FD) (err error) {
		// A target that has left may have acknowledged everything that mattered first.
		if err = l.write(fd); err == nil && l.reading || err != nil && !sock.Local(err) {
			err = cmp.Or(c.read(l, fd), err)
		}
		return err
	})}
}

// background has a goroutine wait, unless one does, and then drive the link. Like
// a NIC, it moves data whether or not the origin makes another call.
func (c *Context) background(l *link, wait func() error) {
	if l.waiting {
		return
	}
	l.waiting = true
	c.tasks.Go(func() {
		err := wait()
		c.Locked(func() {
			if l.waiting = false; err != nil {
				c.fail(l, err)
			} else {
				c.drive(l, false)
			}
		})
	})
}

func (c *Context) dial(l *link) error {
	conn, err := c.Node.DialStream(c.ctx, l.handle, uint64(c.Rank))
	if err == nil {
		c.Locked(func() {
			if l.stream = c.newStream(l, conn); l.closed {
				l.close()
			}
		})
		l.unwatch = c.Node.Watch(l.handle, c.witness(l, conn))
	}
	return err
}

// witness reports on a link's stream. The group knows only of its neighbours, and of
// nothing while another address answers.
func (c *Context) witness(l *link, conn *sock.Conn) peer.Witness {
	return peer.Witness{
		Streams: func(streams []sock.Status) (_ []sock.Status, awaited bool) {
			c.Data.Lock()
			defer c.Data.Unlock()
			if status, _ := conn.Status(); status.Open {
				streams = append(streams, status)
			}
			return streams, !l.queue.empty()
		},
		Stranded: func(err error) { c.Locked(func() { c.fail(l, err) }) },
	}
}

func (c *Context) fail(l *link, err error) {
	switch {
	case errors.As(err, new(errs.Class)):
	case sock.Local(err):
		err = fmt.Errorf("the TCP stream to %s failed on this host: %w; see dmesg, and the limits on memory and descriptors", l.handle.Addrs[0], err)
	default:
		err = errs.Remote.Errorf("the TCP stream to %s ended (%w); the rank has closed its context or died, see its log", l.handle.Addrs[0], err)
	}
	c.halt(l, &engine.RankError{Rank: l.peer, Err: err}, false)
}

// Halt implements [engine.Context]. The other lanes to that peer go with the stream.
func (c *Context) Halt(lane int, err error, harmless bool) {
	c.Locked(func() {
		if l := c.links[lane%c.Ranks]; l != nil {
			c.halt(l, err, harmless)
		}
	})
}

// halt needs the owner word.
func (c *Context) halt(l *link, err error, harmless bool) {
	if l.closed {
		return
	}
	l.close()
	for index := range c.Indices {
		c.Data.FailLane(c.Position(index, l.peer), err, harmless)
	}
	c.tasks.Go(c.Data.Anchor().Announce)
}

func (l *link) write(fd sock.FD) error {
	for {
		if len(l.out) == 0 {
			l.gather()
		}
		if len(l.out) == 0 {
			return nil
		}
		n, err := fd.Send(l.out)
		if l.out = sock.Advance(l.out, n); len(l.out) > 0 {
			return err
		}
	}
}

func (l *link) gather() {
	l.out = l.spans[:0]
	for i := range batchSize {
		op, r := l.queue.write(), &l.requests[i]
		if op == nil {
			return
		}
		remote := op.Remote()
		*r = request{kind: op.Kind(), size: op.Size(), key: remote.Key, at: remote.Addr}
		if signal, value, signals := op.Signal(); signals {
			r.signals, r.signalKey, r.signalAt, r.value = 1, signal.Key, signal.Addr, value
		}
		l.out = append(l.out, sock.SpanOf(cmem.BytesOf(r)))
		if r.kind == datapath.Put && r.size > 0 {
			l.out = append(l.out, localSpan(op))
		}
	}
}

func localSpan(op *datapath.Op) sock.Span { return sock.Span{Addr: op.Local(), Size: op.Size()} }

// read takes in the replies that have arrived.
func (c *Context) read(l *link, fd sock.FD) error {
	for !l.queue.empty() {
		kept := copy(l.replies[:], l.staged)
		l.in = [2]sock.Span{l.into, sock.SpanOf(l.replies[kept:])}
		n, err := fd.Receive(sock.Advance(l.in[:], 0))
		direct := min(uint64(n), l.into.Size)
		l.into, l.staged = l.into.After(direct), l.replies[:kept+n-int(direct)]
		if n == 0 {
			return err
		}
		if err := c.digest(l); err != nil {
			return err
		}
	}
	return nil
}

// digest acts on what is staged.
func (c *Context) digest(l *link) error {
	for {
		if l.getting {
			if l.into, l.staged = l.into.Fill(l.staged); l.into.Size > 0 {
				return nil
			}
			l.getting = false
			c.retire(l, 1)
		}
		if len(l.staged) < replySize {
			return nil
		}
		var r reply
		l.staged = l.staged[copy(cmem.BytesOf(&r), l.staged):]
		switch q := &l.queue; {
		case r.kind == replyDone && q.acknowledgeable(r.n) && !l.writing(r.n):
			c.retire(l, int(r.n))
		case r.kind == replyData && q.written > 0 && fetches(q.oldest) && r.n == q.oldest.Size():
			l.into, l.getting = localSpan(q.oldest), true
		case r.kind == replyRefused:
			return errs.Remote.Errorf("it refused an operation on memory that it has deregistered; see its log for why it stopped early")
		default:
			return errs.Remote.Errorf("it sent reply %d with count %d, which answers nothing", r.kind, r.n)
		}
	}
}

// writing reports whether the first n operations include all of a batch that is still
// being written, which no honest target can have applied.
func (l *link) writing(n uint64) bool { return len(l.out) > 0 && n == uint64(l.queue.written) }

// retire takes operations off the queue before it finishes them, after which they are their caller's.
func (c *Context) retire(l *link, n int) {
	for n > 0 {
		lane, run := l.queue.popRun(n)
		c.Data.Retire(lane, run)
		n -= run
	}
}
