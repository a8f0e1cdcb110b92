package peer

import (
	"context"
	"errors"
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
	// Verdict is the one that ended the channel, or Unknown.
	Verdict Verdict
	// Err is for the operations that cannot finish now. It is never nil.
	Err error
}

// Channel carries one connection's messages, in order and once each. Nothing on
// it blocks. Whoever gets a channel closes it.
type Channel struct {
	// Wake is raised by a message, by the ending, and when [Channel.Hindered] has news.
	Wake task.Signal

	session *session
	id      uint64
	opened  instant
	// The session's lock guards these.
	inbox  [][]byte
	ending *Ending
	// engaged says that the peer has had a word on it.
	engaged bool
	// suspects is what [Channel.Suspect] has said.
	suspects bool
	// cancel ends the context of [Channel.Context].
	cancel context.CancelCauseFunc
	onWake func()
}

// newChannel needs s.mu.
func (s *session) newChannel(id uint64) *Channel {
	ch := &Channel{Wake: task.NewSignal(), session: s, id: id, opened: now()}
	s.channels[id] = ch
	return ch
}

// end needs the session's lock.
func (ch *Channel) end(e *Ending) {
	ch.ending = e
	delete(ch.session.channels, ch.id)
	ch.wake()
	if ch.cancel != nil {
		ch.cancel(e.Err)
	}
}

// wake needs the session's lock.
func (ch *Channel) wake() {
	ch.Wake.Raise()
	if ch.onWake != nil {
		ch.onWake()
	}
}

// OnWake has f called whenever the channel raises Wake, and at once if it has done so.
// f must neither wait nor use the channel.
func (ch *Channel) OnWake(f func()) {
	s := ch.session
	s.mu.Lock()
	defer s.mu.Unlock()
	ch.onWake = f
	if len(ch.inbox) > 0 || ch.ending != nil || s.hindrance != nil {
		f()
	}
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

// Context returns a context that also ends with the channel, and with its error. Only
// the latest one does.
func (ch *Channel) Context(parent context.Context) (context.Context, context.CancelFunc) {
	ctx, cancel := context.WithCancelCause(parent)
	ch.session.mu.Lock()
	defer ch.session.mu.Unlock()
	ch.cancel = cancel
	if ch.ending != nil {
		cancel(ch.ending.Err)
	}
	return ctx, func() { cancel(nil) }
}

// Quiet returns how long no message could have reached the peer's host, or 0. That is no
// verdict: the peer's RDMA paths or streams may be well.
func (ch *Channel) Quiet() time.Duration {
	s := ch.session
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.lost == never || ch.ending != nil {
		return 0
	}
	return now() - s.lost
}

// Obstacle returns what the dials to the peer are meeting, or nil if none is needed.
func (ch *Channel) Obstacle() error {
	ch.session.mu.Lock()
	defer ch.session.mu.Unlock()
	return ch.session.obstacle
}

// Hindered returns why this host cannot dial the peer again, or nil.
func (ch *Channel) Hindered() error {
	ch.session.mu.Lock()
	defer ch.session.mu.Unlock()
	return ch.session.hindrance
}

// Hurry says that an answer is overdue. The session's link may run over the very
// NIC that has failed, so it is looked at without waiting for the patrol.
func (ch *Channel) Hurry() { ch.session.inspect(true) }

// Suspect says whether the peer may have exited without any connection's end showing it here, and with
// nobody left to report it. For as long as that holds, refusals are enough to take it for gone.
func (ch *Channel) Suspect(on bool) {
	ch.session.mu.Lock()
	defer ch.session.mu.Unlock()
	ch.suspects = on
}

// Close sends n, unless the channel has ended. It may be called again.
func (ch *Channel) Close(n Notice) {
	ch.session.mu.Lock()
	defer ch.session.mu.Unlock()
	ch.close(n, alone)
}

// Heard counts the frames that the peer has sent on the channel's session.
func (ch *Channel) Heard() uint64 {
	ch.session.mu.Lock()
	defer ch.session.mu.Unlock()
	return ch.session.received
}

// CloseSoon is Close for a notice that may wait for others, since connections to a peer are closed
// in a row and each packet wakes it. The notice leaves with the session's next frame, when the
// peer sends one, when this process ends, or after about 0.2 s.
//
// heard is what [Channel.Heard] said before the peer could see the close. A frame since then may have asked for the notice.
func (ch *Channel) CloseSoon(n Notice, heard uint64) {
	ch.session.mu.Lock()
	defer ch.session.mu.Unlock()
	if ch.session.received == heard {
		ch.close(n, withOthers)
	} else {
		ch.close(n, alone)
	}
}

// Ask makes the peer send the notices that it is holding back.
func (ch *Channel) Ask() {
	s := ch.session
	s.mu.Lock()
	defer s.mu.Unlock()
	if ch.ending == nil {
		s.send(frameAck, 0, nil)
	}
}

var closedHere = &Ending{Err: errors.New("the connection is closed")}

// close needs the session's lock.
func (ch *Channel) close(n Notice, when urgency) {
	if ch.ending == nil {
		ch.session.post(frame{kind: frameClose, channel: ch.id, body: wire.Encode(&n)}, when)
		ch.end(closedHere)
	}
}
