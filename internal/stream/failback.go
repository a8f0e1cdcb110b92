package stream

// A stream that has left its route returns once that has worked for NCCL_KEEL_FAILBACK_DELAY.
// The streams of a route share one goroutine that probes it, and new streams go by its findings.

import (
	"maps"
	"net/netip"
	"slices"
	"time"

	"keel/internal/clock"
	"keel/internal/task"
)

const (
	// The delay doubles with each flap, this often at most.
	maxBackOff = 6
	// A route is probed this often in each delay, within bounds.
	probesPerDelay              = 4
	quickestProbe, slowestProbe = 50 * time.Millisecond, 30 * time.Second
)

// absence is what a stream remembers of its times away. The stream's lock guards it.
type absence struct {
	// left is when it left or last failed to return, and returned when it last came back, or 0.
	left, returned clock.Instant
	backOff        int
}

func (a *absence) delay(base time.Duration) time.Duration { return base << a.backOff }

func (a *absence) hesitate() { a.backOff = min(a.backOff+1, maxBackOff) }

// leave doubles the delay if the last return did not last, and forgets the flaps if it lasted long.
func (a *absence) leave(now clock.Instant, base time.Duration) {
	switch stayed := now.Sub(a.returned); {
	case a.returned == 0 || stayed > base<<(maxBackOff+1):
		a.backOff = 0
	case stayed < 2*a.delay(base):
		a.hesitate()
	}
	a.left = now
}

// routeID is the same for all routes between two interfaces.
type routeID struct {
	local  int
	remote netip.AddrPort
}

func (r *Route) id() routeID { return routeID{r.home.local, r.offer.Endpoints[r.home.remote].Addr} }

// detour is a route that some streams have left. The hub's lock guards it.
type detour struct {
	streams map[*Stream]struct{}
	// obstacle is why the route does not work, or nil if the last probe got through.
	obstacle error
}

// obstacleOf returns why a route is known not to work, or nil.
func (h *Hub) obstacleOf(r *Route) error {
	h.mu.Lock()
	defer h.mu.Unlock()
	if d := h.detours[r.id()]; d != nil {
		return d.obstacle
	}
	return nil
}

// leftHome has the stream's route probed. Without replay a stream cannot return.
func (s *Stream) leftHome(cause error) {
	h, r := s.hub, s.dialler.route
	if !h.replays {
		return
	}
	s.locked(func() { s.dialler.absence.leave(clock.Now(), h.settings.FailbackDelay) })
	h.mu.Lock()
	defer h.mu.Unlock()
	d := h.detours[r.id()]
	if d == nil {
		d = &detour{streams: map[*Stream]struct{}{}, obstacle: cause}
		h.detours[r.id()] = d
		h.spawn(func() { h.probe(r, d) })
	}
	d.streams[s] = struct{}{}
}

func (s *Stream) cameHome() {
	s.locked(func() { s.dialler.absence.returned = clock.Now() })
}

// stayAway ends an attempt to return that has failed.
func (s *Stream) stayAway() {
	s.mu.Lock()
	defer s.mu.Unlock()
	d := s.dialler
	d.absence.left = clock.Now()
	d.absence.hesitate()
	if d.condition == homeward {
		s.setCondition(sound)
	}
}

// probe runs for as long as a route has streams that are away.
func (h *Hub) probe(r *Route, d *detour) {
	interval := min(max(h.settings.FailbackDelay/probesPerDelay, quickestProbe), slowestProbe)
	var worksSince clock.Instant
	for task.Sleep(h.life, interval) == nil {
		streams := h.absentees(r, d)
		if len(streams) == 0 {
			return
		}
		obstacle := errNoRoute
		if ways := r.direct(r.home); ways != nil {
			obstacle = h.node.TryWay(h.life, r.offer.Handle, ways...)
		}
		h.locked(func() { d.obstacle = obstacle })
		if obstacle != nil {
			worksSince = 0
			continue
		}
		if worksSince == 0 {
			worksSince = clock.Now()
		}
		for _, s := range streams {
			s.considerReturning(worksSince)
		}
	}
}

// absentees returns the streams that are still away. If there is none, the detour is over.
func (h *Hub) absentees(r *Route, d *detour) (streams []*Stream) {
	h.locked(func() { streams = slices.Collect(maps.Keys(d.streams)) })
	for _, s := range streams {
		s.locked(func() {
			if s.err != nil || !s.socket.path.away {
				h.locked(func() { delete(d.streams, s) })
			}
		})
	}
	h.mu.Lock()
	defer h.mu.Unlock()
	if len(d.streams) == 0 {
		delete(h.detours, r.id())
	}
	return slices.Collect(maps.Keys(d.streams))
}

func (s *Stream) considerReturning(worksSince clock.Instant) {
	s.mu.Lock()
	defer s.mu.Unlock()
	d := s.dialler
	due := clock.Since(max(worksSince, d.absence.left)) >= d.absence.delay(s.hub.settings.FailbackDelay)
	// Until the peer has all that was repeated, it keeps the socket before this one, and could not keep this one too.
	settled := s.acknowledged >= d.repeatUntil
	if due && settled && d.condition == sound && s.socket.path.away && !s.finishing && s.flowing() {
		s.setCondition(homeward)
	}
}
