package datapath

// #include "rma.h"
import "C"

import (
	"cmp"
	"fmt"

	"keel/internal/cmem"
	"keel/internal/errs"
	"keel/internal/ledger"
	"keel/internal/logging"
	"keel/verbs"
)

// MaxChain is the most work requests that one post of a lane takes.
const MaxChain = C.KEEL_CHAIN

// Context is a one-sided context.
type Context struct {
	*Head
	// Lanes has one for each index and rank, and then one for each NIC's flushes.
	Lanes []RMALane

	c      *C.struct_keel_rma
	ledger *ledger.Ledger
	ops    cmem.Backlog[Op]
	causes map[int]error // of the failed lanes; the anchor's lock guards it
}

// ContextConfig describes a context.
type ContextConfig struct {
	// Team is that of the group's windows.
	Team                 uint64
	Indices, Rank, Ranks int
	// Software is for TCP.
	Software bool
}

// NewContext returns a context whose lanes are not connected yet.
func NewContext(l *ledger.Ledger, log logging.Func, config ContextConfig) (*Context, error) {
	r, err := cmem.New[C.struct_keel_rma](l)
	if err != nil {
		return nil, err
	}
	lanes, err := cmem.Make[RMALane](l, config.Indices*config.Ranks+MaxNICs)
	if err != nil {
		cmem.Free(l, r)
		return nil, err
	}
	c := &Context{Head: (*Head)(&r.head), Lanes: lanes, c: r, ledger: l, causes: map[int]error{}}
	c.init(log, config.Software)
	c.Anchor().grow = c.grow
	r.lanes = (*C.struct_keel_lane)(&lanes[0])
	r.team = C.uint64_t(config.Team)
	r.indices = C.uint32_t(config.Indices)
	r.rank = C.uint32_t(config.Rank)
	r.ranks = C.uint32_t(config.Ranks)
	if err := c.grow(); err != nil {
		c.Free()
		return nil, err
	}
	return c, nil
}

func (c *Context) grow() error {
	pool, err := c.ops.Grow(c.ledger)
	if err != nil {
		return fmt.Errorf("%d operations are unfinished, and no more fit: %w", c.Taken()-c.Returned(), err)
	}
	for i := len(pool) - 1; i >= 0; i-- {
		c.addFree(&pool[i].r)
	}
	return nil
}

// Free releases the context and its requests.
func (c *Context) Free() {
	c.ops.Free(c.ledger)
	cmem.Free(c.ledger, &c.Lanes[0])
	c.release()
	cmem.Free(c.ledger, c.c)
}

// AttachNIC gives a member NIC the room in its CQ, and a word that takes what is read only to be discarded.
func (c *Context) AttachNIC(nic, budget int, sink Target) {
	c.c.nics[nic].budget = C.uint32_t(budget)
	c.c.nics[nic].sink = sink.c()
}

// Cause returns why a lane has failed, or nil. It needs no owner word.
func (c *Context) Cause(lane int) error {
	a := c.Anchor()
	a.mu.Lock()
	err := cmp.Or(a.sticky, c.causes[lane])
	a.mu.Unlock()
	return a.Named(err)
}

// LaneOf returns the position of the lane that posted a work request.
func LaneOf(id uint64) int { return int(id >> 32) }

// Everything below needs the owner word.

// Poll retires what has completed, and on verbs submits nothing.
func (c *Context) Poll() { C.keel_rma_poll(c.c) }

// Waiting yields the operations that TCP has not been given, each lane's in order, and counts them as submitted.
func (c *Context) Waiting(yield func(*Op)) {
	// The caller reads the list's head only as a hint, so it can do without STORE, which is slow in Go.
	for ready := &c.c.ready; ready.first != nil; ready.first = ready.first.link {
		lane := ready.first
		for op := (*Op)(lane.waiting); op != nil; op = op.next() {
			yield(op)
		}
		lane.waiting = nil
		lane.listed = false
	}
}

// Retire finishes the oldest operations of the lane at a position.
func (c *Context) Retire(lane, ops int) {
	C.keel_lane_retire(c.c, (*C.struct_keel_lane)(&c.Lanes[lane]), C.uint32_t(ops))
}

