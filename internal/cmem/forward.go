package cmem

/*
#cgo noescape keel_copy_in_order
#cgo nocallback keel_copy_in_order
#include <stdint.h>
#include <string.h>

// Each store is a release, so none is seen before those ahead of it. Aligned words stay whole.
__attribute__((no_sanitize("thread"))) static void keel_copy_in_order(uintptr_t to, const uint8_t *from, size_t size) {
	for (const uint8_t *end = from + size; from < end;) {
		uint64_t word;
		if (to % sizeof word == 0 && (size_t)(end - from) >= sizeof word) {
			memcpy(&word, from, sizeof word);
			__atomic_store_n((uint64_t *)to, word, __ATOMIC_RELEASE);
			to += sizeof word;
			from += sizeof word;
		} else {
			__atomic_store_n((uint8_t *)to++, *from++, __ATOMIC_RELEASE);
		}
	}
}
*/
import "C"

import (
	"runtime"
	"unsafe"
)

// CopyForward copies from the first byte to the last, which copy does not. A GPU
// that polls a flag in the destination then never sees it before the data ahead of it.
func CopyForward(to Addr, from []byte) {
	if runtime.GOARCH == "amd64" {
		copyByPlainStores(to, from)
	} else {
		copyByReleases(to, from)
	}
}

// copyByPlainStores is enough on x86, which keeps stores in order, and saves the call into C.
//
//go:norace
func copyByPlainStores(to Addr, from []byte) {
	const unit = 16
	for ; len(from) >= unit; to, from = to+unit, from[unit:] {
		*At[[unit]byte](to) = [unit]byte(from)
	}
	for i, b := range from {
		*At[byte](to + Addr(i)) = b
	}
}

func copyByReleases(to Addr, from []byte) {
	C.keel_copy_in_order(C.uintptr_t(to), (*C.uint8_t)(unsafe.SliceData(from)), C.size_t(len(from)))
}
