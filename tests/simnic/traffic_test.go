package simnic_test

import (
	"bytes"
	"encoding/binary"
	"slices"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"keel/internal/cmem"
	"keel/tests/simnic"
	"keel/verbs"
)

func TestOperations(t *testing.T) {
	inBothModes(t, func(t *testing.T, config simnic.Config) {
		nic, a, b := newPair(t, options{nic: &config})
		for i := range a.buffer {
			a.buffer[i] = byte(i%251 + 1)
		}
		for _, size := range []uint32{0, 1, 7, 15, 16, 31, 4097, bufferSize} {
			clear(b.buffer)
			check(t, b.qp.PostReceives(2, 1))
			w := a.request(verbs.WriteImm, 1, b, size)
			w.Imm = 0x01020304
			check(t, a.qp.Post(w))
			if wc := b.expect(2, verbs.Success); wc.Imm != w.Imm || wc.Bytes != size {
				t.Errorf("a write of %d bytes arrived as %+v", size, wc)
			}
			a.expect(1, verbs.Success)
			if !bytes.Equal(bytes.TrimRight(b.buffer, "\x00"), a.buffer[:size]) {
				t.Errorf("a write of %d bytes moved other bytes", size)
			}
		}
		nic.Reset()
		binary.NativeEndian.PutUint64(b.buffer, 41)
		for want, op := range []verbs.Opcode{verbs.FetchAdd, verbs.Read} {
			a.post(op, 3, b, 8)
			a.expect(3, verbs.Success)
			if got := binary.NativeEndian.Uint64(a.buffer); got != uint64(41+want) {
				t.Errorf("opcode %d fetched %d, want %d", op, got, 41+want)
			}
		}
		want := simnic.Counters{
			Live:  simnic.Live{Contexts: 2, PDs: 2, CQs: 2, QPs: 2, MRs: 2, RegisteredBytes: 2 * bufferSize},
			Calls: 2, SendPosts: 2, SendWRs: 2, Completions: 2, Bytes: 16,
		}
		if got := nic.Counters(); got != want {
			t.Errorf("got %+v, want %+v", got, want)
		}
	})
}

func TestOnlyInlineDataIsCopiedAtPost(t *testing.T) {
	nic, a, b := newPair(t, options{})
	for flags, want := range map[verbs.Flags]byte{verbs.Inline: 1, 0: 2} {
		nic.HoldQP(a.qp.Number, true)
		a.buffer[0] = 1
		w := a.request(verbs.Write, 1, b, 1)
		w.Flags |= flags
		check(t, a.qp.Post(w))
		a.expectNothing()
		a.buffer[0] = 2
		nic.HoldQP(a.qp.Number, false)
		if a.expect(1, verbs.Success); b.buffer[0] != want {
			t.Errorf("with flags %d the target got %d, want %d", flags, b.buffer[0], want)
		}
	}
}

func TestRequestsWaitForAReceive(t *testing.T) {
	inBothModes(t, func(t *testing.T, config simnic.Config) {
		_, a, b := newPair(t, options{nic: &config})
		a.post(verbs.WriteImm, 1, b, 8)
		a.post(verbs.Write, 2, b, 8)
		a.expectNothing()
		check(t, b.qp.PostReceives(3, 1))
		a.expect(1, verbs.Success)
		a.expect(2, verbs.Success)
		b.expect(3, verbs.Success)
	})
}

func TestRequestsWaitForThePeerToConnect(t *testing.T) {
	_, a, b := newPair(t, options{disconnected: true})
	check(t, a.qp.Connect(a.route))
	a.post(verbs.Write, 1, b, 8)
	a.expectNothing()
	check(t, b.qp.Connect(b.route))
	a.expect(1, verbs.Success)
}

// Each addition fetches its place in the order of arrival.
func TestSeededModeReordersOnlyAcrossQPs(t *testing.T) {
	const connections, each = 4, 32
	nic := simnic.Start(t, simnic.Config{Devices: make([]simnic.Device, 1), Seed: 7, MaxDelay: 20 * time.Millisecond})
	devices := openDevices(t)
	counter := newEnd(t, devices[0], options{})
	var senders []*end
	var keys []uint32
	for range connections {
		a, b := join(t, devices, options{depth: each})
		senders, keys = append(senders, a), append(keys, b.register(counter.memory(), everything).RKey)
	}
	for i := range each {
		for j, a := range senders {
			var w verbs.WR
			w.SetFetchAdd(0, a.addr+verbs.Addr(8*i), a.mr.LKey, counter.addr, keys[j], 1)
			check(t, a.qp.Post(w))
		}
	}
	// Nobody polls or posts from here on.
	eventually(t, "the additions", func() bool { return atomic.LoadUint64(cmem.At[uint64](counter.addr)) == connections*each })
	nic.Counters()
	overtaken := false
	for j, a := range senders {
		places := cmem.At[[each]uint64](a.addr)[:]
		if !slices.IsSorted(places) {
			t.Errorf("one QP's requests arrived in the order %v", places)
		}
		for i, place := range places {
			overtaken = overtaken || place != uint64(i*connections+j)
		}
	}
	if !overtaken {
		t.Error("every request arrived in the order of posting")
	}
}

