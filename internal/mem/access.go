package mem

import (
	"errors"
	"unsafe"

	"golang.org/x/sys/unix"

	"keel/internal/cmem"
	"keel/verbs"
)

// Kind is where memory lies, and how a NIC gets at it.
type Kind uint8

// The kinds.
const (
	Host Kind = iota
	// GPU is a GPU's memory that the NIC's driver finds by its address, through nvidia_peermem.
	GPU
	// HostDMABuf and GPUDMABuf are named by a descriptor.
	HostDMABuf
	GPUDMABuf
)

// KindOf returns the kind of m.
func KindOf(m verbs.Memory) Kind {
	switch {
	case m.DMABuf != nil && m.GPU:
		return GPUDMABuf
	case m.DMABuf != nil:
		return HostDMABuf
	case m.GPU:
		return GPU
	}
	return Host
}

// Opaque reports whether the CPU must leave such memory alone, as when it would copy a small
// message into a work request. A dma-buf can be a device's memory, whatever type its user gives it.
func (k Kind) Opaque() bool { return k != Host }

func (k Kind) onGPU() bool    { return k == GPU || k == GPUDMABuf }
func (k Kind) isDMABuf() bool { return k == HostDMABuf || k == GPUDMABuf }

// Mode says whether transfers write into memory.
type Mode uint8

// The modes.
const (
	// ReadWrite refuses memory that cannot be written.
	ReadWrite Mode = iota
	// ReadOnly asks for no right to write.
	ReadOnly
	// AsMapped is ReadWrite where the mapping allows it, and ReadOnly elsewhere. A sender takes it
	// although it only reads: it then shares one registration with those who receive into the same buffer.
	AsMapped
)

// Reach says which peers may name memory.
type Reach uint8

// The reaches.
const (
	// Transfers is for the buffers of sends and receives. A peer gets their key with each receive.
	Transfers Reach = iota
	// Private is for the local side of one-sided operations.
	Private
	// Window is for memory that peers name whenever they like, also in atomic additions. It never
	// shares a registration, since closing it must make its key useless.
	Window
)

// Access is what a region's user does with it.
type Access struct {
	Mode  Mode
	Reach Reach
	// Strict forbids relaxed PCI ordering.
	Strict bool
	// Eager is for a window that holds a protocol's own messages. On TCP, a put whose signal
	// and data lie there finishes once its stream has taken it, and does not wait for its reply.
	Eager bool
}

// rights returns what to ask of the NIC.
func (a Access) rights(readOnly, relaxedOrdering bool) verbs.Access {
	rights := verbs.LocalWrite
	if a.Reach != Private {
		rights |= verbs.RemoteRead | verbs.RemoteWrite
	}
	if a.Reach == Window {
		rights |= verbs.RemoteAtomic
	}
	if readOnly {
		rights &= verbs.RemoteRead
	}
	if relaxedOrdering && !a.Strict {
		rights |= verbs.RelaxedOrdering
	}
	return rights
}

// deniesWriting reports whether a registration may have failed only for asking to write.
// The kernel gives EFAULT when it cannot pin a page for writing.
func deniesWriting(err error) bool { return errors.Is(err, unix.EFAULT) || errors.Is(err, unix.EACCES) }

// Writable reports whether the CPU may write to host memory, judging by its first and last page.
// It stands in for the NIC's own check where there is no NIC, and changes no byte.
func Writable(m verbs.Memory) bool {
	if m.Size == 0 {
		return true
	}
	const smallestPage = 4096
	first, last := m.Addr, m.Addr+cmem.Addr(m.Size-1)
	return wordWritable(first) && (first/smallestPage == last/smallestPage || wordWritable(last))
}

// wordWritable has the kernel add 0 to the word around an address. That is atomic, so it loses no write
// of another thread, and it fails with EFAULT where a store of our own would end the process.
func wordWritable(at cmem.Addr) bool {
	const (
		futexWakeOpPrivate = 5 | 128
		// Add 0, and wake the word's own waiters only if it held -1. A stray wake does no harm to a futex.
		addZero = 1<<28 | 0xfff
	)
	var nobodyWaits uint32
	_, _, errno := unix.Syscall6(unix.SYS_FUTEX, uintptr(unsafe.Pointer(&nobodyWaits)), futexWakeOpPrivate, 0, 0, uintptr(at&^3), addZero)
	return errno != unix.EFAULT
}
