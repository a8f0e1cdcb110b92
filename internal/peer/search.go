package peer

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"net/netip"
	"sync"
	"time"

	"keel/internal/clock"
	"keel/internal/errs"
	"keel/internal/sock"
	"keel/internal/task"
)

const (
	// stagger is the head start of each address over the next.
	stagger = 100 * time.Millisecond
	// Evidence is gathered at the pace of the dials, but no more slowly than this.
	slowestReview = 250 * time.Millisecond
	// warnAfter is how long the other addresses get before the failure of the first is logged.
	warnAfter = 500 * time.Millisecond
)

func now() instant { return instant(clock.Now()) }

// search dials a peer until it answers, or until the judge has a verdict. Every dial is
// part of one: the first of a session or a stream, the redial of a session, and the probe
// of a stream's route.
//
// At most one of its connections has a hello under way, and nothing is dialled while that
// one lives. Even closed connections would fill the backlog of a paused peer.
type search struct {
	node      *Node
	addrs     []netip.AddrPort
	vias      []sock.Via // by address
	hello     hello
	options   []sock.Option
	keepAlive time.Duration
	judge     *judge
	// review gives the judge the evidence from outside the search. An error ends the search.
	review func() error
	// hindered, if set, takes that verdict, and the search goes on.
	hindered func(error)
	// name is the peer's, and cause why it is looked for, if it has been reached before.
	name  string
	cause error

	// These belong to run.
	turns    []turn
	attempts chan *attempt
	running  int
	failure  error // the most telling so far
	warned   bool

	mu   sync.Mutex
	held handshake
}

// turn is when an address is dialled next.
type turn struct {
	// dialling is the patient dial that is under way, if any.
	dialling       *attempt
	due, lastShort instant
}

// handshake is a connection whose hello is unanswered.
type handshake struct {
	attempt   *attempt
	conn      *sock.Conn
	connected instant
	// silent says that its keepalives or its hello go unacknowledged.
	silent bool
}

// verdictError is the error of a search that ended in a verdict.
type verdictError struct {
	verdict Verdict
	error
}

func (e *verdictError) Unwrap() error { return e.error }

func (n *Node) newSearch(addrs []netip.AddrPort, h hello, lead time.Duration) *search {
	so := &n.settings.Socket
	r := rules{
		timeout: n.settings.PeerTimeout, first: h.Purpose == beginSession || h.Purpose == openStream,
		urgent: h.Purpose == beginSession, retries: so.Retries, retryPause: time.Duration(so.RetryPauseMillis) * time.Millisecond,
	}
	s := &search{
		node: n, addrs: addrs, hello: h, options: n.socketOptions(), keepAlive: n.keepAliveInterval(), name: addrs[0].String(),
		judge: newJudge(r, len(addrs), now(), lead), vias: make([]sock.Via, len(addrs)), turns: make([]turn, len(addrs)), attempts: make(chan *attempt),
	}
	for i := range s.turns {
		s.turns[i].lastShort = never
	}
	s.rotate(0, s.judge.start)
	return s
}

// run returns the connection that the peer has welcomed, and who the peer is.
func (s *search) run(ctx context.Context) (*sock.Conn, Peer, error) {
	ctx, cancel := context.WithCancel(ctx)
	defer s.collect()
	defer cancel()
	timer := time.NewTimer(slowestReview)
	defer timer.Stop()
	for {
		timer.Reset(s.launch(ctx))
		select {
		case <-ctx.Done():
			return nil, Peer{}, context.Cause(ctx)
		case <-timer.C:
		case a := <-s.attempts:
			s.running--
			if a.conn != nil {
				return a.conn, a.peer, nil
			}
			if a.final {
				return nil, Peer{}, fmt.Errorf("dialling %s: %w", s.addrs[a.addr], a.err)
			}
			s.record(a)
		}
		if ctx.Err() != nil {
			return nil, Peer{}, context.Cause(ctx)
		}
		if err := s.weigh(); err != nil {
			return nil, Peer{}, err
		}
	}
}

