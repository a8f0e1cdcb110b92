package conformance

import (
	"cmp"
	"fmt"
	"math"
	"math/bits"
	"slices"
	"testing"

	"pgregory.net/rapid"

	"keel/tests/harness"
	"keel/tests/simnic"
)

// team is a group with a context object and three windows at every rank.
type team struct {
	*harness.Group
	contexts                []*harness.Context
	source, target, signals []*harness.Region
	// indices is how many context indices the table gave.
	indices int
}

func (s suite) team(ranks, indices, size int) *team {
	s.T.Helper()
	if s.table.Family == harness.GIN && s.table.Version == 11 {
		indices = 1
	}
	cfg := harness.Contexts(indices)
	return s.equip(s.Group(s.table, ranks, cfg), cfg, size, harness.Host)
}

// equip registers two windows before the context exists and one after, as NCCL may.
func (s suite) equip(g *harness.Group, cfg harness.Config, size int, memory harness.MemoryType) *team {
	s.T.Helper()
	tm := &team{Group: g, indices: cfg.Contexts}
	tm.source, tm.target = g.Windows(size, memory, 0), g.Windows(size, memory, 0)
	tm.contexts = g.Contexts(cfg)
	tm.signals = g.Windows(4096, memory, harness.StrictOrder|harness.NeverReset)
	return tm
}

// put is an operation of rank from that copies the same stretch of source to target.
func (tm *team) put(from, to, offset, size int) harness.Op {
	return harness.Op{Rank: to, Local: tm.source[from].Slice(offset, size), Remote: tm.target[from].Slice(offset, size)}
}

// signal adds an increment of one of the target's words to an operation of rank from.
func (tm *team) signal(from, word int, op harness.Op) harness.Op {
	op.SignalOp, op.Signal = harness.Inc, tm.signals[from].Word(word)
	return op
}

// await returns once a signal has reached a value. It makes no plugin call but step, if there is one.
func (s suite) await(signal harness.Span, want uint64, step func() error) error {
	var got uint64
	err := s.Poll(func() (done bool, err error) {
		if got, err = signal.Load(); got < want && err == nil && step != nil {
			err = step()
		}
		return got >= want, err
	})
	if err != nil || got != want {
		return fmt.Errorf("the signal is %d, want %d: %w", got, want, err)
	}
	return nil
}

// drive finishes requests as the GIN proxy does, calling progress on each pass.
func (s suite) drive(x *harness.Context, requests ...*harness.Request) error {
	return s.Poll(func() (bool, error) {
		if err := x.Progress(); err != nil {
			return false, err
		}
		return harness.Advance(requests...)
	})
}

// allToAll has every rank, on its own thread, put a slot with a signal to each rank that is
// congruent to it modulo stride, itself included.
func (s suite) allToAll(tm *team, slot, stride int) {
	s.T.Helper()
	n := len(tm.Ranks)
	seed := func(from, to int) harness.Seed { return harness.Seed(1 + from*n + to) }
	for rank := range n {
		s.Must(cmp.Or(tm.target[rank].Fill(harness.Blank), tm.signals[rank].Fill(harness.Blank)))
	}
	s.All(n, func(rank int) error {
		var requests []*harness.Request
		for peer := rank % stride; peer < n; peer += stride {
			op := harness.Op{Rank: peer, Index: (rank + peer) % tm.indices, Local: tm.source[rank].Slot(peer, slot), Remote: tm.target[rank].Slot(rank, slot)}
			if err := op.Local.Fill(seed(rank, peer)); err != nil {
				return err
			}
			r, err := tm.contexts[rank].Put(tm.signal(rank, rank, op))
			if err != nil {
				return err
			}
			requests = append(requests, r)
		}
		if err := s.drive(tm.contexts[rank], requests...); err != nil {
			return err
		}
		for peer := rank % stride; peer < n; peer += stride {
			if err := cmp.Or(s.await(tm.signals[rank].Word(peer), 1, nil), tm.target[rank].Slot(peer, slot).Check(seed(peer, rank))); err != nil {
				return fmt.Errorf("from rank %d: %w", peer, err)
			}
		}
		return nil
	})
}

