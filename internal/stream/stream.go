// Package stream is TCP for both engines: byte streams that outlive their sockets.
//
// A [Stream] numbers its bytes in each direction, and keeps what it has sent until the peer's
// kernel has acknowledged it. That is enough, since acknowledged bytes stay readable there
// after a reset. So no acknowledgement travels in the stream, and none waits for the peer's calls.
//
// The life of a stream:
//
//  1. One end makes an [Offer]. The other picks a [Route] and dials it (route.go, dial.go).
//  2. The engines exchange frames (frame.go). The sender keeps what is unacknowledged (send.go, log.go).
//  3. A call finds that the socket has ended, or the patrol that it has stalled (patrol.go).
//  4. The end that dialled finds another socket, on the same interfaces or on others (repair.go).
//  5. The ends agree on where to go on, and repeat what is missing (resume.go).
//  6. A stream that has left its own interfaces returns when they work again (failback.go).
//
// A connection may add streams for speed, within a budget (tune.go, budget.go).
//
// No call waits, except those that say so. Any thread may therefore drive a stream: a caller
// that polls, a goroutine that waits, or each in turn under a lock of the engine's.
package stream

import (
	"cmp"
	"context"
	"errors"
	"slices"
	"strings"
	"sync"

	"keel/internal/peer"
	"keel/internal/sock"
	"keel/internal/stat"
	"keel/internal/task"
)

// Position counts the bytes of one direction of a stream.
type Position uint64

// ErrClosed is the error of a stream that has been closed here.
var ErrClosed = errors.New("the stream is closed")

// ErrRefused marks the peer's own word that it does not take a stream, or no longer.
var ErrRefused = peer.ErrStreamRefused

// Config is what an engine says about a stream.
type Config struct {
	// Name starts the lines that the end which dials writes to the log.
	Name func() string
	// Tasks runs the stream's goroutines. Its owner waits for them after [Stream.Close].
	Tasks *task.Group
	// Changed, if set, is called on a goroutine of its own, when [Stream.Report] or [Stream.Loss] has
	// news, or when the stream has failed between calls.
	Changed func()
	// Polled says that no goroutine ever waits for the stream, so its traffic need wake none.
	Polled bool
	// Answered says that the peer replies to all that is written; see [Stream.Answer].
	Answered bool
	// Extra says that the engine can do without the stream, which therefore counts against the budget.
	Extra bool
	// Stage is how many bytes one read may take ahead of their frames.
	Stage int
	// Options are set on each socket. One that cannot be is done without.
	Options []sock.Option
}

// Stream is one end of a reliable byte stream. In and Out each serve one caller at a time.
type Stream struct {
	In  Reader
	Out Writer

	hub    *Hub
	config Config
	// dialler is nil at the end that accepts, which has members instead.
	dialler *dialler
	members []int
	waiter  waiter
	listing *listing
	// handshake is held by the one goroutine that is resuming the stream. It is taken before mu.
	handshake sync.Mutex
	// closing makes each call of Close wait until the sockets are gone.
	closing sync.Once

	// mu guards the rest, and is held across each call on a socket.
	mu sync.Mutex
	sending
	receiving
	// socket is nil until the first has come.
	socket *socket
	// epoch is the number of the resumption that brought the socket, or 0.
	epoch      uint32
	recoveries uint64
	// left is the path of its own that the stream last had to leave, if any.
	left     *path
	arrivals arrivals
	// paused says that a handshake is under way. Nothing is read, written or released meanwhile.
	paused bool
	// final says that the socket will have no successor.
	final bool
	// charged says that the stream counts against the budget.
	charged bool
	// watched says that the patrol has the stream on its list.
	watched bool
	visit   visit
	err     error
	closed  bool
	// life ends with Close. It is made when a goroutine first needs it.
	life   context.Context
	cancel context.CancelFunc
}

func (h *Hub) newStream(config Config) *Stream {
	s := &Stream{hub: h, config: config, listing: new(listing)}
	s.listing.Store(s)
	s.In.stream, s.Out.stream = s, s
	s.log.pool, s.spill.pool = &h.blocks, &h.blocks
	return s
}

func (s *Stream) locked(f func()) {
	s.mu.Lock()
	defer s.mu.Unlock()
	f()
}

// context needs s.mu, and a stream that is not closed.
func (s *Stream) context() context.Context {
	if s.life == nil {
		s.life, s.cancel = context.WithCancel(context.Background())
	}
	return s.life
}

// spawn needs s.mu, which orders it before Close and so before the owner's wait.
func (s *Stream) spawn(f func()) {
	if !s.closed {
		s.config.Tasks.Go(f)
	}
}

// notify needs s.mu.
func (s *Stream) notify() {
	if s.config.Changed != nil {
		s.spawn(s.config.Changed)
	}
}

// fail ends the stream for good. What has arrived can still be read. It needs s.mu.
func (s *Stream) fail(err error) {
	if s.err == nil {
		s.err = err
		s.wake()
	}
}