// collect waits for the dials that have been cancelled.
func (s *search) collect() {
	for ; s.running > 0; s.running-- {
		if a := <-s.attempts; a.conn != nil {
			_ = a.conn.Close()
		}
	}
}

// launch starts the dials that are due, and returns how long to sleep.
func (s *search) launch(ctx context.Context) time.Duration {
	j, t := s.judge, now()
	sleep := min(max((t-j.start)/8, quickestPace), slowestReview)
	if j.closing(t + slowestReview) {
		sleep = quickestPace
	}
	if s.holding() {
		return sleep
	}
	for i := range s.turns {
		switch turn := &s.turns[i]; {
		case turn.dialling == nil && t >= turn.due:
			turn.dialling = &attempt{addr: i, began: t}
			s.start(ctx, turn.dialling)
		case j.closing(t) && t-turn.lastShort >= quickestPace:
			turn.lastShort = t
			s.start(ctx, &attempt{addr: i, began: t, short: true})
		case turn.dialling == nil:
			sleep = min(sleep, turn.due-t)
		}
	}
	return sleep
}

func (s *search) start(ctx context.Context, a *attempt) {
	s.running++
	a.err, a.outcome = errs.Internal.Errorf("it was cut short"), localFault // by a panic
	s.node.tasks.Go(func() {
		defer func() { s.attempts <- a }()
		task.GrowStack(task.Stack8KiB)
		s.dial(ctx, a)
	})
}

// record tells the judge of a dial that failed.
func (s *search) record(a *attempt) {
	j, t, pause := s.judge, now(), slowestPace
	if errors.Is(a.err, errSurplus) {
		j.noteAlive(a.began) // a handshake was completed
	} else {
		switch {
		case a.hungUp && a.held:
			j.meet(t)
			j.hungUp(unprompted, t)
		case a.hungUp:
			j.closedAtOnce(a.addr, t)
		}
		j.fail(a.addr, a.outcome, a.began, t)
		pause = j.pause(a.addr)
		if s.failure == nil || a.addr == 0 && !a.short {
			s.failure = fmt.Errorf("dialling %s: %w", s.addrs[a.addr], a.err)
		}
	}
	s.pass(a, t+pause)
	if a.held {
		s.rotate(a.addr+1, t)
	}
}

// rotate has the addresses dialled in turn, beginning at some position. After a handshake that
// led nowhere, the next address must get a head start: a proxy completes handshakes for an
// address that it cannot reach, and may always be faster than the peer is at another.
func (s *search) rotate(first int, from instant) {
	for i := range s.turns {
		s.turns[(first+i)%len(s.turns)].due = from + time.Duration(i)*stagger
	}
}

// pass lets the next dial to a's address begin at some time.
func (s *search) pass(a *attempt, due instant) {
	if turn := &s.turns[a.addr]; turn.dialling == a {
		turn.dialling, turn.due = nil, due
	}
}

// hold reports whether the hello is to be sent on conn. It takes the place of a silent
// handshake.
func (s *search) hold(a *attempt, conn *sock.Conn) bool {
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.held.conn != nil {
		if !s.held.silent {
			return false
		}
		_ = s.held.conn.Close()
	}
	s.held = handshake{attempt: a, conn: conn, connected: now()}
	return true
}

// release ends a failed handshake. One that was welcomed keeps later dials out.
func (s *search) release(conn *sock.Conn) {
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.held.conn == conn {
		s.held = handshake{}
	}
}

// holding reports whether a handshake is under way and its keepalives are answered.
func (s *search) holding() bool {
	s.mu.Lock()
	defer s.mu.Unlock()
	return s.held.conn != nil && !s.held.silent
}

