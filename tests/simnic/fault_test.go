package simnic_test

import (
	"encoding/binary"
	"fmt"
	"slices"
	"testing"
	"time"

	"golang.org/x/sys/unix"

	"keel/tests/simnic"
	"keel/verbs"
)

func TestFailCall(t *testing.T) {
	nic, a, b := newPair(t, options{})
	calls := func() (failed []int) {
		_, query := a.device.Port(1)
		send := a.qp.Post(a.request(verbs.Write, 1, b, 8))
		receive := a.qp.PostReceives(1, 1)
		_, _, poll := a.cq.Poll()
		for i, err := range []error{query, send, receive, poll} {
			if err != nil {
				failed = append(failed, i+1)
			}
		}
		return failed
	}
	for _, c := range []struct {
		fault  simnic.CallFault
		failed []int
		first  string
	}{
		{simnic.CallFault{Nth: 2}, []int{2}, "ibv_post_send"},
		{simnic.CallFault{Nth: 1, Onwards: true}, []int{1, 2, 3}, "ibv_query_port"},
		{simnic.CallFault{Nth: 1, Only: "ibv_post_recv"}, []int{3}, "ibv_post_recv"},
		{simnic.CallFault{Nth: 1, Only: "ibv_poll_cq"}, []int{4}, "ibv_poll_cq"},
		{simnic.CallFault{Nth: 4}, nil, ""},
	} {
		nic.Reset()
		nic.FailCall(c.fault)
		failed := calls()
		if first, fired := nic.Fired(); !slices.Equal(failed, c.failed) || first != c.first || fired != (first != "") {
			t.Errorf("%+v failed calls %v, first %q", c.fault, failed, first)
		}
	}
	nic.FailCall(simnic.CallFault{Nth: 2, Releases: true, Errno: unix.EIO})
	pd, err := a.device.NewPD()
	check(t, err)
	expectErrno(t, pd.Close(), unix.EIO)
}

func TestFailWR(t *testing.T) {
	inBothModes(t, func(t *testing.T, config simnic.Config) {
		nic, a, b := newPair(t, options{nic: &config})
		nic.FailWR(2, uint32(verbs.RemoteOperation))
		for id, status := range []verbs.Status{verbs.Success, verbs.RemoteOperation, verbs.Flushed} {
			a.post(verbs.FetchAdd, uint64(id), b, 8)
			a.expect(uint64(id), status)
		}
		expectSum(t, b, 1)
	})
}

func expectSum(t *testing.T, e *end, want uint64) {
	t.Helper()
	if got := binary.NativeEndian.Uint64(e.buffer); got != want {
		t.Errorf("%d additions took effect, want %d", got, want)
	}
}

func TestCut(t *testing.T) {
	for _, cut := range []simnic.Cut{{Nth: 2}, {Nth: 2, AckOnly: true}, {Nth: 2, Device: "sim0", AtTarget: true, PortDown: true}} {
		t.Run(fmt.Sprint(cut), func(t *testing.T) {
			inBothModes(t, func(t *testing.T, config simnic.Config) {
				nic, a, b := newPair(t, options{nic: &config})
				nic.Cut(cut)
				for id := range uint64(3) {
					a.post(verbs.FetchAdd, id, b, 8)
				}
				for id, status := range []verbs.Status{verbs.Success, verbs.RetryExceeded, verbs.Flushed} {
					a.expect(uint64(id), status)
				}
				expectSum(t, b, map[bool]uint64{false: 1, true: 2}[cut.AckOnly])
				if cut.PortDown {
					b.expectEvent(verbs.PortDown)
				}
			})
		})
	}
}

func TestARetryTakesEffectOnce(t *testing.T) {
	for _, ackOnly := range []bool{false, true} {
		t.Run(fmt.Sprint("ack only ", ackOnly), func(t *testing.T) {
			nic, a, b := newPair(t, options{})
			nic.SetRetryDelay(time.Minute)
			nic.Cut(simnic.Cut{Nth: 1, AckOnly: ackOnly})
			a.post(verbs.FetchAdd, 1, b, 8)
			a.expectNothing()
			nic.Heal()
			a.expect(1, verbs.Success)
			expectSum(t, b, 1)
		})
	}
}

func TestBrokenPaths(t *testing.T) {
	for name, c := range map[string]struct {
		breakIt func(*simnic.NIC)
		event   verbs.EventKind
		status  verbs.Status
	}{
		"blackhole":    {func(n *simnic.NIC) { n.Blackhole("sim1", 1, true) }, verbs.Notice, verbs.RetryExceeded},
		"port down":    {func(n *simnic.NIC) { n.PortDown("sim0", 1) }, verbs.PortDown, verbs.RetryExceeded},
		"new address":  {func(n *simnic.NIC) { n.SetGID("sim0", 1, 1, simnic.V2("10.9.9.9")) }, verbs.AddressChanged, verbs.RetryExceeded},
		"fatal device": {func(n *simnic.NIC) { n.KillDevice("sim0") }, verbs.DeviceFailed, verbs.Flushed},
	} {
		t.Run(name, func(t *testing.T) {
			nic, a, b := newPair(t, options{})
			a.post(verbs.FetchAdd, 1, b, 8)
			a.expect(1, verbs.Success)
			c.breakIt(nic)
			a.post(verbs.FetchAdd, 2, b, 8)
			a.expect(2, c.status)
			expectSum(t, b, 1)
			if c.event != verbs.Notice {
				a.expectEvent(c.event)
			}
		})
	}
}

func TestTimeoutZeroRetriesForEver(t *testing.T) {
	nic, a, b := newPair(t, options{route: func(a, _ *verbs.Route) { a.Timeout = 0 }})
	nic.PortDown("", 0)
	a.post(verbs.Write, 1, b, 8)
	a.expectNothing()
	nic.PortUp("", 0)
	a.expect(1, verbs.Success)
}
