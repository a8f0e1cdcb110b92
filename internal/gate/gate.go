// Package gate is the C front of the data path, and Go's view of its memory.
//
// A call from C into Go costs as much as half a message, so the gate does what
// needs no decision and enters Go once for a batch. Each connection or context
// has one owner word. Whoever holds it, the gate or a goroutine, may touch
// the structs of this package and whatever its [Handler] touches. Only posting does
// without it: the driving thread adds to a ring, which the owner reads.
//
// The atomics here are the standard library's, which have the layout of C's words.
package gate

/*
#cgo CFLAGS: -O2 -I${SRCDIR}/../../build/deps/include -Wall -Wextra -Werror -Wno-unused-parameter
#cgo noescape keel_lock
#cgo nocallback keel_lock
#cgo noescape keel_unlock
#cgo nocallback keel_unlock
#include "gate.h"
*/
import "C"

import (
	"cmp"
	"math/rand/v2"
	"runtime"
	"sync"
	"sync/atomic"
	"unsafe"

	"golang.org/x/sys/unix"

	"keel/internal/cmem"
	"keel/internal/errs"
	"keel/internal/holdback"
	"keel/internal/logging"
	"keel/internal/task"
	"keel/verbs"
)

// Limits that the gate's memory sets.
const (
	MaxNICs  = C.KEEL_NICS
	MaxBells = C.KEEL_BELLS
	// EagerBytes is the size above which nothing waits for a batch.
	EagerBytes = C.KEEL_EAGER_BYTES
)

// Event is why the gate enters Go.
type Event int

// The events that reach a [Handler].
const (
	// Submit asks for what is waiting to be sent, or to be put on the bells.
	Submit Event = C.KEEL_SUBMIT
	// Poll asks a software transport for all the progress that it can make.
	Poll Event = C.KEEL_POLL
	// Flush asks for [Net.Flush] to be read back.
	Flush Event = C.KEEL_FLUSH
	// BadCompletion reports [Head.Completion], which failed or was not expected.
	BadCompletion Event = C.KEEL_BAD_COMPLETION
	// BadPost reports [Head.FailedPost].
	BadPost Event = C.KEEL_BAD_POST
	// BadPoll says that [Head.FailedCQ] cannot be polled.
	BadPoll Event = C.KEEL_BAD_POLL
)

// Handler is the Go side of a connection or context. It is called with the lock
// held, and must not wait.
type Handler interface{ Handle(Event) }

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

// Request is the start of every request. Its address is NCCL's handle.
type Request struct {
	// Pending is 0 once the request has finished, after which only its caller may touch it.
	Pending atomic.Uint32
	Kind    Kind
	failed  uint8
	// Signals and Hinted concern one-sided operations.
	Signals, Hinted bool
	head            *Head
	next            *Request
}

// Fail finishes the request with an error.
func (r *Request) Fail(class errs.Class) {
	r.failed = uint8(class)
	r.Pending.Store(0)
}

// CounterID returns the id of a work request whose success lowers *counter,
// which must lie outside the Go heap.
func CounterID(counter *atomic.Uint32) uint64 { return uint64(cmem.AddrOf(counter)) }

type bell struct {
	qp    cmem.Addr
	first *verbs.WR
}

// Head is what the two-sided and the one-sided gate share.
type Head struct {
	owner, wanted uint32
	status        atomic.Uint32 // the class of the sticky error
	reported      uint32
	warm, dice    uint32
	software      uint32 // there are no CQs: polling enters Go
	again         uint32
	ncqs, nbells  uint32
	free          *Request
	// Taken and Returned count requests, and Bytes what they moved. Anyone may read them.
	Taken, Returned, Bytes atomic.Uint64
	anchor                 *Anchor
	cqs                    [MaxNICs]cmem.Addr
	detail                 [4]uint64
	// Completion is that of a [BadCompletion].
	Completion verbs.Completion
	bells      [MaxBells]bell
}

var _ [unsafe.Sizeof(Head{})]byte = [C.sizeof_struct_keel_head]byte{}

func (h *Head) c() *C.struct_keel_head { return (*C.struct_keel_head)(unsafe.Pointer(h)) }

// Lock takes the owner word. Going through C also shows the order to the race detector.
func (h *Head) Lock() { C.keel_lock(h.c()) }

// Unlock gives the owner word back.
func (h *Head) Unlock() { C.keel_unlock(h.c()) }

// SetCQs names the queues to poll.
func (h *Head) SetCQs(cqs []*verbs.CQ) {
	for i, cq := range cqs {
		h.cqs[i] = cq.Raw()
	}
	h.ncqs = uint32(len(cqs))
}

// Ring has the gate post a chain once the handler has returned.
func (h *Head) Ring(qp cmem.Addr, first *verbs.WR) {
	h.bells[h.nbells] = bell{qp, first}
	h.nbells++
}

// Rung returns how many chains the handler has asked for, of at most [MaxBells].
func (h *Head) Rung() int { return int(h.nbells) }

