//go:build parity

package faults

import (
	"fmt"
	"slices"
	"strings"
	"sync"
	"testing"
)

// NCCL's proxy talks to its own rank over TCP too, which no transport can mend.
func betweenHosts(s socket) bool { return s.local.Addr() != s.remote.Addr() }

func pullFirstCable(r *run, f fault) healer {
	return fired(r.check(r.net.router.batch("ip", fmt.Sprintf("link set %s down", routerPort(f.rank, 0)))))
}

// These end any job on the built-in, so the generator has no use for them.
var (
	resetsInARow = &kind{"resets between the hosts, in a row", breaks | flaps, repeat(reset(betweenHosts), 0, 300*ms)}
	cableForGood = &kind{"the first cable pulled for good", silences | permanent, pullFirstCable}
)

// rescue is a schedule that only Keel survives, with what its log must show.
type rescue struct {
	schedule
	logged []string
}

func rescues() map[string]rescue {
	all := map[string]rescue{}
	for name, job := range map[string]schedule{
		"RealNCCL":      {realNCCL: true, settings: []string{"NCCL_NET_MERGE_LEVEL=LOC"}},
		"RealNCCLFused": {realNCCL: true, settings: []string{"NCCL_NET_FORCE_MERGE=eth0,eth1"}},
		"OneSided":      {oneSided: true, heavy: true, ranks: 3},
	} {
		job.wire, job.rails, job.stage = tcp, 2, traffic
		var device string
		if strings.HasSuffix(name, "Fused") {
			device = "(eth0+eth1)"
		}
		job.faults = []fault{{resetsInARow, 0, 100 * ms, 2 * second}}
		all[name+"/Resets"] = rescue{job, []string{"reconnected on", device}}
		job.faults = []fault{{cableForGood, 1, 300 * ms, 2 * second}}
		all[name+"/PulledCable"] = rescue{job, []string{"moved from eth0", device}}
	}
	return all
}

func TestRescuedSchedules(t *testing.T) {
	t.Parallel()
	var running sync.WaitGroup
	// NCCL's threads spin while they wait, so few of these run at once.
	slots := make(chan struct{}, 2)
	for name, r := range rescues() {
		slots <- struct{}{}
		running.Go(func() {
			defer func() { <-slots }()
			t.Run(name, func(t *testing.T) {
				res, err := execute(r.withDefaults(), keel)
				if err != nil {
					t.Fatal(err)
				}
				missing := func(text string) bool { return !strings.Contains(res.log, text) }
				if res.outcome != survived || slices.Contains(res.fired, false) || slices.ContainsFunc(r.logged, missing) {
					t.Errorf("Keel %s, and the faults fired: %v; want it to survive and log %q:\n%s", res.outcome, res.fired, r.logged, res.log)
				}
			})
		})
	}
	running.Wait()
}
