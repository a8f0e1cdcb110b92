package presence

import (
	"net/netip"
	"slices"
	"testing"
	"time"

	"keel/gin/internal/engine"
	"keel/internal/ledger"
	"keel/internal/peer"
	"keel/internal/settings"
	"keel/internal/sock"
	"keel/internal/task"
	"keel/tests/firewall"
)

type busyMember struct{}

func (busyMember) Calls() uint64           { return 0 }
func (busyMember) Fail(*engine.RankError)  {}
func (busyMember) Stalled() (uint64, bool) { return 0, false }
func (busyMember) Deadlocked()             {}

// group is eight ranks. Rank 0 is no neighbour of ranks 3 and 5, and reaches each through a firewall.
type group struct {
	*testing.T
	trackers []*Tracker // nil for a rank that has left
	nodes    []*peer.Node
	walls    map[int]*firewall.Firewall
}

func newGroup(t *testing.T) *group {
	const size = 8
	defaults, _ := settings.Parse(nil)
	lo := []sock.Interface{{Name: "lo", Index: 1, Addr: netip.MustParsePrefix("127.0.0.1/8")}}
	g := &group{T: t, walls: map[int]*firewall.Firewall{}}
	tasks := &task.Group{Ledger: new(ledger.Ledger), Panicked: func(err error) { t.Error(err) }}
	t.Cleanup(func() {
		g.leave(0, 1, 2, 3, 4, 5, 6, 7)
		tasks.Wait()
	})
	var handles []Handle
	for rank := range size {
		node := peer.NewNode(defaults, new(ledger.Ledger), nil, lo)
		tracker, err := New(node, 0, tasks, busyMember{}, rank, size)
		if err != nil {
			t.Fatal(err)
		}
		g.nodes, g.trackers, handles = append(g.nodes, node), append(g.trackers, tracker), append(handles, tracker.Handle())
	}
	for rank, tracker := range g.trackers {
		view := slices.Clone(handles)
		for _, far := range map[int][]int{0: {3, 5}}[rank] {
			g.walls[far] = firewall.New(t, handles[far].Addrs[0])
			view[far].Addrs = []netip.AddrPort{g.walls[far].Addr}
		}
		tracker.Start(view, []int{(rank + size - 1) % size, (rank + size - 2) % size, (rank + size - 4) % size})
	}
	g.until("every channel is open", func() bool {
		return !slices.ContainsFunc(g.trackers, func(t *Tracker) bool {
			t.mu.Lock()
			defer t.mu.Unlock()
			return len(t.contacts) < 6
		})
	})
	return g
}

func (g *group) leave(ranks ...int) {
	for _, rank := range ranks {
		if rank >= len(g.trackers) || g.trackers[rank] == nil {
			continue
		}
		g.trackers[rank].Close(0)
		g.trackers[rank] = nil
		if err := g.nodes[rank].Close(); err != nil {
			g.Error(err)
		}
	}
}

// until does the patrols' work, while rank 0 waits for ranks 3 and 5 once the group is not whole.
func (g *group) until(what string, holds func() bool) {
	g.Helper()
	for deadline := time.Now().Add(30 * time.Second); !holds(); time.Sleep(5 * time.Millisecond) {
		if time.Now().After(deadline) {
			g.Fatalf("it never came about that %s", what)
		}
		if !g.trackers[0].Whole() {
			g.trackers[0].Watch(3)
			g.trackers[0].Watch(5)
		}
		for _, t := range g.trackers {
			if t != nil {
				t.Spread()
			}
		}
	}
}

func TestRefusalsAloneShowNoDepartureWhileANeighbourWouldTell(t *testing.T) {
	for name, leaving := range map[string][]int{
		"through a neighbour":            {7},
		"through a rank that was called": {1, 2, 4, 6, 7},
	} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			g := newGroup(t)
			g.walls[3].Refuse(true)
			g.leave(leaving...)
			g.until("rank 3 is dialled", func() bool { return g.walls[3].Refused() > 0 })
			start := time.Now()
			g.until("the refusals have lasted", func() bool { return time.Since(start) > 1200*time.Millisecond })
			for rank, tracker := range g.trackers {
				if tracker != nil && tracker.Left(3) {
					t.Errorf("rank %d takes rank 3 for gone", rank)
				}
			}
			g.leave(3)
			g.until("rank 0 learns that rank 3 has left", func() bool { return g.trackers[0].Left(3) })
		})
	}
}

func TestRefusalsShowADepartureThatNobodyIsLeftToTell(t *testing.T) {
	t.Parallel()
	g := newGroup(t)
	g.leave(1, 2, 4, 6, 7, 3, 5)
	g.until("rank 0 is alone", g.trackers[0].Alone)
}