// failed is queryLastError, where the table has it.
func (s suite) failed(x *harness.Context) (bool, error) {
	if s.table.Version < 14 || !s.keel() {
		return false, nil
	}
	return x.Failed()
}

func TestOneSidedProperties(t *testing.T) {
	on{contract: true}.oneSided(t, func(s suite) {
		const ginProxy = 2
		p := s.open(0)
		for _, d := range s.devices(p) {
			s.assert(d.DeviceType == ginProxy, "netDeviceType is %d", d.DeviceType)
			s.assert(bits.OnesCount(uint(d.MaxRecvs)) == 1, "maxRecvs is %d", d.MaxRecvs)
			s.assert(d.Speed > 0 && d.Memory&harness.Host != 0, "got %+v", d)
		}
		// Devices of one name share one node, and one index, in NCCL's topology.
		tables := s.Rig.NetTables()
		net := s.deviceNames(s.Process(0).Open(tables[len(tables)-1]))
		s.assert(len(net) > 0 && slices.Equal(s.deviceNames(p), net), "the devices are %q, but %q for net", s.deviceNames(p), net)
	})
}

func TestAllToAll(t *testing.T) {
	for _, n := range []int{1, 2, 3, 8} {
		t.Run(fmt.Sprint(n, "Ranks"), func(t *testing.T) {
			on{contract: true, newest: n == 8}.oneSided(t, func(s suite) {
				tm := s.team(n, 2, n*3000)
				s.allToAll(tm, 3000, 1)
				for _, x := range tm.contexts {
					s.assert(!must(s.failed(x))(s), "queryLastError is set")
				}
			})
		})
	}
	t.Run("3Processes", func(t *testing.T) {
		on{newest: true, apart: true}.oneSided(t, func(s suite) { s.allToAll(s.team(3, 2, 300000), 100000, 1) })
	})
	many := 128
	if testing.Short() {
		many = 32
	}
	t.Run(fmt.Sprint(many, "Ranks"), func(t *testing.T) {
		on{newest: true, plain: true, simulated: true}.oneSided(t, func(s suite) {
			s.Patience *= 4
			s.allToAll(s.team(many, 1, many*64), 64, 1)
		})
	})
}

func TestEveryDeviceServesAGroup(t *testing.T) {
	on{contract: true, newest: true}.oneSided(t, func(s suite) {
		plugins, cfg := s.Open(s.table, 2), harness.Contexts(1)
		var teams []*team
		for i := range 4 {
			teams = append(teams, s.equip(s.Meet(plugins, i%must(plugins[0].Devices())(s)).Connect(cfg), cfg, 200, harness.Host))
		}
		for _, tm := range teams {
			s.allToAll(tm, 100, 1)
		}
	})
}

func (s suite) putAllSizes(tm *team) {
	s.T.Helper()
	for i, size := range s.sizes() {
		to, seed, offset := i%2, harness.Seed(i+1), i%3*5
		op := tm.signal(0, i, tm.put(0, to, offset, size))
		op.Remote, op.Weak = tm.target[0].Slice(2*offset, size), i%4 < 2
		s.Must(op.Local.Fill(seed))
		s.Must(s.drive(tm.contexts[0], must(tm.contexts[0].Put(op))(s)))
		s.Must(op.Local.Fill(harness.Blank))
		s.Must(s.await(tm.signals[to].Word(i), 1, nil))
		s.Must(tm.target[to].Slice(0, 2*offset).Check(harness.Blank))
		s.Must(tm.target[to].Slice(2*offset, size+512).Holds(seed, size))
		s.Must(tm.target[to].Slice(2*offset, size).Fill(harness.Blank))
	}
}

func (s suite) getAllSizes(tm *team) {
	s.T.Helper()
	x := tm.contexts[0]
	for i, size := range s.sizes() {
		from, seed, offset := i%2, harness.Seed(i+1), i%3*5
		s.Must(tm.source[from].Slice(offset, size).Fill(seed))
		op := harness.Op{Rank: from, Index: i % tm.indices, Local: tm.target[0].Slice(2*offset, size), Remote: tm.source[0].Slice(offset, size)}
		s.Must(s.drive(x, must(x.Get(op))(s)))
		s.Must(s.drive(x, must(x.Flush(op.Index, 0, tm.signals[0].Span))(s)))
		s.Must(tm.target[0].Slice(0, 2*offset).Check(harness.Blank))
		s.Must(tm.target[0].Slice(2*offset, size+512).Holds(seed, size))
		s.Must(op.Local.Fill(harness.Blank))
	}
	s.Must(tm.signals[0].From(8 * len(s.sizes())).Check(harness.Blank))
}

