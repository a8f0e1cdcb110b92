package simnic_test

import (
	"bytes"
	"errors"
	"runtime/debug"
	"slices"
	"testing"

	"golang.org/x/sys/unix"

	"keel/tests/simnic"
	"keel/verbs"
)

func expectErrno(t *testing.T, err error, want unix.Errno) {
	t.Helper()
	if !errors.Is(err, want) {
		t.Errorf("got %v, want %v", err, want)
	}
}

// transfer is a request in the making.
type transfer struct {
	op               verbs.Opcode
	local, remote    verbs.Addr
	lkey, rkey, size uint32
}

func TestBadRequestsFailAndMoveNothing(t *testing.T) {
	for name, c := range map[string]struct {
		options
		spoil  func(x *transfer, a, b *end)
		status verbs.Status
		rule   string
	}{
		"rkey as lkey":     {spoil: func(x *transfer, a, _ *end) { x.lkey = a.mr.RKey }, status: verbs.LocalProtection, rule: "key"},
		"lkey as rkey":     {spoil: func(x *transfer, _, b *end) { x.rkey = b.mr.LKey }, status: verbs.RemoteAccess, rule: "key"},
		"zero rkey":        {spoil: func(x *transfer, _, _ *end) { x.rkey = 0 }, status: verbs.RemoteAccess, rule: "key"},
		"another domain's": {spoil: func(x *transfer, a, b *end) { x.rkey = a.register(b.memory(), everything).RKey }, status: verbs.RemoteAccess, rule: "key"},
		"local overrun":    {spoil: func(x *transfer, _, _ *end) { x.local += bufferSize - 7 }, status: verbs.LocalProtection, rule: "bounds"},
		"remote overrun":   {spoil: func(x *transfer, _, _ *end) { x.remote += bufferSize - 7 }, status: verbs.RemoteAccess, rule: "bounds"},
		"remote underrun":  {spoil: func(x *transfer, _, _ *end) { x.remote-- }, status: verbs.RemoteAccess, rule: "bounds"},
		"read-only target": {spoil: func(x *transfer, _, b *end) { x.rkey = b.register(b.memory(), verbs.RemoteRead).RKey }, status: verbs.RemoteAccess, rule: "access"},
		"read into read-only": {
			spoil:  func(x *transfer, a, _ *end) { x.op, x.lkey = verbs.Read, a.register(a.memory(), 0).LKey },
			status: verbs.LocalProtection, rule: "access",
		},
		"atomic without the right": {
			spoil: func(x *transfer, _, b *end) {
				x.op, x.rkey = verbs.FetchAdd, b.register(b.memory(), everything&^verbs.RemoteAtomic).RKey
			},
			status: verbs.RemoteAccess, rule: "access",
		},
		"QP without the right": {options: options{qpAccess: verbs.RemoteRead}, status: remoteInvalid, rule: "access"},
		"misaligned atomic":    {spoil: func(x *transfer, _, _ *end) { x.op, x.remote = verbs.FetchAdd, x.remote+4 }, status: remoteInvalid, rule: "alignment"},
		"too long":             {spoil: func(x *transfer, _, _ *end) { x.size = 8193 }, status: localLength, rule: "message-size"},
		"MTUs differ": {
			options{route: func(_, b *verbs.Route) { b.MTU = 1024 }}, func(x *transfer, _, _ *end) { x.size = 1025 }, remoteInvalid, "mtu",
		},
		"more reads than the peer takes": {
			options{route: func(_, b *verbs.Route) { b.Reads = 1 }}, func(x *transfer, _, _ *end) { x.op = verbs.Read }, remoteInvalid, "reads",
		},
		"PSNs differ": {options: options{route: func(a, _ *verbs.Route) { a.LocalPSN++ }}, status: verbs.RetryExceeded, rule: "psn"},
	} {
		t.Run(name, func(t *testing.T) {
			inBothModes(t, func(t *testing.T, config simnic.Config) {
				config.Devices[0].Ports = []simnic.Port{{MaxMessage: 8192}}
				c.nic = &config
				nic, a, b := newPair(t, c.options)
				copy(a.buffer, bytes.Repeat([]byte{1}, bufferSize))
				x := transfer{verbs.Write, a.addr, b.addr, a.mr.LKey, b.mr.RKey, 8}
				if c.spoil != nil {
					c.spoil(&x, a, b)
				}
				var w verbs.WR
				if w.Set(x.op, 1, x.local, x.lkey, x.remote, x.rkey, x.size); x.op == verbs.FetchAdd {
					w.SetFetchAdd(1, x.local, x.lkey, x.remote, x.rkey, 1)
				}
				check(t, a.qp.Post(w))
				a.post(verbs.Write, 2, b, 8)
				if wc := a.expect(1, c.status); wc.Bytes != 0xa5a5a5a5 {
					t.Errorf("a failed completion has a plausible length: %+v", wc)
				}
				a.expect(2, verbs.Flushed)
				if bytes.Contains(b.buffer, []byte{1}) || bytes.Contains(a.buffer, []byte{0}) {
					t.Error("data moved")
				}
				expectRules(t, nic, c.rule)
			})
		})
	}
}

