package mem

import (
	"fmt"
	"os"

	"golang.org/x/sys/unix"

	"keel/internal/errs"
	"keel/internal/ledger"
	"keel/verbs"
)

// descriptor is a duplicate of a dma-buf's descriptor. NCCL closes its own right after
// registering, and a move to a spare NIC needs one much later. The registry's lock guards it.
type descriptor struct {
	dmabuf verbs.DMABuf
	users  int
}

func errDescriptorGone(m verbs.Memory, pd *verbs.PD) error {
	return fmt.Errorf("cannot register %s on %s: its dma-buf descriptor was not kept", m, pd.Device.Name)
}

// ReleaseDescriptor says that the caller is about to close the dma-buf descriptor, if the memory has
// one. With keep, the region can still be registered on further NICs: the registry then holds a
// duplicate, one for all regions with these pages.
func (r *Region) ReleaseDescriptor(keep bool) error {
	r.registering.Lock()
	defer r.registering.Unlock()
	given := r.dmabuf
	if given == nil || r.kept != nil {
		return nil
	}
	r.dmabuf = nil
	registry, key := r.registry, pagesOf(r.memory)
	registry.mu.Lock()
	defer registry.mu.Unlock()
	kept := registry.descriptors[key]
	if kept == nil && !keep {
		return nil
	}
	if kept == nil {
		fd, err := duplicate(registry.ledger, given.FD)
		if err != nil {
			return fmt.Errorf("keeping the descriptor of %s: %w", r.memory, err)
		}
		kept = &descriptor{dmabuf: verbs.DMABuf{FD: fd, Offset: given.Offset}}
		registry.descriptors[key] = kept
	}
	kept.users++
	r.kept = kept
	r.dmabuf = &kept.dmabuf
	return nil
}

// duplicate leaves the last quarter of the process's descriptors to the host.
func duplicate(l *ledger.Ledger, fd int) (int, error) {
	err := l.Try("dup")
	if err == nil {
		fd, err = unix.FcntlInt(uintptr(fd), unix.F_DUPFD_CLOEXEC, 0)
	}
	// The kernel gives out the lowest number that is free.
	var limit unix.Rlimit
	if err == nil && unix.Getrlimit(unix.RLIMIT_NOFILE, &limit) == nil && uint64(fd) > limit.Cur/4*3 {
		err = errs.Join(unix.EMFILE, unix.Close(fd))
	}
	if err != nil {
		return -1, os.NewSyscallError("dup", err)
	}
	l.Add(ledger.File, 1)
	return fd, nil
}

// dropDescriptor needs r.registering.
func (r *Region) dropDescriptor() error {
	registry, kept := r.registry, r.kept
	if kept == nil {
		return nil
	}
	r.kept = nil
	registry.mu.Lock()
	kept.users--
	unused := kept.users == 0
	if unused {
		delete(registry.descriptors, pagesOf(r.memory))
	}
	registry.mu.Unlock()
	if !unused {
		return nil
	}
	// Closing the last reference frees the buffer, which may take a while.
	registry.ledger.Add(ledger.File, -1)
	return os.NewSyscallError("close", unix.Close(kept.dmabuf.FD))
}