func (s suite) room() int { return slices.Max(s.sizes()) + 1024 }

// Rank 1 makes no call in these, and must still give and take its data.
func TestPutSizes(t *testing.T) {
	on{contract: true}.oneSided(t, func(s suite) { s.putAllSizes(s.team(2, 1, s.room())) })
}

func TestGetSizes(t *testing.T) {
	on{contract: true, since: 13}.oneSided(t, func(s suite) { s.getAllSizes(s.team(2, 2, s.room())) })
}

func TestFlushWithoutSignals(t *testing.T) {
	on{since: 13}.oneSided(t, func(s suite) {
		tm := s.team(2, 1, 8)
		x := tm.contexts[0]
		s.Wait(must(x.Get(tm.put(0, 1, 0, 8)))(s))
		s.Wait(must(x.Flush(0, 0, harness.Span{}))(s))
	})
}

func TestSignalsAlone(t *testing.T) {
	on{contract: true}.oneSided(t, func(s suite) {
		tm := s.team(2, 1, 8)
		const word = 511
		var sum uint64
		for _, step := range []struct {
			op           harness.SignalOp
			value, added uint64
		}{{harness.Inc, 77, 1}, {harness.Add, 1 << 40, 1 << 40}, {harness.Add, 0, 0}, {harness.Add, math.MaxUint64 - 5, math.MaxUint64 - 5}} {
			op := harness.Op{Rank: 1, SignalOp: step.op, Signal: tm.signals[0].Word(word), Value: step.value}
			s.Wait(must(tm.contexts[0].Put(op))(s))
			sum += step.added
			s.Must(s.Poll(func() (bool, error) {
				got, err := tm.signals[1].Word(word).Load()
				return got == sum, err
			}))
		}
		s.Must(tm.signals[1].Slice(0, 8*word).Check(harness.Blank))
		s.Must(tm.signals[0].Check(harness.Blank))
	})
}

func TestSignalsAreAtomic(t *testing.T) {
	on{contract: true, newest: true}.oneSided(t, func(s suite) {
		const ranks = 3
		tm, rounds := s.team(ranks, 2, 8), s.scaled(16)
		s.All(ranks, func(rank int) error {
			for range rounds {
				var requests []*harness.Request
				for i := range 16 {
					r, err := tm.contexts[rank].Put(tm.signal(rank, 0, harness.Op{Index: i % 2}))
					if err != nil {
						return err
					}
					requests = append(requests, r)
				}
				if err := s.Finish(requests...); err != nil {
					return err
				}
			}
			return nil
		})
		s.Must(s.await(tm.signals[0].Word(0), uint64(ranks*rounds*16), nil))
	})
}

// Host RMA flushes with a put to itself, and then calls nothing but test.
func TestPutToItselfNeedsOnlyTest(t *testing.T) {
	on{contract: true}.oneSided(t, func(s suite) {
		tm := s.team(2, 1, 8)
		s.Must(tm.source[1].Fill(1))
		s.Wait(must(tm.contexts[1].Put(tm.put(1, 1, 0, 8)))(s))
		s.Must(tm.target[1].Check(1))
	})
}

// flood posts puts with no test between them, and tests the newest first.
func (s suite) flood(tm *team, count, size int) {
	s.T.Helper()
	s.Must(cmp.Or(tm.source[0].Fill(harness.Seed(count)), tm.signals[1].Fill(harness.Blank)))
	var requests []*harness.Request
	for i := range count {
		op := tm.put(0, 1, i*size, size)
		if i%3 == 0 || i == count-1 {
			op = tm.signal(0, min(1, count-1-i), op)
		}
		requests = append(requests, must(tm.contexts[0].Put(op))(s))
	}
	for _, r := range slices.Backward(requests) {
		s.Wait(r)
	}
	s.Must(s.await(tm.signals[1].Word(0), 1, nil))
	s.Must(tm.target[1].Slice(0, count*size).Check(harness.Seed(count)))
}