func TestEndedRegistrations(t *testing.T) {
	ended := func(e *end, before func(*verbs.MR)) *verbs.MR {
		mr, err := e.pd.Register(e.memory(), everything)
		check(e.t, err)
		before(mr)
		check(e.t, mr.Close())
		return mr
	}
	t.Run("at the target", func(t *testing.T) {
		_, a, b := newPair(t, options{})
		check(t, b.qp.PostReceives(2, 1))
		b.mr = ended(b, func(*verbs.MR) {})
		a.post(verbs.Write, 1, b, 8)
		a.expect(1, verbs.RemoteAccess)
		b.expect(2, verbs.Flushed)
		if event := b.expectEvent(verbs.QPFailed); event.QP != b.qp.Number {
			t.Errorf("got %+v, want QP %d", event, b.qp.Number)
		}
	})
	t.Run("under a request", func(t *testing.T) {
		nic, a, b := newPair(t, options{})
		nic.Hold("sim1", true)
		ended(a, func(mr *verbs.MR) { a.mr = mr; a.post(verbs.Write, 1, b, 8) })
		nic.Hold("sim1", false)
		a.expect(1, verbs.LocalProtection)
	})
	t.Run("before a request", func(t *testing.T) {
		nic, a, b := newPair(t, options{})
		a.mr = ended(a, func(*verbs.MR) {})
		a.post(verbs.Write, 1, b, 8)
		a.expect(1, verbs.LocalProtection)
		expectRules(t, nic, "stale")
	})
}

func TestSlotsAreHeldUntilALaterCompletionIsPolled(t *testing.T) {
	nic, a, b := newPair(t, options{})
	quiet := a.request(verbs.Write, 0, b, 8)
	quiet.Flags = 0
	for range 2 {
		for range depth - 1 {
			check(t, a.qp.Post(quiet))
		}
		a.post(verbs.Write, 1, b, 8)
		expectErrno(t, a.qp.Post(quiet), unix.ENOMEM)
		a.expect(1, verbs.Success)
	}
	check(t, b.qp.PostReceives(2, depth))
	a.post(verbs.WriteImm, 1, b, 0)
	expectErrno(t, b.qp.PostReceives(2, 1), unix.ENOMEM)
	b.expect(2, verbs.Success)
	check(t, b.qp.PostReceives(2, 1))
	expectRules(t, nic, "sq-overflow", "sq-overflow", "rq-overflow")
}

func TestCQOverflow(t *testing.T) {
	nic, a, b := newPair(t, options{cqes: 3})
	for range 4 {
		a.post(verbs.Write, 1, b, 8)
	}
	for range 3 {
		a.expect(1, verbs.Success)
	}
	a.post(verbs.Write, 2, b, 8)
	a.expectNothing()
	if e := a.expectEvent(verbs.CQFailed); e.CQ != a.cq.Raw() {
		t.Errorf("the event names the CQ at %#x, want %#x", e.CQ, a.cq.Raw())
	}
	expectRules(t, nic, "cq-overflow")
}

func TestKilledQPCompletesNothing(t *testing.T) {
	nic, a, b := newPair(t, options{})
	nic.HoldQP(a.qp.Number, true)
	a.post(verbs.Write, 1, b, 8)
	check(t, a.qp.PostReceives(2, 1))
	nic.KillQP(a.qp.Number)
	a.post(verbs.Write, 3, b, 8)
	a.expectNothing()
	if e := a.expectEvent(verbs.QPFailed); e.QP != a.qp.Number || !e.Fatal {
		t.Errorf("got %+v, want a fatal event of QP %d", e, a.qp.Number)
	}
}

func TestHaltFlushesEverything(t *testing.T) {
	nic, a, b := newPair(t, options{})
	nic.HoldQP(a.qp.Number, true)
	quiet := a.request(verbs.Write, 1, b, 8)
	quiet.Flags = 0
	check(t, a.qp.Post(quiet))
	check(t, a.qp.PostReceives(2, 1))
	check(t, a.qp.Halt())
	a.post(verbs.Write, 3, b, 8)
	check(t, a.qp.PostReceives(4, 1))
	for id := range uint64(4) {
		a.expect(id+1, verbs.Flushed)
	}
	b.post(verbs.Write, 5, a, 8)
	b.expect(5, verbs.RetryExceeded)
}

