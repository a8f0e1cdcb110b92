package gin_test

import (
	"bytes"
	"errors"
	"fmt"
	"math/rand/v2"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"keel/tests/seed"
	"keel/tests/sever"
)

// Each rank gets what it last put, and at once puts over it. A get that was executed
// again would see that put, and a signal that was applied twice would show in the count.
func TestOperationsOutliveTheirSockets(t *testing.T) {
	const cuts, largest, signalSize = 25, 300 << 10, 8
	r := tcp(t)
	r.env["NCCL_SOCKET_NTHREADS"] = "2"
	r.with(t, 2, func(w world) {
		windows, locals := w.windows(t, signalSize+largest), w.windows(t, 2*largest)
		random := rand.New(rand.NewPCG(seed.Value(), 0))
		var over atomic.Bool
		var cutting sync.WaitGroup
		defer cutting.Wait()
		cutting.Go(func() {
			defer over.Store(true)
			for range cuts {
				finish := sever.Cut(random.IntN(1 << random.IntN(17)))
				time.Sleep(2 * time.Millisecond)
				finish()
				time.Sleep(time.Duration(random.IntN(30)) * time.Millisecond)
			}
		})
		w.must(t, func(i int, me *rank) error {
			window, local, other := windows[i], locals[i], 1-i
			sizes := rand.New(rand.NewPCG(seed.Value(), 1))
			var last []byte
			for round := uint64(1); ; round++ {
				next := bytes.Repeat([]byte{byte(round)}, 1+sizes.IntN(largest>>sizes.IntN(12)))
				copy(local.Bytes(), next)
				err := errors.Join(
					me.c.Get(me.ctx, other, local.Span(largest, len(last)), window.Span(signalSize, len(last))),
					me.c.PutSignal(me.ctx, other, window.Span(signalSize, len(next)), local.Span(0, len(next)), window.Word(0), 1),
					me.c.Flush(me.ctx, other))
				if err != nil {
					return err
				}
				count, err := me.c.WaitSignal(me.ctx, window.Word(0), round)
				switch {
				case err != nil:
					return err
				case count != round:
					return fmt.Errorf("the signal is %d after %d additions", count, round)
				case !bytes.Equal(local.Bytes()[largest:][:len(last)], last):
					return fmt.Errorf("the get of round %d is wrong", round)
				case !bytes.Equal(window.Bytes()[signalSize:][:len(next)], next):
					return fmt.Errorf("the put of round %d is wrong", round)
				}
				last = next
				// This crosses the two-sided connections. Rank 0 ends the rounds by sending nothing.
				mine := next
				if i == 0 && over.Load() {
					mine = nil
				}
				all, err := me.Allgather(me.ctx, mine)
				if err != nil || len(all[0]) == 0 {
					return err
				}
				if !bytes.Equal(all[other], next) {
					return fmt.Errorf("the message of round %d is wrong", round)
				}
			}
		})
	})
}
