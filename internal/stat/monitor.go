package stat

import (
	"cmp"
	"context"
	"encoding/json"
	"math/rand/v2"
	"os"
	"slices"
	"sync"
	"time"

	"go.uber.org/atomic"

	"keel/internal/clock"
	"keel/internal/ledger"
	"keel/internal/logging"
	"keel/internal/settings"
	"keel/internal/sock"
	"keel/internal/task"
	"keel/internal/version"
)

const (
	samplePeriod = 2 * time.Second
	replyTimeout = 2 * time.Second
)

// Source lists the flows of a connection or context.
type Source func() []Flow

type source struct {
	flows  Source
	waits  map[int]wait // by rank
	warned bool
}

// wait is when a flow's oldest request was first seen.
type wait struct {
	finished uint64
	since    time.Time
}

// Monitor samples an instance's flows.
type Monitor struct {
	Errors, Recoveries atomic.Uint64

	settings  *settings.Settings
	transport settings.Transport
	ledger    *ledger.Ledger
	log       logging.Func
	tasks     task.Group
	cancel    context.CancelFunc
	listener  *sock.Listener

	mu      sync.Mutex
	sources map[uint64]*source
	nextID  uint64
}

// Start returns a running monitor. A job goes on without its socket if need be.
func Start(s *settings.Settings, t settings.Transport, l *ledger.Ledger, log logging.Func) *Monitor {
	ctx, cancel := context.WithCancel(context.Background())
	m := &Monitor{settings: s, transport: t, ledger: l, log: log, cancel: cancel, sources: map[uint64]*source{}}
	m.tasks = task.Group{Ledger: l, Panicked: func(err error) { log.Warnf("%v", err) }}
	if s.Stat {
		var err error
		if m.listener, err = sock.ListenLocal(l, Socket{os.Geteuid(), os.Getpid(), rand.Uint32()}.String()); err != nil {
			log.Warnf("keel stat will not see this process: %v", err)
		} else {
			m.tasks.Go(func() { m.serve(ctx) })
		}
	}
	if s.Stat || s.StuckAfter > 0 {
		m.tasks.Go(func() {
			for task.Sleep(ctx, clock.OnBeat(min(samplePeriod, cmp.Or(s.StuckAfter/2, samplePeriod)))) == nil {
				m.sample(func(Flow) {})
			}
		})
	}
	return m
}

// Track samples flows until the returned function has been called.
func (m *Monitor) Track(flows Source) (stop func()) {
	m.mu.Lock()
	defer m.mu.Unlock()
	m.nextID++
	id := m.nextID
	m.sources[id] = &source{flows: flows}
	return func() {
		m.mu.Lock()
		defer m.mu.Unlock()
		delete(m.sources, id)
	}
}

func (m *Monitor) sample(each func(Flow)) {
	m.mu.Lock()
	defer m.mu.Unlock()
	now := time.Now()
	for id, s := range m.sources {
		before := s.waits
		s.waits = nil
		for _, f := range s.flows() {
			if f.ID = id; f.Pending > 0 && f.Error == "" {
				m.age(s, &f, before[f.Rank], now)
			}
			each(f)
		}
	}
}

func (m *Monitor) age(s *source, f *Flow, w wait, now time.Time) {
	if w.since.IsZero() || w.finished != f.Finished {
		w = wait{f.Finished, now}
	}
	if s.waits == nil {
		s.waits = map[int]wait{}
	}
	s.waits[f.Rank] = w
	age := now.Sub(w.since)
	if f.OldestSeconds = age.Seconds(); !s.warned && m.settings.StuckAfter > 0 && age >= m.settings.StuckAfter {
		s.warned = true
		m.log.Warnf("a %s request has been pending for %s with %s (%s to %s, %s); if the job is stuck, see what that process is waiting for with keel stat",
			f.Kind, age.Round(100*time.Millisecond), f.Peer, f.NIC, f.PeerNIC, f.State)
	}
}

// Report samples now.
func (m *Monitor) Report() Report {
	host, _ := os.Hostname() // it is only a label
	r := Report{version.Release, host, os.Getpid(), m.transport.String(), m.ledger.Held(), m.Errors.Load(), m.Recoveries.Load(), []Flow{}}
	m.sample(func(f Flow) {
		if r.Flows = append(r.Flows, f); f.Pending > 0 {
			r.Ledger[ledger.Request.String()] += int64(f.Pending)
		}
	})
	slices.SortFunc(r.Flows, func(a, b Flow) int { return cmp.Or(cmp.Compare(a.ID, b.ID), cmp.Compare(a.Rank, b.Rank)) })
	return r
}

func (m *Monitor) serve(ctx context.Context) {
	for ctx.Err() == nil {
		c, err := m.listener.Accept()
		if err != nil {
			_ = task.Sleep(ctx, samplePeriod)
			continue
		}
		// A reader that is refused or too slow sees a report that is cut short.
		if uid, err := c.PeerUser(); err == nil && MayRead(uid, os.Geteuid()) && c.SetDeadline(time.Now().Add(replyTimeout)) == nil {
			text, _ := json.Marshal(m.Report())
			_ = c.Until(ctx, func() error { return c.WriteAll(text) })
		}
		_ = c.Close()
	}
}

// Close stops the monitor.
func (m *Monitor) Close() (err error) {
	if m.cancel(); m.listener != nil {
		err = m.listener.Close()
	}
	m.tasks.Wait()
	return err
}
