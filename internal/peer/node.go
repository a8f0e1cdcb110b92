// Package peer holds what Keel knows of other processes: the sessions on which peers
// set up, close and repair their connections, and the verdict on each peer's life.
//
// A [Node] listens once on each of its addresses. It dials one session to each
// peer, which carries a [Channel] for every connection, and outlives the TCP
// connections under it.
//
// A verdict comes about in these steps:
//
//  1. A session's last link ends, or the patrol finds a link or a stream unanswered (patrol.go).
//  2. A search dials the peer afresh, on every address (search.go, dial.go).
//  3. Meanwhile the engines report what their streams and RDMA probes show (witness.go).
//  4. The judge weighs it all (verdict.go).
//  5. Died or Silent ends every channel to that process (process.go).
package peer

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"net/netip"
	"os"
	"slices"
	"strconv"
	"sync"

	"go.uber.org/atomic"

	"keel/internal/errs"
	"keel/internal/greeting"
	"keel/internal/launcher"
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
	// Rank is the one that its launcher has set, or -1.
	Rank int32
}

// Code implements [wire.Message].
func (p *Peer) Code(c *wire.Coder) {
	const maxAddrs = 16
	p.Key.Code(c)
	wire.List(c, &p.Addrs, maxAddrs, codeAddr)
	c.Text(&p.Host)
	wire.Int(c, &p.PID)
	wire.Int(c, &p.Rank)
}

func (p Peer) String() string {
	if p.Host == "" && len(p.Addrs) > 0 {
		return fmt.Sprint(p.Addrs[0])
	}
	return p.Host + " pid " + strconv.Itoa(int(p.PID))
}

// Service is what a token leads to. Its functions must not block.
type Service struct {
	// Opened, if set, takes a channel that a peer opened, and its first message.
	Opened func(ch *Channel, first []byte)
	// Stream, if set, takes a connection that a peer dialled.
	Stream func(Stream)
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
	acceptor   greeting.Acceptor
	key        Token
	// sessionCount is the length of sessions, for those who cannot take mu.
	sessionCount atomic.Int64
	// anyDeaf says that deaf is not empty, so that a caller that polls need not take mu.
	anyDeaf   atomic.Bool
	takeQuery atomic.Pointer[func(Neighbour, []byte)]

	// mu is taken before a session's.
	mu        sync.Mutex
	self      Peer
	listeners []*sock.Listener
	// addrOf holds, for each interface, the position of its address in self.Addrs.
	addrOf    []int
	tied      map[int]uint16 // the ports of [Endpoint.Tied], by the interface's position
	deaf      map[*sock.Listener]error
	services  map[Token]Service
	sessions  map[sessionID]*session
	dialled   map[Token]*session // by the peer's key
	processes map[Token]*process
	departed  map[Token]struct{}
	patrolled map[*watch]struct{}
	trouble   error
}

var errClosed = errors.New("Keel is shutting down") //nolint:staticcheck // a name

// NewNode returns a node that opens no socket until it is used.
func NewNode(s *settings.Settings, l *ledger.Ledger, log logging.Func, interfaces []sock.Interface) *Node {
	host, _ := os.Hostname() // messages fall back on the address
	n := &Node{
		settings: s, ledger: l, log: log, interfaces: interfaces,
		self:     Peer{Key: NewToken(), Host: host, PID: uint32(os.Getpid()), Rank: int32(launcher.Rank(settings.Getenv))},
		services: map[Token]Service{}, sessions: map[sessionID]*session{}, dialled: map[Token]*session{},
		processes: map[Token]*process{}, departed: map[Token]struct{}{}, patrolled: map[*watch]struct{}{}, deaf: map[*sock.Listener]error{},
		tied: map[int]uint16{},
	}
	n.key = n.self.Key
	n.ctx, n.cancel = context.WithCancelCause(context.Background())
	n.tasks = task.Group{Ledger: l, Panicked: n.panicked}
	n.acceptor = greeting.Acceptor{Tasks: &n.tasks, Greeted: n.greeted, Deaf: n.setDeaf}
	return n
}

