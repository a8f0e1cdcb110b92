// Package cmem manages memory outside the Go heap, which C code and NICs may hold on to.
package cmem

/*
#cgo nocallback keel_add
#include <stdint.h>
#include <stdlib.h>
#include <string.h>

static void *keel_zalloc(size_t align, size_t size) {
	void *p;
	return posix_memalign(&p, align, size) ? NULL : memset(p, 0, size);
}

static void keel_add(uintptr_t at, uint64_t value) { __atomic_fetch_add((uint64_t *)at, value, __ATOMIC_SEQ_CST); }
*/
import "C"

import (
	"fmt"
	"os"
	"unsafe"

	"golang.org/x/sys/unix"

	"keel/internal/ledger"
)

// cacheLine keeps the hot words of different threads apart, also where the
// processor fetches lines in pairs.
const cacheLine = 128

// Addr is an address in this process, on its GPU, or in a peer.
type Addr uint64

// AddrOf returns the address of *p, which must be pinned or outside the Go heap.
func AddrOf[T any](p *T) Addr { return Addr(uintptr(unsafe.Pointer(p))) }

// AddrOfBytes returns the address at which b starts.
func AddrOfBytes(b []byte) Addr { return AddrOf(unsafe.SliceData(b)) }

// At returns the T at a, which must be host memory that is pinned or outside the Go heap.
func At[T any](a Addr) *T { return *(**T)(unsafe.Pointer(&a)) }

// Bytes returns the n bytes at a, under the conditions of [At].
func (a Addr) Bytes(n int) []byte {
	if n == 0 {
		return nil
	}
	return unsafe.Slice(At[byte](a), n)
}

func (a Addr) String() string { return fmt.Sprintf("%#x", uint64(a)) }

// BytesOf returns the memory of *p.
func BytesOf[T any](p *T) []byte { return unsafe.Slice((*byte)(unsafe.Pointer(p)), unsafe.Sizeof(*p)) }

// Make returns n zeroed values, n > 0, on the C heap. They may hold Go pointers
// only if those are pinned.
func Make[T any](l *ledger.Ledger, n int) ([]T, error) {
	size := n * int(unsafe.Sizeof(*new(T)))
	err := l.Try("malloc")
	if err == nil {
		if p := C.keel_zalloc(cacheLine, C.size_t((size+cacheLine-1)&^(cacheLine-1))); p != nil {
			l.Add(ledger.Memory, 1)
			return unsafe.Slice((*T)(p), n), nil
		}
		err = unix.ENOMEM
	}
	return nil, fmt.Errorf("allocating %d bytes: %w", size, err)
}

// New returns one zeroed value on the C heap.
func New[T any](l *ledger.Ledger) (*T, error) {
	values, err := Make[T](l, 1)
	return unsafe.SliceData(values), err
}

// Free releases what [New] returned, or the first value of what [Make] did.
func Free[T any](l *ledger.Ledger, p *T) {
	C.free(unsafe.Pointer(p))
	l.Add(ledger.Memory, -1)
}

// Map returns size zeroed bytes on pages of their own. Memory that a NIC
// registers comes from here: after ibv_fork_init a child process lacks the
// registered pages, so they must hold nothing else.
func Map(l *ledger.Ledger, size int) ([]byte, error) { return mapPages(l, size, 0) }

// MapNow is [Map], but takes the pages at once, and so from the NUMA node of the calling thread.
func MapNow(l *ledger.Ledger, size int) ([]byte, error) { return mapPages(l, size, unix.MAP_POPULATE) }

func mapPages(l *ledger.Ledger, size, flags int) ([]byte, error) {
	var p unsafe.Pointer
	err := l.Try("mmap")
	if err == nil {
		p, err = unix.MmapPtr(-1, 0, nil, uintptr(size), unix.PROT_READ|unix.PROT_WRITE, unix.MAP_PRIVATE|unix.MAP_ANONYMOUS|flags)
	}
	if err != nil {
		return nil, fmt.Errorf("mapping %d bytes: %w", size, err)
	}
	l.Add(ledger.Memory, 1)
	return unsafe.Slice((*byte)(p), size), nil
}

// Unmap releases what [Map] returned.
func Unmap(l *ledger.Ledger, b []byte) error {
	l.Add(ledger.Memory, -1)
	return os.NewSyscallError("munmap", unix.MunmapPtr(unsafe.Pointer(&b[0]), uintptr(len(b))))
}

// Add adds to a word atomically. Like [CopyForward] and like a NIC, it is hidden from
// the race detector, which cannot see the order that messages between ranks create.
func Add(at Addr, value uint64) { C.keel_add(C.uintptr_t(at), C.uint64_t(value)) }
