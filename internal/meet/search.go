package meet

import (
	"context"
	"errors"
	"fmt"
	"io"
	"maps"
	"net/netip"
	"slices"
	"strings"
	"sync"
	"time"

	"golang.org/x/sys/unix"

	"keel/internal/clock"
	"keel/internal/errs"
	"keel/internal/sock"
	"keel/internal/task"
)

const (
	// knockTimeout bounds a dial, and then the answer to a knock.
	knockTimeout = 5 * time.Second
	longestPause = 500 * time.Millisecond
	lookUpPause  = time.Second
	// spareDelay keeps the ranks of most jobs from ever knocking at a port that is not theirs.
	spareDelay = time.Second

	placeCure = "if rank 0 is not merely late, set KEEL_RENDEZVOUS=host:port on every rank, to an address of its host that all can reach and a port that is free there"
)

// What an attempt can come to, apart from an errno and a [rejection].
var (
	errLookingUp = errors.New("the look-up has not been answered")
	errDialling  = errors.New("no answer")
	errSilent    = errors.New("something accepts the connection, but does not answer")
	errHungUp    = errors.New("something accepts the connection, and closes it")
	errStranger  = errors.New("something other than Keel answers")
)

// rejection is the answer of a Keel that will not have this rank.
type rejection struct{ error }

// lead is what is known of one address and port.
type lead struct {
	busy     bool
	obstacle error
	// occupant is the last answer that was not rank 0's welcome, and since is when an unbroken run of them began.
	occupant error
	since    clock.Instant
}

// search looks for rank 0. All hosts, addresses and ports are tried side by side,
// so that one which swallows packets delays no other.
type search struct {
	meeting *Meeting

	mu      sync.Mutex
	leads   map[netip.AddrPort]*lead
	lookUps map[string]error // by host, while they fail
	found   *sock.Conn
}

// find returns a connection on which rank 0 has welcomed this rank.
func (s *search) find(outer context.Context) (*sock.Conn, error) {
	s.mu.Lock()
	s.leads = map[netip.AddrPort]*lead{}
	s.lookUps = map[string]error{}
	s.found = nil
	s.mu.Unlock()

	outer, cancel := task.Timeout(outer, s.meeting.Limit, s.meeting.Expired)
	defer cancel()
	ctx, end := context.WithCancelCause(outer)
	defer end(nil)
	tasks := &task.Group{Ledger: s.meeting.Ledger, Panicked: end}
	try := func(to netip.AddrPort) {
		if s.begin(to) {
			tasks.Go(func() { s.attempt(ctx, end, to) })
		}
	}
	for _, host := range s.meeting.Place.Hosts {
		tasks.Go(func() { s.follow(ctx, host, try) })
	}
	tasks.Wait()

	s.mu.Lock()
	defer s.mu.Unlock()
	cause := context.Cause(ctx)
	switch {
	case s.found != nil:
		return s.found, nil
	case outer.Err() == nil:
		return nil, cause
	}
	return nil, &AbsentError{[]int{0}, fmt.Errorf("%w, and %w", cause, s.obstacles())}
}

// follow tries a host's addresses until ctx ends. Its name may come to exist, and may move.
func (s *search) follow(ctx context.Context, host string, try func(netip.AddrPort)) {
	place := s.meeting.Place
	start := clock.Now()
	var ips []netip.Addr
	var nextLookUp clock.Instant
	s.noteLookUp(host, errLookingUp)
	for pause := time.Millisecond; ctx.Err() == nil; pause = min(2*pause, longestPause) {
		if clock.Now() >= nextLookUp {
			fresh, err := lookUp(ctx, host)
			if ctx.Err() != nil {
				return
			}
			if err == nil {
				ips = fresh
			}
			s.noteLookUp(host, err)
			nextLookUp = clock.Now().Add(lookUpPause)
		}
		ports := []uint16{place.Port}
		if clock.Since(start) >= spareDelay {
			ports = append(ports, place.Spares...)
		}
		for _, ip := range ips {
			for _, port := range ports {
				try(netip.AddrPortFrom(ip, port))
			}
		}
		_ = task.Sleep(ctx, pause) // the loop looks at ctx
	}
}

func (s *search) noteLookUp(host string, err error) {
	s.mu.Lock()
	defer s.mu.Unlock()
	s.lookUps[host] = err
}

// begin reports whether no attempt was under way at an address.
func (s *search) begin(to netip.AddrPort) bool {
	s.mu.Lock()
	defer s.mu.Unlock()
	l := s.leads[to]
	if l == nil {
		l = &lead{obstacle: errDialling}
		s.leads[to] = l
	}
	idle := !l.busy
	l.busy = true
	return idle
}

