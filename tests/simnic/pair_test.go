package simnic_test

import (
	"slices"
	"testing"
	"time"

	"keel/internal/cmem"
	"keel/tests/simnic"
	"keel/verbs"
)

const (
	remote     = verbs.RemoteWrite | verbs.RemoteRead | verbs.RemoteAtomic
	everything = verbs.LocalWrite | remote
	bufferSize = 64 << 10
	depth      = 8

	localLength   verbs.Status = 1
	remoteInvalid verbs.Status = 9
)

// end is one side of a connection. What a test does not set is valid.
type end struct {
	t      *testing.T
	device *verbs.Device
	pd     *verbs.PD
	cq     *verbs.CQ
	qp     *verbs.QP
	mr     *verbs.MR
	buffer []byte
	addr   verbs.Addr
	// route leads to the other end.
	route verbs.Route
}

type options struct {
	nic          *simnic.Config
	depth, cqes  int
	qpAccess     verbs.Access
	route        func(a, b *verbs.Route)
	disconnected bool
}

func check(t testing.TB, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

func closeAtEnd(t testing.TB, object interface{ Close() error }) {
	t.Cleanup(func() { check(t, object.Close()) })
}

func openDevices(t testing.TB) []*verbs.Device {
	devices, err := verbs.OpenDevices(nil)
	check(t, err)
	for _, d := range devices {
		closeAtEnd(t, d)
	}
	return devices
}

// newPair joins the first device to the last.
func newPair(t *testing.T, o options) (nic *simnic.NIC, a, b *end) {
	t.Helper()
	config := simnic.Default()
	if o.nic != nil {
		config = *o.nic
	}
	if config.RetryDelay == 0 {
		config.RetryDelay = 2 * time.Millisecond
	}
	nic = simnic.Start(t, config)
	a, b = join(t, openDevices(t), o)
	return nic, a, b
}

func join(t *testing.T, devices []*verbs.Device, o options) (a, b *end) {
	t.Helper()
	a, b = newEnd(t, devices[0], o), newEnd(t, devices[len(devices)-1], o)
	a.aimAt(b)
	b.aimAt(a)
	if o.route != nil {
		o.route(&a.route, &b.route)
	}
	if !o.disconnected {
		check(t, a.qp.Connect(a.route))
		check(t, b.qp.Connect(b.route))
	}
	return a, b
}

func newEnd(t *testing.T, d *verbs.Device, o options) *end {
	t.Helper()
	if o.depth == 0 {
		o.depth = depth
	}
	if o.cqes == 0 {
		o.cqes = 2 * o.depth
	}
	if o.qpAccess == 0 {
		o.qpAccess = remote
	}
	e := &end{t: t, device: d}
	var err error
	e.buffer, err = cmem.Map(nil, bufferSize)
	check(t, err)
	t.Cleanup(func() { check(t, cmem.Unmap(nil, e.buffer)) })
	e.addr = cmem.AddrOfBytes(e.buffer)
	e.pd, err = d.NewPD()
	check(t, err)
	closeAtEnd(t, e.pd)
	e.mr = e.register(e.memory(), everything)
	e.cq, err = d.NewCQ(o.cqes)
	check(t, err)
	closeAtEnd(t, e.cq)
	e.qp, err = e.pd.NewQP(verbs.QPConfig{CQ: e.cq, Port: 1, Sends: o.depth, Receives: o.depth, Inline: 64, Access: o.qpAccess})
	check(t, err)
	closeAtEnd(t, e.qp)
	return e
}

func (e *end) memory() verbs.Memory { return verbs.Memory{Addr: e.addr, Size: bufferSize} }

func (e *end) register(m verbs.Memory, access verbs.Access) *verbs.MR {
	e.t.Helper()
	mr, err := e.pd.Register(m, access)
	check(e.t, err)
	closeAtEnd(e.t, mr)
	return mr
}

func (e *end) address() (verbs.Port, verbs.GID) {
	port, err := e.device.Port(1)
	check(e.t, err)
	table, err := e.device.GIDs(port)
	check(e.t, err)
	return port, table[len(table)-1]
}

func (e *end) aimAt(peer *end) {
	_, own := e.address()
	port, gid := peer.address()
	e.route = verbs.Route{
		QP: peer.qp.Number, LocalPSN: e.qp.Number, RemotePSN: peer.qp.Number, LID: port.LID, Global: port.NeedsGRH,
		GID: gid.Raw, GIDIndex: own.Index, MTU: 4096, Timeout: 20, Retries: 7, Reads: 4,
	}
}

// request is signalled, and goes from the start of one buffer to the start of the other.
func (e *end) request(op verbs.Opcode, id uint64, peer *end, size uint32) verbs.WR {
	var w verbs.WR
	if op == verbs.FetchAdd {
		w.SetFetchAdd(id, e.addr, e.mr.LKey, peer.addr, peer.mr.RKey, 1)
	} else {
		w.Set(op, id, e.addr, e.mr.LKey, peer.addr, peer.mr.RKey, size)
	}
	w.Flags = verbs.Signaled
	return w
}

func (e *end) post(op verbs.Opcode, id uint64, peer *end, size uint32) {
	e.t.Helper()
	check(e.t, e.qp.Post(e.request(op, id, peer, size)))
}

func (e *end) expect(id uint64, status verbs.Status) verbs.Completion {
	e.t.Helper()
	var wc verbs.Completion
	eventually(e.t, "a completion", func() (ok bool) {
		var err error
		wc, ok, err = e.cq.Poll()
		check(e.t, err)
		return ok
	})
	if wc.ID != id || wc.Status != status || wc.QP != e.qp.Number {
		e.t.Fatalf("got %+v, want request %d of QP %d with %v", wc, id, e.qp.Number, status)
	}
	return wc
}

// expectNothing waits for longer than the retry delay.
func (e *end) expectNothing() {
	e.t.Helper()
	time.Sleep(5 * time.Millisecond)
	if wc, ok, err := e.cq.Poll(); ok || err != nil {
		e.t.Fatalf("got %+v, %v; want no completion", wc, err)
	}
}

func (e *end) expectEvent(kind verbs.EventKind) verbs.Event {
	e.t.Helper()
	events, err := e.device.Events()
	check(e.t, err)
	timer := time.AfterFunc(10*time.Second, func() { events.Close() })
	event, err := events.Next()
	if timer.Stop() {
		check(e.t, events.Close())
	}
	if err != nil || event.Kind != kind {
		e.t.Fatalf("got %+v, %v; want an event of kind %d", event, err, kind)
	}
	return event
}

func eventually(t testing.TB, what string, done func() bool) {
	t.Helper()
	for deadline := time.Now().Add(10 * time.Second); !done(); time.Sleep(20 * time.Microsecond) {
		if time.Now().After(deadline) {
			t.Fatalf("gave up waiting for %s", what)
		}
	}
}

func expectRules(t *testing.T, nic *simnic.NIC, want ...string) {
	t.Helper()
	violations := nic.TakeViolations()
	if !slices.EqualFunc(violations, want, func(v simnic.Violation, rule string) bool { return v.Rule == rule }) {
		t.Errorf("got violations %v, want %v", violations, want)
	}
}

// inBothModes runs a test on the direct path and through the engine.
func inBothModes(t *testing.T, test func(t *testing.T, config simnic.Config)) {
	for seed, name := range []string{"fast", "seeded"} {
		t.Run(name, func(t *testing.T) {
			config := simnic.Default()
			config.Seed = uint64(seed)
			test(t, config)
		})
	}
}
