package tcp

// The way of an operation at its origin:
//
//  1. Handle puts it in the queue of its link. The first on a link has the stream dialled.
//  2. write gives the stream a batch of requests, with the data of their puts.
//  3. read takes the replies, and the data of gets. A reply finishes the oldest operations.

import (
	"cmp"
	"errors"
	"fmt"
	"slices"
	"sync/atomic"

	"keel/gin/internal/engine"
	"keel/internal/cmem"
	"keel/internal/datapath"
	"keel/internal/errs"
	"keel/internal/peer"
	"keel/internal/sock"
	"keel/internal/stream"
)

// replyStage is how much one read may take of the replies.
const replyStage = 1 << 10

// originLink is the way to one target, which all of a context's lanes to it share.
type originLink struct {
	peer  int
	offer *stream.Offer
	// dialled is all its streams, for those who do not have the owner word. A list is never changed.
	dialled atomic.Pointer[[]*stream.Stream]
	// unwatch is set by the goroutine that dials.
	unwatch func()

	// The owner word guards the rest.

	// stream is nil until it has been dialled.
	stream *stream.Stream
	queue  queue
	// answered is where the request of the oldest operation begins.
	answered stream.Position
	// getting says that the stream is bringing the data of the oldest operation.
	getting                 bool
	listed, waiting, closed bool
	eagerPuts
	stripes
}

// streams returns those that have been dialled, the link's own first.
func (l *originLink) streams() []*stream.Stream {
	if list := l.dialled.Load(); list != nil {
		return *list
	}
	return nil
}

// publish adds to [originLink.streams]. It needs the owner word.
func (l *originLink) publish(s *stream.Stream) {
	l.dialled.Store(new(append(slices.Clone(l.streams()), s)))
}

// awaitsReplies reports whether something that has been given to the stream has no reply yet.
func (l *originLink) awaitsReplies() bool { return l.queue.written > 0 || l.unconfirmed > 0 }

func (l *originLink) close() {
	l.closed = true
	l.queue = queue{}
	l.eagerPuts = eagerPuts{}
	for _, s := range l.streams() {
		s.Close()
	}
}

// Handle implements [datapath.Handler].
func (tr *Transport) Handle(e datapath.Event) {
	tr.spec.Data.Waiting(func(op *datapath.Op) {
		l := tr.links[op.Lane()%tr.spec.Ranks]
		l.queue.push(op)
		if !l.listed {
			l.listed = true
			tr.busy = append(tr.busy, l)
		}
	})
	tr.busy = slices.DeleteFunc(tr.busy, func(l *originLink) bool {
		tr.drive(l, e == datapath.Poll)
		l.listed = !l.queue.empty()
		return !l.listed
	})
}

// drive writes what the stream takes, and with read takes in the replies.
func (tr *Transport) drive(l *originLink, read bool) {
	if l.idle() {
		return
	}
	if l.stream == nil {
		tr.background(l, (*Transport).dial)
		return
	}
	switch err := tr.exchange(l, read); {
	case l.idle():
	case err != nil:
		tr.fail(l, err)
	case l.op != nil:
		tr.background(l, (*Transport).awaitPoll)
	case !l.stream.Out.Idle():
		tr.background(l, (*Transport).awaitRoom)
	}
	if l.unconfirmed > 0 {
		tr.confirmLater(l)
	}
}

func (tr *Transport) exchange(l *originLink, read bool) error {
	for {
		if l.op != nil && !l.awaitsReplies() {
			if done, err := tr.stripe(l); !done {
				return err
			}
		}
		err := tr.write(l)
		// A target that has left may have acknowledged everything that mattered first.
		if err == nil && (read || l.op != nil || l.unconfirmed >= mostUnconfirmed) || err != nil && !sock.Local(err) {
			err = cmp.Or(tr.read(l), err)
		}
		if err != nil || l.op == nil || l.awaitsReplies() {
			return err
		}
	}
}

// background has a goroutine wait, unless one does, and then drive the link. Like
// a NIC, it moves data whether or not the origin makes another call.
func (tr *Transport) background(l *originLink, wait func(*Transport, *originLink) error) {
	if l.waiting {
		return
	}
	l.waiting = true
	tr.tasks.Go(func() {
		err := wait(tr, l)
		tr.spec.Locked(func() {
			l.waiting = false
			if err != nil {
				tr.fail(l, err)
			} else {
				tr.drive(l, false)
			}
		})
	})
}

