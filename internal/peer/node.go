// Package peer is the channel on which peers set up, close and repair their
// connections, and by which they learn of each other's death.
//
// A [Node] listens once on each of its addresses. It dials one session to each
// peer, which carries a [Channel] for every connection, and outlives the TCP
// connections under it.
package peer

import (
	"context"
	"errors"
	"fmt"
	"net/netip"
	"os"
	"slices"
	"sync"
	"time"

	"keel/internal/errs"
	"keel/internal/ledger"
	"keel/internal/logging"
	"keel/internal/settings"
	"keel/internal/sock"
	"keel/internal/task"
	"keel/internal/wire"
)

// Peer is a node as others know it.
type Peer struct {
	Key   Token
	Addrs []netip.AddrPort
	Host  string
	PID   uint32
}

// Code implements [wire.Message].
func (p *Peer) Code(c *wire.Coder) {
	const maxAddrs = 16
	p.Key.Code(c)
	wire.List(c, &p.Addrs, maxAddrs, codeAddr)
	c.Text(&p.Host)
	wire.Int(c, &p.PID)
}

func (p Peer) String() string {
	if p.Host == "" && len(p.Addrs) > 0 {
		return fmt.Sprint(p.Addrs[0])
	}
	return fmt.Sprintf("%s pid %d", p.Host, p.PID)
}

// Service is what a token leads to. Its functions must not block.
type Service struct {
	// Opened, if set, takes a channel that a peer opened, and its first message.
	Opened func(ch *Channel, first []byte)
	// Stream, if set, takes a connection that a peer dialled.
	Stream func(Stream)
	// Deaf, if set, learns that the node cannot accept connections.
	Deaf func(error)
}

// Node is one instance's end of all control traffic.
type Node struct {
	settings   *settings.Settings
	ledger     *ledger.Ledger
	log        logging.Func
	interfaces []sock.Interface
	ctx        context.Context
	cancel     context.CancelCauseFunc
	tasks      task.Group
	greetings  greetings
	key        Token

	mu        sync.Mutex
	self      Peer
	listeners []*sock.Listener
	services  map[Token]Service
	sessions  map[sessionID]*session
	dialled   map[Token]*session // by the peer's key
}

var errClosed = errors.New("Keel is shutting down") //nolint:staticcheck // a name

// NewNode returns a node that opens no socket until it is used.
func NewNode(s *settings.Settings, l *ledger.Ledger, log logging.Func, interfaces []sock.Interface) *Node {
	host, _ := os.Hostname() // messages fall back on the address
	n := &Node{
		settings: s, ledger: l, log: log, interfaces: interfaces,
		self:     Peer{Key: NewToken(), Host: host, PID: uint32(os.Getpid())},
		services: map[Token]Service{}, sessions: map[sessionID]*session{}, dialled: map[Token]*session{},
	}
	n.key = n.self.Key
	n.ctx, n.cancel = context.WithCancelCause(context.Background())
	n.tasks = task.Group{Ledger: l, Panicked: n.panicked}
	return n
}

// panicked ends the node, whose listeners might otherwise take calls that nobody answers.
func (n *Node) panicked(err error) {
	n.log.Warnf("%v", err)
	listeners := n.stop(err)
	n.deafen(err)
	for _, s := range n.allSessions() {
		s.end(&Ending{Err: err})
	}
	for _, l := range listeners {
		_ = l.Close()
	}
}

// stop makes sure that nothing new starts, and returns the listeners for the caller to close.
func (n *Node) stop(cause error) []*sock.Listener {
	n.mu.Lock()
	defer n.mu.Unlock()
	n.cancel(cause)
	return n.listeners
}

// Self returns the node as its peers know it.
func (n *Node) Self() Peer {
	n.mu.Lock()
	defer n.mu.Unlock()
	return n.self
}

// suspicion is how long a connection may be silent before the peer is suspect.
func (n *Node) suspicion() time.Duration { return n.settings.PeerTimeout / 3 }

func (n *Node) sessionOptions() []sock.Option {
	return append(sock.KeepAlive(n.suspicion()), sock.NoDelay, sock.GiveUpAfter(n.suspicion()))
}

