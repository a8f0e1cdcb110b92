package gin_test

import (
	"bytes"
	"cmp"
	"context"
	"errors"
	"runtime"
	"testing"
	"time"

	"keel/gin"
	"keel/ncclnet"
	"keel/tests/sever"
	"keel/tests/stopwatch"
)

// exchangeOften has all ranks exchange blocks back to back, and checks them.
func exchangeOften(me *rank, times, block int) error {
	send, receive := make([]byte, me.Size()*block), make([]byte, me.Size()*block)
	for round := range times {
		for peer := range me.Size() {
			fill(send[peer*block:][:block], round<<8|me.Rank())
		}
		if err := me.c.Alltoall(me.ctx, send, receive); err != nil {
			return err
		}
		for peer := range me.Size() {
			if !bytes.Equal(receive[peer*block:][:block], fill(make([]byte, block), round<<8|peer)) {
				return errors.New("wrong bytes")
			}
		}
	}
	return nil
}

func TestATargetIsServedAfterItsLastCallHoweverBusyItWas(t *testing.T) {
	tcp(t).with(t, 2, func(w world) {
		w.impatient(t)
		windows := w.windows(t, 16)
		for _, times := range []int{1, 300} {
			w.must(t, func(i int, me *rank) (err error) {
				for range times {
					err = cmp.Or(err, me.c.Accumulate(me.ctx, 1-i, windows[i].Word(0), 1), me.c.Flush(me.ctx, 1-i))
				}
				return err
			})
			// Polling is the quickest way to be given the streams.
			for range times {
				must(t, w[1].c.Progress())
			}
			must(t, cmp.Or(w[0].c.Accumulate(w[0].ctx, 1, windows[0].Word(0), 1), w[0].c.Flush(w[0].ctx, 1)))
		}
	})
}

func TestATargetIsServedWhileItsCallbackRuns(t *testing.T) {
	tcp(t).with(t, 2, func(w world) {
		w.impatient(t)
		windows := w.windows(t, 8)
		add := func() error {
			return cmp.Or(w[0].c.Accumulate(w[0].ctx, 1, windows[0].Word(0), 1), w[0].c.Flush(w[0].ctx, 1))
		}
		must(t, add())
		request := w[1].c.NewRequest(func(_ *gin.Request, err error) error { return cmp.Or(err, add()) })
		must(t, cmp.Or(request.Accumulate(0, windows[1].Word(0), 1), request.Wait(w[1].ctx)))
	})
}

func TestALongWaitSleeps(t *testing.T) {
	onEachRig(t, func(t *testing.T, r rig) {
		for _, name := range []string{"signal", "barrier"} {
			r.with(t, 2, func(w world) {
				win := w.windows(t, 8)[0]
				ctx, cancel := context.WithTimeout(w[0].ctx, 500*time.Millisecond)
				defer cancel()
				w[0].ctx = ctx
				share := stopwatch.LeastShare(100*time.Millisecond, func() { wantError(t, waits()[name](w[0], win), context.DeadlineExceeded) })
				if share > 0.05 {
					t.Errorf("waiting for a %s uses %.0f%% of a core", name, 100*share)
				}
			})
		}
	})
}

func TestARankMayCloseAsSoonAsItsExchangeIsDone(t *testing.T) {
	for _, block := range []int{8, 60 << 10} {
		for range 5 {
			tcp(t).with(t, 3, func(w world) {
				w.impatient(t)
				w.must(t, func(_ int, me *rank) error { return cmp.Or(exchangeOften(me, 3, block), me.Close()) })
			})
		}
	}
}

func TestSmallBlocksOutliveTheirSockets(t *testing.T) {
	for _, block := range []int{100, 40 << 10} {
		tcp(t).with(t, 2, func(w world) {
			w.impatient(t)
			w.must(t, func(_ int, me *rank) error { return exchangeOften(me, 2, block) })
			defer time.AfterFunc(20*time.Millisecond, sever.Cut(60)).Stop()
			w.must(t, func(_ int, me *rank) error { return exchangeOften(me, 20, block) })
		})
	}
}

// Rank 0 has finished its exchange by then, and no later call of its own would tell it.
func TestASmallBlockThatIsLostFailsTheGroup(t *testing.T) {
	r := tcp(t)
	r.env["NCCL_KEEL_RECOVERY_TIMEOUT"] = "0"
	r.with(t, 2, func(w world) {
		w.impatient(t)
		w.must(t, func(_ int, me *rank) error { return exchangeOften(me, 1, 100) })
		exchanges := make([]*gin.Alltoall, 2)
		for i, me := range w {
			exchanges[i] = me.c.NewAlltoall(make([]byte, 200), make([]byte, 200), 100, gin.AlltoallOptions{})
		}
		must(t, exchanges[1].Start())
		// A lane keeps its order, so rank 1's block has then arrived.
		must(t, cmp.Or(w[1].c.Put(w[1].ctx, 0, gin.Span{}, gin.Span{}), w[1].c.Flush(w[1].ctx, 0)))
		breakAll := sever.Cut(0)
		must(t, cmp.Or(exchanges[0].Start(), exchanges[0].Wait(w[0].ctx)))
		breakAll()
		wantError(t, exchanges[1].Wait(w[1].ctx), ncclnet.ErrRemote)
	})
}

// The ratio is of the times. A wait that backs off although operations finish is many times slower.
func BenchmarkFlushAgainstATestLoop(b *testing.B) {
	const words = 500_000
	simulated(b, 0).with(b, 2, func(w world) {
		me, win := w[0], w.windows(b, 16*words)[0]
		request := me.c.NewRequest(nil)
		timed := func(wait func() error) time.Duration {
			start := time.Now()
			must(b, cmp.Or(request.Put(1, win.Strided(0, 8, 16, words), win.Span(0, 8*words)), wait()))
			return time.Since(start)
		}
		var flushing, testing time.Duration
		for b.Loop() {
			flushing += timed(func() error { return me.c.Flush(me.ctx, 1) })
			testing += timed(func() error { return testUntilDone(request) })
		}
		b.ReportMetric(float64(flushing)/float64(testing), "ratio")
	})
}

func testUntilDone(r *gin.Request) error {
	for {
		if done, err := r.Test(); done || err != nil {
			return err
		}
	}
}

// The target makes no call, so its goroutine needs the one processor.
func BenchmarkAPutOnOneProcessor(b *testing.B) {
	defer runtime.GOMAXPROCS(runtime.GOMAXPROCS(0))
	tcp(b).with(b, 2, func(w world) {
		me, win := w[0], w.windows(b, 16)[0]
		request := me.c.NewRequest(nil)
		for name, wait := range map[string]func() error{
			"Wait": func() error { return request.Wait(me.ctx) },
			"Test": func() error { return testUntilDone(request) },
		} {
			b.Run(name, func(b *testing.B) {
				runtime.GOMAXPROCS(1)
				for b.Loop() {
					must(b, cmp.Or(request.Put(1, win.Span(0, 8), win.Span(8, 8)), wait()))
				}
			})
		}
	})
}
