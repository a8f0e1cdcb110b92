package conformance

import (
	"cmp"
	"errors"
	"fmt"
	"math"
	"testing"
	"time"

	"keel/tests/harness"
	"keel/tests/stopwatch"
)

func TestBadOperation(t *testing.T) {
	const size = 1000
	on{}.oneSided(t, func(s suite) {
		tm := s.team(2, 2, size)
		s.Must(tm.source[0].Fill(1))
		type change struct {
			spoil func(*harness.Op)
			clue  any // what the message must give
		}
		changes := []change{
			{func(op *harness.Op) { op.Local = op.Local.Slice(901, 100) }, 901},
			{func(op *harness.Op) { op.Remote = op.Remote.Slice(902, 100) }, 902},
			{func(op *harness.Op) { op.Local.Size = size + 1 }, size + 1},
			{func(op *harness.Op) { op.Remote = op.Remote.Slice(-8, 100) }, uint64(math.MaxUint64 - 7)},
			{func(op *harness.Op) { op.Local = op.Local.Slice(16, -8) }, uint64(math.MaxUint64 - 7)},
			{func(op *harness.Op) { op.Remote = harness.Span{} }, "remote window"},
			{func(op *harness.Op) { op.Rank = 2 }, 2},
			{func(op *harness.Op) { op.Rank = 1 << 30 }, 1 << 30},
		}
		if s.table.Version > 11 {
			changes = append(changes, change{func(op *harness.Op) { op.Index = 2 }, 2}, change{func(op *harness.Op) { op.Index = -7 }, -7})
		}
		refuse := func(post func(harness.Op) (*harness.Request, error), op harness.Op, changes ...change) {
			s.T.Helper()
			for _, c := range changes {
				spoiled := op
				c.spoil(&spoiled)
				s.fails(errorOf(post(spoiled)), harness.InvalidArgument)
				s.warnedOnce(fmt.Sprintf(`%v\b`, c.clue))
			}
		}
		x, op := tm.contexts[0], tm.put(0, 1, 0, 100)
		refuse(x.Put, op, changes...)
		if s.table.Version >= 13 {
			refuse(x.Get, op, changes...)
		}
		refuse(x.Put, tm.signal(0, 0, op), append(changes,
			change{func(op *harness.Op) { op.Signal = op.Signal.Slice(12, 8) }, 12},
			change{func(op *harness.Op) { op.Signal = op.Signal.Slice(4096, 8) }, 4096},
			change{func(op *harness.Op) { op.SignalOp = 33 }, 33})...)

		// Whatever was let through has arrived once a signal behind it has.
		s.Wait(must(x.Put(tm.signal(0, 511, harness.Op{Rank: 1})))(s))
		s.Must(s.await(tm.signals[1].Word(511), 1, nil))
		s.Must(cmp.Or(tm.target[1].Check(harness.Blank), tm.signals[1].Slice(0, 8*511).Check(harness.Blank), tm.source[0].Check(1)))
		s.assert(!must(s.failed(x))(s), "a bad argument set queryLastError")
		s.allToAll(tm, size/2, 1)
	})
}

func TestBoundsAreThoseOfTheTarget(t *testing.T) {
	on{newest: true}.oneSided(t, func(s suite) {
		tm := s.team(2, 1, 4096)
		buffers := []*harness.Buffer{s.Process(0).Alloc(2000, harness.Host), s.Process(1).Alloc(1000, harness.Host)}
		s.All(2, func(rank int) (err error) {
			tm.target[rank], err = tm.Ranks[rank].Register(buffers[rank].Span, 0)
			return err
		})
		s.fails(errorOf(tm.contexts[0].Put(tm.put(0, 1, 0, 1001))), harness.InvalidArgument)
		s.warnedOnce("1001", "1000")
		s.Must(tm.source[1].Fill(1))
		s.Wait(must(tm.contexts[1].Put(tm.signal(1, 0, tm.put(1, 0, 0, 2000))))(s))
		s.Must(cmp.Or(s.await(tm.signals[0].Word(0), 1, nil), buffers[0].Check(1)))
	})
}

// collective is one collective call, ready to be made by each rank.
type collective struct {
	plugins []*harness.Plugin
	call    func(rank int) error
	// botch makes the call with a bad argument, and leave closes what the call would use.
	botch, leave func(rank int) error
}

