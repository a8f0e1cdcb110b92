package recovery

import (
	"bytes"
	"fmt"
	"slices"
	"testing"
	"time"

	"keel/ncclnet"
	"keel/tests/simnic"
)

// moved checks that each end has counted and logged so many moves. It does that after the traffic has resumed.
func (s *site) moved(times int) {
	s.Helper()
	for _, h := range []*host{s.a, s.b} {
		s.await("the count of the moves", func() bool { return h.flow().Recoveries >= uint64(times) })
		lines, r := h.logged("moved from"), h.report()
		s.assert(len(lines) == times && r.Recoveries == uint64(times) && r.Flows[0].Recoveries == uint64(times) && r.Errors == 0,
			"want %d moves, got %q and %+v", times, lines, r)
	}
}

// connected returns the live queue pairs of a device that lead to another, or to themselves.
func (s *site) connected(device string, looped bool) []simnic.QP {
	return slices.DeleteFunc(s.nic.QPs(), func(qp simnic.QP) bool {
		return qp.Device != device || qp.State != "RTS" || (qp.Peer == qp.Number) != looped
	})
}

func TestEachMoveIsOneLineAndOneCount(t *testing.T) {
	st := newSite(t, layout{rails: true, env: env{"NCCL_KEEL_FAILBACK_DELAY": "0.02"}}).connect()
	st.prove()
	before := st.nic.Counters().Live
	st.nic.Blackhole("a0", 0, true)
	st.prove()
	st.awaitRoute("a1", "b1")
	st.moved(1)
	st.assert(st.a.flow().State == "rerouted" && st.b.flow().State == "rerouted", "the ends are %+v and %+v", st.a.flow(), st.b.flow())
	st.assert(len(st.a.logged("^WARN")) == 1 && len(st.b.logged("^WARN")) == 1, "want one warning at each end")
	st.assert(len(st.b.logged("^WARN.*from b0-a0 to b1-a1.*RETRY_EXC_ERR.*GID")) == 1, "the line lacks the ports or the cause")

	st.nic.Heal()
	st.awaitRoute("a0", "b0")
	st.moved(2)
	st.assert(len(st.a.logged("^INFO.*from a1-b1 to a0-b0")) == 1 && st.a.flow().State == "ok", "the way back is no cause for a warning")
	after := st.nic.Counters().Live
	st.assert(after.QPs == before.QPs && after.CQs == before.CQs && after.MRs == before.MRs+2, "before: %+v; with two more buffers: %+v", before, after)
	st.prove()
}

func TestPortEventMovesAnIdleConnection(t *testing.T) {
	for _, port := range []string{"a0", "b0"} {
		t.Run(port, func(t *testing.T) {
			st := newSite(t, layout{rails: true}).connect()
			st.nic.PortDown(port, 0)
			st.awaitRoute("a1", "b1")
			st.moved(1)
			st.prove()
		})
	}
}

func TestPortEventMovesTrafficWithoutWaitingForRetries(t *testing.T) {
	st := newSite(t, layout{}).connect().plan(shape{receives: 30, width: 2})
	st.nic.SetRetryDelay(time.Hour)
	st.nic.Cut(simnic.Cut{Nth: 10, Device: "a0", PortDown: true})
	st.finish()
	st.awaitRoute("a1", "b0")
}

func TestFlapOfTheOnlyPortIsRiddenOut(t *testing.T) {
	st := newSite(t, layout{nics: 1}).connect().plan(shape{receives: 30})
	st.nic.SetRetryDelay(time.Hour)
	st.nic.PortDown("a0", 0)
	during(30*time.Millisecond, st.step)
	st.nic.Heal()
	st.finish()
	st.assert(st.b.report().Errors == 0, "the flap counted as an error")
}

func TestOnlyPortReturnsWithItsGIDElsewhere(t *testing.T) {
	st := newSite(t, layout{nics: 1}).connect().plan(shape{receives: 30, width: 2})
	st.nic.Cut(simnic.Cut{Nth: 10, Device: "a0", PortDown: true})
	st.awaitState("recovering", st.step)
	st.nic.SetGID("a0", 1, 1, simnic.V2("10.9.9.9"))
	st.nic.SetGID("a0", 1, 5, simnic.V2("10.0.0.1"))
	st.nic.Heal()
	st.finish()
	st.until("the first address", func() bool {
		qps := st.connected("a0", false)
		return len(qps) == 1 && qps[0].GIDIndex == 5
	})
}

