package task_test

import (
	"sync"
	"sync/atomic"
	"testing"

	"keel/internal/ledger"
	"keel/internal/task"
)

func TestOnCallAnswersEveryCallAndHoldsNothingInBetween(t *testing.T) {
	l := new(ledger.Ledger)
	tasks := &task.Group{Ledger: l}
	var asked atomic.Int64
	var seen int64 // the race detector objects if two answers overlap
	o := task.OnCall{Tasks: tasks, Work: func() { seen = asked.Load() }}
	for range 200 {
		var callers sync.WaitGroup
		for range 4 {
			callers.Go(func() {
				asked.Add(1)
				o.Call()
			})
		}
		callers.Wait()
		tasks.Wait()
		if seen != asked.Load() || len(l.Held()) > 0 {
			t.Fatalf("%d of %d calls were answered, and it holds %v", seen, asked.Load(), l.Held())
		}
	}
	o.Stop()
	asked.Add(1)
	o.Call()
	tasks.Wait()
	if seen == asked.Load() {
		t.Error("a call was answered after Stop")
	}
}
