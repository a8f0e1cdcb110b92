package recovery

import (
	"bytes"
	"cmp"
	"fmt"
	"testing"
	"time"

	"keel/ncclnet"
	"keel/tests/simnic"
	"keel/tests/stopwatch"
)

const stallTimeout = 20 * time.Millisecond

// watchful scales the stall timeout down.
var watchful = env{"NCCL_KEEL_STALL_TIMEOUT": fmt.Sprint(stallTimeout.Seconds())}

// patientSite returns one whose NICs never run out of retries, so that only Keel can end a stall.
func patientSite(tb testing.TB, l layout) *site {
	s := newSite(tb, l)
	s.nic.SetRetryDelay(time.Hour)
	return s
}

// silentFaults raise no event. Each leaves a connection on isolated rails with one route.
var silentFaults = []struct {
	name    string
	inflict func(*site)
	rail    string
}{
	{"Port", func(s *site) { s.nic.Blackhole("a0", 0, true) }, "1"},
	{"FarPort", func(s *site) { s.nic.Blackhole("b0", 0, true) }, "1"},
	{"Outwards", func(s *site) { s.nic.Impair("a0", 1, simnic.Impairment{Mute: true}) }, "1"},
	{"Inwards", func(s *site) { s.nic.Impair("a0", 1, simnic.Impairment{Deaf: true}) }, "1"},
	{"LargePackets", func(s *site) { s.nic.Impair("b0", 1, simnic.Impairment{MaxPacket: 1024}) }, "1"},
	{"QueuePair", func(s *site) { s.nic.BlackholeQP(s.connected("a0", false)[0].Number, true) }, "0"},
}

func TestSilentPathIsLeft(t *testing.T) {
	for _, fault := range silentFaults {
		// With receives posted beforehand it is the data that is lost, and otherwise the credits.
		for _, credited := range []bool{false, true} {
			t.Run(fmt.Sprint(fault.name, "/Credited=", credited), func(t *testing.T) {
				st := patientSite(t, layout{rails: true, env: watchful}).connect().plan(shape{receives: 8, size: 9000})
				if credited {
					st.await("the receives", func() bool { st.ok(st.stepReceiver()); return len(st.groups) == 0 })
					during(2*stallTimeout, func() { st.ok(st.stepReceiver()) })
				}
				fault.inflict(st.site)
				st.finish()
				st.awaitRoute("a"+fault.rail, "b"+fault.rail)
				st.moved(1)
				st.assert(len(st.b.logged("^WARN.*moved from b0-a0.*had no answer for")) == 1, "the line lacks the NICs or the cause")
				tx, rx := st.a.flow(), st.b.flow()
				st.assert(tx.LeftNIC == "a0" && tx.LeftPeerNIC == "b0" && rx.LeftNIC == "b0" && rx.LeftPeerNIC == "a0", "the ends are %+v and %+v", tx, rx)
			})
		}
	}
}

func TestSilentLaneOrMemberIsLeft(t *testing.T) {
	for _, v := range variants {
		t.Run(v.name, func(t *testing.T) {
			v.nics = 3
			v.env = with(v.env, "NCCL_KEEL_STALL_TIMEOUT", fmt.Sprint(stallTimeout.Seconds()))
			st := patientSite(t, v.layout).connect().plan(shape{receives: 30, width: v.width})
			st.until("some traffic", func() bool { return st.delivered >= 5 })
			lanes := st.connected("b0", false)
			st.nic.BlackholeQP(lanes[len(lanes)-1].Number, true)
			st.finish()
			st.await("the count of the move", func() bool { return st.b.flow().Recoveries > 0 })
		})
	}
}

func TestTrafficResumesWithinASecondByDefault(t *testing.T) {
	st := patientSite(t, layout{rails: true}).connect().plan(shape{receives: 8, size: 9000})
	st.nic.Blackhole("b0", 0, true)
	stopwatch.Within(t, time.Second, "the pause", st.finish)
}

func TestStallTimeoutIsTheThreshold(t *testing.T) {
	const timeout = 200 * time.Millisecond
	st := patientSite(t, layout{env: env{"NCCL_KEEL_STALL_TIMEOUT": fmt.Sprint(timeout.Seconds())}}).connect().plan(shape{receives: 8})
	start := time.Now()
	st.nic.Blackhole("a0", 0, true)
	st.finish()
	st.assert(time.Since(start) >= timeout, "it moved after %v", time.Since(start))
}

// Only the NIC's timeout of 4.3 s would repeat a packet that has no other behind it.
func TestLostPacketsCostNoTimeout(t *testing.T) {
	st := patientSite(t, layout{env: watchful}).connect()
	for nth := 1; nth <= 2; nth++ {
		st.nic.LosePacket(nth)
		stopwatch.Within(t, 2*time.Second, "a message", st.plan(shape{receives: 1, size: 100}).finish)
	}
	st.nic.Impair("a0", 1, simnic.Impairment{Loss: 0.1})
	stopwatch.Within(t, 4*time.Second, "a stream", st.plan(shape{receives: 40, depth: 1}).finish)
}

