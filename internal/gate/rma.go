package gate

/*
#include "post.h"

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
	"fmt"
	"sync/atomic"
	"unsafe"

	"keel/internal/cmem"
	"keel/internal/errs"
	"keel/internal/ledger"
	"keel/internal/logging"
)

// Remote is one rank's part of a window.
type Remote struct {
	Addr cmem.Addr
	Size uint64
	// RKeys are by member NIC. A software transport has its own key in the first.
	RKeys [MaxNICs]uint32
}

// Window is memory that a group has registered. Its address is NCCL's mhandle.
type Window struct {
	Addr cmem.Addr
	Size uint64
	// GPU is 1 for GPU memory. Opaque is 1 for that too, and for any that the CPU may
	// not be allowed to read.
	GPU, Opaque uint32
	// Team tells the windows and contexts of one group from those of another.
	Team  uint64
	LKeys [MaxNICs]uint32
	// Remotes is the first of one entry for each rank.
	Remotes *Remote
}

// On returns a rank's part.
func (w *Window) On(rank int) *Remote {
	return (*Remote)(unsafe.Add(unsafe.Pointer(w.Remotes), rank*int(unsafe.Sizeof(Remote{}))))
}

// Place is a position in a window.
type Place struct {
	Window *Window
	Offset uint64
}

// Transfer is the arguments of an operation. Local and Remote mean something
// only if Size is not 0, and Signal and Value only if the operation signals.
type Transfer struct {
	Local, Remote, Signal Place
	Size, Value           uint64
}

// Op is a one-sided request.
type Op struct {
	Request
	Transfer
	lane uint64
	// Behind is for a transport that merges lanes: the next operation in its own order.
	Behind *Op
}

// Lane returns the position of the operation's lane.
func (o *Op) Lane() int { return int(o.lane) }

// Next returns the lane's next operation, or nil.
func (o *Op) Next() *Op { return (*Op)(unsafe.Pointer(o.next)) }

// Uses reports whether the operation names w.
func (o *Op) Uses(w *Window) bool {
	return o.Size > 0 && (o.Local.Window == w || o.Remote.Window == w) || o.Signals && o.Signal.Window == w
}

// Lane is the queue of one context index to one peer, which keeps its order.
type Lane struct {
	// Oldest is the first unfinished operation, and Waiting the first that is not
	// wholly submitted. The handler advances Waiting.
	Oldest, Waiting, newest *Op
	link                    *Lane
	listed, status          uint32
	// Slots is the room in the send queue, which is on the member NIC.
	Slots, NIC uint32
	// Peer is 1 if the lane may be used.
	Peer uint32
	// Index is the lane's position.
	Index uint32
	_     [2]uint32
}

// Failed reports whether the lane has failed.
func (l *Lane) Failed() bool { return atomic.LoadUint32(&l.status) != 0 }

// RMA is the gate of a context object. Its address is NCCL's context.
//
// There is a lane for each index and rank, and then one for each NIC's flushes.
type RMA struct {
	Head
	lanes, listed  *Lane
	team           uint64
	indices, ranks uint32
	// Unflushed has a bit for each NIC that has read into GPU memory.
	Unflushed uint32
	faulted   atomic.Uint32
	// Budgets is the room in each NIC's CQ.
	Budgets [MaxNICs]uint32
	// staged holds what has been posted and is not yet in its lane.
	stagedIn, stagedOut uint32
	heldBytes           uint64
	staged              [C.KEEL_EAGER_OPS]*Op
}

var (
	_ [unsafe.Sizeof(Window{})]byte = [C.sizeof_struct_keel_window]byte{}
	_ [unsafe.Sizeof(Op{})]byte     = [C.sizeof_struct_keel_op]byte{}
	_ [unsafe.Sizeof(Lane{})]byte   = [C.sizeof_struct_keel_lane]byte{}
	_ [unsafe.Sizeof(RMA{})]byte    = [C.sizeof_struct_keel_rma]byte{}
)

// Context is an [RMA] with the memory that it owns.
type Context struct {
	*RMA
	Lanes []Lane

	ledger *ledger.Ledger
	ops    cmem.Backlog[Op]
	causes map[uint32]error // of the failed lanes; the anchor's lock guards it
}

// NewContext returns a gate whose lanes have no peers yet.
func NewContext(l *ledger.Ledger, log logging.Func, team uint64, indices, ranks int, software bool) (*Context, error) {
	r, err := cmem.New[RMA](l)
	if err != nil {
		return nil, err
	}
	lanes, err := cmem.Make[Lane](l, indices*ranks+MaxNICs)
	if err != nil {
		cmem.Free(l, r)
		return nil, err
	}
	for i := range lanes {
		lanes[i].Index = uint32(i)
	}
	c := &Context{RMA: r, Lanes: lanes, ledger: l, causes: map[uint32]error{}}
	r.init(log, software)
	r.anchor.grow = c.grow
	r.lanes, r.team, r.indices, r.ranks = &lanes[0], team, uint32(indices), uint32(ranks)
	return c, nil
}

func (c *Context) grow() error {
	pool, err := c.ops.Grow(c.ledger)
	if err != nil {
		return fmt.Errorf("%d operations are unfinished, and no more fit: %w", c.Taken.Load()-c.Returned.Load(), err)
	}
	for i := len(pool) - 1; i >= 0; i-- {
		c.addFree(&pool[i].Request)
	}
	return nil
}

// Free releases the gate and its requests.
func (c *Context) Free() {
	c.ops.Free(c.ledger)
	cmem.Free(c.ledger, c.lanes)
	c.release()
	cmem.Free(c.ledger, c.RMA)
}

func (r *RMA) c() *C.struct_keel_rma { return (*C.struct_keel_rma)(unsafe.Pointer(r)) }

// MaxLaneSlots bounds both counts of a [LaneID].
const MaxLaneSlots = 1<<15 - 1

// LaneID returns the id of a work request whose success frees slots and finishes ops.
func LaneID(lane, slots, ops uint32) uint64 {
	return uint64(lane)<<32 | uint64(slots)<<17 | uint64(ops)<<2 | C.KEEL_ID_LANE
}

// LaneOf returns the lane of a [LaneID].
func (c *Context) LaneOf(id uint64) *Lane { return &c.Lanes[id>>32] }

// Listed takes a lane that has something waiting off the list, or returns nil.
func (r *RMA) Listed() *Lane {
	l := r.listed
	if l != nil {
		r.listed, l.listed = l.link, 0
	}
	return l
}

// List puts a lane on the list for the next [Submit] event.
func (r *RMA) List(l *Lane) {
	if l.listed == 0 {
		l.listed, l.link, r.listed = 1, r.listed, l
	}
}

// Retire finishes a lane's oldest operations. It needs the lock.
func (r *RMA) Retire(l *Lane, ops int) {
	C.keel_lane_retire(r.c(), (*C.struct_keel_lane)(unsafe.Pointer(l)), C.uint32_t(ops))
}

// Poll brings the lanes up to date, and retires what has completed. It needs the lock.
func (r *RMA) Poll() { C.keel_rma_poll(r.c()) }

// FailLane fails the lane's operations, present and future. Unless it is quiet,
// the context also shows as faulted. It needs the lock.
func (c *Context) FailLane(l *Lane, err error, quiet bool) {
	if l.Failed() {
		return
	}
	a := c.anchor
	a.mu.Lock()
	c.causes[l.Index], a.first = err, cmp.Or(a.first, err)
	a.mu.Unlock()
	class := errs.ClassOf(err)
	atomic.StoreUint32(&l.status, uint32(class))
	if !quiet {
		c.faulted.Store(1)
		a.Announce()
	}
	for op := l.Oldest; op != nil; {
		next := op.Next()
		op.Fail(class)
		op = next
	}
	l.Oldest, l.Waiting = nil, nil
}

// Cause returns why a lane has failed, or nil.
func (c *Context) Cause(lane int) error {
	a := c.anchor
	a.mu.Lock()
	err := cmp.Or(a.sticky, c.causes[uint32(lane)])
	a.mu.Unlock()
	return a.Named(err)
}

// Issue posts a put or get, or with [ReadBack] a flush, for a caller in Go.
func (c *Context) Issue(index, rank int, kind Kind, t *Transfer, signals, hinted bool) (*Op, error) {
	if rank < 0 || rank >= int(c.ranks) {
		return nil, errs.Argument.Errorf("rank %d; the group has %d ranks", rank, c.ranks)
	}
	issued := C.keel_go_issue(c.c(), C.int(index), C.uint32_t(rank), C.int(kind), *(*C.struct_keel_transfer)(unsafe.Pointer(t)), C.bool(signals), C.bool(hinted))
	err := c.anchor.explain(issued.result)
	if issued.result == C.KEEL_REMOTE {
		err = cmp.Or(c.Cause(index*int(c.ranks)+rank), err)
	}
	return (*Op)(unsafe.Pointer(issued.request)), err
}

// Progress is the progress call for a caller in Go.
func (c *Context) Progress() error { return c.anchor.explain(C.keel_rma_progress(c.c())) }

// Reap returns a finished operation to the pool, with its error. The caller is
// the one that issued it.
func (c *Context) Reap(op *Op) (err error) {
	if op.failed != 0 {
		err = c.Cause(int(op.lane))
	}
	op.Kind = Free
	c.addFree(&op.Request)
	c.Returned.Add(1)
	return err
}