func TestNewAddressMovesAnIdleConnection(t *testing.T) {
	st := newSite(t, layout{nics: 1}).connect()
	st.nic.SetRetryDelay(time.Hour)
	st.nic.SetGID("a0", 1, 1, simnic.V2("10.9.9.9"))
	st.prove()
	st.await("a move that names both addresses", func() bool { return len(st.b.logged("moved from.*10.0.0.1.*10.9.9.9")) == 1 })
}

func TestNearestSpareComesFirst(t *testing.T) {
	st := newSite(t, layout{nics: 3, adjust: func(c *simnic.Config) {
		c.Devices[1].PCI = "pci0000:00/0000:00:09.0/0000:01:00.0/0000:02:01.0/0000:11:00.0"
		c.Devices[2].PCI = "pci0000:00/0000:00:09.0/0000:01:00.0/0000:02:02.0/0000:12:00.0"
	}})
	st.a.device = 2
	c := st.connect()
	st.nic.KillDevice("a2")
	c.prove()
	st.awaitRoute("a1", "b0")
}

func TestFusedDeviceLosesAMemberAndRegainsIt(t *testing.T) {
	st := newSite(t, layout{nics: 4, rails: true, members: [2]int{3, 3}, env: env{"NCCL_KEEL_FAILBACK_DELAY": "0.02"}}).connect()
	st.nic.PortDown("b1", 0)
	st.prove()
	st.awaitRoute("a0+a2", "b0+b2")
	st.nic.Heal()
	st.awaitRoute("a0+a1+a2", "b0+b1+b2")
	st.prove()
}

func TestEightMembersFailOneByOne(t *testing.T) {
	st := newSite(t, layout{nics: 8, rails: true, members: [2]int{8, 8}}).connect()
	for member := range 7 {
		st.nic.Cut(simnic.Cut{Nth: 2, Device: fmt.Sprint("a", member), AckOnly: member%2 == 0, PortDown: member%3 == 0})
		st.prove()
	}
	st.awaitRoute("a7", "b7")
}

func TestGPUBuffersMoveOnlyToNearNICs(t *testing.T) {
	for _, memory := range []memoryKind{peerMemory, dmaBuf} {
		t.Run(fmt.Sprint(memory), func(t *testing.T) {
			st := newSite(t, layout{nics: 3, near: 2, memory: memory}).connect()
			st.prove()
			st.nic.KillDevice("b0")
			st.prove()
			st.awaitRoute("a0", "b1")
			st.assert(len(st.connected("b1", true)) == 1, "the flush queue pair did not move")

			st.nic.PortDown("b1", 0)
			st.plan(shape{receives: 10, size: 1000})
			st.awaitState("recovering", st.step)
			delivered := st.delivered
			during(50*time.Millisecond, func() {
				st.step()
				st.assert(!slices.ContainsFunc(st.nic.MRs(), func(mr simnic.MR) bool { return mr.GPU && mr.Device[1] == '2' }), "GPU memory went to a far NIC")
			})
			st.assert(st.delivered == delivered, "data moved without a near NIC")
			st.nic.Heal()
			st.finish()
			st.await("the near NIC", func() bool { return st.b.flow().State == "rerouted" && st.b.flow().NIC == "b1" })
		})
	}
}

func TestGPUBufferRegisteredDuringAMoveToAFarNIC(t *testing.T) {
	st := newSite(t, layout{rails: true, memory: peerMemory}).connect()
	st.nic.Hold("a1", true)
	st.nic.PortDown("a0", 0)
	st.await("the trial", func() bool { return len(st.connected("b1", false)) > 0 })
	st.plan(shape{receives: 10, size: 1000})
	st.nic.Hold("a1", false)
	during(30*time.Millisecond, st.step)
	st.nic.Heal()
	st.finish()
	st.awaitRoute("a0", "b0")
}

func TestGPUBufferRegisteredOnAFarNICWaitsForANearOne(t *testing.T) {
	away := func(t *testing.T, l layout) *stream {
		st := newSite(t, l).connect()
		st.nic.PortDown("a0", 0)
		st.awaitRoute("a1", "b1")
		return st.plan(shape{receives: 10, size: 1000})
	}
	for _, memory := range []memoryKind{peerMemory, dmaBuf} {
		t.Run(fmt.Sprint(memory), func(t *testing.T) {
			st := away(t, layout{rails: true, memory: memory})
			during(20*time.Millisecond, st.step)
			st.assert(st.delivered == 0, "data moved without a near NIC")
			st.nic.Heal()
			st.finish()
			st.awaitRoute("a0", "b0")
		})
	}
	t.Run("InVain", func(t *testing.T) {
		st := away(t, layout{rails: true, memory: peerMemory, env: env{"NCCL_KEEL_RECOVERY_TIMEOUT": "0.1"}})
		_, err := st.failure()
		st.says(err, ncclnet.ErrRemote, "same PCI switch", "NCCL_KEEL_RECOVERY_TIMEOUT")
	})
}

