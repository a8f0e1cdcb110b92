// Package datapath is the data path of both engines, in C, and Go's means to steer it.
//
// On verbs, traffic that meets no fault never enters Go: C checks the arguments, builds and
// posts the work requests, polls, and finishes the requests. Go makes the queue pairs and
// attaches them, and is called when something fails. On TCP, where the system call dominates,
// C keeps the requests and calls a [Handler] to move the bytes.
//
// Each connection or context has one owner word, which the calling thread and goroutines take
// in turn. head.h says what it guards. The structs are declared in C alone, and the types here
// are those structs with accessors.
package datapath

/*
#cgo CFLAGS: -O2 -I${SRCDIR}/../../build/deps/include -Wall -Wextra -Werror -Wno-unused-parameter
#cgo noescape keel_lock
#cgo nocallback keel_lock
#cgo noescape keel_unlock
#cgo nocallback keel_unlock
#include "head.h"
*/
import "C"

import (
	"sync/atomic"

	"keel/internal/cmem"
	"keel/internal/errs"
	"keel/verbs"
)

const (
	// MaxNICs is how many NICs a connection or a context may use.
	MaxNICs = C.KEEL_NICS
	// EagerBytes is the size above which nothing waits for a batch.
	EagerBytes = C.KEEL_EAGER_BYTES
)

// Kind is what a request does.
type Kind uint8

// The kinds.
const (
	Free     Kind = C.KEEL_FREE
	Send     Kind = C.KEEL_SEND
	Receive  Kind = C.KEEL_RECEIVE
	ReadBack Kind = C.KEEL_READBACK
	Put      Kind = C.KEEL_PUT
	Get      Kind = C.KEEL_GET
)

// These are C's LOAD and STORE.

func load32(word *C.uint32_t) uint32         { return atomic.LoadUint32((*uint32)(word)) }
func store32(word *C.uint32_t, value uint32) { atomic.StoreUint32((*uint32)(word), value) }
func load64(word *C.uint64_t) uint64         { return atomic.LoadUint64((*uint64)(word)) }
func store64(word *C.uint64_t, value uint64) { atomic.StoreUint64((*uint64)(word), value) }

// fail finishes a request with an error. It needs the owner word.
func fail(r *C.struct_keel_request, class errs.Class) {
	r.failed = C.uint8_t(class)
	store32(&r.pending, 0)
}

// Head is what a connection and a context share.
type Head C.struct_keel_head

func (h *Head) c() *C.struct_keel_head { return (*C.struct_keel_head)(h) }

// Addr returns NCCL's handle of the connection or context.
func (h *Head) Addr() cmem.Addr { return cmem.AddrOf(h) }

// Lock takes the owner word. On verbs that interrupts every running thread of the process, so
// nothing periodic may use it. Going through C also shows the order to the race detector.
func (h *Head) Lock() { C.keel_lock(h.c()) }

// LockBeforeUse is Lock for a connection that no caller has been given yet. It interrupts no thread.
func (h *Head) LockBeforeUse() { C.keel_lock_before_use(h.c()) }

// Unlock gives the owner word back.
func (h *Head) Unlock() { C.keel_unlock(h.c()) }

// SetCQs names the queues to poll. It needs the owner word, once there is a caller.
func (h *Head) SetCQs(cqs []*verbs.CQ) {
	for i, cq := range cqs {
		h.cqs[i] = cmem.At[C.struct_ibv_cq](cq.Raw())
	}
	h.ncqs = C.uint32_t(len(cqs))
}

// Failed reports whether there is a sticky error.
func (h *Head) Failed() bool { return load32(&h.status) != 0 }

// Taken counts the requests that have been posted.
func (h *Head) Taken() uint64 { return load64(&h.taken) }

// Returned counts those whose end the caller has seen.
func (h *Head) Returned() uint64 { return load64(&h.returned) }

// Entries counts the calls from the data path into Go.
func (h *Head) Entries() uint64 { return load64(&h.entries) }

// Anchor returns the part that lies in Go.
func (h *Head) Anchor() *Anchor { return (*Anchor)(h.anchor) }

// addFree is for the caller's thread, or for set-up.
func (h *Head) addFree(r *C.struct_keel_request) {
	r.next = h.free
	h.free = r
}

func rawQP(qp *verbs.QP) *C.struct_ibv_qp { return cmem.At[C.struct_ibv_qp](qp.Raw()) }
