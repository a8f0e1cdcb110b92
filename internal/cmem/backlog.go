package cmem

import (
	"fmt"
	"math"
	"os"
	"unsafe"

	"golang.org/x/sys/unix"

	"keel/internal/ledger"
)

// Go aborts the process when it cannot have memory, so a queue that grows without bound
// must fail before it has taken the last.
const (
	// runtimeRoom is for the stacks of some threads, and the collector's own tables.
	runtimeRoom = 32 << 20
	// HeapRoom also lets Go's heap grow once, which it does by 64 MiB.
	HeapRoom = runtimeRoom + 64<<20
)

// CheckRoom returns an error unless the process could map so many more bytes. Only a
// limit makes it fail, such as RLIMIT_AS or strict overcommit: it touches no page.
func CheckRoom(size int) error {
	lack := func() error {
		return fmt.Errorf("%w (less than %d MiB are left to this process; see ulimit -v)", unix.ENOMEM, size>>20)
	}
	switch left := addressSpaceLeft(); {
	case left < int64(size):
		return lack()
	case left < 2*int64(size):
		// A trial mapping would take, for a moment, the very room that the runtime may need.
		return nil
	}
	b, err := Map(nil, size)
	if err != nil {
		return lack()
	}
	return Unmap(nil, b)
}

// addressSpaceLeft returns the bytes that RLIMIT_AS still allows, or the largest number if that cannot be told.
func addressSpaceLeft() int64 {
	var limit unix.Rlimit
	if unix.Getrlimit(unix.RLIMIT_AS, &limit) != nil || limit.Cur > math.MaxInt64 {
		return math.MaxInt64
	}
	statm, err := os.ReadFile("/proc/self/statm")
	if err != nil {
		return math.MaxInt64
	}
	var pages int64
	if _, err := fmt.Sscan(string(statm), &pages); err != nil {
		return math.MaxInt64
	}
	return int64(limit.Cur) - pages*int64(os.Getpagesize())
}

// Backlog is memory for the entries of a queue that may grow for as long as a peer is
// slow. It keeps nothing on Go's heap. The zero Backlog is empty.
type Backlog[T any] struct {
	newest *slab
	bytes  int
}

// slab is the start of a mapping.
type slab struct {
	older *slab
	size  int
}

// Grow returns some more zeroed entries. They may hold Go pointers only if those are pinned.
func (b *Backlog[T]) Grow(l *ledger.Ledger) ([]T, error) {
	// Within modest, a queue is one of the job's ordinary needs.
	const smallest, largest, modest = 32 << 10, 256 << 10, 1 << 20
	size := min(max(b.bytes/4/smallest, 1)*smallest, largest)
	err := l.Try("malloc")
	if err == nil && b.bytes >= modest {
		// The more the queue has had, the more it leaves.
		err = CheckRoom(size + min(max(b.bytes/4, runtimeRoom), HeapRoom))
	}
	var memory []byte
	if err == nil {
		memory, err = Map(l, size)
	}
	if err != nil {
		return nil, fmt.Errorf("allocating %d bytes for a queue that has %d: %w", size, b.bytes, err)
	}
	s := At[slab](AddrOfBytes(memory))
	*s = slab{b.newest, size}
	b.newest = s
	b.bytes += size
	return unsafe.Slice(At[T](AddrOf(s)+cacheLine), (size-cacheLine)/int(unsafe.Sizeof(*new(T)))), nil
}

// Free releases every entry.
func (b *Backlog[T]) Free(l *ledger.Ledger) {
	for s := b.newest; s != nil; {
		older := s.older
		_ = Unmap(l, AddrOf(s).Bytes(s.size)) // fails only for a range that Map did not return
		s = older
	}
	*b = Backlog[T]{}
}
