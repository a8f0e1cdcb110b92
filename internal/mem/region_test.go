//go:build !rxe

package mem_test

import (
	"context"
	"errors"
	"os"
	"strings"
	"sync"
	"testing"

	"golang.org/x/sys/unix"

	"keel/internal/cmem"
	"keel/internal/ledger"
	"keel/internal/mem"
	"keel/tests/simnic"
	"keel/verbs"
)

// host has two simulated NICs. It closes what a test makes, and then expects an empty ledger.
type host struct {
	t           *testing.T
	nic         *simnic.NIC
	ledger      *ledger.Ledger
	registry    *mem.Registry
	home, spare *verbs.PD
}

func start(t *testing.T, config simnic.Config) *host {
	h := &host{t: t, nic: simnic.Start(t, config), ledger: new(ledger.Ledger)}
	h.registry = mem.NewRegistry(h.ledger, true)
	t.Cleanup(func() {
		if held := h.ledger.Held(); len(held) > 0 {
			t.Errorf("the ledger holds %v", held)
		}
	})
	devices, err := verbs.OpenDevices(h.ledger)
	check(t, err)
	for i, pd := range []**verbs.PD{&h.home, &h.spare} {
		t.Cleanup(func() { check(t, devices[i].Close()) })
		*pd, err = devices[i].NewPD()
		check(t, err)
		t.Cleanup(func() { check(t, (*pd).Close()) })
	}
	return h
}

