package stream

import (
	"context"
	"sync"
	"testing"
	"testing/synctest"
	"time"

	"golang.org/x/sys/unix"

	"keel/internal/peer"
	"keel/internal/settings"
)

// fabric is a model of the way to a peer, on which all streams that have data get equal shares.
type fabric struct {
	mu sync.Mutex
	// These are in bytes a second.
	bottleneck, perStream float64
	flows                 []*modelFlow
	idle                  bool
	updated               time.Time
}

type modelFlow struct {
	*fabric
	extras    int
	delivered float64
}

// change brings the flows up to date, and then runs f.
func (m *fabric) change(f func()) {
	m.mu.Lock()
	defer m.mu.Unlock()
	streams := 0
	for _, flow := range m.flows {
		streams += max(flow.extras, 1)
	}
	each := min(m.perStream, m.bottleneck/float64(streams)) * time.Since(m.updated).Seconds()
	for _, flow := range m.flows {
		if !m.idle {
			flow.delivered += each * float64(max(flow.extras, 1))
		}
	}
	m.updated = time.Now()
	f()
}

func (f *modelFlow) Progress() (bytes uint64, busy bool) {
	f.change(func() { bytes, busy = uint64(f.delivered), !f.idle })
	return bytes, busy
}

func (f *modelFlow) Resize(n int)   { f.change(func() { f.extras = n }) }
func (f *modelFlow) Resizing() bool { return false }
func (f *modelFlow) Rest()          { f.Resize(0) }

// usualExtras returns how many extra streams the flows have in all, for most of some minutes.
func (m *fabric) usualExtras() (usual int) {
	time.Sleep(3 * longestRest)
	seen := map[int]int{}
	for range 120 {
		time.Sleep(time.Second)
		total := 0
		m.change(func() {
			for _, flow := range m.flows {
				total += flow.extras
			}
		})
		seen[total]++
		if seen[total] > seen[usual] {
			usual = total
		}
	}
	return usual
}

func TestExtraStreamsStayOnlyWhileTheyRaiseTheTotal(t *testing.T) {
	const gigabit = 125e6
	for name, c := range map[string]struct {
		flows                 int
		bottleneck, perStream float64
		want                  int
	}{
		"OneFlowFillsTheLink":       {1, gigabit, gigabit, 0},
		"SiblingsShareABottleneck":  {8, gigabit, gigabit, 0},
		"EachFlowIsCapped":          {1, 100 * gigabit, gigabit, mostStreams},
		"FourCappedFlowsFillIt":     {1, 4 * gigabit, gigabit, 4},
		"CappedSiblingsFillItAlone": {8, 8 * gigabit, gigabit, 0},
	} {
		t.Run(name, func(t *testing.T) {
			synctest.Test(t, func(t *testing.T) {
				h := &Hub{settings: new(settings.Settings), tuners: map[peer.Token]*tuner{}}
				h.life, h.cancel = context.WithCancel(t.Context())
				defer h.Close()
				m := &fabric{bottleneck: c.bottleneck, perStream: c.perStream, updated: time.Now()}
				for range c.flows {
					flow := &modelFlow{fabric: m}
					m.change(func() { m.flows = append(m.flows, flow) })
					tuning := h.Tune(peer.Token{}, flow)
					defer tuning.Close()
					tuning.Wake()
				}
				if got := m.usualExtras(); got != c.want {
					t.Errorf("the flows have %d extra streams, want %d", got, c.want)
				}
				m.change(func() { m.perStream = m.bottleneck })
				if got := m.usualExtras(); got != 0 {
					t.Errorf("the flows keep %d extra streams that gain nothing", got)
				}
				m.change(func() { m.perStream, m.idle = c.perStream, true })
				if got := m.usualExtras(); got != 0 {
					t.Errorf("idle flows keep %d extra streams", got)
				}
			})
		})
	}
}

func TestTheBudgetLeavesMostDescriptorsToTheHost(t *testing.T) {
	var before unix.Rlimit
	must(t, unix.Getrlimit(unix.RLIMIT_NOFILE, &before))
	defer func() { must(t, unix.Setrlimit(unix.RLIMIT_NOFILE, &before)) }()
	limit := func(descriptors uint64) {
		must(t, unix.Setrlimit(unix.RLIMIT_NOFILE, &unix.Rlimit{Cur: descriptors, Max: before.Max}))
		budget.mu.Lock()
		defer budget.mu.Unlock()
		budget.surveyed = time.Time{}
	}
	const descriptors = 96
	limit(descriptors)
	taken := 0
	for ; taken < descriptors; taken++ {
		s := &Stream{config: Config{Extra: true}}
		if !s.charge(false) {
			break
		}
		defer s.refund()
		fd, err := unix.Dup(0)
		must(t, err)
		defer unix.Close(fd)
	}
	if taken == 0 || taken > descriptors/4 || Overdrawn() {
		t.Errorf("extra streams took %d descriptors of %d; overdrawn: %v", taken, descriptors, Overdrawn())
	}
	limit(descriptors / 2)
	if !Overdrawn() {
		t.Error("nothing is given back to a host that has run short")
	}
}
