package recovery

import (
	"flag"
	"fmt"
	"math/rand/v2"
	"testing"
	"time"

	"keel/tests/simnic"
)

var (
	schedules = flag.Uint64("schedules", 1000, "how many random schedules to run")
	firstSeed = flag.Uint64("seed", 1, "the seed of the first random schedule")
)

// mishap does something to a link or a NIC. The last NIC of a host never dies.
func mishap(st *stream, rng *rand.Rand) {
	coin := func() bool { return rng.IntN(2) == 0 }
	host := "ab"[rng.IntN(2)]
	nic := fmt.Sprintf("%c%d", host, max(rng.IntN(st.nics+1)-1, 0))
	switch rng.IntN(10) {
	case 0:
		st.nic.PortDown(nic, 0)
	case 1:
		st.nic.Blackhole(nic, 0, true)
	case 2:
		st.nic.KillDevice(fmt.Sprintf("%c%d", host, rng.IntN(st.nics-1)))
	case 3:
		st.nic.Heal()
	case 4:
		st.nic.FailWR(1+rng.IntN(8), retryExceeded)
	default:
		st.nic.Cut(simnic.Cut{Nth: 1 + rng.IntN(12), AckOnly: coin(), AtTarget: coin(), PortDown: coin()})
	}
}

// A seed fixes the hardware, the traffic and the faults, but not the timing of threads.
func TestRandomSchedules(t *testing.T) {
	count, moves := *schedules, uint64(0)
	if testing.Short() {
		count /= 10
	}
	for seed := *firstSeed; seed < *firstSeed+count && !t.Failed(); seed++ {
		t.Run(fmt.Sprint(seed), func(t *testing.T) { moves += runSchedule(t, seed) })
	}
	t.Logf("%d schedules made %d moves", count, moves)
	if count >= 100 && moves < count/2 {
		t.Error("too few faults met a connection")
	}
}

func runSchedule(t *testing.T, seed uint64) (moves uint64) {
	rng := rand.New(rand.NewPCG(seed, 2))
	v := variants[rng.IntN(len(variants))]
	v.nics, v.seed = max(2+rng.IntN(2), v.members[0]), seed*uint64(rng.IntN(2))
	v.env = with(v.env, "NCCL_KEEL_FAILBACK_DELAY", "0.01")
	sh := shape{seed: seed, receives: 12 + rng.IntN(24), width: v.width, depth: 1 << rng.IntN(6)}
	if rng.IntN(20) == 0 {
		sh.receives, sh.width, sh.size = 80, 8, 100 // laps the ring of credits
	}
	st := newSite(t, v.layout).connect().plan(sh)

	// Links come back when the stream has stalled, since the faults may leave no path.
	outage := time.Duration(1+rng.IntN(10)) * time.Millisecond
	left, since := 0, time.Now()
	runTo := func(reached func() bool) {
		st.until("the stream to go on", func() bool {
			if now := time.Now(); st.left() != left {
				left, since = st.left(), now
			} else if now.Sub(since) > outage {
				st.nic.Heal()
				since = now
			}
			return reached()
		})
	}
	point := 0
	for range 1 + rng.IntN(5) {
		point = min(point+rng.IntN(sh.receives/3), sh.receives-1)
		runTo(func() bool { return st.delivered >= point })
		mishap(st, rng)
		if rng.IntN(4) == 0 {
			extra := st.allocate(4096)
			st.ok(st.register(&st.rx.Conn, extra))
			st.ok(st.rx.Deregister(extra.region))
		}
	}
	// Some schedules end in whatever state the last fault has caused.
	if rng.IntN(5) == 0 {
		during(time.Duration(rng.IntN(2500))*time.Microsecond, st.step)
		st.abandon(rng.IntN(2) == 0, rng.IntN(2) == 0)
	} else {
		runTo(func() bool { return st.left() == 0 })
		st.finish()
	}
	return st.b.report().Recoveries
}
