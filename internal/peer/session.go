package peer

import (
	"bufio"
	"errors"
	"fmt"
	"net/netip"
	"slices"
	"strings"
	"sync"
	"time"

	"keel/internal/errs"
	"keel/internal/sock"
	"keel/internal/task"
	"keel/internal/wire"
)

const (
	// Both ends may redial at once, on several addresses. A further connection
	// replaces the oldest, which is the likeliest to be dead.
	maxLinks = 4
	ackEvery = 32
)

// sessionID names one end of a session; a node that dials itself holds both.
type sessionID struct {
	token Token
	owner bool
}

// session is a reliable, ordered exchange of frames with one peer.
type session struct {
	node    *Node
	process *process
	id      sessionID
	// searched is when the last search began. It belongs to the goroutine that searches.
	searched instant

	mu     sync.Mutex
	peer   Peer
	worked netip.Addr // where the peer last was
	links  []*controlLink
	known  bool // see [Handle.Known]
	// While searching, lost is since when nothing has led to the peer, obstacle what the
	// dials meet, and hindrance why this host cannot make any.
	searching           bool
	lost                instant
	obstacle, hindrance error
	// trouble is what the peer has confided.
	trouble  string
	ending   *Ending
	unacked  [][]byte // the frames after acked
	acked    uint64
	received uint64
	told     uint64 // the latest acknowledgement sent
	channels map[uint64]*Channel
	opened   uint64
}

// controlLink is one TCP connection of a session. Its fields are the session's to guard.
type controlLink struct {
	conn      *sock.Conn
	keepAlive time.Duration
	backlog   []byte // what the socket has not taken yet
	writing   bool   // a goroutine is waiting to write it
	holding   bool   // the kernel may be holding frames back for others
}

// newSession needs n.mu.
func (n *Node) newSession(id sessionID, peer Peer) *session {
	p := n.acquireLocked(peer.Key)
	s := &session{node: n, process: p, id: id, peer: peer, searched: never, lost: never, channels: map[uint64]*Channel{}}
	n.sessions[id] = s
	n.sessionCount.Add(1)
	p.sessions = append(p.sessions, s)
	if n.trouble != nil {
		s.confide(n.trouble)
	}
	return s
}

// urgency is whether a frame may wait in the kernel to share a packet.
type urgency bool

const (
	alone      urgency = true
	withOthers urgency = false
)

// send needs s.mu. It never waits.
func (s *session) send(kind frameKind, channel uint64, body []byte) {
	s.post(frame{kind: kind, channel: channel, body: body}, alone)
}

// post numbers a frame and writes it on every link. It needs s.mu.
func (s *session) post(f frame, when urgency) {
	if s.ending != nil {
		return
	}
	s.told = s.received
	f.seq = s.acked + uint64(len(s.unacked)) + 1
	f.ack = s.received
	b := f.bytes()
	s.unacked = append(s.unacked, b)
	// Every link has the frame before any writes. So a panic, which fails only its own connection, leaves no gap.
	for _, l := range s.links {
		l.backlog = append(l.backlog, b...)
	}
	for _, l := range s.links {
		s.write(l, when)
	}
}

// write gives the socket what it takes of the backlog at once, and a goroutine the rest. It needs s.mu.
func (s *session) write(l *controlLink, when urgency) {
	l.holding = when == withOthers
	if l.writing {
		return
	}
	n, _ := l.conn.WriteSome(l.backlog, l.holding) // the goroutine meets the error again, or the reader does
	l.backlog = slices.Delete(l.backlog, 0, n)
	if len(l.backlog) > 0 {
		l.writing = true
		s.node.tasks.Go(func() { s.drain(l) })
	}
}

func (s *session) drain(l *controlLink) {
	for {
		s.mu.Lock()
		b := l.backlog
		l.backlog, l.writing = nil, len(b) > 0
		s.mu.Unlock()
		if len(b) == 0 {
			return
		}
		if err := l.conn.WriteAll(b); err != nil {
			// What the peer sent before it left is for the reader to find.
			l.conn.StopReading()
			return
		}
	}
}

func (s *session) read(l *controlLink) {
	task.GrowStack(task.Stack8KiB)
	r := bufio.NewReaderSize(l.conn, 2048)
	for {
		f, err := readFrame(r)
		if err == nil {
			err = s.take(f)
		}
		if errors.As(err, new(errGarbled)) {
			s.end(&Ending{Err: errs.Remote.Errorf("%s sent %w on the control channel", s.name(), err)})
		}
		if err != nil {
			s.lose(l, err)
			return
		}
	}
}

func (s *session) name() string {
	s.mu.Lock()
	defer s.mu.Unlock()
	return s.peer.String()
}

// take acts on a frame, unless another link has brought it already.
func (s *session) take(f frame) error {
	then, err := s.receive(f)
	if then != nil {
		then()
	}
	return err
}

