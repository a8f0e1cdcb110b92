package conformance

import (
	"testing"
	"time"

	"keel/tests/harness"
	"keel/tests/simnic"
)

// The NIC is stopped right after each receive is posted, often with its credits half written.
// Sends that are tried then must wait, or else go by a credit that is whole.
func TestHalfWrittenCreditsAreNotUsed(t *testing.T) {
	const rounds, widest, room = 300, 3, 256
	tearing := func(r harness.Rig) harness.Rig {
		return r.WithNIC(func(c *simnic.Config) {
			*c = c.Unordered()
			c.Seed, c.MaxDelay = 1, 400*time.Microsecond
		})
	}
	on{newest: true, simulated: true, plain: true, rig: tearing}.net(t, func(s suite) {
		link := s.Link(s.table)
		from, to := link.Send.Memory(room, harness.Host), link.Recv.Memory(rounds*widest*room, harness.Host)
		for round := range rounds {
			pattern, size := harness.Seed(1+round), 1+round%room
			s.Must(from.Fill(pattern))
			var buffers []harness.Span
			for i := range 1 + round%widest {
				buffers = append(buffers, to.Slice((round*widest+i)*room, size))
			}
			requests := []*harness.Request{must(link.Recv.Expect(buffers...))(s)}
			s.NIC().Hold("", true)
			for range buffers {
				if send := must(link.Send.Isend(from.Slice(0, size)))(s); send != nil {
					requests = append(requests, send)
				}
			}
			s.NIC().Hold("", false)
			for len(requests) <= len(buffers) {
				requests = append(requests, must(link.Send.Post(from.Slice(0, size), requests...))(s))
			}
			s.Wait(requests...)
			for _, buffer := range buffers {
				s.Must(buffer.Check(pattern))
			}
		}
	})
}

// NCCL calls memory on the host's NUMA nodes host memory even if only the GPU may touch it.
func TestSmallSendsFromADMABufAreNotInlined(t *testing.T) {
	on{newest: true, simulated: true, rig: hardware(gpuDirect(harness.DMABuf))}.net(t, func(s suite) {
		link := s.Link(s.table)
		source := s.Process(0).Alloc(8, harness.DMABuf)
		s.Must(source.Fill(1))
		from, to := must(link.Send.Register(source.As(harness.HostDMABuf)))(s), link.Recv.Memory(8, harness.Host)
		must(link.Transfer(from.Span, to.Span))(s)
		s.Must(to.Check(1))
	})
}

// The receiver offers more only once it has all that was sent, and the sender only retries.
func TestSendsThatWaitForABatchLeaveWhenCreditsRunOut(t *testing.T) {
	on{contract: true, newest: true, simulated: true}.net(t, func(s suite) {
		const count = 4
		link := s.Link(s.table)
		from, to := link.Send.Memory(8, harness.Host), link.Recv.Memory(8*count, harness.Host)
		var receives, sends []*harness.Request
		for i := range count {
			receives = append(receives, must(link.Recv.Expect(to.Slot(i, 8)))(s))
		}
		s.Must(s.Poll(func() (bool, error) {
			send, err := link.Send.Isend(from.Span)
			if send != nil {
				sends = append(sends, send)
			}
			if err != nil {
				return false, err
			}
			return harness.Advance(receives...)
		}))
		s.Wait(sends...)
	})
}
