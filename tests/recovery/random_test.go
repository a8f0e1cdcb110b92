package recovery

import (
	"flag"
	"fmt"
	"math/rand/v2"
	"testing"
	"time"

	"keel/tests/seed"
	"keel/tests/simnic"
)

var (
	schedules = flag.Uint64("schedules", 1000, "how many random schedules to run")
	firstSeed = flag.Uint64("seed", 0, "the seed of the first random schedule, which is the name of its test; 0 for a fresh one")
)

// mishap does something to a link or a NIC. The last NIC of a host never dies.
func (sc *schedule) mishap(rng *rand.Rand) {
	st := sc.stream
	coin := func() bool { return rng.IntN(2) == 0 }
	host := "ab"[rng.IntN(2)]
	nic := fmt.Sprintf("%c%d", host, max(rng.IntN(st.nics+1)-1, 0))
	if sc.silent && coin() {
		sc.impair(nic, rng)
		return
	}
	switch rng.IntN(10) {
	case 0:
		st.nic.PortDown(nic, 0)
	case 1:
		st.nic.Blackhole(nic, 0, true)
	case 2:
		st.nic.KillDevice(fmt.Sprintf("%c%d", host, rng.IntN(st.nics-1)))
	case 3:
		sc.heal()
	case 4:
		st.nic.FailWR(1+rng.IntN(8), retryExceeded)
	default:
		st.nic.Cut(simnic.Cut{Nth: 1 + rng.IntN(12), AckOnly: coin(), AtTarget: coin(), PortDown: coin()})
	}
}

// impair does something to a link that raises no event.
func (sc *schedule) impair(nic string, rng *rand.Rand) {
	impairments := []simnic.Impairment{{Mute: true}, {Deaf: true}, {MaxPacket: 1024}, {Loss: 0.05}, {Rate: 8 << 20}, {Rate: 64 << 20}}
	if qps := sc.connected(nic, false); len(qps) > 0 && rng.IntN(4) == 0 {
		sc.nic.BlackholeQPIfAlive(qps[rng.IntN(len(qps))].Number)
		return
	}
	sc.impaired[nic] = impairments[rng.IntN(len(impairments))]
	sc.nic.Impair(nic, 1, sc.impaired[nic])
}

func (sc *schedule) heal() {
	for nic := range sc.impaired {
		sc.nic.Impair(nic, 1, simnic.Impairment{})
	}
	clear(sc.impaired)
	sc.nic.Heal()
}

func (sc *schedule) carries(nic string) bool {
	i := sc.impaired[nic]
	return sc.nic.Carries(nic) && !i.Mute && !i.Deaf && i.MaxPacket == 0
}

// hasPath reports whether some NIC of each host works, and the two reach each other.
func (sc *schedule) hasPath() bool {
	for a := range sc.nics {
		for b := range sc.nics {
			if (a == b || !sc.rails) && sc.carries(fmt.Sprint("a", a)) && sc.carries(fmt.Sprint("b", b)) {
				return true
			}
		}
	}
	return false
}

// A seed fixes the hardware, the traffic and the faults, but not the timing of threads.
func TestRandomSchedules(t *testing.T) {
	count, first := *schedules, *firstSeed
	if testing.Short() {
		count /= 5
	}
	if first == 0 {
		first = seed.Value()
	}
	var moves, escapes uint64
	for n := first; n < first+count && !t.Failed(); n++ {
		t.Run(fmt.Sprint(n), func(t *testing.T) {
			st := runSchedule(t, n)
			moves += st.b.report().Recoveries
			if st.escaped {
				escapes++
			}
		})
	}
	t.Logf("%d schedules made %d moves; in %d, traffic went on while a NIC that it had used was dead", count, moves, escapes)
	if count >= 100 && !t.Failed() && (moves < count/2 || escapes < count/4) {
		t.Error("too few moves have finished")
	}
}

// schedule is a stream under random faults.
type schedule struct {
	*stream
	// outage is how long the stream stalls before links come back. Unless they are flapping,
	// they do so only when no path is left, so the stream ends only if its moves do.
	outage   time.Duration
	flapping bool
	// silent says that the NICs never run out of retries, and that some faults are impairments.
	silent   bool
	impaired map[string]simnic.Impairment
	// escaped says that a message was sent and delivered while a NIC of the first path was dead.
	escaped bool
}

// awaitsLostFlush reports whether a stream that has stood for so long may be waiting for a flush through a dead
// port. That belongs on the NIC that wrote the data, and so ends only with its retries, which here never run out.
func (sc *schedule) awaitsLostFlush(stood time.Duration) bool {
	return sc.silent && len(sc.flushes) > 0 && stood > 500*time.Millisecond
}

// runTo runs the stream until it has reached a point.
func (sc *schedule) runTo(reached func() bool) {
	sc.Helper()
	left, since := sc.left(), time.Now()
	homeless, unsent := false, 0
	sc.until("the stream to go on", func() bool {
		switch {
		case sc.carries("a0") && sc.carries("b0"):
			homeless = false
		case !homeless:
			homeless, unsent = true, len(sc.unsent)
		case len(sc.unsent)+len(sc.sends) < unsent:
			sc.escaped = true
		}
		if now := time.Now(); sc.left() != left {
			left, since = sc.left(), now
		} else if now.Sub(since) > sc.outage && (sc.flapping || !sc.hasPath() || sc.awaitsLostFlush(now.Sub(since))) {
			sc.heal()
			since = now
		}
		return reached()
	})
}

func runSchedule(t *testing.T, seed uint64) *schedule {
	rng := rand.New(rand.NewPCG(seed, 2))
	v := variants[rng.IntN(len(variants))]
	v.nics, v.seed = max(2+rng.IntN(2), v.members[0]), seed*uint64(rng.IntN(2))
	v.env = with(v.env, "NCCL_KEEL_FAILBACK_DELAY", "0.01")
	sh := shape{seed: seed, receives: 12 + rng.IntN(24), width: v.width, depth: 1 << rng.IntN(6)}
	if rng.IntN(20) == 0 {
		sh.receives, sh.width, sh.size = 80, 8, 100 // laps the ring of credits
	}
	silent := rng.IntN(4) == 0
	if silent {
		v.env = with(v.env, "NCCL_KEEL_STALL_TIMEOUT", "0.004")
	}
	st := newSite(t, v.layout).connect().plan(sh)
	sc := &schedule{stream: st, outage: time.Duration(1+rng.IntN(10)) * time.Millisecond, flapping: rng.IntN(4) == 0}
	if silent {
		sc.silent = true
		sc.impaired = map[string]simnic.Impairment{}
		st.nic.SetRetryDelay(time.Hour)
	}

	point := 0
	for range 1 + rng.IntN(5) {
		point = min(point+rng.IntN(sh.receives/3), sh.receives-1)
		sc.runTo(func() bool { return st.delivered >= point })
		sc.mishap(rng)
		if rng.IntN(4) == 0 {
			extra := st.allocate(4096)
			st.ok(st.register(&st.rx.Conn, extra))
			st.ok(st.rx.Deregister(extra.region))
		}
	}
	// Some schedules end in whatever state the last fault has caused.
	if rng.IntN(5) == 0 {
		during(time.Duration(rng.IntN(2500))*time.Microsecond, st.step)
		if silent {
			sc.heal()
		}
		st.abandon(rng.IntN(2) == 0, rng.IntN(2) == 0)
	} else {
		sc.runTo(func() bool { return st.left() == 0 })
		st.finish()
	}
	return sc
}