var collectives = map[string]func(s suite, ranks int) collective{
	"Connect": func(s suite, ranks int) collective {
		m, cfg := s.Meet(s.Open(s.table, ranks), 0), harness.Contexts(1)
		return collective{m.Plugins,
			func(rank int) error { return errorOf(m.Join(rank, cfg)) },
			func(rank int) error { return errorOf(m.Plugins[rank].Join(m.Listeners[rank], m.Handles, ranks, cfg)) },
			func(rank int) error { return m.Listeners[rank].Close() }}
	},
	"CreateContext": func(s suite, ranks int) collective {
		plugins := s.Open(s.table, ranks)
		g := s.Meet(plugins, 0).Connect(harness.Contexts(1))
		return collective{plugins,
			func(rank int) error { return errorOf(g.Ranks[rank].CreateContext(harness.Contexts(2))) },
			func(rank int) error { return errorOf(g.Ranks[rank].CreateContext(harness.Contexts(-1))) },
			func(rank int) error { return g.Ranks[rank].Close() }}
	},
	"Register": func(s suite, ranks int) collective {
		plugins := s.Open(s.table, ranks)
		g := s.Meet(plugins, 0).Connect(harness.Contexts(1))
		var buffers []*harness.Buffer
		for _, p := range plugins {
			buffers = append(buffers, p.Process.Alloc(4096, harness.Host))
		}
		return collective{plugins,
			func(rank int) error { return errorOf(g.Ranks[rank].Register(buffers[rank].Span, 0)) },
			func(rank int) error { return errorOf(g.Ranks[rank].Register(buffers[rank].As(64), 0)) },
			func(rank int) error { return g.Ranks[rank].Close() }}
	},
}

// blamed checks that every rank but the culprit got an error and said whose fault it was.
func (s suite) blamed(culprit int, errs []error) {
	s.T.Helper()
	s.AllowWarnings()
	for rank, err := range errs {
		if rank != culprit {
			s.fails(err, harness.RemoteError)
		}
	}
	survivors := map[*harness.Process]int{}
	for rank := range errs {
		if rank != culprit {
			survivors[s.Process(rank)]++
		}
	}
	for p, want := range survivors {
		lines := p.Warnings()
		s.assert(len(harness.Matching(lines, fmt.Sprintf(`rank %d\b`, culprit))) >= want, "want %d warnings that name rank %d, got %q", want, culprit, lines)
	}
}

// With five ranks, some exchange nothing with the culprit and must hear of it from others.
func TestRankFailsInACollective(t *testing.T) {
	const ranks, culprit = 5, 3
	for name, prepare := range collectives {
		for _, how := range []string{"Fails", "Leaves", "Killed"} {
			t.Run(name+"/"+how, func(t *testing.T) {
				on{newest: true, apart: how == "Killed"}.oneSided(t, func(s suite) {
					c := prepare(s, ranks)
					var struck stopwatch.Watch
					errs := s.Each(ranks, func(rank int) error {
						if rank != culprit {
							return c.call(rank)
						}
						time.Sleep(30 * time.Millisecond)
						struck = stopwatch.Start()
						switch how {
						case "Fails":
							return c.botch(rank)
						case "Leaves":
							return c.leave(rank)
						}
						c.plugins[rank].Process.Kill()
						return nil
					})
					took := struck.Elapsed()
					if how == "Fails" {
						s.fails(errs[culprit], harness.InvalidArgument)
					} else {
						s.Must(errs[culprit])
					}
					s.blamed(culprit, errs)
					s.assert(took < promise, "the last rank returned after %v", took)
				})
			})
		}
	}
}

func TestRankNeverArrives(t *testing.T) {
	const ranks, culprit = 3, 1
	for name, prepare := range collectives {
		t.Run(name, func(t *testing.T) {
			deadline := func(r harness.Rig) time.Duration {
				return map[bool]time.Duration{false: 500 * time.Millisecond, true: 3 * time.Second}[r.Slow]
			}
			rig := func(r harness.Rig) harness.Rig {
				return r.With(fmt.Sprint("NCCL_KEEL_SETUP_TIMEOUT=", deadline(r).Seconds()))
			}
			on{newest: true, plain: true, rig: rig}.oneSided(t, func(s suite) {
				c, limit := prepare(s, ranks), deadline(s.Rig)
				var errs []error
				watch := stopwatch.Start()
				share := stopwatch.LeastShare(limit/10, func() {
					errs = s.Each(ranks, func(rank int) error {
						if rank == culprit {
							return nil
						}
						return c.call(rank)
					})
				})
				took := time.Since(watch.Started)
				s.assert(len(logged(s.Process(0), "NCCL_KEEL_SETUP_TIMEOUT")) > 0, "the message does not name the setting")
				s.blamed(culprit, errs)
				s.assert(took >= limit && watch.Discount(took-limit) < promise, "a deadline of %v passed after %v", limit, took)
				s.assert(share < 0.5, "the wait never used less than %.0f%% of a processor", 100*share)
			})
		})
	}
}