// panicked ends the node, whose listeners might otherwise take calls that nobody answers.
func (n *Node) panicked(err error) {
	n.log.Warnf("%v", err)
	listeners := n.stop(err)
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

func (n *Node) socketOptions() []sock.Option {
	so := &n.settings.Socket
	return append(sock.Buffers(so.ReceiveBuffer, so.SendBuffer), sock.NoDelay)
}

// start listens, unless it does already. An interface on which it cannot is left out,
// if there is another. It needs n.mu.
func (n *Node) start() error {
	if n.ctx.Err() != nil {
		return context.Cause(n.ctx)
	}
	if n.listeners != nil {
		return nil
	}
	options := append(n.socketOptions(), greeting.ListenOptions...)
	var failed error
	n.addrOf = make([]int, len(n.interfaces))
	for at, i := range n.interfaces {
		l, err := sock.Listen(n.ledger, netip.AddrPortFrom(i.Addr.Addr(), 0), i.Index, options)
		if err != nil {
			failed = cmp.Or(failed, fmt.Errorf("interface %s: %w", i.Name, err))
			continue
		}
		n.addrOf[at] = len(n.listeners)
		n.listeners, n.self.Addrs = append(n.listeners, l), append(n.self.Addrs, l.Addr)
		n.tasks.Go(func() { n.acceptor.Serve(n.ctx, l) })
	}
	if n.listeners == nil {
		return failed
	}
	if failed != nil {
		n.log.Warnf("%v; peers will use this host's other addresses", failed)
	}
	n.tasks.Go(n.patrol)
	return nil
}

// Serve offers a service under a new token, until [Node.Withdraw]. The handle's
// first address is that of the interface with the position first, and NCCL's own is always in it.
func (n *Node) Serve(s Service, first int) (Handle, error) {
	n.mu.Lock()
	defer n.mu.Unlock()
	if err := n.start(); err != nil {
		return Handle{}, err
	}
	first = n.addrOf[first]
	h := Handle{Node: n.self.Key, Token: NewToken(), Addrs: slices.Concat(n.self.Addrs[first:], n.self.Addrs[:first])}
	h.Addrs = h.Addrs[:min(len(h.Addrs), handleAddrs)]
	if at := slices.IndexFunc(n.interfaces, func(i sock.Interface) bool { return i.Bootstrap }); at >= 0 {
		if proven := n.self.Addrs[n.addrOf[at]]; !slices.Contains(h.Addrs, proven) {
			h.Addrs[len(h.Addrs)-1] = proven
		}
	}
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

// Confide tells every peer of a fault that will probably end this process. If it does, they
// name the fault, where they would otherwise blame this process for dying.
func (n *Node) Confide(trouble error) {
	n.mu.Lock()
	defer n.mu.Unlock()
	if n.trouble != nil {
		return
	}
	n.trouble = trouble
	for _, s := range n.sessions {
		s.confide(trouble)
	}
}

// AnnounceExit tells every peer that this process has finished, and is about to exit without
// closing. Nothing ends yet, since its other threads and exit handlers may still be at work.
// Once the peers find it gone, they take that for an orderly departure and not for a death.
func (n *Node) AnnounceExit() {
	for _, s := range n.allSessions() {
		s.announceExit()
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
	s.mu.Lock()
	defer s.mu.Unlock()
	s.known = h.Known
	s.doubt(nil, 0)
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
	if n.sessions[s.id] != s {
		return
	}
	delete(n.sessions, s.id)
	n.sessionCount.Add(-1)
	p := s.process
	p.sessions = slices.DeleteFunc(p.sessions, func(other *session) bool { return other == s })
	n.releaseLocked(p)
	if n.dialled[p.key] == s {
		delete(n.dialled, p.key)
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
