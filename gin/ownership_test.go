package gin_test

import (
	"bytes"
	"cmp"
	"context"
	"errors"
	"maps"
	"strings"
	"testing"
	"time"

	"golang.org/x/sys/unix"

	"keel/gin"
	"keel/gin/internal/engine"
	"keel/internal/errs"
	"keel/internal/settings"
	"keel/internal/stat"
	"keel/internal/undo"
	"keel/ncclnet"
	"keel/tests/simnic"
	"keel/verbs"
)

// Each test here is named for an ownership rule of docs/architecture.md.

func TestSuccessAndFailureLeaveByOneCleanUpPath(t *testing.T) {
	for name, call := range map[string]func(context.Context, *rank) error{
		"barrier": func(ctx context.Context, me *rank) error { return me.Barrier(ctx) },
		"allgather": func(ctx context.Context, me *rank) error {
			_, err := me.Allgather(ctx, make([]byte, 100))
			return err
		},
	} {
		t.Run(name, func(t *testing.T) {
			onEachRig(t, func(t *testing.T, r rig) {
				r.with(t, 3, func(w world) {
					short, cancel := context.WithTimeout(w[0].ctx, 20*time.Millisecond)
					defer cancel()
					wantError(t, call(short, w[0]), context.DeadlineExceeded)
					if n := w[0].Posted(); n != 0 {
						t.Errorf("%d requests are still posted on the scratch", n)
					}
					// The call has let go of the group, too.
					wantError(t, call(w[0].ctx, w[0]), context.DeadlineExceeded)
				})
			})
		})
	}
}

func TestTheFirstErrorIsTheOneReturned(t *testing.T) {
	cause, later := errs.Remote.Errorf("the cause"), errs.Usage.Errorf("from cleaning up")
	err := func() (err error) {
		var stack undo.Stack
		defer stack.OnError(&err)
		stack.Push(func() error { return later })
		return cause
	}()
	if !strings.HasPrefix(err.Error(), "the cause") || errs.ClassOf(err) != errs.Remote || !errors.Is(err, later) {
		t.Errorf("got %v", err)
	}

	// Here the clean-up is that of a peer's error: rank 1 cannot register, and then cannot tell.
	tcp(t).with(t, 2, func(w world) {
		veto := func(call string) error { return map[string]error{"malloc": unix.ENOMEM, "send": unix.EIO}[call] }
		w[1].veto.Store(&veto)
		_, err := w[1].NewWindow(w[1].ctx, make([]byte, 8))
		wantError(t, err, unix.ENOMEM)
		if first, _, _ := strings.Cut(err.Error(), "; then: "); !errors.Is(err, unix.EIO) || !strings.Contains(first, "allocating") {
			t.Errorf("got %v", err)
		}
	})
}

func TestAStepThatFailsHalfwayReleasesAllItsPartsOnce(t *testing.T) {
	r := simulated(t, 0)
	r.with(t, 2, func(w world) {
		me := w[0]
		// The control channel starts and ends goroutines at times of its own.
		objects := func() map[string]int64 {
			held := me.ledger.Held()
			delete(held, "goroutine")
			return held
		}
		before, live := objects(), r.nic.Counters().Live
		for name, inject := range map[string]func(nth int){
			"allocation":   func(nth int) { me.failFrom("malloc", int64(nth), unix.ENOMEM) },
			"registration": func(nth int) { r.nic.FailCall(simnic.CallFault{Nth: nth}) },
		} {
			failures := 0
			for failed := true; failed; failures++ {
				inject(failures + 1)
				a := me.c.NewAlltoall(make([]byte, 2*large), make([]byte, 2*large), large, gin.AlltoallOptions{})
				failed = me.ledger.Held()["mr"] != before["mr"]+2
				me.veto.Store(nil)
				r.nic.Reset()
				if !failed {
					must(t, a.Close(me.ctx))
				}
				if after := objects(); !maps.Equal(before, after) || r.nic.Counters().Live != live {
					t.Fatalf("after %s %d failed: %v, before %v", name, failures+1, after, before)
				}
				must(t, a.Close(me.ctx))
			}
			if failures < 3 {
				t.Errorf("only %d calls of %s failed", failures-1, name)
			}
		}
	})
}

func TestACallbackMayFreeOrReuseItsRequest(t *testing.T) {
	onEachRig(t, func(t *testing.T, r rig) {
		r.with(t, 2, func(w world) {
			me, win, failure := w[0], w.windows(t, 16)[0], errors.New("the callback's own")
			for name, inside := range map[string]func(*gin.Request) error{
				"release": func(r *gin.Request) error { r.Release(); return nil },
				"reuse":   func(r *gin.Request) error { return r.Accumulate(0, win.Word(0), 1) },
			} {
				calls := 0
				request := me.c.NewRequest(func(r *gin.Request, _ error) error {
					if calls++; calls > 1 {
						return nil
					}
					return errors.Join(inside(r), failure)
				})
				must(t, request.Get(1, win.Span(8, 8), win.Span(8, 8)))
				var op *gin.OpError
				if err := me.c.Flush(me.ctx, 1); !errors.Is(err, failure) || !errors.As(err, &op) || op.Kind != gin.KindGet || op.Rank != 1 {
					t.Errorf("%s: the error is %v, and not that of a get on rank 1", name, err)
				}
				must(t, me.c.Flush(me.ctx, 0))
				if request.Poisoned() != (name == "release") || name == "reuse" && calls != 2 {
					t.Errorf("%s: poisoned %v after %d calls", name, request.Poisoned(), calls)
				}
				request.Release()
			}
		})
	})
}

