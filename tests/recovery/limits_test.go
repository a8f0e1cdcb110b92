package recovery

import (
	"fmt"
	"os"
	"runtime"
	"testing"
	"time"

	"golang.org/x/sys/unix"

	"keel/ncclnet"
	"keel/tests/seed"
	"keel/tests/simnic"
)

func TestFlapUnderALimitOnLockedMemory(t *testing.T) {
	const buffer = 8 << 20
	for name, c := range map[string]struct {
		room    int
		retries time.Duration
	}{
		"NoRoomForTheBuffers":   {buffer / 2, time.Hour},
		"NoRoomForAQueue":       {0, time.Hour},
		"AfterTheLastRetry":     {buffer / 2, time.Millisecond},
		"RoomForOneEndsBuffers": {buffer * 3 / 2, time.Hour},
	} {
		t.Run(name, func(t *testing.T) {
			st := newSite(t, layout{rails: true, env: watchful}).connect().plan(shape{receives: 20})
			st.ok(st.register(&st.tx.Conn, st.allocate(buffer)))
			st.ok(st.register(&st.rx.Conn, st.allocate(buffer)))
			pinned := st.nic.Pinned()
			st.nic.LimitPinned(pinned + c.room)
			st.nic.SetRetryDelay(c.retries)
			st.nic.PortDown("a0", 0)
			during(5*stallTimeout, st.step)
			st.nic.Heal()
			st.finish()
			st.awaitRoute("a0", "b0")
			st.await("the spare's memory", func() bool { return st.nic.Pinned() == pinned })
		})
	}
}

// NCCL's own transport would have had room for the second buffer.
func TestSpareGivesUpLockedMemoryThatARegistrationNeeds(t *testing.T) {
	const buffer = 8 << 20
	st := newSite(t, layout{rails: true}).connect().plan(shape{receives: 20})
	st.ok(st.register(&st.rx.Conn, st.allocate(buffer)))
	st.nic.LimitPinned(st.nic.Pinned() + buffer*3/2)
	st.nic.PortDown("a0", 0)
	st.awaitRoute("a1", "b1")
	st.ok(st.register(&st.rx.Conn, st.allocate(buffer)))
	st.nic.Heal()
	st.finish()
}

func threads(tb testing.TB) int { return len(must(os.ReadDir("/proc/self/task"))(tb)) }

func TestThreadsDoNotGrowWithConnections(t *testing.T) {
	const most = 16
	s := patientSite(t, layout{rails: true, env: env{"NCCL_KEEL_FAILBACK_DELAY": "0.02"}})
	// Go gives a call a thread only if it takes a while. The calls are that slow at the start
	// of each step, when all connections want one, and then quick so that the test ends.
	sleepers := 0
	slowly := func(step func()) {
		const slow, quick = 20 * time.Millisecond, 50 * time.Microsecond
		s.nic.DelayCalls("", slow)
		step()
		time.Sleep(8 * slow)
		_, atOnce := s.nic.Sleepers()
		sleepers = max(sleepers, atOnce)
		s.nic.DelayCalls("", quick)
	}
	flap := func(c crowd) {
		c.plan()
		slowly(func() { s.nic.PortDown("a0", 0) })
		c.finish()
		slowly(s.nic.Heal)
		s.countDown("all to return", func() (away int) {
			time.Sleep(10 * time.Millisecond)
			for _, f := range s.b.report().Flows {
				if f.State != "ok" {
					away++
				}
			}
			return away
		})
	}
	c := s.connectMany(1)
	flap(c)
	before := threads(t)

	// All are dialled before any is waited for.
	listeners := map[*stream]*ncclnet.Listener{}
	slowly(func() {
		for len(c) < crowdSize() {
			l := must(s.b.Listen(0))(s)
			st := &stream{site: s, tx: must(s.a.Dial(0, l.Handle(), ncclnet.DialOptions{}))(s)}
			listeners[st] = l
			c = append(c, st)
		}
	})
	for st, l := range listeners {
		s.await("a connection", func() bool {
			if st.rx == nil {
				st.rx = must(l.Accept())(s)
			}
			return must(st.tx.Connected())(s) && st.rx != nil
		})
	}
	flap(c)
	t.Logf("%d connections took %d more threads than one; at most %d were in control calls at once", len(c), threads(t)-before, sleepers)
	// On a busy machine Go also replaces threads that are merely waiting for a processor in a short call.
	s.assert(sleepers <= most && threads(t) <= before+2*most, "too many threads")
	s.nic.DelayCalls("", 0)
}

func TestClosingDoesNotWaitBehindConnecting(t *testing.T) {
	s := newSite(t, layout{})
	st := s.connect()
	st.prove()
	s.nic.DelayCalls("ibv_create_cq", time.Second/2)
	for range 20 {
		must(s.a.Dial(0, must(s.b.Listen(0))(s).Handle(), ncclnet.DialOptions{}))(s)
	}
	s.await("the workers to be busy", func() bool { now, _ := s.nic.Sleepers(); return now > 0 })
	s.ok(st.rx.Deregister(st.to.region))
	s.ok(st.rx.Close())
	s.assert(s.nic.Counters().CQs < 20, "closing waited for the queues of other connections")
	s.nic.DelayCalls("", 0)
}

