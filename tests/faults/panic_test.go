package faults

import (
	"errors"
	"fmt"
	"runtime/debug"
	"strings"
	"testing"

	"keel/ncclnet"
)

// A panic under a call from NCCL is the plugin's to catch, which tests/guest shows. Here it
// strikes at each system call of Keel's goroutines and of the data path's entries into Go. It may
// cost a descriptor, but the process lives, no rank hangs, and the failure is named.
func TestPanicSweep(t *testing.T) {
	const mark = "a test's panic"
	onSites(t, func(t *testing.T, s site) {
		s = s.with("NCCL_SOCKET_NTHREADS", "1").with("NCCL_NSOCKS_PERTHREAD", "2").with("NCCL_KEEL_STAT", "0")
		for _, p := range parts {
			t.Run(p.name, func(t *testing.T) {
				reported := false
				for n := 1; ; n++ {
					j, c := newJob(s, 2), &countdown{left: n}
					victim := j.ranks[p.rank]
					victim.ledger.Veto = func(call string) error {
						if stack := string(debug.Stack()); strings.Contains(stack, "task.(*Group).Go") || strings.Contains(stack, "datapath.keelEnter") {
							if now, _ := c.reach(call); now {
								panic(mark)
							}
						}
						return nil
					}
					if j.run(fmt.Sprint(t.Name(), ": point ", n), p.life); c.hit == "" {
						must(t, j.err())
						p.checkReach(t, s, n-1)
						if !reported {
							t.Error("no panic was reported")
						}
						return
					}
					for _, r := range j.ranks {
						if heard := fmt.Sprint(r.err, r.lines); strings.Contains(heard, "after frame") {
							t.Errorf("point %d (%s) has left a gap in a session that other connections share: %s", n, c.hit, heard)
						}
					}
					said := fmt.Sprint(victim.err, victim.warnings)
					reported = reported || strings.Contains(said, mark)
					if errors.Is(j.err(), errCorrupt) || j.err() != nil && !strings.Contains(said, mark) ||
						victim.err != nil && !errors.Is(victim.err, ncclnet.ErrInternal) && !errors.Is(victim.err, ncclnet.ErrRemote) {
						t.Errorf("point %d (%s): %v", n, c.hit, j.err())
					}
				}
			})
		}
	})
}
