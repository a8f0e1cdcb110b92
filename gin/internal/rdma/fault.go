package rdma

import (
	"context"
	"fmt"
	"time"

	"keel/gin/internal/engine"
	"keel/internal/clock"
	"keel/internal/gate"
	"keel/internal/task"
	"keel/verbs"
)

// flushPatience is far more than a read through the NIC's loopback takes.
const flushPatience = 500 * time.Millisecond

var kindNames = map[gate.Kind]string{gate.Put: "put", gate.Get: "get", gate.ReadBack: "flush"}

// exception handles the gate's events that say something went wrong.
func (c *Context) exception(e gate.Event) {
	g := c.Gate
	switch e {
	case gate.BadCompletion:
		if l := g.LaneOf(g.Completion.ID); !l.Failed() {
			what, gpu := "an operation", false
			// Completions come for whole batches, so the one at fault may be a later one.
			if op := l.Oldest; op != nil {
				gpu = op.Size > 0 && op.Local.Window.GPU != 0
				what = fmt.Sprintf("a %s of %d bytes, or an operation behind it,", kindNames[op.Kind], op.Size)
			}
			c.lanes[l.Index].status = g.Completion.Status
			c.blame(l, c.Fabric.Failure(g.Completion, what, c.describe(l), gpu))
		}
	case gate.BadPost:
		first, _, err := g.FailedPost()
		l := g.LaneOf(first.ID)
		c.blame(l, fmt.Errorf("ibv_post_send on %s: %w; see dmesg", c.describe(l), err))
	case gate.BadPoll:
		c.lose(g.FailedCQ(), "its CQ cannot be polled")
	}
}

func (c *Context) blame(l *gate.Lane, err error) {
	c.Halt(l, &engine.RankError{Rank: c.lanes[l.Index].peer, Err: err}, false)
}

// lose fails every lane of a member. It needs the gate's lock.
func (c *Context) lose(member int, why string) {
	for i := range c.Gate.Lanes {
		if l := &c.Gate.Lanes[i]; int(l.NIC) == member {
			c.Halt(l, fmt.Errorf("%s has failed: %s; see dmesg", c.members[member].address, why), false)
		}
	}
}

// Halt implements [engine.Context].
func (c *Context) Halt(l *gate.Lane, err error, quiet bool) {
	if l.Peer == 0 || l.Failed() {
		return
	}
	if err := c.lanes[l.Index].qp.Halt(); err != nil {
		c.Log.Infof("stopping %s: %v", c.describe(l), err)
	}
	c.Gate.Budgets[l.NIC] += c.depth - l.Slots
	c.Gate.FailLane(l, err, quiet)
}

// Shun implements [engine.Context]. A halted queue pair takes nothing in.
func (c *Context) Shun(int) {}

// Forget implements [engine.Context]. A read of any GPU memory flushes all earlier
// writes, so flushes go on with the spare.
func (c *Context) Forget(w, spare *gate.Window) {
	for i := range c.members {
		m, l := &c.members[i], &c.Gate.Lanes[c.Indices*c.Ranks+i]
		if m.readBack.Window == w {
			if m.readBack = (gate.Place{Window: spare}); spare == nil {
				c.Gate.Unflushed &^= 1 << i
			}
		}
		// A flush that is under way may be reading the window. It needs no peer.
		for start := clock.Now(); w.GPU != 0 && l.Oldest != l.Waiting; c.Gate.Poll() {
			if clock.Since(start) > flushPatience {
				c.Halt(l, engine.ErrDeregistered, true)
			}
		}
	}
}

// handleEvent fails the lanes that an event of a member's NIC leaves without completions.
func (c *Context) handleEvent(member int, e verbs.Event) {
	switch {
	case e.Kind == verbs.DeviceFailed:
		c.Locked(func() { c.lose(member, e.Text) })
	case e.Kind == verbs.CQFailed && e.CQ == c.members[member].cq.Raw():
		c.Locked(func() {
			// What completed before the overrun is still in the queue.
			c.Gate.Poll()
			c.lose(member, e.Text)
		})
	case e.Kind == verbs.QPFailed && e.Fatal:
		for i := range c.lanes {
			l, qp := &c.Gate.Lanes[i], c.lanes[i].qp
			if qp == nil || qp.Number != e.QP || int(l.NIC) != member {
				continue
			}
			c.Locked(func() {
				// A completion may know better what went wrong.
				c.Gate.Poll()
				c.Halt(l, fmt.Errorf("%s reports: %s; see dmesg", c.describe(l), e.Text), false)
			})
		}
	}
}

// watch passes the devices' events to handleEvent until the context is closed.
func (c *Context) watch() {
	ctx, cancel := context.WithCancel(context.Background())
	wake := task.NewSignal()
	events := c.Fabric.Watch(wake)
	tasks := &task.Group{Ledger: c.Ledger, Panicked: c.Gate.Anchor().Fail}
	c.undo.Do(func() {
		cancel()
		tasks.Wait()
		events.Close()
	})
	tasks.Go(func() {
		for ctx.Err() == nil {
			for _, e := range events.Take() {
				for i := range c.members {
					if e.NIC == c.members[i].nic {
						c.handleEvent(i, e.Event)
					}
				}
			}
			select {
			case <-wake:
			case <-ctx.Done():
			}
		}
	})
}
