package recovery

import (
	"fmt"
	"testing"
	"time"

	"keel/ncclnet"
	"keel/tests/simnic"
	"keel/tests/stopwatch"
)

func TestNoPathFailsAfterTheTimeout(t *testing.T) {
	for name, fault := range map[string]func(*site){
		"Blackhole":   (*site).isolate,
		"PortsDown":   func(s *site) { s.nic.PortDown("", 0) },
		"DevicesDead": func(s *site) { s.nic.KillDevice("a0"); s.nic.KillDevice("a1") },
	} {
		t.Run(name, func(t *testing.T) {
			st := newSite(t, layout{env: env{"NCCL_KEEL_RECOVERY_TIMEOUT": "0.2"}}).connect().plan(shape{receives: 20})
			watch := stopwatch.Start()
			fault(st.site)
			sendErr, receiveErr := st.failure()
			took := time.Since(watch.Started)
			st.assert(took >= 200*time.Millisecond && watch.Discount(took) < soon, "it failed after %v", took)
			for _, err := range []error{sendErr, receiveErr} {
				st.says(err, ncclnet.ErrRemote, "NCCL_KEEL_RECOVERY_TIMEOUT", "a0")
			}
		})
	}
}

// Trials that get no answer, on many pairs of NICs, must not stretch the timeout.
func TestTimeoutBoundsASearch(t *testing.T) {
	st := newSite(t, layout{nics: 4, env: env{"NCCL_KEEL_RECOVERY_TIMEOUT": "0.3"}}).connect().plan(shape{receives: 20})
	st.nic.SetRetryDelay(time.Hour)
	st.isolate()
	st.nic.KillDevice("b0")
	st.promptly("failing", func() {
		_, err := st.failure()
		st.says(err, ncclnet.ErrRemote, "NCCL_KEEL_RECOVERY_TIMEOUT")
	})
}

var recoveryOff = env{"NCCL_KEEL_RECOVERY_TIMEOUT": "0"}

func TestRecoveryTurnedOff(t *testing.T) {
	for _, device := range []string{"a0", "b0"} {
		t.Run(device, func(t *testing.T) {
			st := newSite(t, layout{env: recoveryOff}).connect().plan(shape{receives: 20})
			st.nic.Cut(simnic.Cut{Nth: 2, Device: device, PortDown: true})
			sendErr, receiveErr := st.failure()
			for _, err := range []error{sendErr, receiveErr} {
				st.says(err, ncclnet.ErrRemote, "RETRY_EXC_ERR", "NCCL_KEEL_RECOVERY_TIMEOUT=0")
			}
			st.assert(st.a.report().Recoveries+st.b.report().Recoveries == 0, "it moved")
		})
	}
}

func TestFlushFailsWithItsConnection(t *testing.T) {
	for _, timeout := range []string{"0", "0.05"} {
		t.Run(timeout, func(t *testing.T) {
			st := newSite(t, layout{nics: 1, memory: peerMemory, env: env{"NCCL_KEEL_RECOVERY_TIMEOUT": timeout}}).connect()
			st.prove()
			st.isolate()
			flush := must(st.rx.Flush(st.to.buffer(0, 1, 0)))(st)
			st.await("the flush to fail", func() bool {
				done, err := flush.Test(nil)
				st.assert(!done, "a flush succeeded on a dead port")
				return err != nil
			})
		})
	}
}

func TestRefusedFlushNamesItsOwnQueuePair(t *testing.T) {
	st := newSite(t, layout{members: [2]int{2, 2}, memory: peerMemory}).connect()
	st.prove()
	st.nic.FailCall(simnic.CallFault{Nth: 2, Only: "ibv_post_send"})
	flush := must(st.rx.Flush(st.to.buffer(0, 1, 0)))(st)
	var err error
	st.await("the flush", func() (done bool) {
		done, err = flush.Test(nil)
		return done || err != nil
	})
	st.says(err, nil, "ibv_post_send on b1 .*looped to itself")
}

func TestPeerThatShutsDownEndsARecovery(t *testing.T) {
	for _, receiver := range []bool{false, true} {
		t.Run(fmt.Sprint("Receiver=", receiver), func(t *testing.T) {
			st := newSite(t, layout{}).connect().plan(shape{receives: 20})
			st.isolate()
			st.awaitState("recovering", st.step)
			gone, left := st.a, &st.rx.Conn
			if receiver {
				gone, left = st.b, &st.tx.Conn
			}
			st.ok(gone.Internals().Node.Close())
			st.promptly("noticing", func() { st.await("the error", func() bool { return left.Err() != nil }) })
			st.says(left.Err(), ncclnet.ErrRemote)
		})
	}
}

func TestProtectionErrorFailsAtOnce(t *testing.T) {
	for name, status := range map[string]uint32{"LOC_PROT_ERR": 4, "REM_ACCESS_ERR": 10} {
		for nth := 1; nth <= 8; nth++ {
			t.Run(fmt.Sprint(name, "/", nth), func(t *testing.T) {
				st := newSite(t, layout{}).connect().plan(shape{receives: 20})
				st.nic.FailWR(nth, status)
				st.promptly("failing", func() {
					sendErr, receiveErr := st.failure()
					st.says(sendErr, nil, name)
					st.says(receiveErr, nil, name)
				})
				st.assert(st.a.report().Recoveries+st.b.report().Recoveries == 0, "it moved")
			})
		}
	}
}

// A switch that passes the trial and drops real traffic must not keep a job waiting for ever.
func TestPathsThatKeepFailingUnderLoad(t *testing.T) {
	st := newSite(t, layout{nics: 1, env: env{"NCCL_KEEL_RECOVERY_TIMEOUT": "1"}}).connect().plan(shape{receives: 1, size: 100})
	for round, start := uint64(0), time.Now(); st.rx.Err() == nil; round++ {
		st.assert(time.Since(start) < patience, "it is still repairing")
		// Trial transfers are the receiver's, so this spares them.
		st.nic.Cut(simnic.Cut{Nth: 1, Device: "a0"})
		st.nic.Heal()
		st.await("the next fault", func() bool {
			_, _ = st.stepSender(), st.stepReceiver()
			tx := st.a.flow()
			return st.rx.Err() != nil || tx.Recoveries == round && tx.State == "recovering"
		})
	}
	st.says(st.rx.Err(), ncclnet.ErrRemote, "passed its trial and then failed")
}
