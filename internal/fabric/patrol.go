package fabric

import (
	"slices"
	"sync"
	"time"

	"keel/internal/clock"
	"keel/internal/task"
)

// maxSearches is how many stalled connections may try other paths at once. When a whole fabric
// is congested, they all stall together, and must not add a storm of new queue pairs to it.
const maxSearches = 32

// Patrol has one timer for all of an instance's connections, since the data path never calls Go to
// say that it is stuck. The timer runs only while there are connections.
type Patrol struct {
	// Period is the time between two visits.
	Period time.Duration

	mu      sync.Mutex
	timer   *time.Timer // nil while it does not run
	visits  map[*func()]struct{}
	running int // searches
	waiting []task.Signal
}

// newPatrol returns one that comes on each beat of the clock, or more often if a stall timeout is too short for that.
func newPatrol(stallTimeout time.Duration) *Patrol {
	const beat = 250 * time.Millisecond
	period := beat
	if stallTimeout > 0 && stallTimeout < beat*3/2 {
		period = max(stallTimeout/2, time.Millisecond)
	}
	return &Patrol{Period: period, visits: map[*func()]struct{}{}}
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

// BeginSearch reports whether a stalled connection may try other paths now, and must then call
// EndSearch. If not, wake will be raised when it is worth asking again.
func (p *Patrol) BeginSearch(wake task.Signal) bool {
	p.mu.Lock()
	defer p.mu.Unlock()
	if p.running < maxSearches {
		p.running++
		return true
	}
	if !slices.Contains(p.waiting, wake) {
		p.waiting = append(p.waiting, wake)
	}
	return false
}

// EndSearch gives the place of a search to the connection that has waited longest.
func (p *Patrol) EndSearch() {
	p.mu.Lock()
	defer p.mu.Unlock()
	p.running--
	if len(p.waiting) > 0 {
		p.waiting[0].Raise()
		p.waiting = p.waiting[1:]
	}
}