func (s *session) receive(f frame) (then func(), err error) {
	s.mu.Lock()
	defer s.mu.Unlock()
	then, err = s.dispatch(f)
	// A peer that speaks may be missing what is held back, which then leaves with the acknowledgement.
	if s.received-s.told >= ackEvery || slices.ContainsFunc(s.links, func(l *controlLink) bool { return l.holding }) {
		s.send(frameAck, 0, nil)
	}
	return then, err
}

// dispatch needs s.mu, and returns what is to be done without it.
func (s *session) dispatch(f frame) (then func(), err error) {
	if s.ending != nil || f.seq <= s.received {
		return nil, nil
	}
	if f.seq != s.received+1 || f.ack > s.acked+uint64(len(s.unacked)) {
		return nil, errGarbled{fmt.Errorf("frame %d, acknowledging %d, after frame %d", f.seq, f.ack, s.received)}
	}
	s.received++
	if f.ack > s.acked {
		s.unacked, s.acked = slices.Delete(s.unacked, 0, int(f.ack-s.acked)), f.ack
	}
	ch := s.channels[f.channel]
	switch {
	case f.kind == frameGoodbye:
		ending := &Ending{Orderly: true, Err: errs.Remote.Errorf("%s %w and shut down; see its log for why it stopped early", s.peer, ErrLeft)}
		return func() {
			s.process.depart()
			s.end(ending)
		}, nil
	case f.kind == frameExit:
		return s.process.expectExit, nil
	case f.kind == frameQuery:
		return s.passQuery(f.body), nil
	case f.kind == frameTrouble:
		var n Notice
		if err := wire.Decode(f.body, &n); err != nil {
			return nil, errGarbled{err}
		}
		s.trouble = n.Reason
	case f.kind == frameOpen:
		if s.id.owner || ch != nil || len(f.body) < len(Token{}) {
			return nil, errGarbled{errors.New("a bad request for a channel")}
		}
		ch = s.newChannel(f.channel)
		ch.engaged = true
		return func() { s.node.deliver(ch, Token(f.body), f.body[len(Token{}):]) }, nil
	case ch == nil: // closed here already
	case f.kind == frameMessage:
		if len(ch.inbox) == maxInbox {
			return nil, errGarbled{fmt.Errorf("more than %d messages unanswered", maxInbox)}
		}
		ch.inbox, ch.engaged = append(ch.inbox, f.body), true
		ch.wake()
	case f.kind == frameClose:
		var n Notice
		if err := wire.Decode(f.body, &n); err != nil {
			return nil, errGarbled{err}
		}
		ch.end(s.explain(n.ending(s.peer)))
	}
	return nil, nil
}

func (n *Node) deliver(ch *Channel, t Token, first []byte) {
	if opened := n.service(t).Opened; opened != nil {
		opened(ch, first)
	} else {
		ch.Close(Failure(ErrNotListening))
	}
}

// open returns nil if the session has ended.
func (s *session) open(body []byte) *Channel {
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.ending != nil {
		return nil
	}
	s.opened++
	s.send(frameOpen, s.opened, body)
	return s.newChannel(s.opened)
}

func (s *session) confide(trouble error) {
	notice := Failure(trouble)
	s.mu.Lock()
	defer s.mu.Unlock()
	s.send(frameTrouble, 0, wire.Encode(&notice))
}

// explain adds what the peer has confided to the news that it has stopped. It needs s.mu.
func (s *session) explain(e *Ending) *Ending {
	explained := *e
	switch {
	case s.trouble == "":
	case e.Verdict == Died:
		explained.Err = errs.Remote.Errorf("%s has stopped, after it reported: %s", s.peer, s.trouble)
	case e.Orderly:
		explained.Err = errs.Remote.Errorf("%s %w, after it reported: %s", s.peer, ErrLeft, s.trouble)
	case e.Notice != nil && !strings.Contains(e.Notice.Reason, s.trouble): // so as not to say it twice
		explained.Err = fmt.Errorf("%w; before that it reported: %s", e.Err, s.trouble)
	}
	return &explained
}

func (s *session) announceExit() {
	s.mu.Lock()
	defer s.mu.Unlock()
	s.send(frameExit, 0, nil)
}

func (s *session) leave() {
	s.mu.Lock()
	s.send(frameGoodbye, 0, nil)
	s.mu.Unlock()
	s.end(&Ending{Err: errClosed})
}

// end passes e on to every channel, and releases the session.
func (s *session) end(e *Ending) {
	s.mu.Lock()
	if s.ending == nil {
		e = s.explain(e)
		s.ending = e
		for _, ch := range s.channels {
			ch.end(e)
		}
		for _, l := range s.links {
			_ = l.conn.Close()
		}
		s.links, s.unacked = nil, nil
	}
	s.mu.Unlock()
	s.node.forget(s)
}
