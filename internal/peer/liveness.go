package peer

import (
	"errors"
	"fmt"
	"io"
	"net/netip"
	"slices"
	"time"

	"keel/internal/errs"
	"keel/internal/sock"
	"keel/internal/task"
)

const (
	// A reset may come from a firewall, so a peer is dead only if it cannot be
	// dialled again within confirmTimeout.
	confirmTimeout = 500 * time.Millisecond
	redialTimeout  = 2 * time.Second
	redialPause    = 250 * time.Millisecond
)

func (s *session) call(p purpose) call {
	n := s.node
	return call{hello: hello{Purpose: p, Target: s.key, Token: s.id.token, Owner: s.id.owner, From: n.Self()}, options: n.sessionOptions()}
}

// addrs returns the peer's addresses, and whether the first is one at which it has been.
func (s *session) addrs() ([]netip.AddrPort, bool) {
	s.mu.Lock()
	defer s.mu.Unlock()
	i := slices.IndexFunc(s.peer.Addrs, func(a netip.AddrPort) bool { return a.Addr() == s.worked })
	return slices.Concat(s.peer.Addrs[max(i, 0):], s.peer.Addrs[:max(i, 0)]), i >= 0
}

// establish makes the first connection.
func (s *session) establish() {
	addrs, _ := s.addrs()
	r := s.node.reach(s.node.ctx, addrs, s.call(beginSession))
	if r.err != nil {
		s.end(&Ending{Err: r.err})
		return
	}
	s.settle(r)
}

// settle ends a search that found r.
func (s *session) settle(r reply) {
	s.mu.Lock()
	s.dialling = false
	s.mu.Unlock()
	s.attach(r.conn, r.peer)
}

// lose drops a link, and looks for another if it was the last.
func (s *session) lose(l *link, cause error) {
	_ = l.conn.Close()
	s.mu.Lock()
	s.links = slices.DeleteFunc(s.links, func(other *link) bool { return other == l })
	search := len(s.links) == 0 && s.ending == nil && !s.dialling
	s.dialling = s.dialling || search
	s.mu.Unlock()
	if search {
		s.redial(cause)
	}
}

// searching reports whether a search is to go on, and marks the peer as suspect
// since the given time unless that is zero.
func (s *session) searching(since time.Time) bool {
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.dialling = len(s.links) == 0 && s.ending == nil; s.dialling && s.lost.IsZero() && !since.IsZero() {
		s.lost = since
		for _, ch := range s.channels {
			ch.Wake.Raise()
		}
	}
	return s.dialling
}

// forsaken reports whether the peer has been silent for too long to matter to anyone.
func (s *session) forsaken() bool {
	s.mu.Lock()
	defer s.mu.Unlock()
	return len(s.channels) == 0 && !s.lost.IsZero() && time.Since(s.lost) > s.node.settings.PeerTimeout
}

// redial finds the peer again or finds it dead. Silence alone never ends a
// session that has channels: their RDMA paths may be healthy.
func (s *session) redial(cause error) {
	n := s.node
	c := s.call(resumeSession)
	var since time.Time
	if c.patience = confirmTimeout; silent(cause) {
		c.patience, since = redialTimeout, time.Now().Add(-n.suspicion())
	}
	for unwelcome := 1; s.searching(since); {
		addrs, known := s.addrs()
		r := n.dialAny(n.ctx, addrs, c, known)
		pause := redialPause
		switch {
		case r.err == nil:
			if pause = s.calm(); task.Sleep(n.ctx, pause) != nil {
				_ = r.conn.Close()
			}
			s.settle(r)
			return
		case !s.searching(since):
			return
		case errors.Is(r.err, errUnwelcome) && unwelcome < unwelcomeAttempts:
			pause = time.Duration(unwelcome) * unwelcomePause
			unwelcome++
		case since.IsZero(), errors.Is(r.err, errRefused) && (known || len(addrs) == 1), s.forsaken():
			s.end(&Ending{Err: s.obituary(cause, r.err)})
			return
		}
		if task.Sleep(n.ctx, pause) != nil {
			return
		}
	}
}

// calm returns how long to hold back a new link, so that links which break at
// once do not keep a core busy.
func (s *session) calm() time.Duration {
	s.mu.Lock()
	defer s.mu.Unlock()
	pause := max(unwelcomePause-time.Since(s.redialled), 0)
	s.redialled = time.Now()
	return pause
}

func (s *session) obituary(cause, confirmation error) error {
	if errors.Is(cause, io.EOF) || errors.Is(cause, io.ErrUnexpectedEOF) {
		cause = errors.New("ended without notice")
	}
	if sock.Local(confirmation) {
		return fmt.Errorf("the control connection to %s broke (%w) and cannot be made again: %w", s.name(), cause, confirmation)
	}
	return errs.Remote.Errorf("%s has died (control connection: %w; %w); see its log, and its host's for an out-of-memory kill", s.name(), cause, confirmation)
}

// reinforce adds a link if one can be had, trying the present one's address last.
func (s *session) reinforce() {
	n := s.node
	ctx, cancel := task.Timeout(n.ctx, redialTimeout, nil)
	defer cancel()
	addrs, _ := s.addrs()
	if r := n.dialAny(ctx, append(addrs[1:], addrs[0]), s.call(resumeSession), false); r.err == nil {
		s.attach(r.conn, r.peer)
	}
}
