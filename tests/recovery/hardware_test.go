package recovery

import (
	"fmt"
	"testing"
	"time"

	"golang.org/x/sys/unix"

	"keel/ncclnet"
	"keel/tests/simnic"
	"keel/tests/stopwatch"
)

func of(provider simnic.Provider) func(*simnic.Config) {
	return func(c *simnic.Config) { *c = c.With(provider) }
}

// Ionic turns the completions that nobody has polled into flushes when a queue pair is stopped.
func TestMoveKeepsCompletionsThatWereNotPolled(t *testing.T) {
	st := newSite(t, layout{rails: true, adjust: of(simnic.Ionic)}).connect().plan(shape{receives: 8, size: 1000})
	st.await("the receives", func() bool { st.ok(st.stepReceiver()); return len(st.groups) == 0 })
	st.ok(st.stepReceiver())
	st.await("the sends", func() bool { st.ok(st.stepSender()); return len(st.unsent)+len(st.sends) == 0 })
	st.nic.PortDown("a0", 0)
	st.awaitRoute("a1", "b1")
	st.finish()
}

func TestCutAtEveryStepOnEachProvider(t *testing.T) {
	for name, provider := range map[string]simnic.Provider{"Ionic": simnic.Ionic, "MANA": simnic.EarlyMANA, "IRDMA": simnic.IRDMA} {
		t.Run(name, func(t *testing.T) {
			sweep(t, variant{layout: layout{seed: 1, adjust: of(provider)}, width: 2}, 6, func(s *site, nth int) {
				s.nic.Cut(simnic.Cut{Nth: nth, AckOnly: nth%2 == 0, AtTarget: nth%3 == 0, PortDown: true})
			})
		})
	}
}

func TestRetryTimeIsNotClaimedForIRDMA(t *testing.T) {
	s := newSite(t, layout{adjust: of(simnic.IRDMA)})
	s.assert(len(s.a.logged("NICs retry for as long as irdma decides")) == 1, "the start-up line has a time that irdma ignores")
}

func TestEventsAreSeenAfterOneCouldNotBeRead(t *testing.T) {
	st := patientSite(t, layout{nics: 3, rails: true, env: env{"NCCL_KEEL_STALL_TIMEOUT": "0"}}).connect()
	st.nic.FailCall(simnic.CallFault{Nth: 1, Only: "ibv_get_async_event", Errno: unix.EIO})
	st.nic.PortDown("a0", 0)
	st.awaitRoute("a1", "b1")
	st.await("the warning", func() bool { return len(st.a.logged("^WARN.*reading an event of a0")) == 1 })
	st.nic.KillDevice("a0")
	st.await("the next event", func() bool { return len(st.a.logged("^WARN.*a0 reports: .*(fatal|fail)")) == 1 })
}

func TestConnectingWaitsForTheOnlyPort(t *testing.T) {
	for name, fault := range map[string]func(*site){
		"Sender":   func(s *site) { s.nic.PortDown("a0", 0) },
		"Receiver": func(s *site) { s.nic.PortDown("b0", 0) },
		"Silent":   (*site).isolate,
	} {
		t.Run(name, func(t *testing.T) {
			s := patientSite(t, layout{nics: 1})
			fault(s)
			defer time.AfterFunc(100*time.Millisecond, s.nic.Heal).Stop()
			s.connect().prove()
			s.moved(0)
		})
	}
}

// At this timeout, the NIC would repeat a lost packet only after 17 s.
func TestProofOutlivesALostPacket(t *testing.T) {
	for nth := 1; nth <= 2; nth++ {
		t.Run(fmt.Sprint(nth), func(t *testing.T) {
			s := patientSite(t, layout{nics: 1, env: env{"NCCL_IB_TIMEOUT": "22"}})
			s.nic.LosePacket(nth)
			s.promptly("connecting", func() { s.connect().prove() })
			_, fired := s.nic.Fired()
			s.assert(fired, "no packet was lost")
		})
	}
}

// Hosts that are cabled to each other have a subnet for each cable, and the first ports of two need not share one.
func TestHostsCabledAsARing(t *testing.T) {
	const resolving = 20 * time.Millisecond
	for _, aware := range []string{"0", "1"} {
		t.Run("SubnetAware="+aware, func(t *testing.T) {
			s := newSite(t, layout{env: env{"NCCL_IB_SUBNET_AWARE_ROUTING": aware}, adjust: func(c *simnic.Config) {
				c.ResolveTimeout = resolving
				for i, cable := range []int{0, 1, 1, 2} {
					c.Devices[i].Ports[0].Network = cable
					c.Devices[i].Ports[0].GIDs = []simnic.GID{simnic.V2(fmt.Sprintf("10.0.%d.%d", cable, i+1))}
				}
			}})
			// NCCL's 34 retries of the wrong pair take a minute.
			s.promptly("connecting", func() { s.connectMany(20) })
			s.awaitRoute("a1", "b0")
			_, slept := s.nic.Sleepers()
			s.assert(aware == "0" || slept == 0, "the wrong pair was tried")
		})
	}
}

// NCCL puts a communicator's traffic class into the service level too, on RoCE as on InfiniBand.
func TestTrafficClassIsAlsoTheServiceLevel(t *testing.T) {
	s := newSite(t, layout{})
	tx := must(s.a.Dial(0, must(s.b.Listen(0))(s).Handle(), ncclnet.DialOptions{TrafficClass: 3}))(s)
	s.await("the connection", func() bool { return must(tx.Connected())(s) })
	for _, qp := range s.nic.QPs() {
		s.assert(qp.SL == 3 && qp.TrafficClass == 3, "got %+v", qp)
	}
}

// On isolated rails, connecting to another rail's address takes a worker until the kernel gives up.
func TestMoveDoesNotWaitForAddressesOfOtherRails(t *testing.T) {
	const resolving = 2 * time.Second
	s := patientSite(t, layout{nics: 3, rails: true, env: watchful, adjust: func(c *simnic.Config) { c.ResolveTimeout = resolving }})
	c := s.connectMany(8)
	c.plan()
	s.nic.Impair("a0", 1, simnic.Impairment{Mute: true})
	stopwatch.Within(t, resolving/2, "the move", c.finish)
}
