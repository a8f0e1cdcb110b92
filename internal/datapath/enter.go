package datapath

// #include "head.h"
import "C"

import (
	"fmt"
	"unsafe"

	"golang.org/x/sys/unix"

	"keel/internal/cmem"
	"keel/internal/errs"
	"keel/internal/task"
	"keel/verbs"
)

// Event is what the data path asks of TCP.
type Event int

// The events.
const (
	// Submit asks for what is waiting to be sent.
	Submit Event = C.KEEL_SUBMIT
	// Poll asks for all the progress that can be made.
	Poll Event = C.KEEL_POLL
)

// Handler moves the bytes of a connection or context over TCP.
type Handler interface{ Handle(Event) }

// FaultKind is what has gone wrong on verbs.
type FaultKind int

// The kinds of fault.
const (
	// BadCompletion is one that failed, or was not expected.
	BadCompletion FaultKind = iota
	// BadPost is a chain that a queue pair has refused.
	BadPost
	// BadPoll is a CQ that cannot be polled.
	BadPoll
	// StalledFlush is a flush that has met a path which takes no more.
	StalledFlush
)

// Fault is what the data path leaves to Go on verbs.
type Fault struct {
	Kind FaultKind
	// Completion is that of a BadCompletion. Of a BadPost it has the chain's first ID.
	Completion verbs.Completion
	// CQ is the position of the queue behind a BadCompletion or a BadPoll.
	CQ int
	// QP is that of a BadPost.
	QP    cmem.Addr
	call  string
	errno unix.Errno
}

// Refusal describes a BadPost, given the description of its queue pair.
func (f Fault) Refusal(qp string) error {
	return fmt.Errorf("%s on %s: %w; see dmesg", f.call, qp, f.errno)
}

func faultOf(event C.int, d *C.struct_keel_detail) Fault {
	f := Fault{Completion: *(*verbs.Completion)(unsafe.Pointer(&d.wc)), CQ: int(d.cq), QP: cmem.AddrOf(d.qp), errno: unix.Errno(d.error)}
	switch event {
	case C.KEEL_BAD_SEND:
		f.Kind = BadPost
		f.call = "ibv_post_send"
	case C.KEEL_BAD_RECEIVE:
		f.Kind = BadPost
		f.call = "ibv_post_recv"
	case C.KEEL_BAD_POLL:
		f.Kind = BadPoll
	case C.KEEL_STALLED_FLUSH:
		f.Kind = StalledFlush
	}
	return f
}

// keelEnter is the one way from the data path into Go. A panic fails the connection or context.
//
//export keelEnter
func keelEnter(head *C.struct_keel_head, event C.int, detail *C.struct_keel_detail) (class C.int) {
	a := (*Head)(head).Anchor()
	returned := false // spares the call of recover
	defer func() {
		if !returned {
			class = C.int(errs.Internal)
			a.Fail(task.PanicError(recover()))
		}
	}()
	class = C.int(a.serve(event, detail))
	returned = true
	return class
}

func (a *Anchor) serve(event C.int, detail *C.struct_keel_detail) errs.Class {
	switch event {
	case C.KEEL_SUBMIT, C.KEEL_POLL:
		a.Handler.Handle(Event(event))
	case C.KEEL_REPORT:
		return a.report()
	case C.KEEL_REJECT:
		err := rejection(detail)
		if detail.reason < C.KEEL_OVERSIZE {
			return a.reject(err)
		}
		a.Fail(err)
		return errs.ClassOf(a.Cause())
	case C.KEEL_GROW:
		if err := a.grow(); err != nil {
			return a.reject(err)
		}
	default:
		a.OnFault(faultOf(event, detail))
	}
	return errs.None
}
