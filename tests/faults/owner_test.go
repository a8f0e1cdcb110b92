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

	"keel/internal/datapath"
)

// ownership watches who holds an owner word. The race detector cannot: it sees neither
// C memory nor the order that the data path gives.
type ownership struct {
	datapath.Handler
	holders, overlaps atomic.Int64
}

// watch sees the caller as an owner only on TCP, where it enters Go. On verbs, progress shows it.
func watch(h *datapath.Head) *ownership {
	h.Lock()
	defer h.Unlock()
	o := &ownership{Handler: h.Anchor().Handler}
	if o.Handler != nil {
		h.Anchor().Handler = o
	}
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

func (o *ownership) Handle(e datapath.Event) {
	o.hold(func() { o.Handler.Handle(e) })
}

// contest has goroutines take the owner word, as recovery, deregistration and reports do.
// Nothing may change what progress returns while they have it.
func contest(h *datapath.Head, progress func() uint64) (end func() error) {
	o := watch(h)
	start := progress()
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
		rivals.Wait()
		if o.overlaps.Load() > 0 || progress() == start || turns.Load() == 0 {
			return fmt.Errorf("two owners at once, %d times in %d steps and %d turns", o.overlaps.Load(), progress()-start, turns.Load())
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
		send, receive := l.Sender.Internals().Data, l.Receiver.Internals().Data
		endSend, endReceive := contest(send.Head, send.Bytes), contest(receive.Head, receive.Bytes)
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
			at, peer := datapath.Place{Window: w}, 1-r.id
			if r.id == 0 {
				end := contest(x.Head, func() uint64 { return x.Lanes[peer].Tally().Finished })
				err = errors.Join(briefly(func() error {
					return r.operate(x, peer, datapath.Put, datapath.Transfer{Local: at, Remote: at, Size: 8})
				}), end())
			}
			return errors.Join(err, g.Barrier(r.aborted))
		}})
		must(t, j.err())
	})
}