// awaitRoom leaves the stream's error for the next write to find.
func (tr *Transport) awaitRoom(l *originLink) error {
	_ = l.streams()[0].AwaitRoom()
	return nil
}

func (tr *Transport) streamConfig(l *originLink) stream.Config {
	return stream.Config{
		Name:     func() string { return fmt.Sprintf("%s to rank %d", tr.spec.Data.Anchor().Name(), l.peer) },
		Tasks:    &tr.tasks,
		Changed:  func() { tr.spec.Locked(func() { tr.drive(l, true) }) },
		Answered: true,
		Stage:    replyStage,
	}
}

// label returns how a target knows one of this rank's streams. The link's own has the number 0.
func (tr *Transport) label(number int) uint64 { return uint64(number*tr.spec.Ranks + tr.spec.Rank) }

func (tr *Transport) dial(l *originLink) error {
	routes := tr.spec.Instance.Streams.Routes(tr.spec.Device.Members, l.offer)
	s, err := routes[0].Dial(tr.ctx, tr.streamConfig(l), tr.label(0), tr.spec.Instance.Node.DialStream)
	if err != nil {
		return err
	}
	s.Mute(true) // no goroutine waits for a reply
	tr.spec.Locked(func() {
		l.stream = s
		for _, route := range routes[1:] {
			l.members = append(l.members, &member{route: route})
		}
		l.publish(s)
		if l.closed {
			l.close()
		}
	})
	l.unwatch = tr.spec.Instance.Node.Watch(l.offer.Handle, tr.witness(l))
	return nil
}

// witness reports on a link's stream. The group knows only of its neighbours, and of
// nothing while another address answers.
func (tr *Transport) witness(l *originLink) peer.Witness {
	return peer.Witness{
		Streams: func(streams []sock.Status) (_ []sock.Status, awaited bool) {
			tr.spec.Data.Lock()
			defer tr.spec.Data.Unlock()
			for _, s := range l.streams() {
				status, ok := s.Status()
				// An idle further stream is not needed, and the end of a stream that nobody needs is no news.
				if ok && (s == l.stream || l.op != nil) && (status.Open || !l.idle()) {
					streams = append(streams, status)
				}
			}
			return streams, !l.idle()
		},
		Ask: func() {
			tr.spec.Locked(func() {
				for _, s := range l.streams() {
					s.Ask()
				}
			})
		},
		Stranded: func(err error) { tr.spec.Locked(func() { tr.fail(l, err) }) },
	}
}

func (tr *Transport) fail(l *originLink, err error) {
	to := l.offer.Handle.Addrs[0]
	switch {
	case errors.Is(err, stream.ErrRefused):
		err = errs.Remote.Errorf("the rank at %s no longer takes this TCP stream; it has closed its context or given this rank up, see its log", to)
	case errors.As(err, new(errs.Class)):
	case sock.Local(err):
		err = fmt.Errorf("the TCP stream to %s failed on this host: %w; see dmesg, and the limits on memory and descriptors", to, err)
	default:
		err = errs.Remote.Errorf("the TCP stream to %s ended (%w); the rank has closed its context or died, see its log", to, err)
	}
	if l.unconfirmed > 0 {
		_ = tr.read(l) // the replies may have come before the failure
	}
	if l.unconfirmed > 0 && tr.ctx.Err() == nil {
		tr.spec.Lost(l.peer, err)
	}
	tr.halt(l, &engine.RankError{Rank: l.peer, Err: err}, false)
}

// Halt implements [engine.Transport]. The other lanes to that peer go with the stream.
func (tr *Transport) Halt(lane int, err error, harmless bool) {
	tr.spec.Locked(func() {
		if l := tr.links[lane%tr.spec.Ranks]; l != nil {
			tr.halt(l, err, harmless)
		}
	})
}

// halt needs the owner word.
func (tr *Transport) halt(l *originLink, err error, harmless bool) {
	if l.closed {
		return
	}
	l.close()
	for index := range tr.spec.Indices {
		tr.spec.Data.FailLane(tr.spec.Position(index, l.peer), err, harmless)
	}
	tr.tasks.Go(tr.spec.Data.Anchor().Announce)
}