// Again asks for the same event once more after the posts.
func (h *Head) Again() { h.again = 1 }

// FailedPost returns the first request of the chain that could not be posted, its QP, and why.
func (h *Head) FailedPost() (first *verbs.WR, qp cmem.Addr, err error) {
	b := h.bells[h.detail[0]]
	return b.first, b.qp, unix.Errno(h.detail[1])
}

// FailedCQ returns the position of the CQ behind a [BadPoll] or [BadCompletion].
func (h *Head) FailedCQ() int { return int(h.detail[0]) }

// Failed reports whether there is a sticky error.
func (h *Head) Failed() bool { return h.status.Load() != 0 }

// Anchor returns the part of the gate that lies in Go.
func (h *Head) Anchor() *Anchor { return h.anchor }

// Anchor is the part of a gate that lies in Go. It holds the errors.
type Anchor struct {
	// Handler is set before the gate is first used.
	Handler Handler
	// Name starts each error message.
	Name func() string
	// OnFail, if set, is called once, after the sticky error is set. It must not block.
	OnFail func()

	// Quiet leaves the logging of the sticky error to the gate's user.
	Quiet atomic.Bool
	// Delay is set for a gate that NCCL drives.
	Delay atomic.Pointer[holdback.Delay]

	head *Head
	log  logging.Func
	pin  runtime.Pinner
	grow func() error

	mu sync.Mutex
	// first is the error to report, and sticky the one that ended everything.
	first, sticky, rejected error
}

func (h *Head) init(log logging.Func, software bool) {
	h.anchor = &Anchor{head: h, log: log, Name: func() string { return "" }}
	h.anchor.pin.Pin(h.anchor)
	if h.dice = rand.Uint32(); software {
		h.software = 1
	}
}

func (h *Head) release() { h.anchor.pin.Unpin() }

func (h *Head) addFree(r *Request) { r.next, h.free = h.free, r }

// Fail sets the sticky error, unless there is one. It needs no lock. The error is
// logged when a call first meets it, so that one which harms nobody stays quiet.
func (a *Anchor) Fail(err error) {
	a.mu.Lock()
	fresh := a.sticky == nil
	if fresh {
		a.sticky, a.first = err, cmp.Or(a.first, err)
		a.head.status.Store(uint32(errs.ClassOf(err)))
	}
	a.mu.Unlock()
	if fresh && a.OnFail != nil {
		a.OnFail()
	}
}

// Cause returns the sticky error, or nil.
func (a *Anchor) Cause() error {
	a.mu.Lock()
	defer a.mu.Unlock()
	return a.sticky
}

// Named puts the name before err, which may be nil.
func (a *Anchor) Named(err error) error {
	if err == nil {
		return nil
	}
	return errs.ClassOf(err).Errorf("%s: %w", a.Name(), err)
}

// explain returns the error behind the result of a call.
func (a *Anchor) explain(result C.int) error {
	if result == 0 {
		return nil
	}
	a.mu.Lock()
	err := cmp.Or(a.rejected, a.sticky, a.first, error(errs.Class(result)))
	a.rejected = nil
	a.mu.Unlock()
	return a.Named(err)
}

func (a *Anchor) reject(err error) {
	a.mu.Lock()
	a.rejected = err
	a.mu.Unlock()
	a.head.detail[0] = uint64(errs.ClassOf(err))
	a.log.Warnf("%v", a.Named(err))
}

func (a *Anchor) firstError() error {
	a.mu.Lock()
	err := a.first
	a.mu.Unlock()
	return a.Named(err)
}

// Announce logs the error now if it is to be withheld, without waiting for a call to meet it.
func (a *Anchor) Announce() {
	if delay := a.Delay.Load(); delay != nil {
		delay.Withholds(a.firstError())
	}
}

// report logs the error. The gate asks again until that is reported, and withholds it meanwhile.
func (a *Anchor) report() {
	a.head.reported = 1
	switch delay, err := a.Delay.Load(), a.firstError(); {
	case a.Quiet.Load():
	case !delay.Applies(err):
		a.log.Warnf("%v", delay.Mention(err))
	case delay.Withholds(err):
		a.head.reported = 0
	}
}

//export keelEnter
func keelEnter(head *C.struct_keel_head, event C.int) {
	if event == C.KEEL_WARM {
		return
	}
	h := (*Head)(unsafe.Pointer(head))
	a := h.anchor
	returned := false // spares the call of recover
	defer func() {
		if !returned {
			h.nbells, h.again, h.detail[0] = 0, 0, uint64(errs.Internal)
			a.Fail(task.PanicError(recover()))
		}
	}()
	switch event {
	case C.KEEL_REPORT:
		a.report()
	case C.KEEL_REJECT:
		if err := h.rejection(); h.detail[0] >= C.KEEL_OVERSIZE {
			a.Fail(err)
		} else {
			a.reject(err)
		}
	case C.KEEL_GROW:
		if err := a.grow(); err != nil {
			a.reject(err)
		}
	default:
		a.Handler.Handle(Event(event))
	}
	returned = true
}
