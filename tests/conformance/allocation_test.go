package conformance

import (
	"runtime"
	"strings"
	"testing"
	"time"

	"keel/tests/harness"
)

// allocations returns how many objects each function of the product has allocated, as far as
// the memory profile has seen. What a library allocates counts for its caller.
func allocations() map[string]int64 {
	// The profile lags by up to two collections.
	runtime.GC()
	runtime.GC()
	var records []runtime.MemProfileRecord
	n, ok := runtime.MemProfile(nil, true)
	for !ok {
		records = make([]runtime.MemProfileRecord, 2*n)
		n, ok = runtime.MemProfile(records, true)
	}
	counts := map[string]int64{}
	for _, record := range records[:n] {
		frames := runtime.CallersFrames(record.Stack())
		frame, more := frames.Next()
		for more && !strings.HasPrefix(frame.Function, "keel/") {
			frame, more = frames.Next()
		}
		if strings.HasPrefix(frame.Function, "keel/") && !strings.HasPrefix(frame.Function, "keel/tests/") {
			counts[frame.Function] += record.AllocObjects
		}
	}
	return counts
}

// allocatesNothing fails if some function allocates once in 32 operations, the longest period
// of the data path. Timers allocate too, so a slow run is allowed more.
func (s suite) allocatesNothing(operate func()) {
	const operations, most, tries = 512, 512 / 64, 10
	const perSecond = 12
	defer func(rate int) { runtime.MemProfileRate = rate }(runtime.MemProfileRate)
	runtime.MemProfileRate = 1
	var culprits map[string]int64
	for range tries {
		before := allocations()
		start := time.Now()
		for range operations {
			operate()
		}
		allowed := most + int64(perSecond*time.Since(start).Seconds())
		culprits = map[string]int64{}
		for function, count := range allocations() {
			if count -= before[function]; count > allowed {
				culprits[function] = count
			}
		}
		if len(culprits) == 0 {
			return
		}
	}
	s.T.Errorf("%d operations allocated objects: %v", operations, culprits)
}

// This counts objects, and names their source. tests/guest watches the real library's collections.
func TestDataPathAllocatesNothing(t *testing.T) {
	where := on{newest: true, plain: true}
	where.net(t, func(s suite) {
		link := s.Link(s.table)
		from, to := link.Send.Memory(64, harness.Host), link.Recv.Memory(64, harness.Host)
		s.allocatesNothing(func() { must(link.Transfer(from.Span, to.Span))(s) })
	})
	where.oneSided(t, func(s suite) {
		tm := s.team(2, 1, 64)
		s.allocatesNothing(func() { s.Wait(must(tm.contexts[0].Put(tm.signal(0, 0, tm.put(0, 1, 0, 64))))(s)) })
	})
}
