package gin_test

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"testing"
	"time"

	"keel/gin"
)

// impatient makes a deadlock fail the test soon.
func (w world) impatient(t *testing.T) {
	ctx, cancel := context.WithTimeout(w[0].ctx, 30*time.Second)
	t.Cleanup(cancel)
	for _, me := range w {
		me.ctx = ctx
	}
}

func TestSignalsAndCollectivesAlternateForEver(t *testing.T) {
	onEachRig(t, func(t *testing.T, r rig) {
		r.with(t, 2, func(w world) {
			w.impatient(t)
			windows := w.windows(t, 16)
			w.must(t, func(i int, me *rank) (err error) {
				win := windows[i]
				for round := uint64(1); round <= 1200 && err == nil; round++ {
					if i == 0 {
						err = me.c.PutSignal(me.ctx, 1, win.Span(8, 8), win.Span(8, 8), win.Word(0), 1)
					} else {
						_, err = me.c.WaitSignal(me.ctx, win.Word(0), round)
					}
					if err = cmp.Or(err, me.Barrier(me.ctx)); err != nil {
						return fmt.Errorf("round %d: %w", round, err)
					}
				}
				return nil
			})
			if held := w[0].requests(); held > 1100 {
				t.Errorf("%d finished operations are still held", held)
			}
		})
	})
}

// Rank 0 posts, and then waits in a way that has nothing to do with those operations.
// Rank 1 joins that wait only once they have arrived.
func TestOperationsFinishWhateverTheirCallerDoesNext(t *testing.T) {
	const count, size = 3000, 12 << 20
	repeat := func(post func(*gin.Context, *rank, *gin.Window) error) func(*gin.Context, *rank, *gin.Window) (uint64, error) {
		return func(c *gin.Context, me *rank, win *gin.Window) (_ uint64, err error) {
			for i := 0; i < count && err == nil; i++ {
				err = post(c, me, win)
			}
			return count, err
		}
	}
	// Each returns the value that the signal is to reach.
	postings := map[string]func(*gin.Context, *rank, *gin.Window) (uint64, error){
		"signals": repeat(func(c *gin.Context, me *rank, win *gin.Window) error {
			return c.PutSignal(me.ctx, 1, win.Span(8, 8), win.Span(8, 8), win.Word(0), 1)
		}),
		"requests": repeat(func(c *gin.Context, _ *rank, win *gin.Window) error {
			return c.NewRequest(func(r *gin.Request, err error) error { return err }).Accumulate(1, win.Word(0), 1)
		}),
		"strided": func(c *gin.Context, me *rank, win *gin.Window) (uint64, error) {
			return 1, c.PutSignal(me.ctx, 1, win.Strided(8, 1, 2, count), win.Span(8, count), win.Word(0), 1)
		},
		"behind a get": func(c *gin.Context, me *rank, win *gin.Window) (uint64, error) {
			return 1, cmp.Or(c.Get(me.ctx, 1, win.Span(8, size), win.Span(8, size)), c.Accumulate(me.ctx, 1, win.Word(0), 1))
		},
	}
	onEachRig(t, func(t *testing.T, r rig) {
		r.with(t, 2, func(w world) {
			w.impatient(t)
			windows, others, meeting := w.windows(t, 8+size), make([]*gin.Context, 2), make(chan struct{})
			w.must(t, func(i int, me *rank) (err error) {
				others[i], err = me.NewContext(me.ctx, gin.ContextOptions{})
				return err
			})
			waits := map[string]func(*rank) error{"outside Keel": func(me *rank) error {
				select {
				case meeting <- struct{}{}:
				case <-meeting:
				case <-me.ctx.Done():
				}
				return me.ctx.Err()
			}}
			for name, call := range collectives {
				waits[name] = call
			}
			var signals uint64
			for posting, post := range postings {
				for waiting, wait := range waits {
					more, err := post(others[0], w[0], windows[0])
					must(t, err)
					signals += more
					if err := errors.Join(w.each(func(i int, me *rank) (err error) {
						if i == 1 {
							_, err = me.c.WaitSignal(me.ctx, windows[1].Word(0), signals)
						}
						return cmp.Or(err, wait(me))
					})...); err != nil {
						t.Fatalf("%s, then %s: %v", posting, waiting, err)
					}
					must(t, others[0].Flush(w[0].ctx, 1))
				}
			}
		})
	})
}

func TestAnExchangeAdvancesInEveryCallThatWaits(t *testing.T) {
	onEachRig(t, func(t *testing.T, r rig) {
		r.with(t, 2, func(w world) {
			w.impatient(t)
			others := make([]*gin.Context, 2)
			w.must(t, func(i int, me *rank) (err error) {
				others[i], err = me.NewContext(me.ctx, gin.ContextOptions{})
				return err
			})
			for name, call := range collectives {
				exchanges := make([]*gin.Alltoall, 2)
				for i, c := range others {
					exchanges[i] = c.NewAlltoall(make([]byte, 16), make([]byte, 16), 8, gin.AlltoallOptions{})
					must(t, exchanges[i].Start())
				}
				if err := errors.Join(w.each(func(i int, me *rank) error {
					if i == 0 {
						return cmp.Or(call(me), exchanges[0].Wait(me.ctx), exchanges[0].Close(me.ctx))
					}
					return cmp.Or(exchanges[1].Wait(me.ctx), call(me), exchanges[1].Close(me.ctx))
				})...); err != nil {
					t.Fatalf("%s: %v", name, err)
				}
			}
		})
	})
}
