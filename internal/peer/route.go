package peer

import (
	"errors"
	"net/netip"
	"time"

	"keel/internal/errs"
	"keel/internal/task"
)

// errMoot ends a search that is no longer needed.
var errMoot = errors.New("the peer has been heard from")

// route is the way to one address of a process, while some stream on it is stalled.
// A stream cannot move to another address, so its route is judged as a process is.
// That also covers the targets of one-sided traffic, with which there is no session.
type route struct {
	process *process
	addr    netip.AddrPort
	// stalls holds the witnesses whose streams are stalled.
	stalls map[*watch]*stall
}

// stall follows a stream that gets no answer. Its retries back off, so only one that leaves
// after its route has worked for the whole peer timeout shows that it is being dropped.
type stall struct {
	retries    int
	worksSince instant
	// overdue says that the timeout has passed, after retriesThen. retried says that a
	// further retry had left when the route was last probed.
	overdue, retried bool
	retriesThen      int
}

// works records that the route has answered, and reports whether the stream is lost.
func (s *stall) works(atOnce bool, now instant, timeout time.Duration) (lost bool) {
	switch {
	case !atOnce || s.worksSince == never:
		*s = stall{retries: s.retries, worksSince: now}
	case !s.overdue:
		s.overdue, s.retriesThen = now-s.worksSince >= timeout, s.retries
	default:
		lost, s.retried = s.retried, s.retries > s.retriesThen
	}
	return lost
}

// probeRoute starts to probe an address, unless that is being done.
func (p *process) probeRoute(addr netip.AddrPort) {
	n := p.node
	n.mu.Lock()
	defer n.mu.Unlock()
	if _, probed := p.routes[addr]; probed {
		return
	}
	p.routes[addr] = struct{}{}
	n.tasks.Go(func() {
		(&route{process: p, addr: addr}).probe()
		n.mu.Lock()
		defer n.mu.Unlock()
		delete(p.routes, addr)
	})
}

// probe returns once no stream is stalled, or those that are have been told the verdict.
func (r *route) probe() {
	n := r.process.node
	for lead := twoRetries; ; lead = 0 {
		s := n.newSearch([]netip.AddrPort{r.addr}, hello{Purpose: probeRoute, Target: r.process.key}, lead)
		s.review = func() error { return r.review(s.judge) }
		s.hindered = func(error) {}
		if s.review() != nil {
			return
		}
		conn, _, err := s.run(n.ctx)
		if errors.As(err, new(*verdictError)) {
			for w := range r.stalls {
				w.strand(err)
			}
		}
		if err != nil {
			return
		}
		_ = conn.Close()
		r.works(s.failure == nil)
		if task.Sleep(n.ctx, max(n.settings.PeerTimeout/12, time.Second/2)) != nil {
			return
		}
	}
}

func (r *route) review(j *judge) error {
	_, watches := r.process.parts()
	stalls := map[*watch]*stall{}
	for _, w := range watches {
		streams, awaited := w.streams(nil)
		for _, s := range streams {
			if s.Remote != r.addr || !s.Open {
				continue
			}
			j.noteAlive(now() - s.Quiet)
			if !stalled(s, awaited) {
				continue
			}
			st := r.stalls[w]
			if st == nil || now()-s.Quiet > st.worksSince {
				st = &stall{worksSince: never}
			}
			stalls[w] = st
			st.retries = max(st.retries, s.Retries)
		}
	}
	r.stalls, j.streams = stalls, len(stalls)
	if len(stalls) == 0 {
		return errMoot
	}
	return nil
}

// works records that the route has answered, and whether at once.
func (r *route) works(atOnce bool) {
	limit := r.process.node.settings.PeerTimeout
	for w, st := range r.stalls {
		if st.works(atOnce, now(), limit) {
			w.strand(errs.Remote.Errorf("its TCP stream to %s is silent and NCCL_KEEL_PEER_TIMEOUT (%s) has run out, although new connections get through; check the MTU, and for a firewall or NAT that has forgotten the stream",
				r.addr, limit))
		}
	}
}