func TestDescriptorIsKeptOnlyForASpare(t *testing.T) {
	for name, c := range map[string]struct {
		layout
		kept int64
	}{
		"NearSpare":   {layout{near: 2}, 1},
		"FarSpare":    {layout{}, 0},
		"Member":      {layout{near: 2, members: [2]int{2, 2}}, 0},
		"RecoveryOff": {layout{near: 2, env: env{"NCCL_KEEL_RECOVERY_TIMEOUT": "0"}}, 0},
	} {
		t.Run(name, func(t *testing.T) {
			c.memory = dmaBuf
			s := newSite(t, c.layout)
			first, second, m := s.connect(), s.connect(), s.allocate(4096)
			before := s.b.ledger.Held()["file"]
			s.ok(s.register(&first.rx.Conn, m))
			s.ok(s.register(&second.rx.Conn, m))
			kept := s.b.ledger.Held()["file"] - before
			s.assert(kept == c.kept, "%d descriptors are kept, want %d", kept, c.kept)
		})
	}
}

// LL128 trusts a line of 128 bytes once its last word has changed, without waiting for test.
func TestLinesLandWholeAcrossAMove(t *testing.T) {
	for _, size := range []int{line, 3 * line, 5*line + 8, 67 * line} {
		t.Run(fmt.Sprint(size), func(t *testing.T) {
			st := newSite(t, layout{nics: 3, rails: true, members: [2]int{3, 3}}).connect().plan(shape{receives: 1, size: size})
			m := st.unsent[0]
			st.nic.SetRetryDelay(time.Hour)
			st.nic.Blackhole("a1", 0, true)
			st.until("the send", func() bool { return len(st.sends) == 1 })
			var landed []int
			for at := 0; at < size; at += line {
				got, want := st.to.bytes[at:min(at+line, size)], m.payload[at:min(at+line, size)]
				if !isBlank(got) {
					st.assert(bytes.Equal(got, want), "the line at %d is torn", at)
					landed = append(landed, at)
				}
			}
			st.assert(len(landed) > 0 && st.delivered == 0, "%d lines landed and %d receives finished", len(landed), st.delivered)
			// The GPU may be reading those lines, so sending them again must not disturb them.
			st.nic.PortDown("a1", 0)
			st.until("the delivery", func() bool {
				for _, at := range landed {
					end := min(at+line, size)
					st.assert(st.delivered == 1 || bytes.Equal(st.to.bytes[at:end], m.payload[at:end]), "the line at %d changed", at)
				}
				return st.delivered == 1
			})
			st.finish()
		})
	}
}

func TestManyConnectionsMoveTogether(t *testing.T) {
	s := newSite(t, layout{rails: true, seed: 1})
	var streams []*stream
	for i := range 32 {
		streams = append(streams, s.connect().plan(shape{seed: uint64(i), receives: 10, size: 2000}))
	}
	s.nic.Cut(simnic.Cut{Nth: 100, AckOnly: true, PortDown: true})
	s.await("all streams", func() bool {
		left := 0
		for _, st := range streams {
			st.step()
			left += st.left()
		}
		return left == 0
	})
	for _, st := range streams {
		st.finish()
	}
}

func TestRecoveryCostsNothingWhileNothingFails(t *testing.T) {
	cost := map[string]simnic.Counters{}
	for _, timeout := range []string{"0", "60"} {
		t.Run(timeout, func(t *testing.T) {
			st := newSite(t, layout{nics: 3, near: 3, memory: peerMemory, env: env{"NCCL_KEEL_RECOVERY_TIMEOUT": timeout}}).connect()
			st.plan(shape{receives: 100, width: 2}).finish()
			cost[timeout] = st.nic.Counters()
		})
	}
	if cost["0"] != cost["60"] {
		t.Errorf("without recovery: %+v\nwith it: %+v", cost["0"], cost["60"])
	}
}
