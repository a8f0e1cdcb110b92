package gin_test

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"maps"
	"slices"
	"syscall"
	"testing"
	"time"

	"keel/gin"
	"keel/ncclnet"
	"keel/tests/stopwatch"
)

// settling is longer than it takes to conclude anything from a departure.
const settling = 600 * time.Millisecond

// waits are the calls that need another rank, given the caller's window.
func waits() map[string]func(me *rank, win *gin.Window) error {
	all := map[string]func(*rank, *gin.Window) error{
		"signal": func(me *rank, win *gin.Window) error {
			_, err := me.c.WaitSignal(me.ctx, win.Word(0), 1)
			return err
		},
	}
	for name, call := range collectives {
		all[name] = func(me *rank, _ *gin.Window) error { return call(me) }
	}
	return all
}

// wantBlame checks for a remote error that names one of some ranks.
func wantBlame(t *testing.T, err error, ranks ...int) {
	t.Helper()
	wantError(t, err, ncclnet.ErrRemote)
	if blamed, ok := errors.AsType[*gin.RankError](err); !ok || !slices.Contains(ranks, blamed.Rank) {
		t.Errorf("%q does not blame one of the ranks %v", err, ranks)
	}
}

// atOnce runs some scenarios together, since they mostly sleep. On the simulated NIC, as on
// a real one, an operation on a queue pair that has gone is retried for a long time.
func atOnce[T any](t *testing.T, scenarios map[string]T, test func(*testing.T, rig, T)) {
	onEachRig(t, func(t *testing.T, r rig) {
		r.env["NCCL_KEEL_SETUP_TIMEOUT"] = "30"
		if r.nic != nil {
			r.nic.SetRetryDelay(time.Minute)
		}
		names := slices.Sorted(maps.Keys(scenarios))
		make(world, len(names)).each(func(i int, _ *rank) error {
			t.Run(names[i], func(t *testing.T) { test(t, r, scenarios[names[i]]) })
			return nil
		})
	})
}

// leaveDuring has the ranks that stay begin a call, closes the others in order, and
// returns the calls' errors, which must come within a second of the last closing.
func (w world) leaveDuring(t *testing.T, leaving []int, pause time.Duration, call func(i int, me *rank) error) []error {
	t.Helper()
	w.impatient(t)
	results := make(chan []error)
	go func() {
		results <- w.each(func(i int, me *rank) error {
			if slices.Contains(leaving, i) {
				return nil
			}
			return call(i, me)
		})
	}()
	for _, i := range leaving {
		time.Sleep(pause)
		if err := w[i].Close(); err != nil {
			t.Error(err)
		}
	}
	var errs []error
	stopwatch.Within(t, time.Second, "ending the waits", func() { errs = <-results })
	return errs
}

// With 8 ranks, 3 and 5 are no neighbours of 0.
func TestEveryWaitEndsWhenARankThatItNeedsLeaves(t *testing.T) {
	for _, size := range []int{2, 3, 8} {
		t.Run(fmt.Sprint(size), func(t *testing.T) {
			atOnce(t, waits(), func(t *testing.T, r rig, wait func(*rank, *gin.Window) error) {
				r.with(t, size, func(w world) {
					windows := w.windows(t, 8)
					for _, err := range w.leaveDuring(t, []int{0}, 20*time.Millisecond, func(i int, me *rank) error { return wait(me, windows[i]) })[1:] {
						wantBlame(t, err, 0)
					}
				})
			})
		})
	}
}

func TestACollectiveEndsTheWaitsOfRanksThatNeverJoinIt(t *testing.T) {
	atOnce(t, collectives, func(t *testing.T, r rig, call func(*rank) error) {
		r.with(t, 8, func(w world) {
			windows := w.windows(t, 8)
			for _, err := range w.leaveDuring(t, []int{0}, 0, func(i int, me *rank) error {
				if i == 3 {
					return call(me)
				}
				return waits()["signal"](me, windows[i])
			})[1:] {
				wantBlame(t, err, 0)
			}
		})
	})
}

// Ranks 0 and 3 have no neighbour left when rank 3 goes, so nobody can pass the news on.
func TestEveryWaitEndsInWhateverOrderRanksLeave(t *testing.T) {
	type scenario struct {
		leaving []int
		pause   time.Duration
	}
	atOnce(t, map[string]scenario{
		"neighbours first": {[]int{1, 2, 4, 6, 7, 5, 3}, 0},
		"slowly":           {[]int{1, 2, 4, 6, 7, 5, 3}, 60 * time.Millisecond},
		"neighbours last":  {[]int{3, 5, 1, 2, 4, 6, 7}, 0},
		"two stay":         {[]int{7, 6, 5, 4, 2, 1}, 0},
	}, func(t *testing.T, r rig, s scenario) {
		r.with(t, 8, func(w world) {
			windows := w.windows(t, 8)
			for i, err := range w.leaveDuring(t, s.leaving, s.pause, func(i int, me *rank) error { return waits()["signal"](me, windows[i]) }) {
				if !slices.Contains(s.leaving, i) {
					wantBlame(t, err, s.leaving...)
				}
			}
		})
	})
}

