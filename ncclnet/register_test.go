package ncclnet_test

import (
	"fmt"
	"math/rand/v2"
	"os"
	"testing"
	"time"

	"keel/internal/cmem"
	"keel/internal/mem"
	"keel/ncclnet"
	"keel/tests/simnic"
	"keel/verbs"
)

// BenchmarkAmongManyRegistrations shows that no call walks over a connection's registrations.
// A look-up is the registration of memory that has one.
func BenchmarkAmongManyRegistrations(b *testing.B) {
	for _, count := range []int{1000, 30000} {
		b.Run(fmt.Sprint(count), func(b *testing.B) {
			size := os.Getpagesize()
			memory, err := cmem.Map(nil, count*size)
			check(b, err)
			b.Cleanup(func() { check(b, cmem.Unmap(nil, memory)) })
			page := func(i int) verbs.Memory { return mem.Of(memory[i*size:][:size]) }
			_, receiver := simulated(b, simnic.Default()).connect(b)
			regions := make([]*ncclnet.Region, count)
			for i := range regions {
				regions[i], err = receiver.Register(page(i))
				check(b, err)
			}
			spent := map[string]time.Duration{}
			timed := func(name string, call func()) {
				start := time.Now()
				call()
				spent[name] += time.Since(start)
				check(b, err)
			}
			for b.Loop() {
				i := rand.IntN(count)
				timed("deregistration", func() { err = receiver.Deregister(regions[i]) })
				timed("registration", func() { regions[i], err = receiver.Register(page(i)) })
				i = rand.IntN(count)
				timed("look-up", func() { _, err = receiver.Register(page(i)) })
				check(b, receiver.Deregister(regions[i]))
			}
			for name, total := range spent {
				b.ReportMetric(float64(total)/float64(b.N), "ns/"+name)
			}
		})
	}
}