// send moves one message of any size.
func (st *stream) send(size int) {
	st.Helper()
	from, to := st.allocate(size), st.allocate(size)
	st.ok(cmp.Or(st.register(&st.tx.Conn, from), st.register(&st.rx.Conn, to)))
	for at := 0; at < size; at += len(pattern) {
		copy(from.bytes[at:], pattern)
	}
	var send *ncclnet.Request
	receive := must(st.rx.Receive(to.buffer(0, size, 0)))(st)
	st.await("the credit", func() bool {
		send = must(st.tx.Send(from.buffer(0, size, 0)))(st)
		return send != nil
	})
	for _, r := range []*ncclnet.Request{send, receive} {
		st.await("the message", func() bool { return must(r.Test(nil))(st) })
	}
	st.assert(bytes.Equal(from.bytes, to.bytes), "the message is wrong")
}

func TestNoFalseMove(t *testing.T) {
	const while = 10 * stallTimeout
	idle := func() {}
	for name, stall := range map[string]func(*stream){
		"LargeMessageOnASlowLink": func(st *stream) {
			size := 1 << 30
			if testing.Short() {
				size = 4 << 20
			}
			st.nic.Impair("a0", 1, simnic.Impairment{Rate: min(5*size, 1<<30)})
			st.send(size)
		},
		"CallerDoesNotPoll": func(st *stream) {
			st.plan(shape{receives: 20}).until("a send", func() bool { return len(st.sends) > 0 || st.delivered > 0 })
			during(while, idle)
		},
		"LateReceive": func(st *stream) {
			st.plan(shape{receives: 20})
			during(while, func() { st.ok(st.stepSender()) })
		},
		"LateSend": func(st *stream) {
			st.plan(shape{receives: 20})
			during(while, func() { st.ok(st.stepReceiver()) })
		},
		"AllPathsCongested": func(st *stream) {
			st.plan(shape{receives: 20})
			before := st.nic.Counters().QPs
			st.nic.Hold("", true)
			st.until("a search", func() bool { return st.nic.Counters().QPs > before })
			during(while, st.step)
			st.nic.Hold("", false)
		},
		// The old path has all of its retries left when the fault ends.
		"NoSpareIsBetter": func(st *stream) {
			st.plan(shape{receives: 20})
			st.isolate()
			during(2*while, st.step)
			st.nic.Heal()
		},
	} {
		t.Run(name, func(t *testing.T) {
			st := patientSite(t, layout{env: watchful}).connect()
			st.prove()
			before := st.connected("a0", false)[0].Number
			stall(st)
			st.finish()
			st.await("the trial's end", func() bool { return st.nic.Counters().QPs == 2 })
			st.moved(0)
			st.assert(st.connected("a0", false)[0].Number == before, "the queue pair was replaced")
			st.assert(len(st.a.logged("^WARN"))+len(st.b.logged("^WARN")) == 0, "there was a warning")
		})
	}
}

func TestStallTimeoutOfZeroLeavesItToTheNIC(t *testing.T) {
	st := patientSite(t, layout{env: env{"NCCL_KEEL_STALL_TIMEOUT": "0"}}).connect().plan(shape{receives: 8})
	st.nic.Blackhole("a0", 0, true)
	during(time.Second, func() {
		st.step()
		st.assert(st.nic.Counters().QPs == 2, "it is looking for another path")
	})
	st.nic.Heal()
	st.finish()
	st.moved(0)
}

// crowd is many connections between the two hosts.
type crowd []*stream

func (s *site) connectMany(n int) (c crowd) {
	for range n {
		c = append(c, s.connect())
	}
	return c
}

func (c crowd) plan() {
	for _, st := range c {
		st.plan(shape{receives: 1, size: 100})
	}
}

func (c crowd) step() (left int) {
	for _, st := range c {
		st.step()
		left += st.left()
	}
	return left
}

func (c crowd) finish() { c[0].countDown("all streams", c.step) }

// countDown waits until nothing is left, for as long as that keeps getting less.
func (s *site) countDown(what string, left func() int) {
	s.Helper()
	for least := left(); least > 0; {
		before := least
		s.await(what, func() bool {
			least = left()
			return least < before
		})
	}
}

// crowdSize is 1,000 unless tests are to be short.
func crowdSize() int {
	if testing.Short() {
		return 100
	}
	return 1000
}

func TestProbesOfManyStalledConnectionsAreBounded(t *testing.T) {
	// Each search tries four pairs of NICs, with a queue pair at each end, for a quarter of a second at least.
	const searches, qpsOfASearch, searchTime = 32, 8, 250 * time.Millisecond
	s := patientSite(t, layout{env: watchful})
	c := s.connectMany(crowdSize())
	c.plan()
	before := s.nic.Counters().QPs
	s.nic.Hold("", true)
	start := time.Now()
	trials := map[uint32]bool{}
	look := func() {
		c.step()
		qps := s.nic.QPs()
		// The follower lets go of a trial a moment after the leader has begun the next.
		s.assert(len(qps) <= before+searches*qpsOfASearch*3/2, "%d queue pairs for %d connections", len(qps), len(c))
		for _, qp := range qps {
			trials[qp.Number] = true
		}
	}
	s.await("the searches", func() bool { look(); return len(trials) > before })
	during(2*searchTime, look)
	rounds := 1 + int(time.Since(start)/searchTime)
	s.assert(len(trials)-before <= rounds*searches*qpsOfASearch, "%d queue pairs were made in %v", len(trials)-before, time.Since(start))
	s.nic.Hold("", false)
	c.finish()
	s.assert(s.b.report().Recoveries == 0, "%d connections moved", s.b.report().Recoveries)

	c.plan()
	s.nic.Blackhole("a0", 0, true)
	c.finish()
}
