package recovery

import (
	"slices"
	"testing"
	"time"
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
			slices.Sort(times)
			b.ReportMetric(0, "ns/op")
			b.ReportMetric(times[len(times)/2].Seconds()*1e3, "median-ms")
			b.ReportMetric(times[len(times)-1].Seconds()*1e3, "worst-ms")
		})
	}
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
