package gin_test

import (
	"bytes"
	"cmp"
	"context"
	"errors"
	"math"
	"runtime"
	"testing"
	"time"

	"keel/gin"
	"keel/ncclnet"
)

func TestASignalFollowsAllEarlierPuts(t *testing.T) {
	onEachRig(t, func(t *testing.T, r rig) {
		const rounds, size = 20, 64 << 10
		r.with(t, 2, func(w world) {
			windows := w.windows(t, 8+rounds*size)
			want := fill(windows[0].Bytes()[8:], 1)
			w.must(t, func(i int, me *rank) (err error) {
				win := windows[i]
				for round := 0; round < rounds && err == nil; round++ {
					if at := 8 + round*size; i == 0 {
						even, odd := win.Strided(at, 512, 1024, size/1024), win.Strided(at+512, 512, 1024, size/1024)
						err = cmp.Or(me.c.Put(me.ctx, 1, even, even), me.c.PutSignal(me.ctx, 1, odd, odd, win.Word(0), 1))
					} else if _, err = me.c.WaitSignal(me.ctx, win.Word(0), uint64(round+1)); !bytes.Equal(win.Bytes()[at:at+size], want[at-8:][:size]) {
						err = errors.Join(err, errors.New("a signal overtook its data"))
					}
				}
				return errors.Join(err, me.c.Fence(me.ctx))
			})
		})
	})
}

func TestBadOperationsAreRefusedWhole(t *testing.T) {
	onEachRig(t, func(t *testing.T, r rig) {
		r.with(t, 2, func(w world) {
			windows := w.windows(t, 64)
			me, win := w[0], windows[0]
			fill(win.Bytes(), 1)
			local, err := me.Local(make([]byte, 64))
			must(t, err)
			closed, err := me.Local(make([]byte, 64))
			must(t, cmp.Or(err, closed.Close()))
			all := win.Span(0, 64)
			for text, err := range map[string]error{
				"the group has 2 ranks": me.c.Put(me.ctx, 2, all, all),
				"block 1, of 8 bytes at offset 60, lies outside the remote": me.c.Put(me.ctx, 1, win.Segments(gin.Segment{Offset: 0, Size: 8}, gin.Segment{Offset: 60, Size: 8}), win.Span(0, 16)),
				"block 4, of 8 bytes at offset 64, lies outside the local":  me.c.Put(me.ctx, 1, win.Span(0, 40), win.Strided(0, 8, 16, 5)),
				"outside the local window of 64":                            me.c.Put(me.ctx, 1, all, win.Strided(0, 8, math.MaxInt/2, 8)),
				"with a stride of 4":                                        me.c.Get(me.ctx, 1, win.Strided(0, 8, 4, 8), all),
				"8 bytes on the local side and 64 on the remote":            me.c.Put(me.ctx, 1, all, win.Span(0, 8)),
				"offset 4 of the window":                                    me.c.PutSignal(me.ctx, 1, all, all, win.Word(4), 1),
				"16 bytes at offset 56":                                     me.c.Accumulate(me.ctx, 1, win.Word(56), 1, 2),
				"outside the remote window of 0 bytes":                      me.c.Put(me.ctx, 1, local.Span(0, 64), all),
				"closed":                                                    me.c.Put(me.ctx, 1, all, closed.Span(0, 64)),
				"of another group":                                          me.c.Put(me.ctx, 1, all, windows[1].Span(0, 64)),
			} {
				wantError(t, err, ncclnet.ErrArgument, text)
			}
			w.must(t, func(_ int, me *rank) error { return me.c.Fence(me.ctx) })
			if !bytes.Equal(windows[1].Bytes(), make([]byte, 64)) {
				t.Errorf("a refused operation wrote %v", windows[1].Bytes())
			}
		})
	})
}

