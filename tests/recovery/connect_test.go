package recovery

import (
	"fmt"
	"testing"
	"time"

	"golang.org/x/sys/unix"

	"keel/ncclnet"
	"keel/tests/simnic"
)

func TestPathThatNeverWorked(t *testing.T) {
	s := newSite(t, layout{})
	s.isolate()
	_, _, sendErr, receiveErr := s.tryConnect()
	for _, err := range []error{sendErr, receiveErr} {
		s.says(err, ncclnet.ErrRemote, "never worked", `a0 GID 1 \(10.0.0.1`, `b0 GID 1 \(10.0.2.1`, "3 other pairs")
	}
}

func TestConnectingFallsBackAndReturns(t *testing.T) {
	for name, fault := range map[string]func(*site){
		"Blackhole": func(s *site) { s.nic.Blackhole("a0", 0, true) },
		"PortDown":  func(s *site) { s.nic.PortDown("b0", 0) },
	} {
		t.Run(name, func(t *testing.T) {
			s := newSite(t, failingBack)
			fault(s)
			st := s.connect()
			st.prove()
			s.awaitRoute("a1", "b1")
			s.assert(len(s.a.logged("^WARN.*using a1-b1, because")) == 1 && len(s.b.logged("using b1-a1, because")) == 1, "want one line at each end")
			s.assert(len(s.b.logged("^WARN.*(using b1-a1|b0 reports: port went down)")) > 0, "want a warning of the detour, or of the port that caused it")
			s.nic.Heal()
			s.awaitRoute("a0", "b0")
			st.prove()
		})
	}
}

func TestConnectingAvoidsADeadDevice(t *testing.T) {
	for _, device := range []string{"a0", "b0"} {
		t.Run(device, func(t *testing.T) {
			s := newSite(t, layout{rails: true})
			s.nic.KillDevice(device)
			s.connect().prove()
			s.awaitRoute("a1", "b1")
		})
	}
}

func TestConnectingAcrossRails(t *testing.T) {
	s := newSite(t, layout{nics: 8, rails: true})
	s.a.device, s.b.device = 2, 6
	s.connect().prove()
	tx := s.a.flow()
	s.assert(tx.NIC[1] == tx.PeerNIC[1] && tx.State == "rerouted", "got %+v", tx)
}

// On RoCE an address that does not resolve makes ibv_modify_qp time out.
func TestUnresolvedAddress(t *testing.T) {
	timeout := func(nth int) simnic.CallFault {
		return simnic.CallFault{Nth: nth, Only: "ibv_modify_qp", Errno: unix.ETIMEDOUT}
	}
	// Each end takes its queue pair to INIT, and then the sender and the receiver to RTR and RTS.
	for _, nth := range []int{3, 5} {
		t.Run(fmt.Sprint("IsRetriedWhenConnecting/", nth), func(t *testing.T) {
			s := newSite(t, layout{env: env{"NCCL_IB_MQP_RETRY_SLEEP_MSEC": "1"}})
			s.nic.FailCall(timeout(nth))
			s.connect().prove()
			s.assert(s.runsOn("a0", "b0") && s.nic.Counters().Faults == 1, "it runs on %+v", s.a.flow())
		})
	}
	for nth, fired := 1, true; fired; nth++ {
		fired = false
		t.Run(fmt.Sprint("DelaysNoRecovery/", nth), func(t *testing.T) {
			st := newSite(t, layout{env: env{"NCCL_IB_MQP_RETRY_SLEEP_MSEC": fmt.Sprint(time.Hour.Milliseconds())}}).connect()
			st.nic.Blackhole("a0", 0, true)
			st.nic.FailCall(timeout(nth))
			st.prove()
			_, fired = st.nic.Fired()
		})
	}
}

// Each of these is a way for the kernel to say that one address has no route to another.
func TestRefusedRouteIsAvoided(t *testing.T) {
	for _, errno := range []unix.Errno{unix.EINVAL, unix.EADDRNOTAVAIL, unix.ENOENT, unix.ENODATA, unix.ENETUNREACH, unix.EHOSTUNREACH} {
		for end, nth := range map[string]int{"Sender": 3, "Receiver": 5} {
			t.Run(unix.ErrnoName(errno)+"/"+end, func(t *testing.T) {
				s := newSite(t, layout{rails: true})
				s.nic.FailCall(simnic.CallFault{Nth: nth, Only: "ibv_modify_qp", Errno: errno})
				s.connect().prove()
				s.awaitRoute("a1", "b1")
			})
		}
	}
}

// A queue pair on which nothing is negotiated keeps its device's options.
func TestECE(t *testing.T) {
	for name, c := range map[string]struct {
		offered, want [2]uint32
		setting       string
	}{
		"CommonOptions":   {[2]uint32{0b0111, 0b1110}, [2]uint32{0b0110, 0b0110}, "1"},
		"ReceiverLacksIt": {[2]uint32{0b0111, 0}, [2]uint32{0, 0}, "1"},
		"SenderLacksIt":   {[2]uint32{0, 0b1110}, [2]uint32{0, 0b1110}, "1"},
		"TurnedOff":       {[2]uint32{0b0111, 0b1110}, [2]uint32{0b0111, 0b1110}, "0"},
	} {
		t.Run(name, func(t *testing.T) {
			st := newSite(t, layout{rails: true, env: env{"NCCL_IB_ECE_ENABLE": c.setting}, adjust: func(config *simnic.Config) {
				for i := range config.Devices {
					config.Devices[i].ECE = c.offered[i/2]
				}
			}}).connect()
			for _, rail := range []string{"0", "1"} {
				st.awaitRoute("a"+rail, "b"+rail)
				st.prove()
				a, b := st.connected("a"+rail, false)[0].ECE, st.connected("b"+rail, false)[0].ECE
				st.assert(c.want == [2]uint32{a, b}, "on rail %s the options are %#b and %#b", rail, a, b)
				st.nic.PortDown("a0", 0)
			}
		})
	}
}
