package simnic

// #include "control.h"
import "C"

import (
	"fmt"
	"unsafe"

	"golang.org/x/sys/unix"
)

// GPU is memory that the NIC can reach and the CPU cannot. It registers by
// address with [Config.Peermem], and by descriptor with [Device.DMABuf].
type GPU struct {
	// Addr is the device pointer, on a page boundary. Touching it is a segmentation fault.
	Addr uintptr
	// Bytes is the same memory as a kernel sees it, for the test to fill and check.
	Bytes []byte

	nic *NIC
	fd  int
}

// AllocGPU returns size zeroed bytes, which hold one descriptor until they are freed.
func (n *NIC) AllocGPU(size int) (*GPU, error) {
	var gpu C.struct_simnic_gpu
	if errno := C.call_gpu_alloc(n.lib, C.size_t(size), &gpu); errno != 0 {
		return nil, fmt.Errorf("allocating %d bytes of GPU memory: %w", size, unix.Errno(errno))
	}
	return &GPU{uintptr(gpu.addr), unsafe.Slice((*byte)(gpu.mirror), size), n, int(gpu.fd)}, nil
}

// DMABuf returns a new descriptor whose offset 0 is Addr. The caller closes it.
func (g *GPU) DMABuf() (fd int, err error) {
	return unix.FcntlInt(uintptr(g.fd), unix.F_DUPFD_CLOEXEC, 0)
}

// Free releases the memory. It is a violation if any of it is still registered.
func (g *GPU) Free() { must(C.call_gpu_free(g.nic.lib, C.uint64_t(g.Addr)), "freeing %#x", g.Addr) }
