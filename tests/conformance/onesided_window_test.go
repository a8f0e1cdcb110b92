package conformance

// Closing a window under operations costs those that use it, and no others.

import (
	"cmp"
	"errors"
	"fmt"
	"testing"

	"keel/tests/harness"
	"keel/tests/simnic"
)

// smallCQs have less room than the lanes' send queues together, as any CQ has in a large job.
func smallCQs(c *simnic.Config) {
	for i := range c.Devices {
		c.Devices[i].MaxCQEs = 320
	}
}

// fillLanes posts so many puts of rank 0 on each of some indices.
func (s suite) fillLanes(tm *team, from harness.Span, first, end, each int) (requests []*harness.Request) {
	s.T.Helper()
	for range each {
		for index := first; index < end; index++ {
			op := tm.signal(0, index, harness.Op{Rank: 1, Index: index, Local: from, Remote: tm.target[0].Slice(0, from.Size)})
			requests = append(requests, must(tm.contexts[0].Put(op))(s))
		}
	}
	return requests
}

func TestLanesShareASmallCQ(t *testing.T) {
	const indices, each = 64, 12
	on{newest: true, simulated: true, rig: hardware(smallCQs)}.oneSided(t, func(s suite) {
		tm := s.team(2, indices, 8)
		s.NIC().Hold("sim0", true)
		requests := s.fillLanes(tm, tm.source[0].Span, 0, indices, each)
		s.NIC().Hold("sim0", false)
		s.Must(s.drive(tm.contexts[0], requests...))
		for index := range indices {
			s.Must(s.await(tm.signals[1].Word(index), each, nil))
		}
	})
}

// The flushed requests of the lanes that are halted take room in the CQ until they are polled.
func TestClosingABusyWindowOverrunsNoCQ(t *testing.T) {
	const indices, busy, each = 64, 32, 8
	on{newest: true, simulated: true, rig: hardware(smallCQs)}.oneSided(t, func(s suite) {
		s.AllowWarnings()
		tm := s.team(2, indices, 8)
		doomed := tm.Windows(8, harness.Host, 0)[0]
		s.NIC().Hold("sim0", true)
		s.fillLanes(tm, doomed.Span, 0, busy, each)
		s.Must(doomed.Close())
		s.NIC().Hold("sim0", false)
		s.Must(s.drive(tm.contexts[0], s.fillLanes(tm, tm.source[0].Span, busy, indices, each)...))
		for index := busy; index < indices; index++ {
			s.Must(s.await(tm.signals[1].Word(index), each, nil))
		}
	})
}

func TestClosingAnotherWindowLeavesAFlushAlone(t *testing.T) {
	// A get into a window that is closed before the flush leaves that to find another.
	for _, closedGets := range []int{0, 1, 3} {
		t.Run(fmt.Sprint("ClosedGets=", closedGets), func(t *testing.T) {
			on{newest: true, simulated: true, rig: hardware(gpuDirect(harness.DMABuf))}.oneSided(t, func(s suite) {
				cfg := harness.Contexts(1)
				var unrelated []*harness.Region
				tm := s.equip(s.Group(s.table, 1, cfg), cfg, 64, harness.DMABuf)
				for range 30 {
					unrelated = append(unrelated, tm.Windows(64, harness.DMABuf, 0)[0])
				}
				x := tm.contexts[0]
				get := tm.put(0, 0, 0, 64)
				s.Wait(must(x.Get(get))(s))
				for range closedGets {
					brief := tm.Windows(64, harness.DMABuf, 0)[0]
					get.Local = brief.Span
					s.Wait(must(x.Get(get))(s))
					s.Must(brief.Close())
				}
				s.NIC().Hold("sim0", true)
				flush := must(x.Flush(0, 0, harness.Span{}))(s)
				s.assert(flush != nil, "the first get was not flushed")
				for _, w := range unrelated {
					s.Must(w.Close())
				}
				put := must(x.Put(tm.put(0, 0, 0, 8)))(s)
				s.NIC().Hold("sim0", false)
				s.Wait(flush, put)
				s.Wait(must(x.Flush(0, 0, harness.Span{}))(s))
			})
		})
	}
}

func TestAbandonedPutHidesNoLaterFault(t *testing.T) {
	for _, tested := range []bool{false, true} {
		t.Run(fmt.Sprint("Tested=", tested), func(t *testing.T) {
			on{newest: true, simulated: true}.oneSided(t, func(s suite) {
				const remoteAccessError = 10
				tm := s.team(2, 2, 8)
				doomed := tm.Windows(8, harness.Host, 0)[0]
				s.NIC().Hold("sim0", true)
				abandoned := s.fillLanes(tm, doomed.Span, 0, 1, 1)
				s.Must(doomed.Close())
				s.NIC().Hold("sim0", false)
				if tested {
					s.fails(s.Finish(abandoned...), harness.InvalidUsage)
					s.warnedOnce("deregistered")
				}
				s.NIC().FailWR(1, remoteAccessError)
				s.fails(s.Finish(s.fillLanes(tm, tm.source[0].Span, 1, 2, 1)...), harness.RemoteError)
				s.warnedOnce("IBV_WC_REM_ACCESS_ERR")
			})
		})
	}
}

// An operation that still waits for its batch ends, one way or the other, whichever of its windows goes.
// Meanwhile new windows take the closed one's memory, and must stay untouched.
func TestClosingAWindowThatAWaitingOperationNames(t *testing.T) {
	for role, windows := range map[string]func(*team) []*harness.Region{
		"Local":  func(tm *team) []*harness.Region { return tm.source },
		"Remote": func(tm *team) []*harness.Region { return tm.target },
		"Signal": func(tm *team) []*harness.Region { return tm.signals },
	} {
		t.Run(role, func(t *testing.T) {
			on{newest: true}.oneSided(t, func(s suite) {
				s.AllowWarnings()
				tm := s.team(2, 1, 4096)
				s.Must(tm.source[0].Fill(1))
				op := tm.signal(0, 0, tm.put(0, 1, 0, 4096))
				op.Aggregate = true
				put := must(tm.contexts[0].Put(op))(s)
				s.Must(windows(tm)[0].Close())
				fresh := tm.Windows(4096, harness.Host, 0)
				err := s.Finish(put)
				s.assert(err == nil || errors.Is(err, harness.InvalidUsage), "the put gave %v", err)
				if err == nil {
					s.Must(cmp.Or(s.await(tm.signals[1].Word(0), 1, nil), tm.target[1].Check(1)))
				}
				s.Must(cmp.Or(fresh[0].Check(harness.Blank), fresh[1].Check(harness.Blank)))
			})
		})
	}
}
