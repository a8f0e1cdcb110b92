package tcp

// The way of a send:
//
//  1. gather puts it in the main stream's batch, or hands a large one to the pool of extra streams.
//  2. A stream writes it. A small one has been copied by then, and is finished.
//  3. reclaim finishes a larger one once every stream has given its buffer back.

import (
	"context"
	"errors"
	"fmt"
	"slices"

	"keel/internal/cmem"
	"keel/internal/datapath"
	"keel/internal/peer"
	"keel/internal/sock"
	"keel/internal/stream"
	"keel/internal/wire"
	"keel/ncclnet/internal/comm"
)

// mainChunk is how much of a message the main stream takes before the pool is asked again.
const mainChunk = 4 << 20

// Sender is the end that dials.
type Sender struct {
	end
	pool pool
	// large is the least size that may be spread over several streams.
	large uint32
	// connected belongs to Run.
	connected bool

	// The owner word guards the rest.

	// batch is the chunks that the main stream has not wholly taken.
	batch []piece
	room  [datapath.MaxRecvGroups + 1]piece
	// rest is what is left of a large message that the main stream has begun.
	rest job
	cork cork
	// lent has an entry for each message that streams may borrow, of which open are unfinished.
	lent [datapath.MaxRecvGroups]lentMessage
	open int
	// unwritten counts the bytes of those that no stream has taken yet.
	unwritten uint64
}

// piece is a chunk that ends at a position of its stream.
type piece struct {
	header
	end stream.Position
}

// lentMessage is a send that finishes when all of it is written, and no stream needs its buffer.
type lentMessage struct {
	unwritten uint32
	loans     []loan
}

// loan says that a stream may need the buffer for what it has written before a position.
type loan struct {
	stream *stream.Stream
	end    stream.Position
}

// NewSender returns the transport of a connection that was just opened.
func NewSender(c *comm.Comm) *Sender {
	s := &Sender{end: end{comm: c}}
	c.Data.Anchor().Handler = s
	s.pool.least = leastChunk(c.Instance.Settings.Socket.MinStripe)
	s.large = max(2*s.pool.least, datapath.EagerBytes+1)
	return s
}

// Begin implements [comm.Transport]. The receiver has the first word.
func (s *Sender) Begin(life context.Context) error {
	s.beginSetup(life)
	return nil
}

// Run implements [comm.Transport].
func (s *Sender) Run(life context.Context) error {
	for {
		var err error
		switch b, ending := s.comm.Channel.Next(); {
		case b != nil && s.connected:
			err = s.takeReport(b)
		case b != nil:
			err = s.connect(life, b)
		case ending != nil:
			s.comm.Locked(func() { s.settle(ending) })
			return ending.Err
		case s.connected:
			return nil
		default:
			return s.setupErr()
		}
		if err != nil {
			return err
		}
	}
}

func (s *Sender) takeReport(message []byte) error {
	var report lossReport
	if err := wire.Decode(message, &report); err != nil {
		return comm.Garbled(err)
	}
	s.lose(report)
	return nil
}

// Witness implements [comm.Transport].
func (s *Sender) Witness() peer.Witness {
	return peer.Witness{Streams: s.statuses, Ask: s.askMain, Stranded: s.comm.Fail}
}

func (s *Sender) statuses(streams []sock.Status) ([]sock.Status, bool) {
	s.comm.Data.Lock()
	defer s.comm.Data.Unlock()
	streams = s.appendMain(streams)
	for _, extra := range s.extras {
		// An idle one is not needed.
		if status, _ := extra.Status(); status.Open && status.Queued {
			streams = append(streams, status)
		}
	}
	return streams, false
}

// settle ends the connection. It first finishes what the kernel has taken, and what the receiver
// has got, which the goroutine of an extra stream may be yet to record. It needs the owner word.
func (s *Sender) settle(e *peer.Ending) {
	s.Halt(true)
	s.reclaim()
	delivered := s.comm.Data.Done()
	if e.Notice != nil {
		delivered = e.Notice.Done
	}
	if !s.comm.Data.Settle(delivered) {
		s.comm.Data.Settle(s.comm.Data.Done())
	}
	s.comm.Fail(e.Err)
}

// connect dials the main stream where the receiver's first message says.
func (s *Sender) connect(life context.Context, message []byte) error {
	defer s.endSetup()
	offer, err := stream.ParseOffer(message)
	if err != nil {
		return comm.Garbled(err)
	}
	ctx, stop := s.comm.Channel.Context(s.setup)
	defer stop()
	routes := s.comm.Instance.Streams.Routes(s.comm.Device.Members, offer)
	config := s.streamConfig(mainLabel)
	config.Polled = true
	main, err := routes[0].Dial(ctx, config, uint64(mainLabel), s.comm.Channel.DialStream)
	if err != nil {
		return s.unopened(err)
	}
	if !s.enrol(mainLabel, main) {
		return stream.ErrClosed
	}
	s.startPool(life, offer.Handle.Node, routes)
	s.connected = true
	s.comm.Ready()
	return nil
}

