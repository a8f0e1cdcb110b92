package recovery

import (
	"testing"
	"time"

	"keel/tests/simnic"
)

// Only lower bounds on time are checked, which load cannot break.
const failbackDelay = 40 * time.Millisecond

var failingBack = layout{rails: true, env: env{"NCCL_KEEL_FAILBACK_DELAY": "0.04"}}

// flap takes the first rail away and back under traffic, and returns when traffic left
// it and when the link came back.
func (st *stream) flap(fault func()) (failed, healed time.Time) {
	st.Helper()
	st.plan(shape{receives: 10, width: 2})
	failed = time.Now()
	fault()
	st.until("the move", func() bool { return st.runsOn("a1", "b1") })
	healed = time.Now()
	st.nic.Heal()
	st.until("the return", func() bool { return st.runsOn("a0", "b0") })
	st.finish()
	return failed, healed
}

func TestFlappingPortIsBackedOff(t *testing.T) {
	for _, port := range []string{"a0", "b0"} {
		t.Run(port, func(t *testing.T) {
			st := newSite(t, failingBack).connect()
			for flaps := range 4 {
				_, healed := st.flap(func() { st.nic.PortDown(port, 0) })
				st.assert(time.Since(healed) >= failbackDelay<<flaps, "after %d flaps it returned in %v", flaps, time.Since(healed))
			}
			st.moved(8)
		})
	}
}

func TestSilentlyFlappingLinkIsBackedOff(t *testing.T) {
	st := newSite(t, layout{rails: true, env: env{"NCCL_KEEL_FAILBACK_DELAY": "0.2"}}).connect()
	var waited time.Duration
	for range 3 {
		failed, _ := st.flap(func() { st.nic.Blackhole("a0", 0, true) })
		waited = time.Since(failed)
	}
	st.assert(waited >= 400*time.Millisecond, "after three faults it returned in %v", waited)
}

func TestTrafficStaysAwayFromAPortThatOnlyLooksUp(t *testing.T) {
	st := newSite(t, failingBack).connect()
	st.nic.Blackhole("a0", 0, true)
	st.prove()
	st.awaitRoute("a1", "b1")
	during(4*failbackDelay, st.prove)
	st.moved(1)
}

// The way back fences a path that is full of healthy traffic.
func TestFailbackUnderTraffic(t *testing.T) {
	for _, v := range variants {
		t.Run(v.name, func(t *testing.T) {
			v.nics, v.env = 3, with(v.env, "NCCL_KEEL_FAILBACK_DELAY", "0.01")
			st := newSite(t, v.layout).connect()
			st.nic.Cut(simnic.Cut{Nth: 1, PortDown: true})
			st.prove()
			st.awaitState("rerouted", func() {})
			st.nic.Heal()
			st.await("the return", func() bool {
				st.plan(shape{receives: 200, width: v.width, size: 300, depth: 32}).finish()
				return st.b.flow().State == "ok"
			})
			st.prove()
		})
	}
}
