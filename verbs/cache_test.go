//go:build !rxe

package verbs_test

import (
	"sync"
	"testing"

	"golang.org/x/sys/unix"

	"keel/tests/simnic"
	"keel/verbs"
)

func (h *host) on(lease *verbs.Lease, pd *verbs.PD) *verbs.MR {
	h.t.Helper()
	mr, err := lease.On(pd)
	check(h.t, err)
	return mr
}

func (h *host) expectMRs(live, made int) {
	h.t.Helper()
	if c := h.Counters(); c.MRs != live || c.Registrations != made {
		h.t.Errorf("%d of %d registrations are live, want %d of %d", c.MRs, c.Registrations, live, made)
	}
}

func TestCacheSharesOnlyTheSameUseOfTheSamePages(t *testing.T) {
	h := start(t, simnic.Default())
	pd, m := h.pd(0), h.pages(2)
	var cache verbs.Cache
	first, second := cache.Lease(m, writable), cache.Lease(verbs.Memory{Addr: m.Addr + 1, Size: m.Size - 2}, writable)
	shared := h.on(first, pd)
	if h.on(second, pd) != shared || h.on(first, pd) != shared {
		t.Error("the same pages were registered twice")
	}
	for _, other := range []*verbs.Lease{
		cache.Lease(m, writable|verbs.RelaxedOrdering),
		cache.Lease(verbs.Memory{Addr: m.Addr, Size: m.Size, GPU: true}, writable),
		cache.Lease(verbs.Memory{Addr: m.Addr, Size: 1}, writable),
	} {
		if h.on(other, pd) == shared {
			t.Error("another use got the same registration")
		}
		check(t, other.Close())
	}
	check(t, first.Close())
	h.expectMRs(1, 4)
	check(t, second.Close())
	h.expectMRs(0, 4)
}

func TestPartsOfGPUMemoryShareItsRegistrationWhileThatIsLeased(t *testing.T) {
	config := simnic.Default()
	config.Peermem = true
	h := start(t, config)
	gpu, err := h.AllocGPU(1 << 20)
	check(t, err)
	defer gpu.Free()
	var cache verbs.Cache
	pd := h.pd(0)
	lease := func(offset, size uint64) *verbs.Lease {
		l := cache.Lease(verbs.Memory{Addr: verbs.Addr(gpu.Addr) + verbs.Addr(offset), Size: size, GPU: true}, writable)
		h.on(l, pd)
		return l
	}
	whole, part := lease(0, 1<<19), lease(1<<16, 1<<16)
	h.expectMRs(1, 1)
	check(t, lease(1<<18, 1<<19).Close())
	h.expectMRs(1, 2)
	check(t, whole.Close())
	check(t, lease(1<<18, 1<<16).Close())
	h.expectMRs(1, 3)
	check(t, part.Close())
	h.expectMRs(0, 3)
}

func TestTrimKeepsWhatOthersUse(t *testing.T) {
	h := start(t, simnic.Default())
	home, spare, m := h.pd(0), h.pd(1), h.pages(1)
	var cache verbs.Cache
	leases := []*verbs.Lease{cache.Lease(m, writable), cache.Lease(m, writable)}
	for _, lease := range leases {
		h.keep(lease, nil)
		h.on(lease, home)
		h.on(lease, spare)
	}
	for i, lease := range leases {
		check(t, lease.Trim(func(pd *verbs.PD) bool { return pd == home }))
		h.expectMRs(2-i, 2)
	}
}

func TestFailedRegistrationCanBeRepeated(t *testing.T) {
	h := start(t, simnic.Default())
	pd, lease := h.pd(0), new(verbs.Cache).Lease(h.pages(1), writable)
	h.keep(lease, nil)
	h.FailCall(simnic.CallFault{Nth: 1})
	_, err := lease.On(pd)
	expectError(t, err, "ibv_reg_mr")
	h.on(lease, pd)
}

func TestDMABufOutlivesItsDescriptorOnlyIfKept(t *testing.T) {
	for name, keep := range map[string]bool{"kept": true, "dropped": false} {
		t.Run(name, func(t *testing.T) {
			h := start(t, with(simnic.Device{DMABuf: true}, simnic.Device{DMABuf: true}))
			gpu, err := h.AllocGPU(100)
			check(t, err)
			t.Cleanup(gpu.Free)
			home, spare := h.pd(0), h.pd(1)
			var cache verbs.Cache
			var lease *verbs.Lease
			for range 2 {
				fd, err := gpu.DMABuf()
				check(t, err)
				lease = cache.Lease(verbs.Memory{Addr: verbs.Addr(gpu.Addr), Size: 100, GPU: true, DMABuf: &verbs.DMABuf{FD: fd}}, writable)
				h.keep(lease, nil)
				h.on(lease, home)
				check(t, lease.ReleaseDescriptor(keep))
				check(t, unix.Close(fd))
			}
			_, err = lease.On(spare)
			if files := h.ledger.Held()["file"]; !keep {
				expectError(t, err, "not kept")
			} else if err != nil || files != 1 {
				t.Errorf("got %v, with %d descriptors kept", err, files)
			}
		})
	}
}

func TestCacheUnderContention(t *testing.T) {
	h := start(t, simnic.Default())
	pd, m := h.pd(0), h.pages(1)
	var cache verbs.Cache
	var users sync.WaitGroup
	for range 8 {
		users.Go(func() {
			for range 200 {
				lease := cache.Lease(m, writable)
				h.on(lease, pd)
				check(t, lease.Close())
			}
		})
	}
	users.Wait()
}
