package verbs

// #include "binding.h"
import "C"

import (
	"errors"
	"fmt"
	"os"

	"golang.org/x/sys/unix"

	"keel/internal/ledger"
)

// PD is a protection domain.
type PD struct {
	Device *Device
	pd     *C.struct_ibv_pd
	life   lifetime
}

// NewPD allocates a protection domain.
func (d *Device) NewPD() (*PD, error) {
	if err := d.life.enter(); err != nil {
		return nil, err
	}
	defer d.life.leave()
	pd, errno := C.keel_ibv_alloc_pd(ibv, d.context)
	if pd == nil {
		return nil, refusal("ibv_alloc_pd", errno)
	}
	d.ledger.Add(ledger.PD, 1)
	p := &PD{Device: d, pd: pd}
	p.life.need(&d.life)
	return p, nil
}

// Close releases the domain.
func (p *PD) Close() error {
	return p.life.end(func() error {
		p.Device.ledger.Add(ledger.PD, -1)
		return status("ibv_dealloc_pd", C.keel_ibv_dealloc_pd(ibv, p.pd))
	})
}

// SupportsDMABuf asks the driver to register a descriptor that cannot exist. Only a
// driver that knows dma-buf gets as far as objecting to the descriptor.
func (p *PD) SupportsDMABuf() (bool, error) {
	if err := p.life.enter(); err != nil {
		return false, err
	}
	defer p.life.leave()
	mr, errno := C.keel_ibv_reg_dmabuf_mr(ibv, p.pd, 0, 0, 0, -1, 0)
	switch {
	case mr != nil:
		return true, status("ibv_dereg_mr", C.keel_ibv_dereg_mr(ibv, mr))
	case errors.Is(errno, unix.EOPNOTSUPP), errors.Is(errno, unix.EPROTONOSUPPORT):
		return false, nil
	case errors.Is(errno, unix.EBADF), errors.Is(errno, unix.EINVAL):
		return true, nil
	}
	return false, refusal("ibv_reg_dmabuf_mr", errno)
}

// DMABuf names GPU memory by a descriptor, which stays the caller's.
type DMABuf struct {
	FD int
	// Offset is where in the descriptor the memory's first page lies.
	Offset uint64
}

// Memory is a range to register. Host memory must be pinned or outside the Go heap.
type Memory struct {
	Addr   Addr
	Size   uint64
	GPU    bool
	DMABuf *DMABuf
}

func (m Memory) String() string {
	kind := "host"
	if m.DMABuf != nil {
		kind = "dma-buf"
	} else if m.GPU {
		kind = "GPU"
	}
	return fmt.Sprintf("%d bytes of %s memory at %s", m.Size, kind, m.Addr)
}

// Pages returns the whole pages that hold m, at least one.
func (m Memory) Pages() Memory {
	mask := Addr(os.Getpagesize() - 1)
	start := m.Addr &^ mask
	end := (m.Addr + Addr(max(m.Size, 1)) + mask) &^ mask
	m.Addr = start
	m.Size = uint64(end - start)
	return m
}

// Access is what a registration or a queue pair allows.
type Access uint32

// The rights. RelaxedOrdering is dropped where the NIC or the library lacks it.
const (
	LocalWrite      Access = C.IBV_ACCESS_LOCAL_WRITE
	RemoteWrite     Access = C.IBV_ACCESS_REMOTE_WRITE
	RemoteRead      Access = C.IBV_ACCESS_REMOTE_READ
	RemoteAtomic    Access = C.IBV_ACCESS_REMOTE_ATOMIC
	RelaxedOrdering Access = C.IBV_ACCESS_RELAXED_ORDERING
)

// MR is a registration.
type MR struct {
	LKey, RKey uint32

	mr     *C.struct_ibv_mr
	ledger *ledger.Ledger
	life   lifetime
}

// Register makes the pages of m available to the NIC, at their own addresses.
func (p *PD) Register(m Memory, access Access) (*MR, error) {
	if err := p.life.enter(); err != nil {
		return nil, err
	}
	defer p.life.leave()
	if ibv.fn_ibv_reg_mr_iova2 == nil {
		access &^= RelaxedOrdering
	}
	var mr *C.struct_ibv_mr
	var errno error
	call, pages := "ibv_reg_mr", m.Pages()
	if m.DMABuf != nil {
		call = "ibv_reg_dmabuf_mr"
		mr, errno = C.keel_ibv_reg_dmabuf_mr(ibv, p.pd, C.uint64_t(m.DMABuf.Offset), C.size_t(pages.Size), C.uint64_t(pages.Addr), C.int(m.DMABuf.FD), C.uint(access))
	} else {
		mr, errno = C.keel_ibv_reg_mr(ibv, p.pd, C.uint64_t(pages.Addr), C.size_t(pages.Size), C.uint(access))
	}
	if mr == nil {
		return nil, fmt.Errorf("registering %s on %s: %w%s", m, p.Device.Name, refusal(call, errno), registrationHint(m, errno))
	}
	p.Device.ledger.Add(ledger.MR, 1)
	made := &MR{LKey: uint32(mr.lkey), RKey: uint32(mr.rkey), mr: mr, ledger: p.Device.ledger}
	made.life.need(&p.life)
	return made, nil
}

func registrationHint(m Memory, errno error) string {
	switch {
	case m.GPU:
		return "; check that nvidia_peermem is loaded or the driver exports dma-buf, and the GPU's BAR1 size"
	case errors.Is(errno, unix.EFAULT):
		return "; check that the range is mapped, and writable if it is to receive data"
	}
	return memlockHint(errno)
}

// memlockHint explains the failures that a limit on locked memory causes.
func memlockHint(errno error) string {
	var limit unix.Rlimit
	if !errors.Is(errno, unix.ENOMEM) && !errors.Is(errno, unix.EPERM) ||
		unix.Getrlimit(unix.RLIMIT_MEMLOCK, &limit) != nil || limit.Cur == unix.RLIM_INFINITY {
		return ""
	}
	return fmt.Sprintf("; this process may lock %d bytes in all: raise that where the job is launched (ulimit -l unlimited, LimitMEMLOCK=infinity, --ulimit memlock=-1)", limit.Cur)
}

// Close ends the registration.
func (m *MR) Close() error {
	return m.life.end(func() error {
		m.ledger.Add(ledger.MR, -1)
		return status("ibv_dereg_mr", C.keel_ibv_dereg_mr(ibv, m.mr))
	})
}