func (n *Node) streamOptions() []sock.Option {
	s := n.settings
	return slices.Concat(sock.KeepAlive(s.PeerTimeout), sock.Buffers(s.Socket.ReceiveBuffer, s.Socket.SendBuffer), []sock.Option{sock.NoDelay})
}

// start listens, unless it does already. It needs n.mu.
func (n *Node) start() error {
	if n.ctx.Err() != nil {
		return context.Cause(n.ctx)
	}
	if n.listeners != nil {
		return nil
	}
	// A busy peer may connect thousands of times before it sends the first hello. Accepting
	// those early would have them push each other out of the waiting greetings.
	options := append(n.streamOptions(), sock.AwaitData(greetingTimeout))
	var listeners []*sock.Listener
	for _, i := range n.interfaces {
		l, err := sock.Listen(n.ledger, netip.AddrPortFrom(i.Addr.Addr(), 0), i.Index, options)
		if err != nil {
			for _, l := range listeners {
				err = errs.Join(err, l.Close())
			}
			return fmt.Errorf("interface %s: %w", i.Name, err)
		}
		listeners = append(listeners, l)
	}
	n.listeners = listeners
	for _, l := range listeners {
		n.self.Addrs = append(n.self.Addrs, l.Addr)
		n.tasks.Go(func() { n.accept(l) })
	}
	return nil
}

// Serve offers a service under a new token, until [Node.Withdraw]. The handle's
// first address is that of the interface with the position first.
func (n *Node) Serve(s Service, first int) (Handle, error) {
	n.mu.Lock()
	defer n.mu.Unlock()
	if err := n.start(); err != nil {
		return Handle{}, err
	}
	h := Handle{Node: n.self.Key, Token: NewToken(), Addrs: slices.Concat(n.self.Addrs[first:], n.self.Addrs[:first])}
	h.Addrs = h.Addrs[:min(len(h.Addrs), handleAddrs)]
	n.services[h.Token] = s
	return h, nil
}

// Withdraw ends a service. Calls to it that have begun may still arrive.
func (n *Node) Withdraw(t Token) {
	n.mu.Lock()
	defer n.mu.Unlock()
	delete(n.services, t)
}

func (n *Node) service(t Token) Service {
	n.mu.Lock()
	defer n.mu.Unlock()
	return n.services[t]
}

func (n *Node) deafen(err error) {
	n.mu.Lock()
	var listening []func(error)
	for _, s := range n.services {
		if s.Deaf != nil {
			listening = append(listening, s.Deaf)
		}
	}
	n.mu.Unlock()
	for _, deaf := range listening {
		deaf(err)
	}
}

// Open opens a channel to the service behind h, without waiting for the peer.
func (n *Node) Open(h Handle, first ...wire.Message) (*Channel, error) {
	n.mu.Lock()
	defer n.mu.Unlock()
	if err := n.start(); err != nil {
		return nil, err
	}
	body := append(h.Token[:], wire.Encode(first...)...)
	if s := n.dialled[h.Node]; s != nil {
		if ch := s.open(body); ch != nil {
			return ch, nil
		}
	}
	s := n.newSession(sessionID{NewToken(), true}, Peer{Key: h.Node, Addrs: h.Addrs})
	n.dialled[h.Node] = s
	ch := s.open(body)
	s.dialling = true
	n.tasks.Go(s.establish)
	return ch, nil
}

func (n *Node) allSessions() (all []*session) {
	n.mu.Lock()
	defer n.mu.Unlock()
	for _, s := range n.sessions {
		all = append(all, s)
	}
	return all
}

func (n *Node) forget(s *session) {
	n.mu.Lock()
	defer n.mu.Unlock()
	delete(n.sessions, s.id)
	if n.dialled[s.key] == s {
		delete(n.dialled, s.key)
	}
}

// Close says goodbye to every peer, and waits for none.
func (n *Node) Close() (err error) {
	listeners := n.stop(errClosed)
	for _, s := range n.allSessions() {
		s.leave()
	}
	for _, l := range listeners {
		err = errs.Join(err, l.Close())
	}
	n.tasks.Wait()
	return err
}