func TestRefusedPosts(t *testing.T) {
	nic, a, b := newPair(t, options{nic: &simnic.Config{Devices: []simnic.Device{{NoAtomics: true}}}, disconnected: true})
	expectErrno(t, a.qp.Post(a.request(verbs.Write, 1, b, 8)), unix.EINVAL)
	check(t, a.qp.Connect(a.route))
	expectErrno(t, a.qp.Connect(a.route), unix.EINVAL)
	for _, w := range []verbs.WR{a.request(verbs.Write, 1, b, 65), a.request(verbs.Read, 1, b, 8)} {
		w.Flags = verbs.Inline
		expectErrno(t, a.qp.Post(w), unix.EINVAL)
	}
	expectErrno(t, a.qp.Post(a.request(verbs.FetchAdd, 1, b, 8)), unix.EINVAL)
	expectRules(t, nic, "state", "state", "inline", "inline", "opcode")
}

func TestAttributesOutOfRange(t *testing.T) {
	for name, spoil := range map[string]func(r *verbs.Route){
		"MTU above the port's": func(r *verbs.Route) { r.MTU = 4096 },
		"RoCE without a GID":   func(r *verbs.Route) { r.Global = false },
		"reads":                func(r *verbs.Route) { r.Reads = 17 },
		"timeout":              func(r *verbs.Route) { r.Timeout = 32 },
		"retries":              func(r *verbs.Route) { r.Retries = 8 },
		"service level":        func(r *verbs.Route) { r.SL = 16 },
	} {
		t.Run(name, func(t *testing.T) {
			nic, a, _ := newPair(t, options{nic: &simnic.Config{Devices: []simnic.Device{{Ports: []simnic.Port{{MTU: 1024}}}}}, disconnected: true})
			a.route.MTU = 1024
			spoil(&a.route)
			expectErrno(t, a.qp.Connect(a.route), unix.EINVAL)
			expectRules(t, nic, "attribute")
		})
	}
}

func TestObjectsInUseStay(t *testing.T) {
	nic, a, _ := newPair(t, options{})
	expectErrno(t, a.cq.Close(), unix.EBUSY)
	expectErrno(t, a.pd.Close(), unix.EBUSY)
	// The binding has refused before the NIC could.
	expectRules(t, nic)
}

func TestRefusedRegistrations(t *testing.T) {
	nic, a, _ := newPair(t, options{})
	_, err := a.pd.Register(a.memory(), verbs.RemoteWrite)
	expectErrno(t, err, unix.EINVAL)
	_, err = a.pd.Register(verbs.Memory{Addr: 4096, Size: 1}, everything)
	expectErrno(t, err, unix.EFAULT)
	gpu, err := nic.AllocGPU(1)
	check(t, err)
	defer gpu.Free()
	_, err = a.pd.Register(verbs.Memory{Addr: verbs.Addr(gpu.Addr), Size: 1, GPU: true}, everything)
	expectErrno(t, err, unix.EFAULT)
	expectRules(t, nic, "access")
}

func TestGPUMemory(t *testing.T) {
	nic, a, b := newPair(t, options{nic: &simnic.Config{Devices: []simnic.Device{{DMABuf: true}}, Peermem: true}})
	gpu, err := nic.AllocGPU(2 * bufferSize)
	check(t, err)
	fd, err := gpu.DMABuf()
	check(t, err)
	upper := verbs.Memory{Addr: verbs.Addr(gpu.Addr) + bufferSize, Size: bufferSize, GPU: true}
	byAddress := b.register(upper, everything)
	upper.DMABuf = &verbs.DMABuf{FD: fd, Offset: bufferSize}
	byDescriptor := b.register(upper, everything)
	_, err = b.pd.Register(verbs.Memory{Addr: upper.Addr, Size: bufferSize + 1, DMABuf: upper.DMABuf}, everything)
	expectErrno(t, err, unix.EINVAL)
	check(t, unix.Close(fd))
	_, err = b.pd.Register(upper, everything)
	expectErrno(t, err, unix.EBADF)

	b.addr = upper.Addr
	for i, mr := range []*verbs.MR{byAddress, byDescriptor} {
		a.buffer[0], b.mr = byte(i+1), mr
		a.post(verbs.Write, 1, b, 1)
		if a.expect(1, verbs.Success); gpu.Bytes[bufferSize] != a.buffer[0] {
			t.Errorf("write %d did not reach the GPU", i)
		}
	}
	w := b.request(verbs.Write, 1, a, 8)
	w.Flags = verbs.Inline
	expectErrno(t, b.qp.Post(w), unix.EFAULT)
	if !faults(upper.Addr) {
		t.Error("the CPU can write GPU memory")
	}
	gpu.Free()
	expectRules(t, nic, "dmabuf", "dmabuf", "gpu", "gpu")
}

func faults(addr verbs.Addr) (faulted bool) {
	defer debug.SetPanicOnFault(debug.SetPanicOnFault(true))
	defer func() { faulted = recover() != nil }()
	slices.Reverse(addr.Bytes(8))
	return false
}
