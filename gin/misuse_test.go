package gin_test

import (
	"cmp"
	"context"
	"errors"
	"flag"
	"math/rand/v2"
	"slices"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"keel/gin"
	"keel/ncclnet"
	"keel/tests/seed"
)

var sequences = flag.Int("sequences", 4, "how many random sequences of calls to try on each rig")

// A window has a signal word, an area that is only read, and one for each rank and context to write.
const (
	randomRanks, randomContexts = 3, 2
	area                        = 40 << 10
	randomWindow                = 8 + (1+randomRanks*randomContexts)*area
)

// player makes one rank's calls. All ranks draw the same numbers, so their collective calls match.
type player struct {
	*rank
	random   *rand.Rand
	contexts []*gin.Context
	windows  []*gin.Window
	// signals is how many each window has been sent.
	signals map[*gin.Window]uint64

	// ends closes, releases or cancels each thing that has been made. Any goroutine may use it.
	mu   sync.Mutex
	ends []func()
}

func (p *player) made(end func()) {
	p.mu.Lock()
	defer p.mu.Unlock()
	p.ends = append(p.ends, end)
}

func (p *player) endOne(random *rand.Rand) {
	p.mu.Lock()
	end := p.ends[random.IntN(len(p.ends))]
	p.mu.Unlock()
	end()
}

func (p *player) addWindow(ctx context.Context) error {
	win, err := p.NewWindow(ctx, make([]byte, randomWindow))
	p.windows = append(p.windows, win)
	p.made(func() { _ = win.Close() })
	return err
}

func (p *player) equip() error {
	second, err := p.NewContext(p.ctx, gin.ContextOptions{})
	p.contexts = []*gin.Context{p.c, second}
	p.made(func() { _ = p.c.Close() })
	p.made(func() { _ = second.Close() })
	p.made(func() { _ = p.Close() })
	return cmp.Or(err, p.addWindow(p.ctx))
}

// call draws the same numbers whatever fails.
func (p *player) call(ctx context.Context) error {
	which := p.random.IntN(randomContexts)
	c, win := p.contexts[which], p.windows[p.random.IntN(len(p.windows))]
	next := (p.Rank() + 1) % p.Size()
	size, times := min(1<<p.random.IntN(17), area), 1+p.random.IntN(100)
	source := win.Span(8, size)
	own := win.Span(8+(1+p.Rank()*randomContexts+which)*area, size)
	options := gin.AlltoallOptions{Algorithm: gin.Algorithm(p.random.IntN(3))}
	request := func() *gin.Request {
		r := c.NewRequest(func(_ *gin.Request, err error) error { return err })
		p.made(r.Release)
		return r
	}
	newAlltoall := func() *gin.Alltoall {
		a := c.NewAlltoall(make([]byte, 2*size*p.Size()), make([]byte, 2*size*p.Size()), 2*size, options)
		p.made(a.Cancel)
		p.made(func() { _ = a.Close(ctx) })
		return a
	}
	calls := []func() error{
		func() error { return c.Put(ctx, next, own, source) },
		func() error { return c.Get(ctx, next, own, source) },
		func() (err error) {
			for range times {
				p.signals[win]++
				err = cmp.Or(err, c.PutSignal(ctx, next, gin.Span{}, gin.Span{}, win.Word(0), 1))
			}
			return err
		},
		func() error {
			p.signals[win]++
			return request().Accumulate(next, win.Word(0), 1)
		},
		func() error {
			_, err := c.WaitSignal(ctx, win.Word(0), p.signals[win])
			return err
		},
		func() error {
			r := request()
			err := r.Put(next, own, source)
			_, untested := r.Test()
			return cmp.Or(err, untested, r.Wait(ctx))
		},
		c.Progress,
		func() error { return c.Flush(ctx, next) },
		func() error { return c.Fence(ctx) },
		func() error { return p.Barrier(ctx) },
		func() error {
			_, err := p.Allgather(ctx, make([]byte, size))
			return err
		},
		func() error { return p.addWindow(ctx) },
		func() error { return c.Alltoall(ctx, make([]byte, size*p.Size()), make([]byte, size*p.Size())) },
		func() error { return newAlltoall().Start() },
		func() error {
			a := newAlltoall()
			return cmp.Or(a.Start(), p.Barrier(ctx), a.Wait(ctx), a.Start(), a.Wait(ctx), a.Close(ctx))
		},
	}
	return calls[p.random.IntN(len(calls))]()
}

// playAtRandom gives test the players of each sequence. The world checks afterwards that nothing is held.
func playAtRandom(t *testing.T, test func(t *testing.T, w world, players []*player, seed uint64)) {
	onEachRig(t, func(t *testing.T, r rig) {
		for i := range uint64(*sequences) {
			r.with(t, randomRanks, func(w world) {
				w.impatient(t)
				players := make([]*player, len(w))
				w.must(t, func(rank int, me *rank) error {
					players[rank] = &player{rank: me, random: rand.New(rand.NewPCG(seed.Value(), i)), signals: map[*gin.Window]uint64{}}
					return players[rank].equip()
				})
				test(t, w, players, seed.Value()+i)
			})
		}
	})
}

func TestRandomMixturesOfOperationsAndCollectivesNeverDeadlock(t *testing.T) {
	playAtRandom(t, func(t *testing.T, w world, players []*player, _ uint64) {
		w.must(t, func(i int, me *rank) error {
			for range 60 {
				if err := players[i].call(me.ctx); err != nil {
					return err
				}
			}
			return cmp.Or(players[i].contexts[0].Fence(me.ctx), players[i].contexts[1].Fence(me.ctx))
		})
	})
}