func TestPeerKilledUnderOperations(t *testing.T) {
	on{apart: true, since: 14, newest: true}.oneSided(t, func(s suite) {
		tm := s.team(2, 1, 4096)
		x := tm.contexts[0]
		s.allToAll(tm, 100, 1)
		s.Process(1).Kill()
		s.promptly("noticing", func() {
			r, err := x.Get(tm.put(0, 1, 0, 4096))
			s.fails(cmp.Or(err, s.Finish(r)), harness.RemoteError)
		})
		s.assert(must(x.Failed())(s), "queryLastError is not set")
		s.AwaitWarning(`rank 1\b`)
	})
}

func TestOrderlyCloseIsNoError(t *testing.T) {
	on{since: 14}.oneSided(t, func(s suite) {
		tm := s.team(3, 1, 300)
		s.allToAll(tm, 100, 1)
		s.Must(errors.Join(tm.contexts[2].Close(), tm.signals[2].Close(), tm.source[2].Close(), tm.target[2].Close(),
			tm.Ranks[2].Close(), tm.Ranks[2].Plugin.Close()))
		x := tm.contexts[0]
		s.stays(func() (bool, error) {
			failed, err := x.Failed()
			return failed, cmp.Or(err, x.Progress())
		}, "a peer's orderly close set queryLastError")
		s.Wait(must(x.Put(tm.signal(0, 9, tm.put(0, 1, 0, 8))))(s))
		s.Must(s.await(tm.signals[1].Word(9), 1, nil))
	})
}

// GIN deregisters and closes, and may never destroy its contexts. Host RMA destroys them first.
func TestTeardown(t *testing.T) {
	for name, steps := range map[string]func(*team) error{
		"GIN": func(tm *team) error {
			return errors.Join(tm.source[0].Close(), tm.target[0].Close(), tm.signals[0].Close(),
				tm.source[0].Unmap(), tm.target[0].Unmap(), tm.signals[0].Unmap())
		},
		"RMA": func(tm *team) error {
			return errors.Join(tm.source[0].Close(), tm.target[0].Close(), tm.source[0].Unmap(), tm.target[0].Unmap(),
				tm.contexts[0].Close(), tm.signals[0].Close(), tm.signals[0].Unmap())
		},
	} {
		test := func(s suite, paused bool) {
			s.AllowWarnings()
			size := s.scaled(1 << 20)
			tm := s.team(2, 1, size)
			post := func(rank int) error {
				return errorOf(tm.contexts[rank].Put(tm.signal(rank, 0, tm.put(rank, 1-rank, 0, size))))
			}
			for range 8 {
				s.Must(post(1))
			}
			if paused {
				s.Process(1).Pause()
			}
			for range 8 {
				s.Must(post(0))
			}
			s.promptly("deregistering", func() { s.Must(steps(tm)) })
			if !paused {
				// The peer may fail or not. What counts is that nothing touches the windows.
				s.briefly(func() { _, _ = post(1), tm.contexts[1].Progress() })
			}
			s.promptly("closing", func() { s.Must(errors.Join(tm.Ranks[0].Close(), tm.Ranks[0].Plugin.Close())) })
		}
		t.Run(name+"/UnderTraffic", func(t *testing.T) { on{}.oneSided(t, func(s suite) { test(s, false) }) })
		t.Run(name+"/PeerPaused", func(t *testing.T) { on{newest: true, apart: true}.oneSided(t, func(s suite) { test(s, true) }) })
	}
}

func TestDeregisteringFailsNoPutThatNeedsOnlyThePeersPart(t *testing.T) {
	on{newest: true, simulated: true}.oneSided(t, func(s suite) {
		tm := s.team(2, 1, 8)
		s.NIC().Hold("sim0", true)
		put := must(tm.contexts[0].Put(tm.put(0, 1, 0, 8)))(s)
		s.Must(tm.target[0].Close())
		s.NIC().Hold("sim0", false)
		s.Wait(put)
	})
}
