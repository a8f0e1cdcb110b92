package conformance

import (
	"cmp"
	"errors"
	"fmt"
	"testing"

	"keel/tests/harness"
)

func TestRankStride(t *testing.T) {
	const ranks, stride = 4, 2
	strided := func(s suite) *team {
		cfg := harness.Contexts(2)
		cfg.RankStride = stride
		return s.equip(s.Group(s.table, ranks, cfg), cfg, ranks*100, harness.Host)
	}
	on{contract: true, since: 14}.oneSided(t, func(s suite) { s.allToAll(strided(s), 100, stride) })
	t.Run("OthersAreRefused", func(t *testing.T) {
		on{newest: true}.oneSided(t, func(s suite) {
			tm := strided(s)
			s.fails(errorOf(tm.contexts[0].Put(tm.put(0, 3, 0, 8))), harness.InvalidArgument)
			s.warnedOnce(`rank 3\b`)
		})
	})
}

func TestQueuePairsPerContext(t *testing.T) {
	on{newest: true, simulated: true}.oneSided(t, func(s suite) {
		const ranks = 4
		g := s.Group(s.table, ranks, harness.Contexts(1))
		for _, stride := range []int{1, 2} {
			cfg := harness.Contexts(3)
			cfg.RankStride = stride
			before := s.NIC().Counters().QPs
			g.Contexts(cfg)
			got, want := s.NIC().Counters().QPs-before, ranks*cfg.Contexts*ranks/stride
			s.assert(got == want, "stride %d made %d queue pairs, want %d", stride, got, want)
		}
	})
}

func TestOneSidedTrafficClass(t *testing.T) {
	for setting, want := range map[string]int{"": 96, "NCCL_IB_TC=32": 32, "NCCL_GIN_IB_TC=64": 64} {
		t.Run(fmt.Sprint(want), func(t *testing.T) {
			on{since: 13, simulated: true, rig: settings(cmp.Or(setting, "NCCL_IB_TC="))}.oneSided(t, func(s suite) {
				cfg := harness.Config{Contexts: 1, QueueDepth: 1024, TrafficClass: 96, RankStride: 1}
				g := s.Group(s.table, 2, cfg)
				old := map[uint32]bool{}
				for _, qp := range s.NIC().QPs() {
					old[qp.Number] = true
				}
				g.Contexts(cfg)
				for _, qp := range s.connected("") {
					s.assert(old[qp.Number] || qp.TrafficClass == want && qp.Reads > 1, "got %+v", qp)
				}
			})
		})
	}
}

func TestWindowsServeEveryContext(t *testing.T) {
	on{contract: true, since: 13}.oneSided(t, func(s suite) {
		tm := s.team(2, 2, 200)
		first := tm.contexts
		tm.contexts = tm.Contexts(harness.Contexts(2))
		s.allToAll(tm, 100, 1)
		for _, x := range first {
			s.Must(x.Close())
		}
		s.allToAll(tm, 100, 1)
	})
}

func TestWindowAtAnOddAddress(t *testing.T) {
	on{contract: true, newest: true}.oneSided(t, func(s suite) {
		tm := s.team(2, 1, 200)
		buffers := []*harness.Buffer{s.Process(0).Alloc(8192, harness.Host), s.Process(1).Alloc(8192, harness.Host)}
		s.All(2, func(rank int) (err error) {
			tm.target[rank], err = tm.Ranks[rank].Register(buffers[rank].Slice(4000+13*rank, 200), 0)
			return err
		})
		s.allToAll(tm, 100, 1)
		s.Must(buffers[1].Slice(0, 4013).Check(harness.Blank))
	})
}

func TestSetUpDuringTraffic(t *testing.T) {
	on{contract: true, newest: true}.oneSided(t, func(s suite) {
		tm := s.team(2, 1, 4096)
		for rank, x := range tm.contexts {
			defer s.meanwhile(func() error {
				r, err := x.Put(tm.signal(rank, 0, tm.put(rank, 1-rank, 0, 4096)))
				return cmp.Or(err, s.drive(x, r))
			})()
		}
		for range s.scaled(16) {
			windows, contexts := tm.Windows(4096, harness.Host, 0), tm.Contexts(harness.Contexts(1))
			for rank := range 2 {
				s.assert(!must(s.failed(tm.contexts[rank]))(s), "queryLastError is set")
				s.Must(errors.Join(contexts[rank].Close(), windows[rank].Close()))
			}
		}
	})
}

func TestStrictOrderFlag(t *testing.T) {
	on{simulated: true}.oneSided(t, func(s suite) {
		tm := s.team(1, 1, 4096)
		for _, mr := range s.registrations(tm.target[0].Span) {
			s.assert(mr.Access&relaxedOrdering != 0, "a plain window is not relaxed: %+v", mr)
		}
		for _, mr := range s.registrations(tm.signals[0].Span) {
			s.assert(mr.Access&relaxedOrdering == 0, "a strict window is relaxed: %+v", mr)
		}
		must(tm.Ranks[0].Register(tm.target[0].Span, harness.StrictOrder))(s)
		s.assert(len(s.registrations(tm.target[0].Span)) == 2, "a strict window shares a relaxed registration")
	})
}