func TestAPostThatFailsOrFindsTheQueueBusyReturnsEveryDescriptor(t *testing.T) {
	const count = 5000
	r := simulated(t, 0)
	t.Run("busy", func(t *testing.T) {
		r.with(t, 2, func(w world) {
			me, windows := w[0], w.windows(t, 2*count)
			win, order := windows[0], []int{}
			fill(win.Bytes(), 1)
			r.nic.Hold("sim0", true)
			for i := range count {
				must(t, me.c.NewRequest(func(r *gin.Request, err error) error {
					order = append(order, i)
					r.Release()
					return err
				}).Put(1, win.Span(0, 1), win.Span(i, 1)))
			}
			r.nic.Hold("sim0", false)
			must(t, me.c.Flush(me.ctx, 1))
			for i, got := range order {
				if got != i {
					t.Fatalf("put %d finished in place %d", got, i)
				}
			}
			if len(order) != count || windows[1].Bytes()[0] != win.Bytes()[count-1] || me.c.Descriptors() != 0 || me.requests() != 0 {
				t.Errorf("%d puts finished; %d descriptors and %d requests are held", len(order), me.c.Descriptors(), me.requests())
			}
		})
	})
	for name, inject := range map[string]func(*rank){
		"post":       func(*rank) { r.nic.FailCall(simnic.CallFault{Nth: 3}) },
		"completion": func(*rank) { r.nic.FailWR(300, uint32(verbs.RemoteAccess)) },
		"allocation": func(me *rank) { me.failFrom("malloc", 1, unix.ENOMEM) },
	} {
		t.Run(name, func(t *testing.T) {
			r.with(t, 2, func(w world) {
				me, win := w[0], w.windows(t, 2*count)[0]
				inject(me)
				must(t, me.c.Put(me.ctx, 1, win.Strided(0, 1, 2, count), win.Span(0, count)))
				wantError(t, me.c.Flush(me.ctx, 1), nil, "put on rank 1")
				if me.c.Descriptors() != 0 || me.requests() != 0 {
					t.Errorf("%d descriptors and %d requests are held", me.c.Descriptors(), me.requests())
				}
			})
		})
	}
}

func TestARequestCountsItsOwnFragments(t *testing.T) {
	puts := 1_000_000
	if testing.Short() {
		puts = 50_000
	}
	for name, r := range map[string]rig{"tcp": tcp(t), "simulated": simulated(t, 0)} {
		t.Run(name, func(t *testing.T) {
			r.with(t, 2, func(w world) {
				me, windows := w[0], w.windows(t, 4096)
				win := windows[0]
				fill(win.Bytes(), 1)

				// Its callback comes after its last fragment, whatever else is under way.
				whole := me.c.NewRequest(func(_ *gin.Request, err error) error {
					if !bytes.Equal(windows[1].Bytes()[:2048], win.Bytes()[:2048]) {
						t.Error("the request finished before its fragments")
					}
					return err
				})
				var backwards []gin.Segment
				for i := range 2048 {
					backwards = append(backwards, gin.Segment{Offset: 2047 - i, Size: 1})
				}
				must(t, cmp.Or(whole.Put(1, win.Segments(backwards...), win.Segments(backwards...)), whole.Wait(me.ctx)))
				whole.Release()

				var mostRequests, mostMemory int64
				for i := range puts {
					must(t, me.c.Put(me.ctx, 1, win.Span(4000, 8), win.Span(0, 8)))
					if i%1000 == 0 {
						held := me.ledger.Held()
						mostRequests, mostMemory = max(mostRequests, held["request"]), max(mostMemory, held["memory"])
					}
				}
				must(t, me.c.Flush(me.ctx, 1))
				if mostRequests > 2048 || mostMemory > 64 || me.requests() != 0 || me.c.Descriptors() != 0 {
					t.Errorf("%d puts took up to %d requests and %d allocations, and left %d", puts, mostRequests, mostMemory, me.requests())
				}
				wantError(t, me.c.Flush(me.ctx, 2), ncclnet.ErrArgument)
			})
		})
	}
}

// A post waits for the owner word, so the monitor, which walks over all lanes, must do without it.
func TestReportsNeedNoOwnerWord(t *testing.T) {
	onEachRig(t, func(t *testing.T, r rig) {
		r.with(t, 2, func(w world) {
			lanes := make([]*engine.Lanes, 2)
			w.must(t, func(i int, me *rank) (err error) {
				lanes[i], err = me.Internals().NewLanes(me.ctx, 4, 1, settings.Unset)
				return err
			})
			reported := make(chan stat.Report, 1)
			lanes[0].Locked(func() {
				go func() { reported <- lanes[0].Instance.Monitor.Report() }()
				select {
				case report := <-reported:
					if len(report.Flows) == 0 {
						t.Error("the report is empty")
					}
				case <-w[0].ctx.Done():
					t.Error("the report waits for the owner word")
				}
			})
		})
	})
}
