package peer

import (
	"errors"
	"fmt"
	"io"
	"slices"
	"time"

	"keel/internal/errs"
	"keel/internal/sock"
	"keel/internal/task"
)

// A session looks for its peer whenever it has no link that answers: at first, after its
// last link has ended, and while all its links are silent. Silent links stay open
// meanwhile, since one of them may be the first to work again.

var errUnanswered = errors.New("no answer")

// lose drops a link whose reader has met an error.
func (s *session) lose(l *controlLink, cause error) {
	status, ours := l.conn.Status()
	_ = l.conn.Close()
	s.mu.Lock()
	how := hangUpOf(status)
	// A request for a first channel draws a firewall's reset just as a first dial does.
	asking := how == prompted && !s.engaged()
	idle := len(s.channels) == 0
	s.mu.Unlock()
	// NCCL has no socket in place of an idle session, so the end of its link must not turn
	// the refusals of a later dial into a death.
	if ours && !asking && (!idle || s.process.isExiting()) {
		s.process.hangUp(how)
	}
	if errors.Is(cause, io.EOF) || errors.Is(cause, io.ErrUnexpectedEOF) {
		cause = errors.New("ended without notice")
	}
	s.mu.Lock()
	defer s.mu.Unlock()
	s.links = slices.DeleteFunc(s.links, func(other *controlLink) bool { return other == l })
	if len(s.links) == 0 {
		s.doubt(cause, 0)
	}
}

// engaged reports whether the peer has had a word on any open channel. It needs s.mu.
func (s *session) engaged() bool {
	for _, ch := range s.channels {
		if ch.engaged {
			return true
		}
	}
	return false
}

// suspected needs s.mu. See [Channel.Suspect].
func (s *session) suspected() bool {
	for _, ch := range s.channels {
		if ch.suspects {
			return true
		}
	}
	return false
}

// inspect starts a search if every link is silent. In a hurry, a link is silent as soon
// as an acknowledgement is late. It reports whether one is still awaited.
func (s *session) inspect(hurry bool) (awaiting bool) {
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.searching || len(s.links) == 0 {
		return false
	}
	lead := s.node.settings.PeerTimeout
	for _, l := range s.links {
		status, _ := l.conn.Status()
		asking, silent := unansweredFor(status, l.keepAlive)
		if !silent && (!hurry || !status.Queued || status.Quiet < twoRetries/3) {
			s.dropSilentLinks()
			return status.Queued
		}
		lead = min(lead, asking)
	}
	s.doubt(errUnanswered, lead)
	return false
}

// dropSilentLinks needs s.mu, and a link that works. Their readers remove them.
func (s *session) dropSilentLinks() {
	if len(s.links) < 2 {
		return
	}
	for _, l := range s.links {
		status, _ := l.conn.Status()
		if _, silent := unansweredFor(status, l.keepAlive); silent {
			_ = l.conn.Close()
		}
	}
}

// standing returns how many links there are, when one last answered, and whether all are in doubt.
func (s *session) standing() (links int, heard instant, doubted bool) {
	s.mu.Lock()
	defer s.mu.Unlock()
	heard, doubted = never, true
	for _, l := range s.links {
		if status, _ := l.conn.Status(); status.Open {
			heard = max(heard, now()-status.Quiet)
			_, silent := unansweredFor(status, l.keepAlive)
			doubted = doubted && (silent || s.searching)
		}
	}
	return len(s.links), heard, doubted
}

// doubt starts a search, unless one is under way. It needs s.mu.
func (s *session) doubt(cause error, lead time.Duration) {
	if s.searching || s.ending != nil {
		return
	}
	s.searching = true
	s.node.tasks.Go(func() {
		for s.search(cause, lead); s.searchAgain(); {
			s.search(cause, 0)
		}
	})
}

// searchAgain ends a search, unless the link that it found is gone already.
func (s *session) searchAgain() bool {
	s.mu.Lock()
	defer s.mu.Unlock()
	s.searching = len(s.links) == 0 && s.ending == nil && s.node.ctx.Err() == nil
	s.lost, s.obstacle, s.hindrance = never, nil, nil
	return s.searching
}

