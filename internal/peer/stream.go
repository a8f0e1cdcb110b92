package peer

// The sockets under data streams are dialled as sessions are, by a search. Package stream
// says from where and to where.

import (
	"context"
	"errors"
	"net/netip"
	"slices"
	"time"

	"keel/internal/errs"
	"keel/internal/greeting"
	"keel/internal/sock"
	"keel/internal/wire"
)

// tryPatience is how long a dial that has an alternative may take to connect. One that is tied
// to an interface can vanish without a trace, as under rp_filter.
const tryPatience = time.Second

// ErrStreamRefused marks the peer's own word that it does not take a stream.
var ErrStreamRefused = errors.New("it no longer takes this stream")

// Stream is a connection that a peer dialled for data. The service that takes
// it calls Welcome, Refuse or Close.
type Stream struct {
	*sock.Conn
	// Label is the dialler's.
	Label uint64
	node  *Node
}

// Welcome lets the dialler go on, and sends it the stream's first bytes.
func (s Stream) Welcome(first []byte) error {
	return s.WriteAll(append(greeting.Bytes(&answer{Welcome: true}), first...))
}

// Refuse closes the connection, and tells the dialler not to try again.
func (s Stream) Refuse() {
	_ = greeting.Send(s.Conn, &answer{From: Peer{Key: s.node.key}}) // or else it does try again
	_ = s.Close()
}

// Endpoint is an interface on which a node listens.
type Endpoint struct {
	Name string
	Addr netip.AddrPort
	// Tied, if not 0, is a second port. Its connections come in and answer on this interface alone.
	Tied uint16
}

// Code implements [wire.Message].
func (e *Endpoint) Code(c *wire.Coder) {
	c.Text(&e.Name)
	codeAddr(&e.Addr, c)
	wire.Int(c, &e.Tied)
}

// Endpoint returns where the node listens on the interface at a position, if it does. With tie
// it also opens that interface's second port, where it can. [Node.Serve] must have succeeded.
func (n *Node) Endpoint(at int, tie bool) (Endpoint, bool) {
	n.mu.Lock()
	defer n.mu.Unlock()
	i, addr := n.interfaces[at], n.self.Addrs[n.addrOf[at]]
	if addr.Addr() != i.Addr.Addr() {
		return Endpoint{}, false
	}
	// A link-local listener is tied by its scope.
	if tie && n.tied[at] == 0 && !needsScope(addr.Addr()) && n.ctx.Err() == nil {
		options := append(n.socketOptions(), sock.OnDevice(i.Index))
		if l, err := sock.Listen(n.ledger, netip.AddrPortFrom(addr.Addr(), 0), i.Index, append(options, greeting.ListenOptions...)); err == nil {
			n.listeners, n.tied[at] = append(n.listeners, l), l.Addr.Port()
			n.tasks.Go(func() { n.acceptor.Serve(n.ctx, l) })
		}
	}
	return Endpoint{i.Name, addr, n.tied[at]}, true
}

// Way is one way to dial a peer.
type Way struct {
	Via sock.Via
	To  netip.AddrPort
}

func (n *Node) searchWays(ways []Way, h hello) *search {
	addrs := make([]netip.AddrPort, len(ways))
	for i, way := range ways {
		addrs[i] = way.To
	}
	s := n.newSearch(addrs, h, 0)
	for i, way := range ways {
		s.vias[i] = way.Via
	}
	return s
}

func streamHello(h Handle, label uint64) hello {
	return hello{Purpose: openStream, Target: h.Node, Token: h.Token, Label: label}
}

// DialStream returns the first connection for data to the service behind h, by NCCL's rules for
// retries. It has no keepalives, which could end it where NCCL's own would last; see [Node.Watch].
func (n *Node) DialStream(ctx context.Context, h Handle, label uint64) (*sock.Conn, error) {
	return n.dialStream(ctx, h, label, false)
}

