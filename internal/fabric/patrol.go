package fabric

import (
	"slices"
	"sync"
	"time"

	"keel/internal/clock"
	"keel/internal/task"
)

// Only so many connections may try other paths at once. When a whole fabric is congested, they all stall together, and
// must not add a storm of new queue pairs to it. Those to one host that is cut off must leave places to the others.
const maxSearches, maxSearchesToAHost = 96, 32

// Patrol has one timer for all of an instance's connections, since the data path never calls Go to
// say that it is stuck. The timer runs only while there are connections.
type Patrol struct {
	// Period is the time between two visits.
	Period time.Duration

	mu     sync.Mutex
	timer  *time.Timer // nil while it does not run
	visits map[*func()]struct{}
	// These count the places that are granted.
	searches int
	byHost   map[string]int
	waiting  []*Place
}

// newPatrol returns one that comes on each beat of the clock, or more often if a stall timeout is too short for that.
func newPatrol(stallTimeout time.Duration) *Patrol {
	const beat = 250 * time.Millisecond
	period := beat
	if stallTimeout > 0 && stallTimeout < beat*3/2 {
		period = max(stallTimeout/2, time.Millisecond)
	}
	return &Patrol{Period: period, visits: map[*func()]struct{}{}, byHost: map[string]int{}}
}

// Add has visit called once in each period, until remove has returned. visit must not wait.
func (p *Patrol) Add(visit func()) (remove func()) {
	p.mu.Lock()
	defer p.mu.Unlock()
	p.visits[&visit] = struct{}{}
	if p.timer == nil {
		p.timer = time.AfterFunc(clock.OnBeat(p.Period), p.round)
	}
	return func() {
		p.mu.Lock()
		defer p.mu.Unlock()
		delete(p.visits, &visit)
	}
}

func (p *Patrol) round() {
	p.mu.Lock()
	defer p.mu.Unlock()
	for visit := range p.visits {
		(*visit)()
	}
	if len(p.visits) == 0 {
		p.timer = nil
		return
	}
	p.timer.Reset(clock.OnBeat(p.Period))
}

// Place is a connection's claim to search for another path.
type Place struct {
	patrol  *Patrol
	host    string
	wake    task.Signal
	granted bool // the patrol's lock guards it
}

// Queue claims a place for a connection to a host, and raises wake when that is granted. The caller leaves it in any case.
func (p *Patrol) Queue(host string, wake task.Signal) *Place {
	p.mu.Lock()
	defer p.mu.Unlock()
	place := &Place{patrol: p, host: host, wake: wake}
	p.waiting = append(p.waiting, place)
	p.grant()
	return place
}

// grant gives a free place, if any, to the one that has waited longest. It needs p.mu.
func (p *Patrol) grant() {
	next := slices.IndexFunc(p.waiting, func(place *Place) bool { return p.byHost[place.host] < maxSearchesToAHost })
	if next < 0 || p.searches == maxSearches {
		return
	}
	place := p.waiting[next]
	p.waiting = slices.Delete(p.waiting, next, next+1)
	p.searches++
	p.byHost[place.host]++
	place.granted = true
	place.wake.Raise()
}

// Granted reports whether the connection may search.
func (place *Place) Granted() bool {
	place.patrol.mu.Lock()
	defer place.patrol.mu.Unlock()
	return place.granted
}

// Leave gives up the place, or the claim to it.
func (place *Place) Leave() {
	p := place.patrol
	p.mu.Lock()
	defer p.mu.Unlock()
	if !place.granted {
		p.waiting = slices.DeleteFunc(p.waiting, func(other *Place) bool { return other == place })
		return
	}
	p.searches--
	p.byHost[place.host]--
	if p.byHost[place.host] == 0 {
		delete(p.byHost, place.host)
	}
	p.grant()
}