func TestFullDepth(t *testing.T) {
	on{contract: true}.oneSided(t, func(s suite) {
		depth := harness.MaxRequests * s.maxRecvs(s.open(0))
		s.flood(s.team(2, 1, depth*64), depth, 64)
	})
}

func TestBeyondFullDepth(t *testing.T) {
	on{newest: true}.oneSided(t, func(s suite) {
		count := s.scaled(8000)
		tm := s.team(2, 1, count*512)
		s.flood(tm, count, 512)
		// What finished requests held serves the next ones.
		before := s.Process(0).Held()["memory"]
		s.flood(tm, count-1, 512)
		// TCP's replay gives its blocks back a moment later.
		var after int64
		_ = s.Poll(func() (bool, error) {
			after = s.Process(0).Held()["memory"]
			return after <= before, nil
		})
		s.assert(after <= before, "a second flood took the allocations from %d to %d", before, after)
	})
}

func TestPutsBeyondThePortLimit(t *testing.T) {
	on{newest: true, simulated: true, rig: hardware(ports(simnic.Port{MaxMessage: 4096}))}.oneSided(t, func(s suite) {
		tm := s.team(2, 1, s.room())
		s.putAllSizes(tm)
		s.getAllSizes(tm)
	})
}

// A signal that shows vouches for every earlier put on its context index to that peer,
// whatever the sizes and hints, and whatever the other index is doing.
func TestSignalOrderProperty(t *testing.T) {
	on{contract: true, newest: true}.oneSided(t, func(s suite) {
		const most, room = 24, 70000
		tm := s.team(2, 2, most*room)
		x := tm.contexts[0]
		s.property(func(rt *rapid.T) {
			ok := func(err error) {
				if err != nil {
					rt.Fatal(err)
				}
			}
			ok(tm.signals[1].Fill(harness.Blank))
			count := rapid.IntRange(1, max(6, s.scaled(most))).Draw(rt, "operations")
			// vouched[index][n] is what the signal's value n+1 stands for.
			var pending [2][]int
			var vouched [2][][]int
			var requests []*harness.Request
			sizes := make([]int, count)
			for i := range count + 2 {
				// The last two are bare signals, one for each index.
				op, signalled := harness.Op{Rank: 1, Index: i - count}, true
				if i < count {
					sizes[i] = rapid.SampledFrom([]int{1, 64, 4096, room}).Draw(rt, "size")
					op, signalled = tm.put(0, 1, i*room, sizes[i]), rapid.Bool().Draw(rt, "signal")
					op.Index, op.Aggregate = rapid.IntRange(0, 1).Draw(rt, "index"), rapid.Bool().Draw(rt, "hint")
					ok(cmp.Or(op.Local.Fill(harness.Seed(i+1)), tm.target[1].Slice(i*room, sizes[i]).Fill(harness.Blank)))
					pending[op.Index] = append(pending[op.Index], i)
				}
				if signalled {
					op = tm.signal(0, op.Index, op)
					vouched[op.Index], pending[op.Index] = append(vouched[op.Index], pending[op.Index]), nil
				}
				r, err := x.Put(op)
				ok(err)
				requests = append(requests, r)
			}
			var seen [2]int
			ok(s.Poll(func() (bool, error) {
				for index, groups := range vouched {
					value, err := tm.signals[1].Word(index).Load()
					if ok(err); value > uint64(len(groups)) {
						rt.Fatalf("the signal is %d after %d increments", value, len(groups))
					}
					for ; seen[index] < int(value); seen[index]++ {
						for _, i := range groups[seen[index]] {
							ok(tm.target[1].Slice(i*room, sizes[i]).Check(harness.Seed(i + 1)))
						}
					}
				}
				done, err := harness.Advance(requests...)
				return done && seen[0] == len(vouched[0]) && seen[1] == len(vouched[1]), err
			}))
		})
	})
}
