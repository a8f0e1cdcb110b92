package recovery

import (
	"fmt"
	"testing"

	"keel/tests/simnic"
)

type variant struct {
	name string
	layout
	width int
}

var variants = []variant{
	{"Plain", layout{}, 1},
	{"Rails", layout{rails: true, seed: 1}, 1},
	{"Grouped", layout{seed: 2}, 4},
	{"Fused", layout{members: [2]int{2, 2}, rails: true, seed: 3}, 2},
	{"FusedUnequally", layout{members: [2]int{3, 2}}, 2},
	{"InTurn", layout{seed: 4, env: env{"NCCL_IB_QPS_PER_CONNECTION": "3"}}, 1},
	{"Striped", layout{seed: 5, env: env{"NCCL_IB_QPS_PER_CONNECTION": "2", "NCCL_IB_SPLIT_DATA_ON_QPS": "1", "NCCL_IB_ADAPTIVE_ROUTING": "1"}}, 1},
	{"PeerMemory", layout{memory: peerMemory, near: 3, seed: 6}, 2},
	{"DMABuf", layout{memory: dmaBuf, near: 3}, 1},
	{"FusedDMABuf", layout{memory: dmaBuf, members: [2]int{2, 2}, near: 3, seed: 7}, 1},
}

// sweep arms faults at the nth work request of a stream, for every n at which the first fires.
func sweep(t *testing.T, v variant, receives int, arm func(s *site, nth int)) {
	v.nics = 3
	for nth, fired := 1, true; fired; nth++ {
		fired = false // -run may leave the point out
		passed := t.Run(fmt.Sprint(nth), func(t *testing.T) {
			st := newSite(t, v.layout).connect().plan(shape{seed: 1, receives: receives, width: v.width, depth: 4})
			arm(st.site, nth)
			st.finish()
			_, fired = st.nic.Fired()
			st.assert(fired || nth > 1, "the fault never fired")
			st.assert(v.memory == hostMemory || st.flushed > 0, "nothing was flushed")
		})
		if !passed {
			return
		}
	}
}

func TestCutAtEveryStep(t *testing.T) {
	for name, cuts := range map[string][]simnic.Cut{
		"DataLost":            {{Device: "a0"}},
		"DataLostAtTarget":    {{Device: "a0", AtTarget: true, PortDown: true}},
		"AcknowledgementLost": {{Device: "a0", AckOnly: true, PortDown: true}},
		"CreditLost":          {{Device: "b0", PortDown: true}},
		"CreditUnanswered":    {{Device: "b0", AckOnly: true, AtTarget: true}},
		"BothEnds":            {{Device: "a0", AckOnly: true}, {Device: "a0", AtTarget: true}},
	} {
		for _, v := range variants {
			t.Run(name+"/"+v.name, func(t *testing.T) {
				sweep(t, v, 6, func(s *site, nth int) {
					for _, c := range cuts {
						c.Nth = nth
						s.nic.Cut(c)
					}
				})
			})
		}
	}
}

// The second cut meets the drain, the trial transfers, and then each request that is sent again.
func TestSecondCutDuringRecovery(t *testing.T) {
	for _, v := range variants {
		t.Run(v.name, func(t *testing.T) {
			v.nics = 3
			for nth, faults := 1, 2; faults == 2; nth++ {
				faults = 0 // -run may leave the point out
				passed := t.Run(fmt.Sprint(nth), func(t *testing.T) {
					st := newSite(t, v.layout).connect().plan(shape{seed: 1, receives: 4, width: v.width})
					st.nic.Cut(simnic.Cut{Nth: 3, AckOnly: true})
					st.nic.Cut(simnic.Cut{Nth: 3 + nth, AckOnly: nth%2 == 0, AtTarget: nth%3 == 0, PortDown: nth%5 < 2})
					st.finish()
					faults = st.nic.Counters().Faults
					st.assert(faults == 2 || nth > 2, "the second cut never fired")
				})
				if !passed {
					return
				}
			}
		})
	}
}
