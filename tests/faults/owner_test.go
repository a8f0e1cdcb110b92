package faults

import (
	"context"
	"errors"
	"fmt"
	"runtime"
	"sync"
	"testing"
	"time"

	"go.uber.org/atomic"

	"keel/internal/gate"
)

// ownership watches who holds an owner word. The race detector cannot: it sees neither
// C memory nor the order that the gate gives.
type ownership struct {
	gate.Handler
	holders, overlaps, entries atomic.Int64
}

func watch(h *gate.Head) *ownership {
	h.Lock()
	defer h.Unlock()
	o := &ownership{Handler: h.Anchor().Handler}
	h.Anchor().Handler = o
	return o
}

// hold lets others run in the middle, so that an overlap shows even on one core.
func (o *ownership) hold(f func()) {
	if o.holders.Inc() > 1 {
		o.overlaps.Inc()
	}
	runtime.Gosched()
	f()
	o.holders.Dec()
}

func (o *ownership) Handle(e gate.Event) {
	o.entries.Inc()
	o.hold(func() { o.Handler.Handle(e) })
}

// contest has goroutines take the owner word, as recovery, deregistration and reports do.
// Nothing may change what progress returns while they have it.
func contest(h *gate.Head, progress func() uint32) (end func() error) {
	o := watch(h)
	ctx, cancel := context.WithCancel(context.Background())
	var rivals sync.WaitGroup
	var turns atomic.Int64
	for range 2 {
		rivals.Go(func() {
			for ; ctx.Err() == nil; turns.Inc() {
				h.Lock()
				before := progress()
				o.hold(func() {})
				if progress() != before {
					o.overlaps.Inc()
				}
				h.Unlock()
				time.Sleep(20 * time.Microsecond)
			}
		})
	}
	return func() error {
		cancel()
		if rivals.Wait(); o.overlaps.Load() > 0 || o.entries.Load() == 0 || turns.Load() == 0 {
			return fmt.Errorf("two owners at once, %d times in %d entries and %d turns", o.overlaps.Load(), o.entries.Load(), turns.Load())
		}
		return nil
	}
}

// briefly repeats f until it fails, or for half a second.
func briefly(f func() error) (err error) {
	for end := time.Now().Add(time.Second / 2); err == nil && time.Now().Before(end); {
		err = f()
	}
	return err
}

func TestAConnectionHasOneOwner(t *testing.T) {
	onSites(t, func(t *testing.T, s site) {
		l, err := connect(s.open(t), s.open(t))
		must(t, err)
		send, receive := l.Sender.Gate(), l.Receiver.Gate()
		endSend, endReceive := contest(&send.Head, send.Done.Load), contest(&receive.Head, receive.Done.Load)
		must(t, errors.Join(briefly(l.prove), endSend(), endReceive(), l.Close()))
	})
}

func TestAContextHasOneOwner(t *testing.T) {
	onSites(t, func(t *testing.T, s site) {
		j := newJob(s, 2)
		j.run(t.Name(), life{"contest", 2, func(r *rank) error {
			g, x, w, err := r.enter(nil)
			if err != nil {
				return err
			}
			at, peer := gate.Place{Window: w.Gate()}, 1-r.id
			if r.id == 0 {
				end := contest(&x.Gate.Head, func() uint32 { return uint32(x.Tallies[peer].Ops) })
				err = errors.Join(briefly(func() error { return r.operate(x, peer, gate.Put, gate.Transfer{Local: at, Remote: at, Size: 8}) }), end())
			}
			return errors.Join(err, g.Barrier(r.aborted))
		}})
		must(t, j.err())
	})
}
