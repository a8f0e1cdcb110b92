package datapath

/*
#include "rma.h"

struct keel_issued { int result; struct keel_op *request; };

static struct keel_issued keel_go_issue(struct keel_rma *c, int index, uint32_t rank, int kind, struct keel_transfer t,
                                        bool signals, bool hinted) {
	struct keel_issued i;
	i.result = kind == KEEL_READBACK ? keel_rma_flush(c, index, rank, &i.request)
	                                 : keel_rma_post(c, index, rank, kind, t, signals ? KEEL_SIGNAL_ADD : KEEL_NO_SIGNAL, hinted, &i.request);
	return i;
}
*/
import "C"

import (
	"cmp"
	"unsafe"

	"keel/internal/cmem"
	"keel/internal/errs"
)

// Place is a position in a window.
type Place struct {
	Window *Window
	Offset uint64
}

func (p Place) c() C.struct_keel_place {
	return C.struct_keel_place{window: (*C.struct_keel_window)(p.Window), offset: C.uint64_t(p.Offset)}
}

// Transfer is the arguments of an operation. Local and Remote mean something
// only if Size is not 0, and Signal and Value only if the operation signals.
type Transfer struct {
	Local, Remote, Signal Place
	Size, Value           uint64
}

// Target is a place as a NIC, or a target over TCP, takes it.
type Target struct {
	Addr cmem.Addr
	Key  uint32
}

func targetOf(t *C.struct_keel_target) Target { return Target{cmem.Addr(t.addr), uint32(t.key)} }

func (t Target) c() C.struct_keel_target {
	return C.struct_keel_target{addr: C.uint64_t(t.Addr), key: C.uint32_t(t.Key)}
}

// Op is a one-sided request. Until it has finished, reading it needs the owner word.
type Op C.struct_keel_op

// Pending needs no owner word.
func (o *Op) Pending() bool { return load32(&o.r.pending) != 0 }

// Kind is Put, Get or ReadBack.
func (o *Op) Kind() Kind { return Kind(o.r.kind) }

// Size is that of its data.
func (o *Op) Size() uint64 { return uint64(o.size) }

// Local returns where its data lies here.
func (o *Op) Local() cmem.Addr { return cmem.Addr(o.local.addr) }

// OnGPU reports whether that is GPU memory.
func (o *Op) OnGPU() bool { return bool(o.gpu) }

// Remote returns where its data lies at the peer.
func (o *Op) Remote() Target { return targetOf(&o.remote) }

// Signal returns what the operation adds, and where, if it signals.
func (o *Op) Signal() (to Target, value uint64, signals bool) {
	return targetOf(&o.signal), uint64(o.value), bool(o.r.signals)
}

// Lane returns the position of its lane.
func (o *Op) Lane() int { return int(o.lane) }

// Behind is for a transport that merges lanes: the next operation in its own order.
func (o *Op) Behind() *Op { return (*Op)(o.behind) }

// SetBehind sets what [Op.Behind] returns.
func (o *Op) SetBehind(next *Op) { o.behind = (*C.struct_keel_op)(next) }

// next returns the lane's next operation, or nil.
func (o *Op) next() *Op { return (*Op)(unsafe.Pointer(o.r.next)) }

// Issue posts a put or get, or with [ReadBack] a flush, for a caller in Go.
func (c *Context) Issue(index, rank int, kind Kind, t *Transfer, signals, hinted bool) (*Op, error) {
	ranks := int(c.c.ranks)
	if rank < 0 || rank >= ranks {
		return nil, errs.Argument.Errorf("rank %d; the group has %d ranks", rank, ranks)
	}
	transfer := C.struct_keel_transfer{local: t.Local.c(), remote: t.Remote.c(), signal: t.Signal.c(), size: C.uint64_t(t.Size), value: C.uint64_t(t.Value)}
	issued := C.keel_go_issue(c.c, C.int(index), C.uint32_t(rank), C.int(kind), transfer, C.bool(signals), C.bool(hinted))
	err := c.Anchor().explain(issued.result)
	if issued.result == C.KEEL_REMOTE {
		err = cmp.Or(c.Cause(index*ranks+rank), err)
	}
	return (*Op)(issued.request), err
}

// Progress is the progress call for a caller in Go.
func (c *Context) Progress() error { return c.Anchor().explain(C.keel_rma_progress(c.c)) }

// Reap returns a finished operation to the pool, with its error. The caller is
// the one that issued it.
func (c *Context) Reap(op *Op) (err error) {
	if op.r.failed != 0 {
		err = c.Cause(op.Lane())
	}
	op.r.kind = C.KEEL_FREE
	c.addFree(&op.r)
	store64(&c.returned, c.Returned()+1)
	return err
}