func check(t *testing.T, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

func pages(t *testing.T, n, protection int) verbs.Memory {
	b, err := unix.Mmap(-1, 0, n*os.Getpagesize(), protection, unix.MAP_PRIVATE|unix.MAP_ANONYMOUS)
	check(t, err)
	t.Cleanup(func() { check(t, unix.Munmap(b)) })
	return verbs.Memory{Addr: cmem.AddrOfBytes(b), Size: uint64(len(b))}
}

const readWrite = unix.PROT_READ | unix.PROT_WRITE

// region is registered at home.
func (h *host) region(m verbs.Memory, a mem.Access) *mem.Region {
	h.t.Helper()
	r := h.registry.NewRegion(m, a)
	h.t.Cleanup(func() { check(h.t, r.Close()) })
	_, err := r.Register(h.home)
	check(h.t, err)
	return r
}

func (h *host) expectMRs(live, made int) {
	h.t.Helper()
	if c := h.nic.Counters(); c.MRs != live || c.Registrations != made {
		h.t.Errorf("%d of %d registrations are live, want %d of %d", c.MRs, c.Registrations, live, made)
	}
}

func TestOnlyTheSameUseOfTheSamePagesShares(t *testing.T) {
	h := start(t, simnic.Default())
	m := pages(t, 2, readWrite)
	receiver := h.region(m, mem.Access{})
	sender := h.region(verbs.Memory{Addr: m.Addr + 1, Size: m.Size - 2}, mem.Access{Mode: mem.AsMapped})
	h.expectMRs(1, 1)
	others := []*mem.Region{
		h.region(m, mem.Access{Strict: true}),
		h.region(m, mem.Access{Reach: mem.Private}),
		h.region(m, mem.Access{Reach: mem.Window}),
		h.region(m, mem.Access{Reach: mem.Window}),
		h.region(verbs.Memory{Addr: m.Addr, Size: m.Size, GPU: true}, mem.Access{}),
		h.region(verbs.Memory{Addr: m.Addr, Size: 1}, mem.Access{}),
	}
	h.expectMRs(7, 7)
	for _, other := range others {
		check(t, other.Close())
	}
	check(t, receiver.Close())
	h.expectMRs(1, 7)
	check(t, sender.Close())
	h.expectMRs(0, 7)
}

func TestPartsOfGPUMemoryShareItsRegistrationWhileItHasAnOwner(t *testing.T) {
	config := simnic.Default()
	config.Peermem = true
	h := start(t, config)
	gpu, err := h.nic.AllocGPU(1 << 20)
	check(t, err)
	defer gpu.Free()
	at := func(offset, size uint64) *mem.Region {
		return h.region(verbs.Memory{Addr: verbs.Addr(gpu.Addr) + verbs.Addr(offset), Size: size, GPU: true}, mem.Access{})
	}
	whole, part := at(0, 1<<19), at(1<<16, 1<<16)
	h.expectMRs(1, 1)
	check(t, at(1<<18, 1<<19).Close())
	h.expectMRs(1, 2)
	check(t, whole.Close())
	check(t, at(1<<18, 1<<16).Close())
	h.expectMRs(1, 3)
	check(t, part.Close())
	h.expectMRs(0, 3)
}

func TestReadOnlyMemoryServesAllButWriters(t *testing.T) {
	h := start(t, simnic.Default())
	m := pages(t, 2, unix.PROT_READ)
	for _, reach := range []mem.Reach{mem.Transfers, mem.Private, mem.Window} {
		for _, mode := range []mem.Mode{mem.ReadOnly, mem.AsMapped} {
			if !h.region(m, mem.Access{Mode: mode, Reach: reach}).ReadOnly() {
				t.Errorf("mode %d and reach %d: the region passes for writable", mode, reach)
			}
		}
		writer := h.registry.NewRegion(m, mem.Access{Reach: reach})
		if _, err := writer.Register(h.home); !errors.Is(err, unix.EFAULT) {
			t.Errorf("reach %d: registering for writing gave %v", reach, err)
		}
		check(t, writer.Close())
	}
	// The readers' registration must not stand in the way once the pages can be written.
	check(t, unix.Mprotect(m.Addr.Bytes(int(m.Size)), readWrite))
	if h.region(m, mem.Access{Mode: mem.AsMapped}).ReadOnly() {
		t.Error("writable memory passes for read-only")
	}
}

func TestWritableAsksTheKernel(t *testing.T) {
	m := pages(t, 2, readWrite)
	b, page := m.Addr.Bytes(int(m.Size)), os.Getpagesize()
	b[0] = 7
	if !mem.Writable(m) || b[0] != 7 {
		t.Errorf("writable memory is refused, or now holds %d", b[0])
	}
	check(t, unix.Mprotect(b[page:], unix.PROT_READ))
	if mem.Writable(m) || !mem.Writable(verbs.Memory{Addr: m.Addr + 1, Size: uint64(page - 1)}) {
		t.Error("the verdict does not follow the protection of the last page")
	}
}

func TestFailedRegistrationCanBeRepeated(t *testing.T) {
	h := start(t, simnic.Default())
	r := h.region(pages(t, 1, readWrite), mem.Access{})
	h.nic.FailCall(simnic.CallFault{Nth: 1})
	if _, err := r.Register(h.spare); err == nil {
		t.Fatal("the failure was swallowed")
	}
	_, err := r.Register(h.spare)
	check(t, err)
}

func TestDMABufOutlivesItsDescriptorOnlyIfKept(t *testing.T) {
	for name, keep := range map[string]bool{"kept": true, "dropped": false} {
		t.Run(name, func(t *testing.T) {
			h := start(t, simnic.Config{Devices: []simnic.Device{{DMABuf: true}, {DMABuf: true}}})
			gpu, err := h.nic.AllocGPU(100)
			check(t, err)
			t.Cleanup(gpu.Free)
			var r *mem.Region
			for range 2 {
				fd, err := gpu.DMABuf()
				check(t, err)
				r = h.region(verbs.Memory{Addr: verbs.Addr(gpu.Addr), Size: 100, GPU: true, DMABuf: &verbs.DMABuf{FD: fd}}, mem.Access{})
				check(t, r.ReleaseDescriptor(keep))
				check(t, unix.Close(fd))
			}
			_, err = r.Register(h.spare)
			files := h.ledger.Held()["file"]
			if keep && (err != nil || files != 1) || !keep && (err == nil || !strings.Contains(err.Error(), "not kept")) {
				t.Errorf("got %v, with %d descriptors kept", err, files)
			}
		})
	}
}

func TestASetMovesWholeOrNotAtAll(t *testing.T) {
	const regions = 4
	h := start(t, simnic.Default())
	var set mem.Set[int]
	for handle := range regions {
		set.Add(handle, h.region(pages(t, 1, readWrite), mem.Access{}))
	}
	for nth := 1; nth <= regions; nth++ {
		h.nic.FailCall(simnic.CallFault{Nth: nth})
		if err := set.Register(t.Context(), h.home, h.spare); err == nil || h.nic.Counters().MRs != regions {
			t.Fatalf("with call %d failing: %v, and %d registrations", nth, err, h.nic.Counters().MRs)
		}
	}
	ended, cancel := context.WithCancel(t.Context())
	cancel()
	if err := set.Register(ended, h.spare); !errors.Is(err, context.Canceled) {
		t.Errorf("with a context that has ended: %v", err)
	}
	check(t, set.Register(t.Context(), h.spare))
	check(t, set.Trim(func(pd *verbs.PD) bool { return pd == h.spare }))
	for handle, r := range set.All {
		if r.Keys(h.home) != nil || r.Keys(h.spare) == nil {
			t.Errorf("region %d has not moved", handle)
		}
	}
}

func TestRegionsComeAndGoWhileTheirSetMoves(t *testing.T) {
	h := start(t, simnic.Default())
	m := pages(t, 1, readWrite)
	var set mem.Set[int]
	var users sync.WaitGroup
	for user := range 4 {
		users.Go(func() {
			for range 200 {
				r := h.registry.NewRegion(verbs.Memory{Addr: m.Addr + verbs.Addr(user), Size: 1}, mem.Access{})
				_, err := r.Register(h.home)
				set.Add(user, r)
				err = errors.Join(err, set.Register(t.Context(), h.spare), set.Trim(func(pd *verbs.PD) bool { return pd == h.home }))
				unused, _ := set.Release(user)
				if err = errors.Join(err, unused.Close()); err != nil {
					t.Error(err)
				}
			}
		})
	}
	users.Wait()
}
