package gin_test

import (
	"cmp"
	"errors"
	"net"
	"runtime"
	"testing"
	"time"

	"github.com/prometheus/procfs"
	"golang.org/x/sys/unix"

	"keel/gin"
	"keel/gin/internal/engine"
	"keel/internal/datapath"
	"keel/internal/settings"
)

// The first operation between two ranks needs a descriptor at each.
func TestAContextOutlastsStrangersAndALackOfDescriptors(t *testing.T) {
	for name, c := range map[string]struct {
		rank int
		call string
		err  error
	}{
		"the target cannot accept":       {1, "accept", unix.EMFILE},
		"the target's host has no files": {1, "accept", unix.ENFILE},
		"the origin has no descriptor":   {0, "socket", unix.EMFILE},
		"the origin has no port":         {0, "connect", unix.EADDRNOTAVAIL},
	} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			tcp(t).with(t, 2, func(w world) {
				w.impatient(t)
				windows := w.windows(t, 8)
				w[c.rank].failFrom(c.call, 1, c.err)
				for _, me := range w {
					stranger, err := net.Dial("tcp", me.ListenAddress())
					must(t, err)
					defer stranger.Close()
					_, err = stranger.Write([]byte("GET /metrics HTTP/1.1\r\n\r\n"))
					must(t, err)
				}
				must(t, w[0].c.Accumulate(w[0].ctx, 1, windows[0].Word(0), 1))
				time.Sleep(2500 * time.Millisecond) // longer than a two-sided dial bears it
				w[c.rank].veto.Store(nil)
				w.must(t, func(i int, me *rank) error {
					err := cmp.Or(me.c.Accumulate(me.ctx, 1-i, windows[i].Word(0), 1), me.c.Fence(me.ctx))
					sum, _ := me.c.WaitSignal(me.ctx, windows[i].Word(0), 0)
					if err == nil && sum != uint64(1+i) {
						t.Errorf("rank %d has the sum %d", i, sum)
					}
					return err
				})
			})
		})
	}
}

func TestALackOfDescriptorsThatLastsIsAnError(t *testing.T) {
	r := tcp(t)
	r.env["NCCL_KEEL_SETUP_TIMEOUT"] = "3"
	t.Parallel()
	r.with(t, 2, func(w world) {
		w.impatient(t)
		me, word := w[0], w.windows(t, 8)[0].Word(0)
		me.failFrom("socket", 1, unix.EMFILE)
		wantError(t, cmp.Or(me.c.Accumulate(me.ctx, 1, word, 1), me.c.Flush(me.ctx, 1)), unix.EMFILE, "rank 1")
	})
}

// pause keeps rank 1 from taking operations until the result is called.
func (r rig) pause(w world) (resume func()) {
	if r.nic != nil {
		r.nic.Hold("sim0", true)
		return func() { r.nic.Hold("sim0", false) }
	}
	resumed := make(chan struct{})
	w[1].veto.Store(new(func(string) error { <-resumed; return nil }))
	return func() { close(resumed) }
}

// limitAddressSpace lets the process grow by so many bytes, until the result is called.
func limitAddressSpace(t *testing.T, room uint64) (lift func()) {
	self, err := procfs.Self()
	must(t, err)
	var before unix.Rlimit
	must(t, unix.Getrlimit(unix.RLIMIT_AS, &before))
	// A thread that is just starting may map its stack and an arena between the reading and the limit.
	for size := uint64(0); ; {
		status, err := self.NewStatus()
		must(t, err)
		if status.VmSize == size {
			break
		}
		size = status.VmSize
		must(t, unix.Setrlimit(unix.RLIMIT_AS, &unix.Rlimit{Cur: size + room, Max: before.Max}))
	}
	return func() { must(t, unix.Setrlimit(unix.RLIMIT_AS, &before)) }
}

// backlog posts additions to a paused rank until one is refused, in a child with little
// address space. All that were taken must arrive once the rank goes on.
func backlog(t *testing.T, prepare func(world, *gin.Window) (add, finish func() error), check func(taken, room, heap uint64)) {
	// With 64 MiB, a new thread's malloc arena could take all of it.
	const room = 63 << 20
	onEachRig(t, func(t *testing.T, r rig) {
		if role() == "" {
			startChild(t, "origin").finish()
			return
		}
		if r.nic != nil {
			r.nic.SetMode(0, 0)
		}
		r.with(t, 2, func(w world) {
			windows := w.windows(t, 8)
			add, finish := prepare(w, windows[0])
			must(t, cmp.Or(add(), finish()))
			// The test's own needs are not to make Go's heap grow.
			runtime.KeepAlive(make([]byte, 16<<20))
			runtime.GC()
			var before, after runtime.MemStats
			var taken uint64
			runtime.ReadMemStats(&before)
			resume, lift := r.pause(w), limitAddressSpace(t, room)
			err := add()
			for ; err == nil; err = add() {
				taken++
			}
			runtime.ReadMemStats(&after)
			lift()
			resume()
			if !errors.Is(err, unix.ENOMEM) {
				t.Errorf("after %d operations: %v", taken, err)
			}
			check(taken, room, after.TotalAlloc-before.TotalAlloc)
			must(t, cmp.Or(finish(), add(), finish()))
			if sum, err := w[1].c.WaitSignal(w[1].ctx, windows[1].Word(0), 0); sum != taken+2 || err != nil {
				t.Errorf("%d of %d operations arrived: %v", sum, taken+2, err)
			}
		})
	})
}

// This drives a context as NCCL does, which cannot be asked to retry.
func TestWhatWaitsForAPeerLiesOutsideTheHeapUntilMemoryEnds(t *testing.T) {
	backlog(t, func(w world, win *gin.Window) (add, finish func() error) {
		lanes := make([]*engine.Lanes, 2)
		w.must(t, func(i int, me *rank) (err error) {
			lanes[i], err = me.Internals().NewLanes(me.ctx, 2, 1, settings.Unset)
			return err
		})
		g, addition := lanes[0].Data, &datapath.Transfer{Signal: datapath.Place{Window: win.Engine().Data()}, Value: 1}
		posted := 0
		add = func() error {
			posted++
			_, err := g.Issue(posted/100%2, 1, datapath.Put, addition, true, true)
			return err
		}
		var last [2]*datapath.Op
		finish = func() (err error) {
			for index := range last {
				if last[index], err = g.Issue(index, 1, datapath.Put, new(datapath.Transfer), false, false); err != nil {
					return err
				}
				for last[index].Pending() && err == nil {
					err = cmp.Or(g.Progress(), w[0].ctx.Err())
					runtime.Gosched()
				}
				err = cmp.Or(err, g.Reap(last[index]))
			}
			return err
		}
		return add, finish
	}, func(taken, room, heap uint64) {
		const largestOperation = 128
		if taken < room/4/largestOperation || heap > 1<<20 {
			t.Errorf("%d operations fitted in %d bytes, and took %d of Go's heap", taken, room, heap)
		}
	})
}

// Requests never wait, and are Go's own values.
func TestRequestsAreRefusedBeforeGoRunsOutOfMemory(t *testing.T) {
	backlog(t, func(w world, win *gin.Window) (add, finish func() error) {
		me := w[0]
		add = func() error {
			request := me.c.NewRequest(nil)
			defer request.Release()
			return request.Accumulate(1, win.Word(0), 1)
		}
		return add, func() error { return me.c.Flush(me.ctx, 1) }
	}, func(taken, _, _ uint64) {
		if taken < 1000 {
			t.Errorf("only %d requests were taken", taken)
		}
	})
}