// attempt knocks once, and ends the search if that settles it.
func (s *search) attempt(ctx context.Context, end context.CancelCauseFunc, to netip.AddrPort) {
	c, err := s.knock(ctx, to)
	s.mu.Lock()
	defer s.mu.Unlock()
	s.leads[to].busy = false
	switch {
	case err == nil && s.found == nil:
		s.found = c
		end(nil)
	case err == nil:
		_ = c.Close()
	case ctx.Err() != nil:
	case sock.Local(err) && !errors.Is(err, unix.EAFNOSUPPORT) && !errors.Is(err, unix.EINVAL):
		// Those two come from an address of a kind that this host cannot use.
		end(err)
	default:
		s.note(s.leads[to], err)
		if s.shutOut() {
			end(errs.Usage.Errorf("%w", s.obstacles()))
		}
	}
}

func (m *Meeting) dial(ctx context.Context, to netip.AddrPort) (*sock.Conn, error) {
	ctx, cancel := task.Timeout(ctx, knockTimeout, errDialling)
	defer cancel()
	// A dial to this host can connect to itself. Without ReuseAddr, that would bar rank 0 from the port for a minute.
	return sock.Dial(ctx, m.Ledger, to, scopeOf(to.Addr()), append([]sock.Option{sock.ReuseAddr}, connOptions...))
}

func (s *search) knock(ctx context.Context, to netip.AddrPort) (*sock.Conn, error) {
	m := s.meeting
	c, err := m.dial(ctx, to)
	if err != nil {
		return nil, err
	}
	s.mu.Lock()
	if l := s.leads[to]; l.since == 0 && !errors.Is(l.obstacle, errHungUp) {
		l.obstacle = errSilent
	}
	s.mu.Unlock()

	var r reply
	err = exchange(ctx, c, knockTimeout, m.knock(), &r)
	switch {
	case err == nil && r.kind == welcomed:
		return c, nil
	case err == nil && r.kind == rejected:
		err = rejection{errors.New(r.reason)}
	case err == nil:
		err = errors.New(r.reason)
	case errors.Is(err, errs.Usage):
		err = rejection{err}
	case errors.Is(err, errs.Argument):
		err = errStranger
	case errors.Is(err, io.EOF), errors.Is(err, io.ErrUnexpectedEOF), errors.Is(err, unix.ECONNRESET):
		// So does a proxy whose target is not there yet.
		err = errHungUp
	}
	_ = c.Close() // nothing that was sent on it matters any more
	return nil, err
}

// note needs mu. A stranger is no reason to give up where rank 0 can turn to a spare port.
func (s *search) note(l *lead, obstacle error) {
	l.obstacle = obstacle
	_, rejected := errors.AsType[rejection](obstacle)
	if !rejected && (!errors.Is(obstacle, errStranger) || len(s.meeting.Place.Spares) > 0) {
		l.since = 0
		return
	}
	l.occupant = obstacle
	if l.since == 0 {
		l.since = clock.Now()
	}
}

// shutOut reports whether others have held the place's port for good, at every address. It needs mu.
func (s *search) shutOut() bool {
	for to, l := range s.leads {
		if to.Port() == s.meeting.Place.Port && (l.since == 0 || clock.Since(l.since) < handover) {
			return false
		}
	}
	return true
}

// obstacles says what has been tried, and what would cure it. It needs mu.
func (s *search) obstacles() error {
	const most = 8
	place := s.meeting.Place
	var tried []string
	for _, host := range place.Hosts {
		if err := s.lookUps[host]; err != nil {
			tried = append(tried, fmt.Sprintf("%s: %v", host, err))
		}
	}
	class := errs.Remote
	var spares bool
	for _, to := range slices.SortedFunc(maps.Keys(s.leads), netip.AddrPort.Compare) {
		l := s.leads[to]
		if to.Port() != place.Port {
			spares = true
			continue
		}
		text := fmt.Sprintf("%s: %v", to, l.obstacle)
		if l.occupant != nil {
			class = errs.Usage
			if l.since == 0 {
				text += fmt.Sprintf(", and before that: %v", l.occupant)
			}
		}
		tried = append(tried, text)
	}
	if len(tried) > most {
		tried = append(tried[:most], fmt.Sprintf("%d more", len(tried)-most))
	}
	if spares {
		tried = append(tried, fmt.Sprint("nor is it on the spare ports ", place.Spares))
	}
	return class.Errorf("rank 0 cannot be reached at %s (%s); %s", place, strings.Join(tried, "; "), placeCure)
}

func (s *search) status() string {
	s.mu.Lock()
	defer s.mu.Unlock()
	m := s.meeting
	switch {
	case s.found == nil:
		return fmt.Sprintf("rank %d is still waiting: %v", m.Rank, s.obstacles())
	case m.Rank == 1:
		// A large job need not say it a thousand times.
		return m.waiting() + "; it has reached rank 0, which names those that have not"
	}
	return ""
}
