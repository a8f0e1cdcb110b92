package peer

import (
	"errors"
	"fmt"
	"time"

	"keel/internal/errs"
	"keel/internal/task"
	"keel/internal/wire"
)

// maxInbox bounds what a peer may send ahead. The protocols on channels are
// requests and replies, so they stay far below it.
const maxInbox = 256

// ErrNotListening is what a peer is told when it opens a channel too late.
var ErrNotListening = errors.New("its listener is closed, or the handle is stale")

// ErrLeft marks the error of an orderly ending.
var ErrLeft = errors.New("has closed the connection")

// Notice is the last message on a channel.
type Notice struct {
	// Class is None for an orderly close.
	Class  errs.Class
	Reason string
	// Done is how far the sender had got, in the terms of the channel's user.
	Done uint32
}

// Failure returns the notice that reports err, which may be nil.
func Failure(err error) Notice {
	if err == nil {
		return Notice{}
	}
	return Notice{Class: errs.ClassOf(err), Reason: err.Error()}
}

// Code implements [wire.Message].
func (n *Notice) Code(c *wire.Coder) {
	wire.Int(c, &n.Class)
	c.Text(&n.Reason)
	wire.Int(c, &n.Done)
}

func (n Notice) ending(from Peer) *Ending {
	e := &Ending{Notice: &n, Orderly: n.Class == errs.None}
	switch n.Class {
	case errs.None:
		e.Err = errs.Remote.Errorf("%s %w; see its log for why it stopped early", from, ErrLeft)
	case errs.Usage: // both ends share the blame for a mismatch
		e.Err = errs.Usage.Errorf("%w", &PeerError{from.String(), n.Reason})
	default:
		e.Err = errs.Remote.Errorf("%w", &PeerError{from.String(), n.Reason})
	}
	return e
}

// PeerError is a failure that the peer reported, in its own words.
type PeerError struct{ Peer, Reason string }

func (e *PeerError) Error() string { return e.Peer + " reports: " + e.Reason }

// Ending is why nothing more will come on a channel.
type Ending struct {
	// Orderly says that the peer left of its own accord and without an error.
	Orderly bool
	// Notice is nil if the peer sent none.
	Notice *Notice
	// Err is for the operations that cannot finish now. It is never nil.
	Err error
}

// Channel carries one connection's messages, in order and once each. Nothing on
// it blocks. Whoever gets a channel closes it.
type Channel struct {
	// Wake is raised by a message, by the ending, and when the peer becomes suspect.
	Wake task.Signal

	session *session
	id      uint64
	// The session's lock guards these.
	inbox  [][]byte
	ending *Ending
}

// newChannel needs s.mu.
func (s *session) newChannel(id uint64) *Channel {
	ch := &Channel{Wake: task.NewSignal(), session: s, id: id}
	s.channels[id] = ch
	return ch
}

// end needs the session's lock.
func (ch *Channel) end(e *Ending) {
	ch.ending = e
	delete(ch.session.channels, ch.id)
	ch.Wake.Raise()
}

// Peer returns who is at the other end, as far as that is known yet.
func (ch *Channel) Peer() Peer {
	ch.session.mu.Lock()
	defer ch.session.mu.Unlock()
	return ch.session.peer
}

// Send sends the parts as one message.
func (ch *Channel) Send(parts ...wire.Message) {
	body := wire.Encode(parts...)
	ch.session.mu.Lock()
	defer ch.session.mu.Unlock()
	if ch.ending == nil {
		ch.session.send(frameMessage, ch.id, body)
	}
}

// Next returns the oldest message. If there is none it returns the ending, or neither.
func (ch *Channel) Next() ([]byte, *Ending) {
	ch.session.mu.Lock()
	defer ch.session.mu.Unlock()
	if len(ch.inbox) == 0 {
		return nil, ch.ending
	}
	message := ch.inbox[0]
	ch.inbox = ch.inbox[1:]
	return message, nil
}

// Ended returns the ending, if any, whether or not messages are unread.
func (ch *Channel) Ended() *Ending {
	ch.session.mu.Lock()
	defer ch.session.mu.Unlock()
	return ch.ending
}

// Quiet returns how long a suspect peer has not been heard from, and 0 for any other.
func (ch *Channel) Quiet() time.Duration {
	s := ch.session
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.lost.IsZero() || ch.ending != nil {
		return 0
	}
	return time.Since(s.lost)
}

// Silence returns the error for a peer that has been quiet for too long.
func (ch *Channel) Silence() error {
	peer := ch.Peer()
	return errs.Remote.Errorf("%s is silent on every path (%s) and NCCL_KEEL_PEER_TIMEOUT (%s) has run out; check that its host is up and its network",
		peer, fmt.Sprint(peer.Addrs), ch.session.node.settings.PeerTimeout)
}

// Hurry says that an answer is overdue. The session's link may run over the very
// NIC that has failed, so another is dialled without waiting for keepalives.
func (ch *Channel) Hurry() {
	s := ch.session
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.ending != nil || s.dialling || len(s.peer.Addrs) < 2 || time.Since(s.redialled) < redialTimeout {
		return
	}
	s.redialled = time.Now()
	s.node.tasks.Go(s.reinforce)
}

// Close sends n, unless the channel has ended. It may be called again.
func (ch *Channel) Close(n Notice) {
	s := ch.session
	s.mu.Lock()
	defer s.mu.Unlock()
	if ch.ending == nil {
		s.send(frameClose, ch.id, wire.Encode(&n))
		ch.end(&Ending{Err: errors.New("the connection is closed")})
	}
}
