package stat

import (
	"cmp"
	"context"
	"crypto/rand"
	"fmt"
	"maps"
	"slices"
	"sync"
	"time"

	"go.uber.org/atomic"

	"keel/internal/gather"
	"keel/internal/identity"
	"keel/internal/journal"
	"keel/internal/ledger"
	"keel/internal/logging"
	"keel/internal/peer"
	"keel/internal/settings"
	"keel/internal/sock"
	"keel/internal/task"
	"keel/internal/version"
)

// incarnation tells this process from one in another container that has the same name and number.
var incarnation = sync.OnceValue(rand.Text)

// Source lists the flows of a connection or context. It takes no owner word.
type Source func() []Flow

// Monitor samples an instance's flows, and answers for them.
type Monitor struct {
	Errors, Recoveries atomic.Uint64

	self      identity.Process
	settings  *settings.Settings
	transport settings.Transport
	ledger    *ledger.Ledger
	log       logging.Func
	events    *journal.Journal
	tasks     task.Group
	cancel    context.CancelFunc
	listener  *sock.Listener
	relay     *gather.Relay
	// jobReaders counts those who are waiting for the answer of a whole job.
	jobReaders atomic.Int32
	// watched wakes the sampler when watchedUntil has changed.
	watched task.Signal

	// mu is taken before an owner word.
	mu                                   sync.Mutex
	sources                              map[uint64]*source
	nextID                               uint64
	times                                Times
	waits                                map[party]*peerWait
	flowCount                            int
	lastSample, lastActive, watchedUntil time.Time
}

// Start returns a running monitor. A job goes on without its socket if need be.
func Start(s *settings.Settings, t settings.Transport, l *ledger.Ledger, log logging.Func, node *peer.Node, events *journal.Journal) *Monitor {
	ctx, cancel := context.WithCancel(context.Background())
	m := &Monitor{
		self: node.Self().Identity(), settings: s, transport: t, ledger: l, log: log, events: events, cancel: cancel, watched: task.NewSignal(),
		sources: map[uint64]*source{}, waits: map[party]*peerWait{}, lastSample: time.Now(),
	}
	m.tasks = task.Group{Ledger: l, Panicked: func(err error) { log.Warnf("%v", err) }}
	events.Describe(m.self, m.waiting)
	m.joinQueries(node)
	if s.Stat {
		m.listen(ctx)
	}
	if s.Stat || s.StuckAfter > 0 {
		m.tasks.Go(func() { m.runSampler(ctx) })
	}
	return m
}

// Track samples flows until the returned function has been called.
func (m *Monitor) Track(flows Source) (stop func()) {
	m.mu.Lock()
	defer m.mu.Unlock()
	m.nextID++
	id := m.nextID
	m.sources[id] = &source{flows: flows, seen: map[flowKey]*history{}}
	return func() {
		m.mu.Lock()
		defer m.mu.Unlock()
		delete(m.sources, id)
	}
}

// blank returns a report without any counter.
func (m *Monitor) blank() Report {
	return Report{
		Release: version.Release, Host: m.self.Host, PID: m.self.PID, Transport: m.transport.String(),
		Self: m.self, Incarnation: incarnation(), Flows: []Flow{}, Waits: []Wait{},
	}
}

// Report samples now.
func (m *Monitor) Report() Report {
	r := m.blank()
	r.Ledger = m.ledger.Held()
	r.Errors = m.Errors.Load()
	r.Recoveries = m.Recoveries.Load()
	m.sample(func(f Flow) {
		f.InTransit = nil
		r.Flows = append(r.Flows, f)
		if f.Pending > 0 && f.Kind != Signal {
			r.Ledger[ledger.Request.String()] += int64(f.Pending)
		}
	})
	m.mu.Lock()
	r.Times = m.times
	for _, w := range m.waits {
		r.Waits = append(r.Waits, w.Wait)
	}
	m.mu.Unlock()
	slices.SortFunc(r.Flows, func(a, b Flow) int {
		return cmp.Or(cmp.Compare(a.ID, b.ID), cmp.Compare(a.Rank, b.Rank), cmp.Compare(a.Kind, b.Kind))
	})
	return r
}

// waiting returns an event for each peer with which a request is pending, the longest wait first.
// It takes no owner word, so the holder of one may wait for it.
func (m *Monitor) waiting() []journal.Event {
	m.mu.Lock()
	defer m.mu.Unlock()
	byPeer := map[party]journal.Event{}
	for _, s := range m.sources {
		for _, f := range s.flows() {
			var age time.Duration
			if h := s.seen[flowKey{f.Rank, f.Kind}]; h != nil && !h.since.IsZero() && h.finished == f.Finished {
				age = time.Since(h.since).Round(time.Millisecond)
			}
			if e, known := byPeer[f.party()]; f.Pending > 0 && (!known || age.Seconds() > e.Seconds) {
				byPeer[f.party()] = journal.Event{
					Kind: journal.Waiting, Peer: f.Process, NIC: f.NIC, PeerNIC: f.PeerNIC, Seconds: age.Seconds(),
					Text: fmt.Sprintf("a %s request is pending with %s", f.Kind, f.Peer),
				}
			}
		}
	}
	return slices.SortedFunc(maps.Values(byPeer), func(a, b journal.Event) int { return cmp.Compare(b.Seconds, a.Seconds) })
}

// Close stops the monitor.
func (m *Monitor) Close() (err error) {
	m.cancel()
	m.relay.Close()
	if m.listener != nil {
		err = m.listener.Close()
	}
	m.tasks.Wait()
	return err
}