// unopened explains a failed dial. A peer refuses streams once the channel has ended,
// and then that is the cause.
func (s *Sender) unopened(err error) error {
	if ending := s.comm.Channel.Ended(); ending != nil && !sock.Local(err) {
		return ending.Err
	}
	return fmt.Errorf("opening a TCP stream: %w", err)
}

func (s *Sender) streamConfig(l label) stream.Config {
	return stream.Config{Name: s.comm.String, Tasks: &s.comm.Tasks, Changed: func() {
		s.comm.Locked(func() {
			if changed := s.find(l); changed != nil {
				s.publish()
				s.check(changed.Err())
			}
		})
	}}
}

// check fails the connection for a stream's error, if it has one. It needs the owner word.
func (s *Sender) check(err error) {
	if err != nil && !errors.Is(err, stream.ErrClosed) {
		s.broke(err)
	}
}

// Halt implements [comm.Transport].
func (s *Sender) Halt(bool) {
	s.end.Halt(true)
	s.finishKept()
	s.pool.stop()
}

// Handle implements [datapath.Handler]. Submitting and polling are the same here.
func (s *Sender) Handle(datapath.Event) {
	if s.main == nil || s.halted || s.comm.Data.Failed() {
		return
	}
	s.finishKept()
	s.transmit()
	s.uncork()
	s.reclaim()
}

// transmit writes batches for as long as the main stream takes them whole.
func (s *Sender) transmit() {
	for out := &s.main.Out; !out.Idle() || s.gather(); {
		done, err := s.flush()
		for len(s.batch) > 0 && s.batch[0].end <= out.Written() {
			s.wrote(s.main, s.batch[0])
			s.batch = s.batch[1:]
		}
		if err != nil {
			s.broke(err)
		}
		if !done {
			if last := s.batch[len(s.batch)-1]; last.total >= s.large {
				s.pool.demand(last.end)
			}
			return
		}
	}
}

// gather makes a batch of the waiting messages, and reports whether there is one.
// A large message ends it, so that the next can still go to streams yet to be opened.
func (s *Sender) gather() bool {
	s.batch = s.room[:0]
	if s.rest.offset < s.rest.total && !s.spread() {
		return true
	}
	for seq, group := range s.comm.Data.Waiting {
		m := group.First()
		j := job{header{seq: seq, total: m.Size()}, m.Addr()}
		if j.total >= stream.LeastLoan {
			s.lent[seq%datapath.MaxRecvGroups].unwritten = j.total
			s.unwritten += uint64(j.total)
			s.open++
		}
		if j.total < s.large {
			s.add(j.cut(j.total))
			continue
		}
		s.rest = j
		if !s.spread() {
			break
		}
	}
	return len(s.batch) > 0
}

// spread reports whether the pool has taken the rest of a large message. If not, it puts a chunk of it in the batch.
func (s *Sender) spread() bool {
	if s.pool.offer(s.rest) {
		s.rest = job{}
		return true
	}
	s.add(s.rest.cut(mainChunk))
	if s.pool.fused() {
		s.pool.demand(s.batch[len(s.batch)-1].end)
	}
	return false
}

func (s *Sender) add(chunk job) { s.batch = append(s.batch, chunk.addTo(s.main)) }

// wrote records a chunk that a stream has taken. It needs the owner word.
func (s *Sender) wrote(by *stream.Stream, p piece) {
	if p.total < stream.LeastLoan {
		s.comm.Data.Group(p.seq).Finish()
		return
	}
	m := &s.lent[p.seq%datapath.MaxRecvGroups]
	m.unwritten -= p.size
	s.unwritten -= uint64(p.size)
	if at := slices.IndexFunc(m.loans, func(l loan) bool { return l.stream == by }); at >= 0 {
		m.loans[at].end = p.end
	} else {
		m.loans = append(m.loans, loan{by, p.end})
	}
}

// reclaim finishes, in order, the messages whose buffers the streams give back. It needs the owner word.
func (s *Sender) reclaim() {
	busy := s.unwritten > 0
	for seq := s.comm.Data.Done(); s.open > 0 && seq != s.comm.Data.Submitted(); seq++ {
		group, m := s.comm.Data.Group(seq), &s.lent[seq%datapath.MaxRecvGroups]
		if group.Finished() {
			continue
		}
		if m.unwritten > 0 || len(m.loans) == 0 {
			return
		}
		m.loans = slices.DeleteFunc(m.loans, func(l loan) bool { return s.halted || l.stream.Reclaim(l.end, busy) })
		if len(m.loans) > 0 {
			return
		}
		group.Finish()
		s.open--
	}
}

// job is a message, or a chunk of one.
type job struct {
	header
	addr cmem.Addr // of the message
}

// cut takes a chunk of at most some bytes off the front.
func (j *job) cut(most uint32) job {
	chunk := *j
	chunk.size = min(most, j.total-j.offset)
	j.offset += chunk.size
	return chunk
}

// addTo puts a chunk in a stream's batch.
func (j job) addTo(s *stream.Stream) piece {
	payload := sock.Span{Addr: j.addr + cmem.Addr(j.offset), Size: uint64(j.size)}
	return piece{j.header, s.Out.Add(cmem.BytesOf(&j.header), payload)}
}
