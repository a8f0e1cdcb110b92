package rdma

import (
	"context"
	"fmt"

	"keel/gin/internal/engine"
	"keel/internal/datapath"
	"keel/internal/task"
	"keel/verbs"
)

var kindNames = map[datapath.Kind]string{datapath.Put: "put", datapath.Get: "get", datapath.ReadBack: "flush"}

// onFault takes what the data path cannot deal with. It has the owner word, and so leaves
// whatever may block to the watching goroutine.
func (c *Context) onFault(f datapath.Fault) {
	position := datapath.LaneOf(f.Completion.ID)
	ln := &c.lanes[position]
	switch f.Kind {
	case datapath.BadCompletion:
		if ln.stopping == nil {
			ln.stopping = c.failure(position, f.Completion)
			c.repairLater(c.Data.Anchor().Announce)
		}
		// A queue pair that has failed a request is in the error state, and touches no memory any more.
		c.Data.FailLane(position, ln.stopping, ln.harmless)
	case datapath.BadPost:
		err := f.Refusal(ln.String())
		c.repairLater(func() { c.Halt(position, &engine.RankError{Rank: ln.peer, Err: err}, false) })
	case datapath.BadPoll:
		member := c.polled[f.CQ]
		if m := c.members[member]; !m.unpollable {
			m.unpollable = true
			c.repairLater(func() { c.lose(member, "its CQ cannot be polled") })
		}
	}
}

// repairLater needs the owner word.
func (c *Context) repairLater(repair func()) {
	c.repairs = append(c.repairs, repair)
	c.wake.Raise()
}

// failure describes a completion that has failed. It needs the owner word.
func (c *Context) failure(position int, wc verbs.Completion) error {
	what, gpu := "an operation", false
	// Completions come for whole chains, so the operation at fault may be a later one.
	if op := c.Data.Lanes[position].Oldest(); op != nil {
		what = fmt.Sprintf("a %s of %d bytes, or an operation behind it,", kindNames[op.Kind()], op.Size())
		gpu = op.OnGPU()
	}
	ln := &c.lanes[position]
	return &engine.RankError{Rank: ln.peer, Err: ln.qp.NIC.Failure(wc, what, ln.String(), gpu)}
}

// Halt implements [engine.Context].
func (c *Context) Halt(position int, err error, harmless bool) {
	ln := &c.lanes[position]
	if ln.qp == nil || c.Data.Lanes[position].Failed() {
		return
	}
	c.Locked(func() {
		c.Data.Lanes[position].Pause()
		if ln.stopping == nil {
			ln.stopping = err
			ln.harmless = harmless
		}
	})
	stuck := ln.qp.Halt()
	if stuck != nil {
		c.Log.Infof("stopping %s: %v", ln, stuck)
	}
	c.Locked(func() {
		c.Data.FailLane(position, ln.stopping, ln.harmless)
		if stuck != nil {
			c.Data.WriteOff(position, c.depth)
		}
	})
	c.Data.Anchor().Announce()
}

// lose fails every lane of a member.
func (c *Context) lose(member int, why string) {
	err := fmt.Errorf("%s has failed: %s; see dmesg", c.members[member].nic.Name, why)
	for position := range c.lanes {
		if c.lanes[position].member() == member {
			c.Halt(position, err, false)
		}
	}
}

// Shun implements [engine.Context]. A halted queue pair takes nothing in.
func (c *Context) Shun(int) {}

// handleEvent fails the lanes that an event of a member's NIC leaves without completions.
func (c *Context) handleEvent(member int, e verbs.Event) {
	switch {
	case e.Kind == verbs.DeviceFailed:
		c.lose(member, e.Text)
	case e.Kind == verbs.CQFailed && e.CQ == c.members[member].cq.Raw():
		// What completed before the overrun is still in the queue.
		c.Locked(c.Data.Poll)
		c.lose(member, e.Text)
	case e.Kind == verbs.QPFailed && e.Fatal:
		for position := range c.lanes {
			ln := &c.lanes[position]
			if ln.qp == nil || ln.qp.Number != e.QP || ln.member() != member {
				continue
			}
			// A completion may know better what went wrong.
			c.Locked(c.Data.Poll)
			c.Halt(position, fmt.Errorf("%s reports: %s; see dmesg", ln, e.Text), false)
			// After this event, the queue pair need not flush its requests.
			c.Locked(func() { c.Data.WriteOff(position, c.depth) })
		}
	}
}

// watch acts on the devices' events and the data path's faults until the context is closed.
func (c *Context) watch() {
	ctx, cancel := context.WithCancel(context.Background())
	tasks := &task.Group{Ledger: c.Ledger, Panicked: c.Data.Anchor().Fail}
	c.undo.Do(func() {
		cancel()
		tasks.Wait()
	})
	tasks.Go(func() {
		for {
			select {
			case <-c.wake:
			case <-ctx.Done():
				return
			}
			var repairs []func()
			c.Locked(func() { repairs, c.repairs = c.repairs, nil })
			for _, repair := range repairs {
				repair()
			}
			for _, e := range c.events.Take() {
				for i, m := range c.members {
					if m != nil && e.NIC == m.nic {
						c.handleEvent(i, e.Event)
					}
				}
			}
		}
	})
}
