package conformance

import (
	"testing"

	"keel/tests/harness"
	"keel/tests/simnic"
)

type entering interface{ Entries() (uint64, error) }

// entersGo checks that on verbs no call has entered Go, not even the first. On TCP they do, which shows that the count works.
func (s suite) entersGo(ends ...entering) {
	s.T.Helper()
	for _, end := range ends {
		entries := must(end.Entries())(s)
		s.assert((entries == 0) == s.Rig.Verbs, "the data path has entered Go %d times", entries)
	}
}

// grouped fills receives of 2 to 8 buffers, the last buffer first.
func (s suite) grouped(link *harness.Link, size int) {
	s.T.Helper()
	const widest = 8
	source, target := link.Send.Memory(size, harness.Host), link.Recv.Memory(widest*size, harness.Host)
	for width := 2; width <= widest; width++ {
		buffers := make([]harness.Span, width)
		for i := range buffers {
			buffers[i] = target.Slot(i, size)
			buffers[i].Tag = i
		}
		s.Must(source.Fill(harness.Seed(width)))
		requests := []*harness.Request{must(link.Recv.Expect(buffers...))(s)}
		for from := source.Span; len(requests) <= width; {
			from.Tag = width - len(requests)
			requests = append(requests, must(link.Send.Post(from, requests[0]))(s))
		}
		s.Wait(requests...)
		s.Must(buffers[0].Check(harness.Seed(width)))
	}
}

func TestMessagesWithoutAFaultStayInC(t *testing.T) {
	on{}.net(t, func(s suite) {
		link := s.Link(s.table)
		s.allSizes(link, harness.Host)
		s.stream(link, s.scaled(300), 4096)
		s.entersGo(link.Send, link.Recv)
	})
	// These are two fused NICs with two queue pairs each, which route adaptively and take little at a time.
	t.Run("EveryFeature", func(t *testing.T) {
		port := simnic.Port{InfiniBand: true, MaxMessage: 1 << 16}
		rig := hardware(func(c *simnic.Config) {
			ports(port, port)(c)
			gpuDirect(harness.CUDA)(c)
		}, "NCCL_IB_QPS_PER_CONNECTION=2")
		on{newest: true, simulated: true, rig: rig}.net(t, func(s suite) {
			p := s.open(0)
			fused := must(p.Fuse(0, 1))(s)
			link := s.Connect(p, fused, p, fused)
			s.allSizes(link, harness.CUDA)
			s.grouped(link, 70000)
			s.stream(link, 300, 4096)
			s.entersGo(link.Send, link.Recv)
		})
	})
}

func TestOperationsWithoutAFaultStayInC(t *testing.T) {
	operate := func(s suite, tm *team) {
		x := tm.contexts[0]
		s.putAllSizes(tm)
		var batch []*harness.Request
		for i := range 16 {
			op := tm.signal(0, 500, tm.put(0, 1, 8*i, 8*(i%2)))
			op.Aggregate = true
			batch = append(batch, must(x.Put(op))(s))
		}
		s.Must(s.drive(x, batch...))
		s.getAllSizes(tm)
		s.Wait(must(x.Flush(0, 1, tm.signals[0].Span))(s))
		s.assert(!must(s.failed(x))(s), "queryLastError is set")
		s.entersGo(x)
	}
	on{since: 13}.oneSided(t, func(s suite) { operate(s, s.team(2, 1, s.room())) })
	t.Run("GPU", func(t *testing.T) {
		on{newest: true, simulated: true, rig: hardware(gpuDirect(harness.DMABuf))}.oneSided(t, func(s suite) {
			cfg := harness.Contexts(1)
			operate(s, s.equip(s.Group(s.table, 2, cfg), cfg, s.room(), harness.DMABuf))
		})
	})
}
