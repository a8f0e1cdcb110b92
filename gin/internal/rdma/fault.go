package rdma

import (
	"context"
	"fmt"

	"keel/gin/internal/engine"
	"keel/internal/gate"
	"keel/internal/task"
	"keel/verbs"
)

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

// Forget implements [engine.Context].
func (c *Context) Forget(w *gate.Window) {
	for i := range c.members {
		if m := &c.members[i]; m.readBack.Window == w {
			// A flush that is under way is reading the window.
			if l := &c.Gate.Lanes[c.Indices*c.Ranks+i]; l.Oldest != l.Waiting {
				c.Halt(l, engine.ErrDeregistered, true)
			}
			m.readBack = gate.Place{}
			c.Gate.Unflushed &^= 1 << i
		}
	}
}

// watch fails the lanes of a device that dies, which may complete nothing more.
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
					if e.Kind == verbs.DeviceFailed && e.NIC == c.members[i].nic {
						c.Locked(func() { c.lose(i, e.Text) })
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
