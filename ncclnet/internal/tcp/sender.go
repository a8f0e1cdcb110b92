package tcp

import (
	"context"
	"fmt"

	"go.uber.org/atomic"

	"keel/internal/cmem"
	"keel/internal/datapath"
	"keel/internal/peer"
	"keel/internal/sock"
	"keel/internal/task"
	"keel/internal/wire"
	"keel/ncclnet/internal/comm"
)

// Sender is the end that dials.
type Sender struct {
	end
	streams peer.Handle
	pool    pool
	// large is the least size that may be spread over several streams.
	large uint32
	// sent counts what the streams have taken, and blocked wakes the tuner.
	sent    atomic.Uint64
	blocked task.Signal

	// The owner word guards these.
	headers [datapath.MaxGroups]header
	spans   [2 * datapath.MaxGroups]sock.Span
	batch   []header    // the messages that the main stream has not wholly taken
	out     []sock.Span // what is left of them, two spans each
	left    [datapath.MaxGroups]uint32
}

// NewSender returns the transport of a connection that was just opened.
func NewSender(c *comm.Comm) *Sender {
	s := &Sender{end: newEnd(c), blocked: task.NewSignal()}
	c.Data.Anchor().Handler = s
	s.pool.init(c.Settings.Socket.MinStripe)
	s.large = max(2*s.pool.least, datapath.EagerBytes+1)
	return s
}

// Run implements [comm.Transport].
func (s *Sender) Run(ctx context.Context) error {
	if err := s.connect(ctx); err != nil {
		return err
	}
	for {
		switch b, ending, err := s.next(ctx); {
		case err != nil:
			return err
		case ending != nil:
			s.Locked(func() { s.settle(ending) })
			return ending.Err
		case b != nil:
			if err := s.audit(b); err != nil {
				return comm.Garbled(err)
			}
		}
	}
}

// Witness implements [comm.Transport].
func (s *Sender) Witness() peer.Witness { return peer.Witness{Streams: s.statuses, Stranded: s.Fail} }

func (s *Sender) statuses(streams []sock.Status) ([]sock.Status, bool) {
	s.Data.Lock()
	defer s.Data.Unlock()
	streams = s.appendMain(streams)
	for c := range s.extras {
		// An idle one is not needed.
		if status, _ := c.Status(); status.Open && status.Queued && (status.Retries == 0 || c.Delivering()) {
			streams = append(streams, status)
		}
	}
	return streams, false
}

// settle ends the connection. It first finishes what the receiver has got, which the
// goroutine of an extra stream may be yet to record. It needs the owner word.
func (s *Sender) settle(e *peer.Ending) {
	if e.Notice != nil {
		s.Data.Settle(e.Notice.Done)
	}
	s.Fail(e.Err)
}

func (s *Sender) connect(life context.Context) error {
	ctx, cancel := s.SetupContext(life)
	defer cancel()
	for len(s.streams.Addrs) == 0 {
		switch b, ending, err := s.next(ctx); {
		case err != nil:
			return err
		case ending != nil:
			return ending.Err
		case b != nil:
			if err := wire.Decode(b, &s.streams); err != nil {
				return comm.Garbled(err)
			}
		}
	}
	c, err := s.Channel.DialStream(ctx, s.streams, mainLabel)
	if err != nil {
		return s.unopened("a TCP stream", err)
	}
	s.openExtras(life, c.Remote)
	return s.start(c)
}

// unopened explains a failed dial. A peer refuses streams once the channel has ended,
// and then that is the cause.
func (s *Sender) unopened(what string, err error) error {
	if ending := s.Channel.Ended(); ending != nil && !sock.Local(err) {
		return ending.Err
	}
	return fmt.Errorf("opening %s: %w", what, err)
}

// Halt implements [comm.Transport].
func (s *Sender) Halt(bool) {
	s.end.Halt(true)
	s.pool.stop()
}

// Handle implements [datapath.Handler]. Submitting and polling are the same here.
func (s *Sender) Handle(datapath.Event) {
	for s.main != nil && !s.Data.Failed() && (len(s.out) > 0 || s.gather()) {
		n, err := s.main.Send(s.out)
		if err != nil {
			s.broke(err)
			return
		}
		s.sent.Add(uint64(n))
		s.out = sock.Advance(s.out, n)
		for len(s.batch) > (len(s.out)+1)/2 {
			s.Data.Group(s.batch[0].seq).Finish()
			s.batch = s.batch[1:]
		}
		if len(s.out) > 0 {
			if s.batch[len(s.batch)-1].total >= s.large {
				s.blocked.Raise()
			}
			return
		}
	}
}

// gather makes a batch of the waiting messages, and reports whether there is one.
// A large message ends it, so that the next can still go to streams yet to be opened.
func (s *Sender) gather() bool {
	s.batch, s.out = s.headers[:0], s.spans[:0]
	for seq, group := range s.Data.Waiting {
		addr, size := group.First().Addr(), group.First().Size()
		if size >= s.large && s.pool.offer(job{header{seq: seq, total: size}, addr}) {
			s.left[seq%datapath.MaxGroups] = size
			s.blocked.Raise()
			continue
		}
		s.batch = append(s.batch, header{seq, size, 0, size})
		s.out = append(s.out, sock.SpanOf(cmem.BytesOf(&s.batch[len(s.batch)-1])), sock.Span{Addr: addr, Size: uint64(size)})
		if size >= s.large {
			break
		}
	}
	return len(s.out) > 0
}