// examine tells the judge how the handshake stands.
func (s *search) examine() {
	s.mu.Lock()
	defer s.mu.Unlock()
	j, h, t := s.judge, &s.held, now()
	j.handshake, j.connected = h.conn != nil, h.connected
	if h.conn == nil {
		return
	}
	status, _ := h.conn.Status()
	if !status.Open {
		return // its dial is about to say why
	}
	_, h.silent = unansweredFor(status, s.keepAlive)
	if h.silent {
		j.handshake = false
		s.pass(h.attempt, t) // it goes on waiting, beside fresh dials
	}
	// A listener whose backlog is full completes handshakes, and then acknowledges nothing.
	if status.Queued {
		return
	}
	j.meet(t)
	// A proxy that gives up closes the connection. It does not fall silent.
	if h.silent || t-h.connected > j.proxyWait() {
		j.noteAlive(min(t, t-status.Quiet+s.keepAlive-keepAliveDoubt))
	}
}

// weigh gathers the evidence, and returns an error if the search is over.
func (s *search) weigh() error {
	if err := s.review(); err != nil {
		return err
	}
	s.examine()
	j, t := s.judge, now()
	switch verdict := j.verdict(t); {
	case verdict == Hindered && s.hindered != nil:
		s.hindered(s.explain(verdict))
	case verdict >= Died:
		return &verdictError{verdict, s.explain(verdict)}
	// A redial is routine, unless this host keeps it from being made.
	case s.warned || j.handshake || !j.first && j.addrs[0].last != shortage:
	case j.addrs[0].last == untried || j.addrs[0].free() || j.addrs[0].last == vacant:
	case len(s.addrs) == 1 || t-j.start >= warnAfter:
		s.warned = true
		s.node.log.Warnf("%s is %v; %s", s.node.Self(), s.failure, advice(j.addrs[0].last))
	}
	return nil
}

// advice says what a first dial that has failed will do, and what may be wrong.
func advice(o outcome) string {
	switch {
	case o.local():
		return "trying again"
	case o == timedOut:
		return "waiting for NCCL_KEEL_SETUP_TIMEOUT, since the peer may only be paused or busy; check NCCL_SOCKET_IFNAME on both hosts, and the firewalls between them"
	case o == noRoute:
		return "trying again as NCCL_SOCKET_RETRY_CNT says; check NCCL_SOCKET_IFNAME on both hosts, and the routes between them"
	}
	return "trying again as NCCL_SOCKET_RETRY_CNT says; check for a firewall, and see whether the peer has exited"
}

// obstacle returns what the search is waiting for.
func (s *search) obstacle() error {
	if s.holding() || s.failure == nil {
		return fmt.Errorf("dialling %s: it has not answered", s.addrs[0])
	}
	return s.failure
}

// explain words a verdict.
func (s *search) explain(v Verdict) error {
	evidence := cmp.Or(s.failure, s.obstacle())
	if s.cause != nil {
		evidence = fmt.Errorf("%w; %w", s.cause, evidence)
	}
	switch {
	case v == Died:
		return errs.Remote.Errorf("%s has died (%w); see its log, and its host's for an out-of-memory kill", s.name, evidence)
	case v == Silent:
		return errs.Remote.Errorf("%s is silent on every path (%s) and NCCL_KEEL_PEER_TIMEOUT (%s) has run out (%w); check that its host is up and its network",
			s.name, fmt.Sprint(s.addrs), s.judge.timeout, evidence)
	case v == Stale:
		return errs.Remote.Errorf("%w; the peer has exited or its handle is stale, see its log", evidence)
	case v == Hindered:
		return evidence
	case s.judge.addrs[0].last == noRoute:
		return errs.Remote.Errorf("%w, and NCCL_SOCKET_RETRY_CNT (%d) has run out; check NCCL_SOCKET_IFNAME on both hosts, and the routes and firewalls between them", evidence, s.judge.retries)
	}
	return errs.Remote.Errorf("%w, and NCCL_SOCKET_RETRY_CNT (%d) has run out; a firewall rejects it, or the peer has exited: see its log", evidence, s.judge.retries)
}