// FailLane fails a lane's operations, present and future. Nothing may be using their memory
// any more. Unless the error is harmless, the context also shows as faulted.
func (c *Context) FailLane(position int, err error, harmless bool) {
	l := &c.Lanes[position]
	if l.Failed() {
		return
	}
	a := c.Anchor()
	a.mu.Lock()
	c.causes[position] = err
	a.note(err, harmless)
	a.mu.Unlock()
	class := errs.ClassOf(err)
	store32(&l.status, uint32(class))
	if !harmless {
		store32(&c.c.faulted, 1)
	}
	for op := l.Oldest(); op != nil; {
		next := op.next()
		fail(&op.r, class)
		op = next
	}
	l.oldest = nil
	l.waiting = nil
	store64(&l.finished, load64(&l.posted))
}

// WriteOff gives back the room in the CQ of a failed lane whose requests may never complete. depth is that of its send queue.
func (c *Context) WriteOff(position, depth int) {
	l := &c.Lanes[position]
	c.c.nics[l.nic].budget += C.uint32_t(depth) - l.slots
	l.slots = C.uint32_t(depth)
	l.written_off = true
}

// Redirect makes flushes that would read a window read the spare, or with nil nothing. A read of any GPU memory will do.
func (c *Context) Redirect(w, spare *Window) {
	for i := range c.c.nics {
		nic := &c.c.nics[i]
		switch {
		case nic.read_back.window != w.id:
		case spare == nil:
			nic.read_back = C.struct_keel_target{}
			c.c.unflushed &^= 1 << i
		default:
			own := spare.remote(int(c.c.rank))
			nic.read_back = C.struct_keel_target{addr: own.addr, key: own.rkeys[i], window: spare.id}
		}
	}
}

// Uses reports whether closing a window takes something from an unfinished operation of a
// lane. What a NIC has been given needs only its local window.
func (c *Context) Uses(position int, w *Window) bool {
	l := &c.Lanes[position]
	given := !bool(c.software)
	for op := l.Oldest(); op != nil; op = op.next() {
		given = given && op != (*Op)(l.waiting)
		if op.local.window == w.id || !given && (op.remote.window == w.id || op.signal.window == w.id) {
			return true
		}
	}
	return false
}

// RMALane is the queue of one context index to one rank, which keeps its order.
type RMALane C.struct_keel_lane

// Connect lets operations name the lane. On verbs, AttachQP and AttachPeer must follow before they do.
func (l *RMALane) Connect() { l.connected = true }

// Connected reports whether [RMALane.Connect] has been called.
func (l *RMALane) Connected() bool { return bool(l.connected) }

// AttachQP gives the lane its queue pair, on a member NIC.
func (l *RMALane) AttachQP(qp *verbs.QP, nic, depth int) {
	l.qp = rawQP(qp)
	l.nic = C.uint8_t(nic)
	l.slots = C.uint32_t(depth)
	l.max_inline = C.uint32_t(qp.MaxInline)
}

// AttachPeer tells the lane of the other end: its member NIC, a word that takes empty writes, and the largest message.
func (l *RMALane) AttachPeer(nic int, sink Target, maxMessage uint32) {
	l.far_nic = C.uint8_t(nic)
	l.far_sink = sink.c()
	l.max_piece = C.uint32_t(maxMessage)
}

// Pause stops the lane's submitting for good.
func (l *RMALane) Pause() { l.paused = true }

// Oldest returns the first unfinished operation, or nil.
func (l *RMALane) Oldest() *Op { return (*Op)(l.oldest) }

// Failed needs no owner word.
func (l *RMALane) Failed() bool { return load32(&l.status) != 0 }

// Tally is what a lane has done.
type Tally struct{ Posted, Finished, Bytes uint64 }

// Tally needs no owner word.
func (l *RMALane) Tally() Tally {
	// In this order, no more can have finished than were posted.
	finished := load64(&l.finished)
	return Tally{Posted: load64(&l.posted), Finished: finished, Bytes: load64(&l.bytes)}
}

// Busy reports whether the lane has unfinished operations. It needs no owner word.
func (l *RMALane) Busy() bool {
	t := l.Tally()
	return t.Posted != t.Finished
}
