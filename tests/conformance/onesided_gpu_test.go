package conformance

import (
	"errors"
	"testing"
	"time"

	"golang.org/x/sys/unix"

	"keel/tests/harness"
	"keel/tests/simnic"
)

func TestGPUWindows(t *testing.T) {
	for name, memory := range gpuMemory {
		t.Run(name, func(t *testing.T) {
			on{simulated: true, rig: hardware(gpuDirect(memory))}.oneSided(t, func(s suite) {
				cfg := harness.Contexts(1)
				tm := s.equip(s.Group(s.table, 2, cfg), cfg, s.room(), memory)
				if s.putAllSizes(tm); s.table.Version >= 13 {
					s.getAllSizes(tm)
				}
			})
		})
	}
}

// NCCL retries a failed dma-buf registration at that rank alone, while the others wait.
func TestDMABufRetry(t *testing.T) {
	on{simulated: true, rig: hardware(gpuDirect(harness.DMABuf))}.oneSided(t, func(s suite) {
		s.AllowWarnings()
		tm := s.team(3, 1, 300)
		var buffers []*harness.Buffer
		for rank := range 3 {
			buffers = append(buffers, s.Process(rank).Alloc(300, harness.DMABuf))
		}
		s.NIC().FailCall(simnic.CallFault{Nth: 2, Only: "ibv_reg_dmabuf_mr", Errno: unix.EINVAL})
		s.All(3, func(rank int) (err error) {
			if tm.target[rank], err = tm.Ranks[rank].Register(buffers[rank].Span, 0); errors.Is(err, harness.SystemError) {
				tm.target[rank], err = tm.Ranks[rank].Register(buffers[rank].Span, 0)
			}
			return err
		})
		_, fired := s.NIC().Fired()
		s.assert(fired, "no registration failed")
		s.allToAll(tm, 100, 1)
	})
}

// After a second failure NCCL gives up, and nothing else would tell the other ranks.
func TestDMABufFailsTwice(t *testing.T) {
	on{newest: true, simulated: true, rig: hardware(gpuDirect(harness.DMABuf))}.oneSided(t, func(s suite) {
		s.AllowWarnings()
		tm := s.team(2, 1, 300)
		buffers := []*harness.Buffer{s.Process(0).Alloc(300, harness.Host), s.Process(1).Alloc(300, harness.DMABuf)}
		s.NIC().FailCall(simnic.CallFault{Nth: 1, Only: "ibv_reg_dmabuf_mr", Errno: unix.ENOMEM, Onwards: true})
		s.fails(errorOf(tm.Ranks[1].Register(buffers[1].Span, 0)), harness.SystemError)
		s.promptly("the registration", func() {
			results := s.Each(2, func(rank int) error { return errorOf(tm.Ranks[rank].Register(buffers[rank].Span, 0)) })
			s.fails(results[0], harness.RemoteError)
			s.fails(results[1], harness.SystemError)
		})
		s.AwaitWarning("rank 1", "ibv_reg_dmabuf_mr")
	})
}

// NCCL calls memory on the host's NUMA nodes host memory even if only the GPU may touch it.
func TestSmallPutsFromADMABufAreNotInlined(t *testing.T) {
	on{newest: true, simulated: true, rig: hardware(gpuDirect(harness.DMABuf))}.oneSided(t, func(s suite) {
		tm := s.team(1, 1, 8)
		source := s.Process(0).Alloc(8, harness.DMABuf)
		s.Must(source.Fill(1))
		tm.source[0] = must(tm.Ranks[0].Register(source.As(harness.HostDMABuf), 0))(s)
		s.Wait(must(tm.contexts[0].Put(tm.put(0, 0, 0, 8)))(s))
		s.Must(tm.target[0].Check(1))
	})
}

func TestFlushOutlivesTheWindowOfTheLastGet(t *testing.T) {
	for name, inFlight := range map[string]bool{"Before": false, "During": true} {
		t.Run(name, func(t *testing.T) {
			on{newest: true, simulated: true, rig: hardware(gpuDirect(harness.DMABuf))}.oneSided(t, func(s suite) {
				cfg := harness.Contexts(1)
				tm := s.equip(s.Group(s.table, 1, cfg), cfg, 64, harness.DMABuf)
				x, last := tm.contexts[0], tm.Windows(64, harness.DMABuf, 0)[0]
				s.Wait(must(x.Get(tm.put(0, 0, 0, 64)))(s))
				s.Wait(must(x.Get(harness.Op{Local: last.Span, Remote: tm.target[0].Span}))(s))
				var flush *harness.Request
				if inFlight {
					s.NIC().Hold("sim0", true)
					flush = must(x.Flush(0, 0, harness.Span{}))(s)
					defer time.AfterFunc(5*time.Millisecond, func() { s.NIC().Hold("sim0", false) }).Stop()
				}
				s.Must(last.Close())
				s.Wait(flush)
				flush = must(x.Flush(0, 0, harness.Span{}))(s)
				s.assert(flush != nil, "the first get was not flushed")
				s.Wait(flush)
			})
		})
	}
}