// The test is that every call returns, and that the race detector and the simulated NIC have no complaint.
func TestClosingAnythingAtAnyTimeFromAnyGoroutineCrashesNothing(t *testing.T) {
	playAtRandom(t, func(t *testing.T, w world, players []*player, seed uint64) {
		random := rand.New(rand.NewPCG(seed, 0))
		// Once something has gone, a call may be waiting for what will never come.
		spoilt, spoil := context.WithCancel(t.Context())
		defer spoil()
		var calls atomic.Int64
		var playing sync.WaitGroup
		for _, p := range players {
			playing.Go(func() {
				for range 40 {
					ctx, cancel := context.WithCancel(p.ctx)
					stop := context.AfterFunc(spoilt, func() { time.AfterFunc(5*time.Millisecond, cancel) })
					if err := p.call(ctx); errors.Is(err, ncclnet.ErrInternal) {
						t.Error(err)
					}
					stop()
					cancel()
					calls.Add(1)
				}
			})
		}
		for first := random.Int64N(60); calls.Load() < first; {
			time.Sleep(100 * time.Microsecond)
		}
		var ending sync.WaitGroup
		for caller := range uint64(3) {
			ending.Go(func() {
				random := rand.New(rand.NewPCG(seed, 1+caller))
				for range 3 {
					players[random.IntN(len(players))].endOne(random)
					spoil()
					time.Sleep(time.Duration(random.IntN(2000)) * time.Microsecond)
				}
			})
		}
		playing.Wait()
		ending.Wait()
	})
}

func TestClosingAWindowEndsTheCopyingOfSmallBlocks(t *testing.T) {
	onEachRig(t, func(t *testing.T, r rig) {
		r.with(t, 2, func(w world) {
			win := w.windows(t, 32)[0]
			memory := win.Bytes()
			early := w[0].c.NewAlltoall(memory[:16], memory[16:], 8, gin.AlltoallOptions{})
			must(t, cmp.Or(early.Start(), win.Close()))
			failures := w.each(func(i int, me *rank) error {
				if i == 0 {
					return early.Wait(me.ctx)
				}
				return me.c.Alltoall(me.ctx, fill(make([]byte, 16), 1), make([]byte, 16))
			})
			wantError(t, failures[0], ncclnet.ErrArgument, "closed")
			if slices.Max(memory) != 0 {
				t.Error("a block was copied into the closed window")
			}
		})
	})
}

func TestANetworkMayBeClosedWhileAGroupFormsOnIt(t *testing.T) {
	onEachRig(t, func(t *testing.T, r rig) {
		random := rand.New(rand.NewPCG(seed.Value(), 0))
		for range *sequences {
			nets, listeners, handles := make([]*ncclnet.Net, 2), make([]*ncclnet.Listener, 2), make([]ncclnet.Handle, 2)
			for i := range nets {
				var err error
				nets[i], err = ncclnet.Open(r.config(i, 2, "", nil).Net)
				must(t, err)
				listeners[i], err = nets[i].Listen(0)
				must(t, err)
				handles[i] = listeners[i].Handle()
			}
			ctx, cancel := context.WithTimeout(t.Context(), 100*time.Millisecond)
			time.AfterFunc(time.Duration(random.IntN(10000))*time.Microsecond, func() { _ = nets[0].Close() })
			make(world, 2).must(t, func(i int, _ *rank) error {
				g, _ := gin.Connect(ctx, nets[i], listeners[i], handles, i) // either outcome will do
				return cmp.Or(g.Close(), nets[i].Close())
			})
			cancel()
		}
	})
}

func TestWhatHasEndedGivesAnError(t *testing.T) {
	onEachRig(t, func(t *testing.T, r rig) {
		r.with(t, 1, func(w world) {
			me, win, closed := w[0], w.windows(t, 16)[0], w.windows(t, 16)[0]
			request, released := me.c.NewRequest(nil), me.c.NewRequest(nil)
			a := me.c.NewAlltoall(make([]byte, 8), make([]byte, 8), 8, gin.AlltoallOptions{})
			released.Release()
			must(t, closed.Close())
			wantError(t, released.Accumulate(0, win.Word(0), 1), ncclnet.ErrUsage, "released")
			wantError(t, released.Wait(me.ctx), ncclnet.ErrUsage, "released")
			wantError(t, me.c.Put(me.ctx, 0, closed.Span(0, 8), win.Span(8, 8)), ncclnet.ErrArgument, "closed")
			_, err := me.c.WaitSignal(me.ctx, closed.Word(0), 1)
			wantError(t, err, ncclnet.ErrArgument, "closed")

			must(t, me.Close())
			_, noSignal := me.c.WaitSignal(me.ctx, win.Word(0), 1)
			_, noWindow := me.NewWindow(me.ctx, make([]byte, 8))
			_, noLocal := me.Local(make([]byte, 8))
			_, noContext := me.NewContext(me.ctx, gin.ContextOptions{})
			for _, err := range []error{
				noSignal, noWindow, noLocal, noContext,
				request.Accumulate(0, win.Word(0), 1), a.Start(), me.Barrier(me.ctx),
				me.c.Progress(), me.c.Flush(me.ctx, 0), me.c.Fence(me.ctx), me.c.Alltoall(me.ctx, make([]byte, 8), make([]byte, 8)),
			} {
				wantError(t, err, nil, "closed")
			}
		})
	})
}