func TestHintedOperationsLeave(t *testing.T) {
	const count = 5
	for name, nudge := range map[string]func(*team, []*harness.Request) error{
		"AtTest":     func(_ *team, posted []*harness.Request) error { return errorOf(harness.Advance(posted[count-1])) },
		"AtProgress": func(tm *team, _ []*harness.Request) error { return tm.contexts[0].Progress() },
		"AtAnUnhintedOne": func(tm *team, _ []*harness.Request) error {
			return errorOf(tm.contexts[0].Put(tm.put(0, 1, 0, 8)))
		},
	} {
		t.Run(name, func(t *testing.T) {
			on{contract: name == "AtAnUnhintedOne", since: 15}.oneSided(t, func(s suite) {
				tm := s.team(2, 1, count*64)
				s.Must(tm.source[0].Fill(1))
				var posted []*harness.Request
				for i := range count {
					op := tm.signal(0, 0, tm.put(0, 1, i*64, 64))
					op.Aggregate = true
					posted = append(posted, must(tm.contexts[0].Put(op))(s))
				}
				s.Must(nudge(tm, posted))
				s.Must(s.await(tm.signals[1].Word(0), count, nil))
				s.Must(tm.target[1].Check(1))
				s.Wait(posted...)
			})
		})
	}
}

func TestHintBatchesDoorbells(t *testing.T) {
	on{since: 15, simulated: true}.oneSided(t, func(s suite) {
		const count = 16
		tm := s.team(2, 1, count*64)
		before := s.NIC().Counters()
		var posted []*harness.Request
		for i := range count {
			op := tm.signal(0, 0, tm.put(0, 1, i*64, 64))
			op.Aggregate = i < count-1
			posted = append(posted, must(tm.contexts[0].Put(op))(s))
		}
		s.Wait(posted...)
		s.Must(s.await(tm.signals[1].Word(0), count, nil))
		// The first may leave alone, since it found the context idle.
		after := s.NIC().Counters()
		doorbells, completions := after.SendPosts-before.SendPosts, after.Completions-before.Completions
		s.assert(doorbells <= 2 && completions <= 2, "%d doorbells and %d completions", doorbells, completions)
	})
}

// NCCL 2.28.9 and 2.29.3 init twice, listen and connect on different contexts, and
// pass NULL to connect and finalize for later communicators.
func TestQuirkContextsOfEarlyGIN(t *testing.T) {
	on{until: 12}.oneSided(t, func(s suite) {
		cfg := harness.Contexts(1)
		loaded, again := s.Open(s.table, 2), s.Open(s.table, 2)
		for _, contexts := range [][]*harness.Plugin{again, {nil, nil}} {
			m := s.Meet(loaded, 0)
			m.Plugins = []*harness.Plugin{loaded[0].WithContext(contexts[0]), loaded[1].WithContext(contexts[1])}
			s.allToAll(s.equip(m.Connect(cfg), cfg, 200, harness.Host), 100, 1)
		}
		tm := s.equip(s.Meet(loaded, 0).Connect(cfg), cfg, 200, harness.Host)
		for rank, p := range again {
			s.Must(p.FinalizeNull())
			s.Must(again[rank].Close())
		}
		s.allToAll(tm, 100, 1)
	})
}

// NCCL 2.29.7 never calls createContext: connect sets up every connection, with a queue depth.
func TestQuirkConnectionsOfGINv12(t *testing.T) {
	on{since: 12, until: 12}.oneSided(t, func(s suite) {
		cfg := harness.Config{Contexts: 4, QueueDepth: 1024}
		s.allToAll(s.equip(s.Group(s.table, 3, cfg), cfg, 300, harness.Host), 100, 1)
	})
}

// NCCL 2.30.3 and 2.30.4 pass no device handle, and would pass queryLastError an object of their own.
func TestQuirksOfGINv13(t *testing.T) {
	on{since: 13, until: 13}.oneSided(t, func(s suite) {
		cfg, plugins := harness.Contexts(1), s.Open(s.table, 2)
		plugins[0].Bare, plugins[1].Bare = true, true
		tm := s.equip(s.Meet(plugins, 0).Connect(cfg), cfg, 200, harness.Host)
		s.allToAll(tm, 100, 1)
		s.fails(errorOf(tm.contexts[0].Failed()), harness.Absent)
	})
}

// Host RMA passes connect the net context, which may be another plugin's.
func TestQuirkForeignContext(t *testing.T) {
	on{since: 13}.oneSided(t, func(s suite) {
		cfg, m := harness.Contexts(1), s.Meet(s.Open(s.table, 2), 0)
		foreign := s.Process(0).Alloc(4096, harness.Host)
		s.Must(foreign.Unmap())
		m.Plugins[0] = m.Plugins[0].WithForeignContext(foreign)
		m.Plugins[1] = m.Plugins[1].WithContext(s.Process(1).Open(harness.NewestNet))
		s.allToAll(s.equip(m.Connect(cfg), cfg, 200, harness.Host), 100, 1)
	})
}

// From 2.30.7 NCCL inits, queries and finalizes a proxy GIN table, and inits the RMA table twice.
func TestQuirkGINIsProbedBesideRMA(t *testing.T) {
	on{since: 14}.oneSided(t, func(s suite) {
		s.Process(0).Open(harness.NewestNet)
		s.open(0)
		tm := s.team(2, 1, 200)
		probe := s.Process(0).Open(harness.Table{Family: harness.GIN, Version: 13})
		s.devices(probe)
		s.Must(probe.Close())
		s.allToAll(tm, 100, 1)
	})
}

func TestNoPromiseToFlushOnAnySignal(t *testing.T) {
	on{since: 16}.oneSided(t, func(s suite) {
		s.assert(!must(s.Group(s.table, 1, harness.Contexts(1)).Ranks[0].FlushesOnAnySignal())(s), "flushesAllPutsOnAnySignal is set")
	})
}
