package recovery

import (
	"fmt"
	"math/rand/v2"
	"slices"
	"testing"
	"time"

	"keel/tests/simnic"
)

// BenchmarkRecovery times a fault, from the moment it can be known to the next delivered message.
func BenchmarkRecovery(b *testing.B) {
	for _, c := range []struct {
		name  string
		fault func(*site)
	}{
		{"SamePort", func(s *site) { s.nic.FailWR(1, retryExceeded) }},
		{"PortDown", func(s *site) { s.nic.PortDown("a0", 0) }},
		{"DeadNIC", func(s *site) { s.nic.KillDevice("a0") }},
		// The port looks up, so its own trial is waited for before a spare is taken.
		{"SilentLink", func(s *site) {
			s.nic.Blackhole("a0", 0, true)
			s.nic.FailWR(1, retryExceeded)
		}},
	} {
		b.Run(c.name, func(b *testing.B) {
			var times []time.Duration
			for range b.N {
				round := &scope{TB: b}
				st := newSite(round, layout{rails: true}).connect().plan(shape{receives: 8, size: 4096})
				// As on hardware, retries outlast everything else.
				st.nic.SetRetryDelay(time.Hour)
				start := time.Now()
				c.fault(st.site)
				st.until("a message", func() bool { return st.delivered > 0 })
				times = append(times, time.Since(start))
				st.finish()
				round.end()
			}
			reportTimes(b, times)
		})
	}
}

// BenchmarkSilence times the pause that a fault without an event causes, under the default settings.
func BenchmarkSilence(b *testing.B) {
	for _, fault := range silentFaults {
		b.Run(fault.name, func(b *testing.B) {
			var times []time.Duration
			for range b.N {
				round := &scope{TB: b}
				st := patientSite(round, layout{rails: true}).connect().plan(shape{receives: 8, size: 9000})
				// The fault comes at any point between two visits of the patrol.
				time.Sleep(rand.N(250 * time.Millisecond))
				start := time.Now()
				fault.inflict(st.site)
				st.finish()
				times = append(times, time.Since(start))
				round.end()
			}
			reportTimes(b, times)
		})
	}
}

// BenchmarkSlowMember gives the part of two members' summed rates that 512 KiB messages reach, when one
// has a quarter of the other's rate, and how long the shares take to follow. The settings are the defaults.
func BenchmarkSlowMember(b *testing.B) {
	const rate, size, measured = 200 << 20, 512 << 10, 3 * time.Second
	for _, window := range []int{1, 8} {
		b.Run(fmt.Sprint("InFlight=", window), func(b *testing.B) {
			f := patientSite(b, fusedPair).connect().flood(size, window)
			timeUntil := func(what string, reached func() bool) float64 {
				start := time.Now()
				f.runUntil(what, reached)
				return time.Since(start).Seconds()
			}
			f.nic.Impair("a0", 1, simnic.Impairment{Rate: rate})
			f.nic.Impair("a1", 1, simnic.Impairment{Rate: rate / 4})
			b.ReportMetric(timeUntil("a smaller share", func() bool { return f.shareOf("a1", "a0") < 0.3 }), "s-to-adapt")
			first, end := f.received, time.Now().Add(measured)
			seconds := timeUntil("the end", func() bool { return time.Now().After(end) })
			b.ReportMetric(100*float64((f.received-first)*size)/seconds/(rate+rate/4), "%-of-sum")
			f.nic.Impair("a1", 1, simnic.Impairment{Rate: rate})
			b.ReportMetric(timeUntil("even shares", func() bool { return f.shareOf("a1", "a0") > 0.48 }), "s-to-even")
			b.ReportMetric(0, "ns/op")
		})
	}
}

func reportTimes(b *testing.B, times []time.Duration) {
	slices.Sort(times)
	b.ReportMetric(0, "ns/op")
	b.ReportMetric(times[len(times)/2].Seconds()*1e3, "median-ms")
	b.ReportMetric(times[len(times)-1].Seconds()*1e3, "worst-ms")
}

// scope lets each round of a benchmark have hardware of its own.
type scope struct {
	testing.TB
	cleanups []func()
}

func (s *scope) Cleanup(f func()) { s.cleanups = append(s.cleanups, f) }

func (s *scope) end() {
	for _, f := range slices.Backward(s.cleanups) {
		f()
	}
}
