package recovery

import (
	"fmt"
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

// As with the default settings, a fault takes several times the delay to notice.
func TestSilentlyFlappingLinkIsBackedOff(t *testing.T) {
	const delay, retries, flaps = 10 * time.Millisecond, 60 * time.Millisecond, 6
	st := newSite(t, layout{rails: true, env: env{"NCCL_KEEL_FAILBACK_DELAY": fmt.Sprint(delay.Seconds())}}).connect()
	st.nic.SetRetryDelay(retries)
	var waited time.Duration
	for range flaps {
		failed, _ := st.flap(func() { st.nic.Blackhole("a0", 0, true) })
		waited = time.Since(failed)
	}
	st.assert(waited >= delay<<(flaps-1), "after %d faults it returned in %v", flaps, waited)
}

// A bad cable may pass every trial. One fault is forgiven, and the next is not.
func TestLinkThatFailsAgainIsLeft(t *testing.T) {
	fused := layout{rails: true, members: [2]int{2, 2}}
	// A message's work requests are its credit, and then a write on each member.
	for name, c := range map[string]struct {
		layout
		nth  int
		a, b string
	}{
		"Credit":          {layout{rails: true}, 1, "a1", "b1"},
		"Data":            {layout{rails: true}, 2, "a1", "b1"},
		"WithBothItsEnds": {layout{}, 2, "a1", "b1"},
		"FirstMember":     {fused, 1, "a1", "b1"},
		"SecondMember":    {fused, 3, "a0", "b0"},
		"UnlessOnlyOne":   {layout{nics: 1}, 2, "a0", "b0"},
	} {
		t.Run(name, func(t *testing.T) {
			st := newSite(t, c.layout).connect()
			home := st.a.flow()
			for faults, route := range [][2]string{{home.NIC, home.PeerNIC}, {c.a, c.b}} {
				st.nic.FailWR(c.nth, retryExceeded)
				st.plan(shape{receives: 1, size: 4096}).finish()
				st.await("the move", func() bool { return st.a.flow().Recoveries > uint64(faults) })
				st.awaitRoute(route[0], route[1])
			}
		})
	}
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
