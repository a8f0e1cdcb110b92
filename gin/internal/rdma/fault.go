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
func (tr *Transport) onFault(f datapath.Fault) {
	position := datapath.LaneOf(f.Completion.ID)
	ln := &tr.lanes[position]
	switch f.Kind {
	case datapath.BadCompletion:
		if ln.stopping == nil {
			ln.stopping = tr.failure(position, f.Completion)
			tr.repairLater(tr.spec.Data.Anchor().Announce)
		}
		// A queue pair that has failed a request is in the error state, and touches no memory any more.
		tr.spec.Data.FailLane(position, ln.stopping, ln.harmless)
	case datapath.BadPost:
		err := f.Refusal(ln.String())
		tr.repairLater(func() { tr.Halt(position, &engine.RankError{Rank: ln.peer, Err: err}, false) })
	case datapath.BadPoll:
		member := tr.polled[f.CQ]
		if m := tr.members[member]; !m.unpollable {
			m.unpollable = true
			tr.repairLater(func() { tr.lose(member, "its CQ cannot be polled") })
		}
	}
}

// repairLater needs the owner word.
func (tr *Transport) repairLater(repair func()) {
	tr.repairs = append(tr.repairs, repair)
	tr.wake.Raise()
}

// failure describes a completion that has failed. It needs the owner word.
func (tr *Transport) failure(position int, wc verbs.Completion) error {
	what, gpu := "an operation", false
	// Completions come for whole chains, so the operation at fault may be a later one.
	if op := tr.spec.Data.Lanes[position].Oldest(); op != nil {
		what = fmt.Sprintf("a %s of %d bytes, or an operation behind it,", kindNames[op.Kind()], op.Size())
		gpu = op.OnGPU()
	}
	ln := &tr.lanes[position]
	return &engine.RankError{Rank: ln.peer, Err: ln.qp.NIC.Failure(wc, what, ln.String(), gpu)}
}

// Halt implements [engine.Transport].
func (tr *Transport) Halt(position int, err error, harmless bool) {
	ln := &tr.lanes[position]
	if ln.qp == nil || tr.spec.Data.Lanes[position].Failed() {
		return
	}
	tr.spec.Locked(func() {
		tr.spec.Data.Lanes[position].Pause()
		if ln.stopping == nil {
			ln.stopping = err
			ln.harmless = harmless
		}
	})
	stuck := ln.qp.Halt()
	if stuck != nil {
		tr.spec.Instance.Log.Infof("stopping %s: %v", ln, stuck)
	}
	tr.spec.Locked(func() {
		tr.spec.Data.FailLane(position, ln.stopping, ln.harmless)
		if stuck != nil {
			tr.spec.Data.WriteOff(position, tr.depth)
		}
	})
	tr.spec.Data.Anchor().Announce()
}

// lose fails every lane of a member.
func (tr *Transport) lose(member int, why string) {
	err := fmt.Errorf("%s has failed: %s; see dmesg", tr.members[member].nic.Name, why)
	for position := range tr.lanes {
		if tr.lanes[position].member() == member {
			tr.Halt(position, err, false)
		}
	}
}

// Shun implements [engine.Transport]. A halted queue pair takes nothing in.
func (tr *Transport) Shun(int) {}

// handleEvent fails the lanes that an event of a member's NIC leaves without completions.
func (tr *Transport) handleEvent(member int, e verbs.Event) {
	switch {
	case e.Kind == verbs.DeviceFailed:
		tr.lose(member, e.Text)
	case e.Kind == verbs.CQFailed && e.CQ == tr.members[member].cq.Raw():
		// What completed before the overrun is still in the queue.
		tr.spec.Locked(tr.spec.Data.Poll)
		tr.lose(member, e.Text)
	case e.Kind == verbs.QPFailed && e.Fatal:
		for position := range tr.lanes {
			ln := &tr.lanes[position]
			if ln.qp == nil || ln.qp.Number != e.QP || ln.member() != member {
				continue
			}
			// A completion may know better what went wrong.
			tr.spec.Locked(tr.spec.Data.Poll)
			tr.Halt(position, fmt.Errorf("%s reports: %s; see dmesg", ln, e.Text), false)
			// After this event, the queue pair need not flush its requests.
			tr.spec.Locked(func() { tr.spec.Data.WriteOff(position, tr.depth) })
		}
	}
}

// watch acts on the devices' events and the data path's faults until the context is closed.
func (tr *Transport) watch() {
	ctx, cancel := context.WithCancel(context.Background())
	tasks := &task.Group{Ledger: tr.spec.Instance.Ledger, Panicked: tr.spec.Data.Anchor().Fail}
	tr.undo.Do(func() {
		cancel()
		tasks.Wait()
	})
	tasks.Go(func() {
		for {
			select {
			case <-tr.wake:
			case <-ctx.Done():
				return
			}
			var repairs []func()
			tr.spec.Locked(func() { repairs, tr.repairs = tr.repairs, nil })
			for _, repair := range repairs {
				repair()
			}
			for _, e := range tr.events.Take() {
				for i, m := range tr.members {
					if m != nil && e.NIC == m.nic {
						tr.handleEvent(i, e.Event)
					}
				}
			}
		}
	})
}