func TestAWindowKeepsItsSliceFromTheCollector(t *testing.T) {
	onEachRig(t, func(t *testing.T, r rig) {
		r.with(t, 1, func(w world) {
			me, collected := w[0], make(chan struct{})
			to := w.windows(t, 1<<20)[0]
			from, err := me.Local(func() []byte {
				b := fill(make([]byte, 1<<20), 1)
				runtime.AddCleanup(&b[0], func(c chan struct{}) { close(c) }, collected)
				return b
			}())
			must(t, cmp.Or(err, me.c.Put(me.ctx, 0, to.Span(0, 1<<20), from.Span(0, 1<<20))))
			runtime.GC()
			must(t, me.c.Flush(me.ctx, 0))
			select {
			case <-collected:
				t.Error("the slice was collected under its window")
			case <-time.After(20 * time.Millisecond):
			}
			if !bytes.Equal(to.Bytes(), fill(make([]byte, 1<<20), 1)) {
				t.Error("wrong data")
			}
		})
	})
}

func TestWaitsEndWithTheirContext(t *testing.T) {
	tcp(t).with(t, 2, func(w world) {
		windows := w.windows(t, 8)
		short, cancel := context.WithTimeout(w[0].ctx, 20*time.Millisecond)
		defer cancel()
		_, err := w[0].c.WaitSignal(short, windows[0].Word(0), 1)
		wantError(t, err, context.DeadlineExceeded)
		// A collective that is given up fails the group, which ends the peer's wait too.
		wantError(t, w[0].Barrier(short), context.DeadlineExceeded)
		_, err = w[1].c.WaitSignal(w[1].ctx, windows[1].Word(0), 1)
		wantError(t, err, ncclnet.ErrRemote, "rank 0")
	})
}

func TestACallbackMayPostAgainOrFail(t *testing.T) {
	onEachRig(t, func(t *testing.T, r rig) {
		r.with(t, 2, func(w world) {
			windows := w.windows(t, 8)
			me, word, calls, enough := w[0], windows[0].Word(0), 0, errors.New("enough")
			request := me.c.NewRequest(func(r *gin.Request, err error) error {
				if calls++; err != nil || calls == 100 {
					return cmp.Or(err, enough)
				}
				return r.Accumulate(1, word, 1)
			})
			must(t, request.Accumulate(1, word, 1))
			wantError(t, request.Accumulate(1, word, 1), ncclnet.ErrUsage, "has not finished")
			wantError(t, request.Wait(me.ctx), enough, "accumulate on rank 1")
			if sum, err := w[1].c.WaitSignal(me.ctx, windows[1].Word(0), 0); sum != 100 || err != nil {
				t.Errorf("the sum is %d, %v", sum, err)
			}
		})
	})
}

func TestACallbackMayCloseItsContext(t *testing.T) {
	tcp(t).with(t, 1, func(w world) {
		me, word := w[0], w.windows(t, 8)[0].Word(0)
		first, second := me.c.NewRequest(func(*gin.Request, error) error { return me.c.Close() }), me.c.NewRequest(nil)
		must(t, cmp.Or(first.Accumulate(0, word, 1), second.Accumulate(0, word, 1)))
		wantError(t, second.Wait(me.ctx), ncclnet.ErrUsage, "closed")
		if second.Release(); me.requests() != 0 {
			t.Errorf("%d requests are held", me.requests())
		}
	})
}

func TestAReleasedRequestsOperationGoesOnWithoutItsCallback(t *testing.T) {
	tcp(t).with(t, 1, func(w world) {
		me, word := w[0], w.windows(t, 8)[0].Word(0)
		request := me.c.NewRequest(func(*gin.Request, error) error { return errors.New("called") })
		must(t, request.Accumulate(0, word, 5))
		request.Release()
		must(t, me.c.Flush(me.ctx, 0))
		wantError(t, request.Accumulate(0, word, 1), ncclnet.ErrUsage, "released")
		if sum, _ := me.c.WaitSignal(me.ctx, word, 0); sum != 5 || !request.Poisoned() || me.requests() != 0 {
			t.Errorf("sum %d, poisoned %v, %d requests", sum, request.Poisoned(), me.requests())
		}
	})
}