// Err returns why the stream has ended for good, or nil.
func (s *Stream) Err() error {
	s.mu.Lock()
	defer s.mu.Unlock()
	return s.err
}

// end records that the socket will take no more. It needs s.mu.
func (s *Stream) end(cause error) {
	if sock.Local(cause) {
		s.fail(cause) // another socket would fare no better
	}
	if k := s.socket; k.ended == nil {
		s.release()
		k.ended = cause
		s.wake()
		if !s.final {
			s.watch()
		}
	}
	s.assess()
}

// assess acts on a socket that has ended. One that has lost nothing is replaced only when
// it is needed again, so that an idle stream cannot end a job. It needs s.mu.
func (s *Stream) assess() {
	switch k := s.socket; {
	case k == nil || k.ended == nil || s.paused || s.err != nil:
	case s.final && k.dry && s.fallback != nil && s.received < s.fallbackUntil:
		s.fallBack()
	case s.final:
		s.fail(k.ended)
	case s.dialler != nil && (s.wanted || s.acknowledged < s.written || s.awaited()):
		s.setCondition(broken)
	}
}

// Abandon says that no other socket will come, as when the peer has gone. The stream then ends with this one.
func (s *Stream) Abandon() {
	s.mu.Lock()
	defer s.mu.Unlock()
	s.final = true
	s.assess()
}

// Report is how a stream runs at present.
type Report struct {
	// NIC is the interface that is really used here, and PeerNIC the address at the other end.
	NIC, PeerNIC string
	// Away says that those are not the device's own, and Recovering that the stream has no working socket.
	Away, Recovering bool
	Recoveries       uint64
	// Avoided names the interfaces that it last had to leave.
	Avoided stat.Avoided
}

// Combine returns the report of several streams that serve one connection. It reorders them.
func Combine(reports []Report) (all Report) {
	var nics, peerNICs []string
	slices.SortStableFunc(reports, func(a, b Report) int { return strings.Compare(a.NIC, b.NIC) })
	for _, r := range reports {
		if !slices.Contains(nics, r.NIC) {
			nics = append(nics, r.NIC)
		}
		if !slices.Contains(peerNICs, r.PeerNIC) {
			peerNICs = append(peerNICs, r.PeerNIC)
		}
		all.Avoided = cmp.Or(all.Avoided, r.Avoided)
		all.Away = all.Away || r.Away
		all.Recovering = all.Recovering || r.Recovering
		all.Recoveries += r.Recoveries
	}
	all.NIC, all.PeerNIC = strings.Join(nics, "+"), strings.Join(peerNICs, "+")
	return all
}

// State returns the word for it in keel stat.
func (r Report) State() string {
	switch {
	case r.Recovering:
		return "recovering"
	case r.Away:
		return "rerouted"
	}
	return "ok"
}

// Report needs a stream that has had a socket.
func (s *Stream) Report() Report {
	s.mu.Lock()
	defer s.mu.Unlock()
	p := &s.socket.path
	r := Report{NIC: p.nic, PeerNIC: p.peerNIC(), Away: p.away, Recoveries: s.recoveries}
	if s.left != nil {
		r.Avoided = stat.Avoided{LeftNIC: s.left.nic, LeftPeerNIC: s.left.peerNIC()}
	}
	if s.dialler != nil {
		r.Recovering = s.dialler.condition >= stalled
	} else {
		r.Recovering = s.socket.dry && !s.final
	}
	return r
}

// Status returns what the kernel knows of the socket, as evidence of the peer's life. Queued
// counts only data. It reports false before the first socket, and after Close.
func (s *Stream) Status() (sock.Status, bool) {
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.socket == nil || s.closed {
		return sock.Status{}, false
	}
	status := s.socket.status()
	if s.finishing && status.Open {
		status.Queued = s.socket.fd.Unacknowledged() > 1
	}
	return status, true
}

// Close releases the stream, and ends all use of the memory that was lent to it. The kernel
// still delivers what it has taken. Close waits for no peer, and may be called again.
func (s *Stream) Close() { s.closing.Do(func() { s.close(false) }) }

// Discard is Close for a stream whose peer needs nothing more of it. It leaves no port in use.
func (s *Stream) Discard() { s.closing.Do(func() { s.close(true) }) }

func (s *Stream) close(reset bool) {
	var unused []*socket
	s.locked(func() {
		s.closed = true
		s.listing.Store(nil)
		s.refund()
		s.fail(ErrClosed)
		if s.cancel != nil {
			s.cancel()
		}
		if s.log.size+s.spill.size > 0 {
			s.watch() // the patrol unmaps their blocks
		}
		s.log.clear()
		s.spill.clear()
		if k := s.socket; reset && k != nil && !k.closed {
			k.fd.ResetOnClose()
		}
		unused = retire(s.socket, s.fallback)
		s.wake()
	})
	closeAll(unused)
}