func TestOperationsOnARankThatHasLeftFail(t *testing.T) {
	atOnce(t, map[string][]int{"neighbour": {1}, "stranger": {3}, "cut off": {1, 2, 4, 6, 7, 5, 3}}, func(t *testing.T, r rig, leaving []int) {
		r.with(t, 8, func(w world) {
			w.impatient(t)
			me, win, last := w[0], w.windows(t, 8)[0], leaving[len(leaving)-1]
			for _, i := range leaving {
				must(t, w[i].Close())
			}
			stopwatch.Within(t, time.Second, "failing", func() {
				must(t, me.c.Put(me.ctx, last, win.Span(0, 8), win.Span(0, 8)))
				wantBlame(t, me.c.Flush(me.ctx, last), last)
			})
			must(t, me.Err())
		})
	})
}

func TestRanksMayFinishAtDifferentTimes(t *testing.T) {
	// Each keeps rank 3 from signalling rank 0 for a while.
	atOnce(t, map[string]func(*rank, *gin.Window){
		"busy": func(*rank, *gin.Window) { time.Sleep(settling) },
		"waiting briefly": func(me *rank, win *gin.Window) {
			brief, cancel := context.WithTimeout(me.ctx, settling)
			defer cancel()
			_, _ = me.c.WaitSignal(brief, win.Word(0), 2)
		},
	}, func(t *testing.T, r rig, dawdle func(*rank, *gin.Window)) {
		r.with(t, 8, func(w world) {
			w.impatient(t)
			windows := w.windows(t, 16)
			w.must(t, func(i int, me *rank) error {
				win := windows[i]
				if i == 0 {
					_, err := me.c.WaitSignal(me.ctx, win.Word(0), 7)
					time.Sleep(settling)
					_, again := me.c.WaitSignal(me.ctx, win.Word(0), 7)
					return cmp.Or(err, again, me.Err())
				}
				if i == 3 {
					dawdle(me, win)
				}
				return cmp.Or(me.c.PutSignal(me.ctx, 0, win.Span(8+i, 1), win.Span(8, 1), win.Word(0), 1), me.c.Flush(me.ctx, 0), me.Err(), me.Close())
			})
		})
	})
}

// Another goroutine may be about to send the signal, as long as a context is free for it.
func TestRanksThatAllWaitAreNotDeadlockedWhileOneCanStillPost(t *testing.T) {
	tcp(t).with(t, 3, func(w world) {
		w.impatient(t)
		windows, spare := w.windows(t, 8), make([]*gin.Context, 3)
		w.must(t, func(i int, me *rank) (err error) {
			spare[i], err = me.NewContext(me.ctx, gin.ContextOptions{})
			return err
		})
		must(t, cmp.Or(w[2].Close(), spare[1].Close()))
		w.must(t, func(i int, me *rank) error {
			switch i {
			case 0:
				return cmp.Or(waits()["signal"](me, windows[0]), me.c.Accumulate(me.ctx, 1, windows[0].Word(0), 1))
			case 1:
				return waits()["signal"](me, windows[1])
			}
			time.Sleep(settling)
			return spare[0].Accumulate(me.ctx, 0, windows[0].Word(0), 1)
		})
	})
}

// Rank 1 is a child that is killed. Rank 0 never makes the call: it sees the failure, and closes or not.
func TestEveryWaitEndsWhenTheGroupHasFailed(t *testing.T) {
	r := tcp(t)
	r.env["NCCL_KEEL_SETUP_TIMEOUT"] = "30"
	enter := func(t *testing.T, i int, rendezvous string) (me *rank, win *gin.Window, err error) {
		ctx, cancel := context.WithTimeout(t.Context(), 30*time.Second)
		t.Cleanup(cancel)
		me = &rank{ctx: ctx}
		if me.Group, err = gin.Join(ctx, r.config(i, 3, rendezvous, nil)); err != nil {
			return nil, nil, err
		}
		t.Cleanup(func() { must(t, me.Close()) })
		if me.c, err = me.NewContext(ctx, gin.ContextOptions{}); err == nil {
			win, err = me.NewWindow(ctx, make([]byte, 8))
		}
		return me, win, err
	}
	for _, name := range []string{"alltoall", "signal", "barrier"} {
		for _, closes := range []bool{false, true} {
			t.Run(fmt.Sprint(name, "/closes=", closes), func(t *testing.T) {
				if rendezvous := role(); rendezvous != "" {
					_, _, err := enter(t, 1, rendezvous)
					must(t, err)
					report()
					hold()
					return
				}
				t.Parallel()
				rendezvous, w, windows := freeAddress(), make(world, 2), make([]*gin.Window, 2)
				victim := startChild(t, rendezvous)
				w.must(t, func(i int, _ *rank) (err error) {
					w[i], windows[i], err = enter(t, 2*i, rendezvous)
					return err
				})
				victim.await()
				result := make(chan error)
				go func() { result <- waits()[name](w[1], windows[1]) }()
				time.Sleep(20 * time.Millisecond)
				victim.signal(syscall.SIGKILL)
				stopwatch.Within(t, time.Second, "ending the wait", func() {
					for w[0].Err() == nil && w[0].ctx.Err() == nil {
						time.Sleep(time.Millisecond)
					}
					if closes {
						must(t, w[0].Close())
					}
					wantBlame(t, <-result, 1)
				})
			})
		}
	}
}