func (tr *Transport) write(l *originLink) error {
	for out := &l.stream.Out; !out.Idle() || tr.gather(l); {
		done, err := out.Flush()
		tr.finishEager(l)
		if !done {
			return err
		}
	}
	return nil
}

// gather makes a batch of the unwritten operations, and reports whether there is one.
func (tr *Transport) gather(l *originLink) bool {
	out := &l.stream.Out
	for op := l.queue.unwritten; op != nil && !out.Full() && !l.takes(op); op = l.queue.unwritten {
		if len(l.members) > 0 && op.Size() >= leastStriped {
			tr.openRails(l)
		}
		r := requestOf(op)
		l.markEager(&r)
		l.queue.write()
		out.Add(cmem.BytesOf(&r), r.payload(op.Local()))
	}
	return !out.Idle()
}

func requestOf(op *datapath.Op) request {
	remote := op.Remote()
	r := request{kind: op.Kind(), size: op.Size(), key: remote.Key, at: remote.Addr}
	if signal, value, signals := op.Signal(); signals {
		r.signals, r.signalKey, r.signalAt, r.value = 1, signal.Key, signal.Addr, value
	}
	return r
}

func localSpan(op *datapath.Op) sock.Span { return sock.Span{Addr: op.Local(), Size: op.Size()} }

// payload returns what follows the request of an operation whose local memory is at an address.
func (r *request) payload(local cmem.Addr) sock.Span {
	if r.kind != datapath.Put {
		return sock.Span{}
	}
	return sock.Span{Addr: local, Size: r.size}
}

// read takes in the replies that have arrived.
func (tr *Transport) read(l *originLink) error {
	for l.awaitsReplies() {
		n, _, err := l.stream.In.Fill()
		if n == 0 {
			return err
		}
		if err := tr.digest(l); err != nil {
			return err
		}
	}
	return nil
}

// digest acts on what is staged.
func (tr *Transport) digest(l *originLink) error {
	in, q := &l.stream.In, &l.queue
	for {
		if l.getting {
			if !in.Payload() {
				return nil
			}
			l.getting = false
			tr.retire(l, 1)
		}
		var r reply
		if !in.Header(cmem.BytesOf(&r)) {
			return nil
		}
		if r.kind == replyDone {
			confirmed := min(r.n, l.unconfirmed)
			l.unconfirmed -= confirmed
			r.n -= confirmed
		}
		switch {
		case r.kind == replyDone && q.acknowledgeable(r.n) && l.answer(int(r.n)):
			tr.retire(l, int(r.n))
		case r.kind == replyData && l.unconfirmed == 0 && q.written > 0 && fetches(q.oldest) && r.n == q.oldest.Size() && l.answer(1):
			in.Expect(localSpan(q.oldest))
			l.getting = true
		default:
			return errUnexpected(r)
		}
	}
}

func errUnexpected(r reply) error {
	if r.kind == replyRefused {
		return errs.Remote.Errorf("it refused an operation on memory that it has deregistered; see its log for why it stopped early")
	}
	return errs.Remote.Errorf("it sent reply %d with count %d, which answers nothing", r.kind, r.n)
}

// answer moves past the requests of the oldest n operations. It reports false if the stream has
// not taken all of those, so that no honest target can have applied them.
func (l *originLink) answer(n int) bool {
	end := l.answered
	for op := l.queue.oldest; n > 0; n-- {
		end += stream.Position(requestSize)
		if op.Kind() == datapath.Put {
			end += stream.Position(op.Size())
		}
		op = op.Behind()
	}
	if end > l.stream.Out.Written() {
		return false
	}
	l.answered = end
	return true
}

// retire finishes operations that have had their reply.
func (tr *Transport) retire(l *originLink, n int) {
	if l.unconfirmed == 0 {
		l.stream.Answer(l.answered)
	}
	tr.finish(l, n)
}

// finish takes operations off the queue before it finishes them, after which they are their caller's.
func (tr *Transport) finish(l *originLink, n int) {
	for n > 0 {
		lane, run := l.queue.popRun(n)
		tr.spec.Data.Retire(lane, run)
		n -= run
	}
}