func TestThreadsPostWhileOthersRegister(t *testing.T) {
	inBothModes(t, func(t *testing.T, config simnic.Config) {
		const rounds = 300
		simnic.Start(t, config)
		devices := openDevices(t)
		var threads sync.WaitGroup
		for range 4 {
			a, b := join(t, devices, options{})
			threads.Go(func() {
				for i := range uint64(rounds) {
					a.post(verbs.WriteImm, i, b, 64)
					a.expect(i, verbs.Success)
					mr, err := a.pd.Register(a.memory(), everything)
					check(t, err)
					check(t, mr.Close())
				}
			})
			threads.Go(func() {
				for i := range uint64(rounds) {
					check(t, b.qp.PostReceives(i, 1))
					b.expect(i, verbs.Success)
				}
			})
		}
		threads.Wait()
	})
}

func TestRouting(t *testing.T) {
	both := func(p simnic.Port) []simnic.Device {
		return []simnic.Device{{Ports: []simnic.Port{p}}, {Ports: []simnic.Port{p}}}
	}
	gids := func(routed bool, a, b simnic.GID) []simnic.Device {
		return []simnic.Device{{Ports: []simnic.Port{{Routed: routed, GIDs: []simnic.GID{a}}}}, {Ports: []simnic.Port{{GIDs: []simnic.GID{b}}}}}
	}
	for name, c := range map[string]struct {
		devices []simnic.Device
		route   func(a, b *verbs.Route)
		want    verbs.Status
	}{
		"InfiniBand":         {devices: both(simnic.Port{InfiniBand: true})},
		"InfiniBand by GID":  {devices: both(simnic.Port{InfiniBand: true, NeedsGRH: true})},
		"RoCE v1":            {devices: gids(false, simnic.V1("10.0.0.1"), simnic.V1("10.0.0.2"))},
		"routed v2":          {devices: gids(true, simnic.V2("10.0.0.1"), simnic.V2("10.0.0.2"))},
		"routed v1":          {devices: gids(true, simnic.V1("10.0.0.1"), simnic.V1("10.0.0.2")), want: verbs.RetryExceeded},
		"routed link-local":  {devices: gids(true, simnic.V2("fe80::1"), simnic.V2("fe80::2")), want: verbs.RetryExceeded},
		"v1 against v2":      {devices: gids(false, simnic.V1("10.0.0.1"), simnic.V2("10.0.0.2")), want: verbs.RetryExceeded},
		"isolated rails":     {devices: simnic.Rails(2).Devices, want: verbs.RetryExceeded},
		"wrong LID":          {both(simnic.Port{InfiniBand: true}), func(a, _ *verbs.Route) { a.LID++ }, verbs.RetryExceeded},
		"wrong GID":          {both(simnic.Port{}), func(a, _ *verbs.Route) { a.GID[15]++ }, verbs.RetryExceeded},
		"wrong GID way back": {both(simnic.Port{}), func(_, b *verbs.Route) { b.GID[15]++ }, verbs.RetryExceeded},
		"wrong QP":           {both(simnic.Port{}), func(a, _ *verbs.Route) { a.QP ^= 1 << 22 }, verbs.RetryExceeded},
	} {
		t.Run(name, func(t *testing.T) {
			_, a, b := newPair(t, options{nic: &simnic.Config{Devices: c.devices}, route: c.route})
			a.post(verbs.Write, 1, b, 8)
			a.expect(1, c.want)
		})
	}
}

func TestInspection(t *testing.T) {
	nic, a, b := newPair(t, options{route: func(a, _ *verbs.Route) { a.SL, a.TrafficClass = 3, 106 }})
	a.post(verbs.Write, 1, b, 100)
	_, gid := b.address()
	want := simnic.QP{
		Device: "sim0", Number: a.qp.Number, Peer: b.qp.Number, State: "RTS", Access: uint32(remote), Port: 1, MTU: 4096,
		Global: true, GID: gid.IP(), GIDIndex: 1, SL: 3, TrafficClass: 106, Timeout: 20, Retries: 7, RNRRetries: 7,
		Reads: 4, PeerReads: 4, Sends: depth, Receives: depth, MaxInline: 64, SendWRs: 1, Bytes: 100,
		CreatorCPUs: nic.QPs()[0].CreatorCPUs,
	}
	if got := nic.QPs(); len(got) != 2 || !slices.Contains(got, want) {
		t.Errorf("got %+v, want among them %+v", got, want)
	}
	mr := simnic.MR{Device: "sim1", Addr: uint64(b.addr), Size: bufferSize, Access: uint32(everything), LKey: b.mr.LKey, RKey: b.mr.RKey}
	if got := nic.MRs(); len(got) != 2 || !slices.Contains(got, mr) {
		t.Errorf("got %+v, want among them %+v", got, mr)
	}
}

func TestOpenDevicesOutliveTheirTopology(t *testing.T) {
	nic, a, b := newPair(t, options{})
	check(t, nic.Configure(simnic.Config{}))
	a.post(verbs.Write, 1, b, 8)
	a.expect(1, verbs.Success)
	if live := nic.Counters().Live; live != (simnic.Live{}) || len(openDevices(t)) != 0 {
		t.Errorf("the old devices still show: %+v", live)
	}
}