// A caller whose test finds the owner word taken sees no progress, and iflush waits for it.
func TestFenceLeavesTheOwnerWordToTheCaller(t *testing.T) {
	st := newSite(t, layout{nics: 1, memory: peerMemory}).connect()
	st.prove()
	st.nic.DelayCalls("ibv_modify_qp", 300*time.Millisecond)
	st.nic.KillQP(st.connected("a0", false)[0].Number)
	// The sender is fenced first, and then the receiver.
	st.await("the sender's fence", func() bool { return st.a.flow().State == "recovering" })
	st.await("a flush in the middle of the receiver's fence", func() bool {
		fencing := func() bool {
			sleepers, _ := st.nic.Sleepers()
			return sleepers > 0 && len(st.connected("a0", false)) == 0 && len(st.connected("b0", false)) == 1
		}
		began := fencing()
		flush := must(st.rx.Flush(st.to.buffer(0, 1, 0)))(st)
		st.await("the flush", func() bool { return must(flush.Test(nil))(st) })
		return began && fencing()
	})
	st.nic.DelayCalls("", 0)
	st.prove()
}

// NCCL pins its threads near their GPU only after it has loaded the plugin.
func TestQueuesAreMadeWhereTheCallerRuns(t *testing.T) {
	st := newSite(t, layout{rails: true})
	var all, one unix.CPUSet
	st.ok(unix.SchedGetaffinity(0, &all))
	cpu := 0
	for !all.IsSet(cpu) {
		cpu++
	}
	one.Set(cpu)
	runtime.LockOSThread()
	defer runtime.UnlockOSThread()
	st.ok(unix.SchedSetaffinity(0, &one))
	defer func() { st.ok(unix.SchedSetaffinity(0, &all)) }()
	st.connect()
	for _, rail := range []string{"0", "1"} {
		st.awaitRoute("a"+rail, "b"+rail)
		for _, qp := range st.nic.QPs() {
			st.assert(qp.CreatorCPUs == 1<<cpu, "QP %d on %s was made by a thread that may run on %#b", qp.Number, qp.Device, qp.CreatorCPUs)
		}
		st.nic.PortDown("a0", 0)
	}
}

// Each verbs call of a move fails in turn: once, or until the fault has passed. The connection must
// come through, and the site's end checks that nothing has leaked.
func TestFaultSweepOfAMove(t *testing.T) {
	for name, c := range map[string]struct {
		layout
		fault func(*site)
	}{
		"PortDown":     {layout{rails: true}, func(s *site) { s.nic.PortDown("a0", 0) }},
		"DeadNIC":      {layout{rails: true, near: 2, memory: dmaBuf}, func(s *site) { s.nic.KillDevice("b0") }},
		"Silence":      {layout{rails: true}, func(s *site) { s.nic.Blackhole("a0", 0, true) }},
		"DistantSpare": {layout{rails: true, memory: peerMemory, env: anywhere}, func(s *site) { s.nic.PortDown("b0", 0) }},
	} {
		c.env = with(with(c.env, "NCCL_KEEL_STALL_TIMEOUT", "0.004"), "NCCL_KEEL_FAILBACK_DELAY", "0.01")
		for _, call := range []string{"ibv_query_port", "ibv_query_gid", "ibv_create_cq", "ibv_create_qp", "ibv_modify_qp", "ibv_reg_mr", "ibv_reg_dmabuf_mr", "ibv_destroy_qp", "ibv_destroy_cq", "ibv_dereg_mr"} {
			first, step := seed.Sample(8)
			for nth, fired := first, true; fired; nth += step {
				fired = false
				t.Run(fmt.Sprint(name, "/", call, "/", nth), func(t *testing.T) {
					st := patientSite(t, c.layout).connect().plan(shape{receives: 4, size: 1000})
					st.nic.FailCall(simnic.CallFault{Nth: nth, Only: call})
					c.fault(st.site)
					st.finish()
					st.nic.FailCall(simnic.CallFault{})
					_, fired = st.nic.Fired()
					st.assert(fired || nth > 1 || call != "ibv_create_qp", "the fault never fired")
				})
			}
		}
	}
}

func TestSpareGivesUpLockedMemoryThatANewConnectionNeeds(t *testing.T) {
	st := newSite(t, layout{rails: true}).connect().plan(shape{receives: 20})
	st.ok(st.register(&st.rx.Conn, st.allocate(8<<20)))
	st.nic.PortDown("a0", 0)
	st.awaitRoute("a1", "b1")
	st.nic.Heal()
	st.nic.LimitPinned(st.nic.Pinned())
	st.site.connect().prove()
	st.finish()
}

func TestSpareThatCannotBeBuiltDoesNotEndConnecting(t *testing.T) {
	s := newSite(t, layout{rails: true, adjust: func(c *simnic.Config) {
		c.Devices[1].MaxCQEs = 1
		c.Devices[3].MaxCQEs = 1
	}})
	s.nic.PortDown("a0", 0)
	defer time.AfterFunc(50*time.Millisecond, s.nic.Heal).Stop()
	s.connect().prove()
	s.awaitRoute("a0", "b0")
	s.nic.TakeViolations()
}

func TestDescriptorThatCannotBeKeptCostsOnlyTheSpare(t *testing.T) {
	s := newSite(t, layout{near: 2, memory: dmaBuf})
	st := s.connect()
	var limit unix.Rlimit
	s.ok(unix.Getrlimit(unix.RLIMIT_NOFILE, &limit))
	defer func() { s.ok(unix.Setrlimit(unix.RLIMIT_NOFILE, &limit)) }()
	m := s.allocate(4096)
	// This leaves one descriptor, which is the caller's own for the dma-buf.
	free := must(m.gpu.DMABuf())(s)
	s.ok(unix.Close(free))
	s.ok(unix.Setrlimit(unix.RLIMIT_NOFILE, &unix.Rlimit{Cur: uint64(free + 1), Max: limit.Max}))
	s.ok(s.register(&st.rx.Conn, m))
	s.assert(len(s.b.logged("the connection has no spare")) == 1, "the log does not tell")
}