// DialStream is [Node.DialStream] for a channel's connection.
func (ch *Channel) DialStream(ctx context.Context, h Handle, label uint64) (*sock.Conn, error) {
	// If the peer was late, NCCL's own transport would have had its socket long ago.
	return ch.session.node.dialStream(ctx, h, label, now()-ch.opened < shortagePatience)
}

func (n *Node) dialStream(ctx context.Context, h Handle, label uint64, urgent bool) (*sock.Conn, error) {
	p := n.acquire(h.Node)
	defer n.release(p)
	s := n.newSearch(h.Addrs, streamHello(h, label), 0)
	s.judge.urgent = urgent
	s.review = func() error {
		p.testify(s.judge)
		// Nobody else would tell a dial to this very node that it cannot be accepted.
		if deaf := n.Deaf(); deaf != nil && h.Node == n.key && !sock.Shortage(deaf) {
			return deaf
		}
		if limit := n.settings.SetupTimeout; limit > 0 && now()-s.judge.start >= limit {
			return errs.Remote.Errorf("no answer within NCCL_KEEL_SETUP_TIMEOUT (%s): %w; see whether the peer is paused or stuck", limit, s.obstacle())
		}
		return nil
	}
	return s.runForStream(ctx)
}

// TryStream dials some ways, of which the earlier have a head start, until each has failed once.
// It logs nothing, and waits only for a peer whose kernel has answered.
func (n *Node) TryStream(ctx context.Context, h Handle, label uint64, ways ...Way) (*sock.Conn, error) {
	return n.try(ways, streamHello(h, label)).runForStream(ctx)
}

// TryWay is TryStream without a stream. It only shows whether a way leads to the node behind h.
func (n *Node) TryWay(ctx context.Context, h Handle, ways ...Way) error {
	conn, _, err := n.try(ways, hello{Purpose: probeRoute, Target: h.Node}).run(ctx)
	if err != nil {
		return err
	}
	return conn.Close()
}

func (n *Node) try(ways []Way, h hello) *search {
	s := n.searchWays(ways, h)
	s.warned = true
	s.review = func() error {
		open := s.failure == nil || slices.ContainsFunc(s.judge.addrs, func(r record) bool { return r.last == untried })
		if !s.holding() && (!open || now()-s.judge.start >= tryPatience) {
			return s.obstacle()
		}
		return nil
	}
	return s
}

// RedialStream looks for a peer that has been reached before, on several ways, of which the
// earlier have a head start. cause is why. It ends with a verdict on the peer's life, or when
// the peer's kernel has not answered for NCCL_KEEL_RECOVERY_TIMEOUT.
func (n *Node) RedialStream(ctx context.Context, h Handle, label uint64, ways []Way, cause error) (*sock.Conn, error) {
	p := n.acquire(h.Node)
	defer n.release(p)
	s := n.searchWays(ways, streamHello(h, label))
	s.judge.first, s.judge.met = false, true
	s.name, s.cause, s.warned = h.Addrs[0].String(), cause, true
	s.hindered = func(error) {} // a descriptor may yet come free
	answered := s.judge.start
	s.review = func() error {
		p.testify(s.judge)
		if s.holding() {
			answered = now()
		}
		if limit := n.settings.RecoveryTimeout; now()-answered >= limit {
			return errs.Remote.Errorf("%w, and no new connection was made within NCCL_KEEL_RECOVERY_TIMEOUT (%s): %w; see the peer's log, and check the network", cause, limit, s.obstacle())
		}
		return nil
	}
	return s.runForStream(ctx)
}

func (s *search) runForStream(ctx context.Context) (*sock.Conn, error) {
	conn, _, err := s.run(ctx)
	switch {
	case errors.Is(err, errDenied):
		return nil, errs.Remote.Errorf("dialling %s: %w, or the handle is stale; see its log", s.addrs[0], ErrStreamRefused)
	case err != nil:
		return nil, err
	}
	_ = conn.Set([]sock.Option{sock.KeepAliveOff})
	return conn, nil
}
