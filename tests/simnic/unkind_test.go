package simnic_test

import (
	"testing"
	"time"

	"golang.org/x/sys/unix"

	"keel/internal/cmem"
	"keel/tests/simnic"
	"keel/verbs"
)

func expectAtLeast(t *testing.T, least time.Duration, f func()) {
	t.Helper()
	start := time.Now()
	f()
	if took := time.Since(start); took < least {
		t.Errorf("it took %v, want at least %v", took, least)
	}
}

func TestControlCallsTakeTime(t *testing.T) {
	nic, a, _ := newPair(t, options{})
	nic.DelayCalls("", time.Millisecond)
	nic.DelayCalls("ibv_reg_mr", 10*time.Millisecond)
	expectAtLeast(t, time.Millisecond, func() { check(t, a.qp.Halt()) })
	expectAtLeast(t, 10*time.Millisecond, func() { a.register(a.memory(), everything) })
	if now, most := nic.Sleepers(); now != 0 || most != 1 {
		t.Errorf("%d threads sleep, and at most %d did", now, most)
	}
}

func TestAddressOnAnotherNetworkDoesNotResolve(t *testing.T) {
	config := simnic.Rails(2)
	config.ResolveTimeout = 5 * time.Millisecond
	_, a, _ := newPair(t, options{nic: &config, disconnected: true})
	expectAtLeast(t, config.ResolveTimeout, func() { expectErrno(t, a.qp.Connect(a.route), unix.ETIMEDOUT) })
	a.aimAt(a)
	check(t, a.qp.Connect(a.route))
}

func TestPinnedMemoryIsLimited(t *testing.T) {
	nic, a, _ := newPair(t, options{})
	nic.LimitPinned(nic.Pinned() + bufferSize)
	mr, err := a.pd.Register(a.memory(), everything)
	check(t, err)
	_, err = a.pd.Register(a.memory(), everything)
	expectErrno(t, err, unix.ENOMEM)
	_, err = a.device.NewCQ(1)
	expectErrno(t, err, unix.ENOMEM)
	check(t, mr.Close())
	a.register(a.memory(), everything)
}

func TestReadOnlyMemoryTakesNoWriteAccess(t *testing.T) {
	_, a, _ := newPair(t, options{})
	pages, err := unix.Mmap(-1, 0, bufferSize, unix.PROT_READ, unix.MAP_PRIVATE|unix.MAP_ANONYMOUS)
	check(t, err)
	t.Cleanup(func() { check(t, unix.Munmap(pages)) })
	memory := verbs.Memory{Addr: cmem.AddrOfBytes(pages), Size: bufferSize}
	_, err = a.pd.Register(memory, verbs.LocalWrite)
	expectErrno(t, err, unix.EFAULT)
	a.register(memory, verbs.RemoteRead)
}

func TestIonicFlushesWhatWasNotPolled(t *testing.T) {
	for provider, want := range map[simnic.Provider]verbs.Status{simnic.MLX5: verbs.Success, simnic.Ionic: verbs.Flushed} {
		config := simnic.Default().With(provider)
		t.Run(want.String(), func(t *testing.T) {
			_, a, b := newPair(t, options{nic: &config})
			a.post(verbs.FetchAdd, 1, b, 8)
			check(t, a.qp.Halt())
			a.expect(1, want)
			expectSum(t, b, 1)
		})
	}
}

func TestIRDMAIgnoresTheTimeout(t *testing.T) {
	config := simnic.Default().With(simnic.IRDMA)
	nic, a, b := newPair(t, options{nic: &config, route: func(a, _ *verbs.Route) { a.Timeout = 0 }})
	nic.PortDown("", 0)
	a.post(verbs.Write, 1, b, 8)
	a.expect(1, verbs.RetryExceeded)
}

func TestLostPacketIsRepeated(t *testing.T) {
	t.Run("AfterTheTimeout", func(t *testing.T) {
		nic, a, b := newPair(t, options{route: func(a, _ *verbs.Route) { a.Timeout = 11 }})
		nic.LosePacket(1)
		expectAtLeast(t, 4096<<11, func() {
			a.post(verbs.Write, 1, b, 8)
			a.expect(1, verbs.Success)
		})
	})
	t.Run("WhenTheNextShowsTheGap", func(t *testing.T) {
		nic, a, b := newPair(t, options{route: func(a, _ *verbs.Route) { a.Timeout = 31 }})
		nic.LosePacket(1)
		a.post(verbs.Write, 1, b, 8)
		a.expectNothing()
		a.post(verbs.Write, 2, b, 0)
		a.expect(1, verbs.Success)
		a.expect(2, verbs.Success)
	})
}

func TestImpairments(t *testing.T) {
	for name, c := range map[string]struct {
		impairment simnic.Impairment
		size       uint32
		status     verbs.Status
		lands      bool
	}{
		"SmallPacketPasses": {simnic.Impairment{MaxPacket: 1024}, 1024, verbs.Success, true},
		"LargePacketIsLost": {simnic.Impairment{MaxPacket: 1024}, 1025, verbs.RetryExceeded, false},
		"TargetIsDeaf":      {simnic.Impairment{Deaf: true}, 8, verbs.RetryExceeded, false},
		"TargetIsMute":      {simnic.Impairment{Mute: true}, 8, verbs.RetryExceeded, true},
		"AllPacketsAreLost": {simnic.Impairment{Loss: 1}, 8, verbs.RetryExceeded, false},
	} {
		t.Run(name, func(t *testing.T) {
			nic, a, b := newPair(t, options{route: func(a, _ *verbs.Route) { a.Timeout = 1 }})
			nic.Impair("sim1", 1, c.impairment)
			a.buffer[0] = 1
			a.post(verbs.Write, 1, b, c.size)
			a.expect(1, c.status)
			if landed := b.buffer[0] == 1; landed != c.lands {
				t.Errorf("landed: %v", landed)
			}
		})
	}
}

func TestRate(t *testing.T) {
	nic, a, b := newPair(t, options{})
	nic.Impair("sim1", 1, simnic.Impairment{Rate: 100 * bufferSize})
	expectAtLeast(t, 20*time.Millisecond, func() {
		a.post(verbs.Write, 1, b, bufferSize)
		a.post(verbs.Write, 2, b, bufferSize)
		a.expect(1, verbs.Success)
		a.expect(2, verbs.Success)
	})
}

func TestOneQueuePairLosesItsRoute(t *testing.T) {
	nic, a, b := newPair(t, options{})
	c, d := join(t, []*verbs.Device{a.device, b.device}, options{})
	nic.BlackholeQP(b.qp.Number, true)
	a.post(verbs.Write, 1, b, 8)
	a.expect(1, verbs.RetryExceeded)
	c.post(verbs.Write, 1, d, 8)
	c.expect(1, verbs.Success)
}
