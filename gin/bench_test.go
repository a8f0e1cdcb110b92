package gin_test

import (
	"cmp"
	"fmt"
	"slices"
	"testing"
	"time"

	"keel/gin"
)

// buffers returns a rank's send and receive buffers, inside a window or not.
func buffers(b *testing.B, w world, size int) (window, plain [][2][]byte) {
	for _, win := range w.windows(b, 2*size) {
		window = append(window, [2][]byte{fill(win.Bytes()[:size], 1), fill(win.Bytes()[size:], 1)})
		plain = append(plain, [2][]byte{fill(make([]byte, size), 1), fill(make([]byte, size), 1)})
	}
	return window, plain
}

// calls times whole calls: registration, exchange and release.
func calls(b *testing.B, w world, memory [][2][]byte, n int, o gin.AlltoallOptions) time.Duration {
	start := time.Now()
	w.must(b, func(i int, me *rank) (err error) {
		for range n {
			err = cmp.Or(err, exchange(me, me.c.NewAlltoall(memory[i][0], memory[i][1], len(memory[i][0])/len(w), o)))
		}
		return err
	})
	return time.Since(start) / time.Duration(n)
}

// The ratio is the median of short runs in alternation.
func BenchmarkUnregisteredAgainstWindowOnTCP(b *testing.B) {
	for _, block := range []int{1 << 20, 8 << 20} {
		b.Run(fmt.Sprintf("%dMiB", block>>20), func(b *testing.B) {
			tcp(b).with(b, 2, func(w world) {
				window, plain := buffers(b, w, block*len(w))
				var ratios []float64
				for b.Loop() {
					ratios = append(ratios, float64(calls(b, w, plain, 4, gin.AlltoallOptions{}))/float64(calls(b, w, window, 4, gin.AlltoallOptions{})))
				}
				slices.Sort(ratios)
				b.ReportMetric(ratios[len(ratios)/2], "ratio")
			})
		})
	}
}

func BenchmarkCostOfACallOnTheSimulatedNIC(b *testing.B) {
	for _, algorithm := range []gin.Algorithm{gin.ByPut, gin.ByGet} {
		for _, kind := range []string{"window", "unregistered"} {
			b.Run(fmt.Sprintf("%s/%s", algorithm, kind), func(b *testing.B) {
				r := simulated(b, 0)
				r.with(b, 8, func(w world) {
					memory, plain := buffers(b, w, large*len(w))
					if kind == "unregistered" {
						memory = plain
					}
					r.nic.Reset()
					for b.Loop() {
						calls(b, w, memory, 1, gin.AlltoallOptions{Algorithm: algorithm})
					}
					n, counted := float64(b.N*len(w)), r.nic.Counters()
					b.ReportMetric(float64(counted.Registrations)/n, "registrations/rank")
					b.ReportMetric(float64(counted.SendPosts)/n/float64(len(w)-1), "messages/peer")
					b.ReportMetric(float64(counted.SendWRs)/n/float64(len(w)-1), "WRs/peer")
				})
			})
		}
	}
}
