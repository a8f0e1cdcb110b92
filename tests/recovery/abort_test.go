package recovery

import (
	"errors"
	"fmt"
	"testing"
	"time"

	"keel/ncclnet"
	"keel/tests/simnic"
	"keel/tests/stopwatch"
	"keel/verbs"
)

// soon bounds what is to happen at once. It is far below the recovery timeout.
const soon = 5 * time.Second

func (s *site) promptly(what string, f func()) {
	s.Helper()
	stopwatch.Within(s, soon, what, f)
}

// abandon has one end deregister and close, or only close, in mid-stream. The other
// must come to an end, and the buffers of the first are not written again.
func (st *stream) abandon(receiver, deregister bool) {
	st.Helper()
	conn, m, other := &st.tx.Conn, st.from, &st.rx.Conn
	if receiver {
		conn, m, other = other, st.to, conn
	}
	st.promptly("leaving", func() {
		if deregister {
			st.ok(conn.Deregister(m.region))
		} else {
			st.ok(conn.Close())
		}
	})
	clear(m.bytes)
	st.nic.Heal()
	if !receiver {
		// Blank data would fail the check of a receive that finishes now.
		defer st.promptly("the receiver's end", func() {
			st.await("the receiver to end", func() bool {
				// A cut that was still to come may take the port from under a flush, which then lasts as long as the NIC retries.
				st.nic.Heal()
				return st.stepReceiver() != nil || len(st.groups)+len(st.receives)+len(st.flushes) == 0
			})
		})
	} else {
		_ = st.stepSender()
	}
	st.ok(conn.Close())
	st.promptly("the peer's notice", func() { st.await("the peer to notice", func() bool { return other.Err() != nil }) })
	st.assert(isBlank(m.bytes), "a buffer was written after it had been given up")
}

func TestLeavingDuringRecovery(t *testing.T) {
	// Each stage leaves the connection stuck there.
	stages := map[string]func(*stream){
		"Undetected": func(st *stream) {
			st.nic.SetRetryDelay(time.Hour)
			st.isolate()
			during(time.Millisecond, st.step)
		},
		"NoPath": func(st *stream) {
			st.isolate()
			st.awaitState("recovering", st.step)
		},
		"Trial": func(st *stream) {
			before := st.nic.Counters().QPs
			st.nic.Hold("a1", true)
			st.nic.Hold("a2", true)
			st.nic.Blackhole("a0", 0, true)
			st.until("a trial", func() bool { return st.nic.Counters().QPs > before })
			st.Cleanup(func() { st.nic.Hold("", false) })
		},
	}
	for delay := range 8 {
		stages[fmt.Sprint("After", delay)] = func(st *stream) {
			st.nic.Cut(simnic.Cut{Nth: 1, AckOnly: true})
			st.until("the cut", func() bool { _, fired := st.nic.Fired(); return fired })
			during(time.Duration(delay)*400*time.Microsecond, st.step)
		}
	}
	for name, reach := range stages {
		for how := range 8 {
			receiver, deregister, memory := how&1 != 0, how&2 != 0, []memoryKind{hostMemory, dmaBuf}[how/4]
			t.Run(fmt.Sprintf("%s/Receiver=%t,Deregister=%t,Memory=%d", name, receiver, deregister, memory), func(t *testing.T) {
				st := newSite(t, layout{nics: 3, near: 3, memory: memory, seed: 1}).connect().plan(shape{receives: 60, width: 2, size: 500})
				st.until("some traffic", func() bool { return st.delivered >= 3 })
				reach(st)
				st.abandon(receiver, deregister)
			})
		}
	}
}

func TestRegisteringDuringRecovery(t *testing.T) {
	for _, memory := range []memoryKind{hostMemory, peerMemory, dmaBuf} {
		for members := 1; members <= 2; members++ {
			t.Run(fmt.Sprintf("Memory=%d,Members=%d", memory, members), func(t *testing.T) {
				st := newSite(t, layout{near: 2, memory: memory, members: [2]int{members, members}}).connect()
				st.isolate()
				st.nic.KillDevice("a0")
				st.nic.KillDevice("b0")
				st.plan(shape{receives: 10, size: 1000})
				during(5*time.Millisecond, st.step)
				st.nic.Heal()
				st.finish()
				st.awaitRoute("a1", "b1")
				st.prove()
			})
		}
	}
}

// The sender is in doubt, and learns from the notice that its message arrived.
func TestCloseDuringRecoveryFailsNothingDelivered(t *testing.T) {
	st := newSite(t, layout{nics: 1}).connect().plan(shape{receives: 1, size: 100})
	st.nic.Cut(simnic.Cut{Nth: 1, Device: "a0", AckOnly: true})
	st.until("the delivery", func() bool { return st.delivered == 1 })
	st.awaitState("recovering", st.step)
	st.ok(st.rx.Close())
	st.finish()
}

func TestFlushOutlivesASenderThatClosesDuringRecovery(t *testing.T) {
	st := newSite(t, layout{nics: 1, memory: peerMemory}).connect()
	st.prove()
	st.nic.KillDevice("a0")
	st.awaitState("recovering", func() {})
	st.ok(st.tx.Close())
	st.await("the notice", func() bool { return st.rx.Err() != nil })
	st.says(st.rx.Err(), ncclnet.ErrPeerClosed)
	flush := must(st.rx.Flush(st.to.buffer(0, 1, 0)))(st)
	st.await("the flush", func() bool { return must(flush.Test(nil))(st) })
}

// The data path and the devices lie in C memory, so a late call must not reach them.
func TestCallsAfterClose(t *testing.T) {
	st := newSite(t, layout{}).connect()
	st.prove()
	st.ok(st.a.Close())
	<-st.tx.Done()
	st.says(st.tx.Err(), ncclnet.ErrUsage, "closed")
	_, err := st.tx.Send(st.from.buffer(0, 1, 0))
	st.says(err, ncclnet.ErrUsage, "closed")
	_, err = st.tx.Register(verbs.Memory{Addr: st.from.addr, Size: 1})
	st.says(err, ncclnet.ErrUsage, "closed")
	st.ok(st.tx.Deregister(st.from.region))
	st.tx.Abort(errors.New("too late"))
	st.says(st.tx.Err(), ncclnet.ErrUsage, "closed")
}

func TestDialAfterClose(t *testing.T) {
	s := newSite(t, layout{})
	handle := must(s.b.Listen(0))(s).Handle()
	s.ok(s.a.Close())
	_, err := s.a.Dial(0, handle, ncclnet.DialOptions{})
	s.says(err, ncclnet.ErrUsage, "closed")
}