// search finds the peer, or ends the session with the verdict.
func (s *session) search(cause error, lead time.Duration) {
	n := s.node
	// Links that break at once must not keep a core busy.
	if now()-s.searched < freePause && task.Sleep(n.ctx, freePause) != nil {
		return
	}
	s.searched = now()
	search := s.newSearch(cause, lead)
	conn, peer, err := search.run(n.ctx)
	var failed *verdictError
	switch {
	case err == nil:
		s.attach(conn, peer, search.keepAlive)
	case errors.Is(err, errDenied):
		s.end(&Ending{Err: errs.Remote.Errorf("%s has given this process up, as after a silence of NCCL_KEEL_PEER_TIMEOUT; see its log", s.name())})
	case !errors.As(err, &failed):
	case failed.verdict == Died || failed.verdict == Silent:
		s.process.pronounce(&Ending{Verdict: failed.verdict, Err: err})
	default:
		s.end(&Ending{Verdict: failed.verdict, Err: err})
	}
}

func (s *session) newSearch(cause error, lead time.Duration) *search {
	h := hello{Purpose: resumeSession, Target: s.process.key, Token: s.id.token, Owner: s.id.owner, From: s.node.Self()}
	s.mu.Lock()
	defer s.mu.Unlock()
	if !s.worked.IsValid() {
		h.Purpose = beginSession
	}
	// The address that last worked goes first, unless it is the one that has fallen silent.
	addrs := s.peer.Addrs
	first := 0
	for i, a := range addrs {
		if a.Addr() == s.worked {
			first = (i + min(len(s.links), 1)) % len(addrs)
		}
	}
	search := s.node.newSearch(slices.Concat(addrs[first:], addrs[:first]), h, lead)
	search.name = s.peer.String()
	search.review = func() error { return s.review(search) }
	switch j := search.judge; {
	case h.Purpose == resumeSession:
		search.cause = fmt.Errorf("control connection: %w", cause)
		search.hindered = s.hinder
	case s.known:
		j.first = false
		j.meet(j.start)
		search.warned = true
	}
	return search
}

func (s *session) review(search *search) error {
	j := search.judge
	if _, heard, _ := s.standing(); heard >= j.start {
		return errMoot
	}
	s.mu.Lock()
	s.lost, s.obstacle = j.start, search.obstacle()
	if search.holding() {
		s.lost, s.hindrance = never, nil
	}
	// Each channel has its own deadline for set-up. After the last, only its notice is left to deliver.
	unwanted := search.hello.Purpose == beginSession && len(s.channels) == 0 && now()-j.start > j.timeout
	ended := s.ending != nil
	j.suspected = s.suspected()
	s.mu.Unlock()
	if unwanted {
		s.end(&Ending{Err: errMoot})
	}
	if unwanted || ended {
		return errMoot
	}
	s.process.testify(j)
	return nil
}

// hinder tells the channels that this host cannot dial. Those that are running need no link.
func (s *session) hinder(err error) {
	s.mu.Lock()
	defer s.mu.Unlock()
	if len(s.links) > 0 {
		return
	}
	s.hindrance = fmt.Errorf("the control connection to %s broke and cannot be made again: %w", s.peer, err)
	for _, ch := range s.channels {
		ch.wake()
	}
}

// attach takes over a connection whose greetings are done.
func (s *session) attach(c *sock.Conn, peer Peer, keepAlive time.Duration) {
	s.process.meet()
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.ending != nil {
		_ = c.Close()
		return
	}
	if len(s.links) == maxLinks {
		_ = s.links[0].conn.Close()
		s.links = slices.Delete(s.links, 0, 1)
	}
	if peer.Key == s.process.key && len(peer.Addrs) > 0 {
		s.peer = peer
	}
	l := &controlLink{conn: c, keepAlive: keepAlive, backlog: slices.Concat(s.unacked...)}
	s.links, s.worked = append(s.links, l), c.Remote.Addr()
	s.lost, s.obstacle, s.hindrance = never, nil, nil
	s.write(l, alone)
	s.node.tasks.Go(func() { s.read(l) })
}
