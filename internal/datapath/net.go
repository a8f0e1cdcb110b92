package datapath

// #include "net.h"
import "C"

import (
	"math"
	"math/bits"
	"sync/atomic"
	"unsafe"

	"keel/internal/cmem"
	"keel/internal/errs"
	"keel/internal/ledger"
	"keel/internal/logging"
)

const (
	// MaxBuffers is how many buffers one receive may have.
	MaxBuffers = C.KEEL_BUFFERS
	// MaxRecvGroups is how many groups may be unfinished.
	MaxRecvGroups = C.KEEL_RECV_GROUPS
)

// Origin is where a connection's counters start: just short of wrapping, so that
// every run crosses the wrap and not only a run of days. Tests set it to other
// values before any connection exists; it is part of the wire version.
var Origin uint32 = math.MaxUint32 - 40

// Net is one end of a connection.
type Net struct {
	*Head
	c *C.struct_keel_net
}

// NetConfig describes one end of a connection.
type NetConfig struct {
	// Kind is Send or Receive.
	Kind Kind
	// Software is for TCP, which takes one buffer a receive, and whose sends need no credit.
	Software bool
	// Truncates cuts a send on verbs down to its receive.
	Truncates bool
	MaxSize   int
}

// NewNet returns an end that has no path yet.
func NewNet(l *ledger.Ledger, log logging.Func, config NetConfig) (*Net, error) {
	var c *C.struct_keel_net
	width := MaxBuffers
	if config.Software {
		width = 1
	}
	memory, err := cmem.Make[byte](l, int(unsafe.Offsetof(c.messages))+messageCount(width)*C.sizeof_struct_keel_message)
	if err != nil {
		return nil, err
	}
	c = cmem.At[C.struct_keel_net](cmem.AddrOfBytes(memory))
	n := &Net{(*Head)(&c.head), c}
	n.init(log, config.Software)
	c.kind = C.uint8_t(config.Kind)
	c.truncates = C.bool(config.Truncates)
	c.max_size = C.uint32_t(config.MaxSize)
	c.max_width = C.uint32_t(width)
	for _, counter := range []*C.uint32_t{&c.posted, &c.submitted, &c.done, &c.tested, &c.position, &c.done_position} {
		*counter = C.uint32_t(Origin)
	}
	for i := messageCount(width) - 1; i >= 0; i-- {
		n.addFree(&c.messages[i].r)
	}
	return n, nil
}

// messageCount is how many requests an end has whose receives take some buffers.
func messageCount(width int) int { return (width + 1) * MaxRecvGroups }

// Free releases the end and its requests.
func (n *Net) Free(l *ledger.Ledger) {
	n.release()
	cmem.Free(l, n.c)
}

// Posted is the number of the next group that the caller will post. The numbers wrap.
func (n *Net) Posted() uint32 { return load32(&n.c.posted) }

// Submitted is that of the first group that the transport has not been given.
func (n *Net) Submitted() uint32 { return load32(&n.c.submitted) }

// Done is that of the first group that has not finished.
func (n *Net) Done() uint32 { return load32(&n.c.done) }

// Bytes counts what the finished groups have moved.
func (n *Net) Bytes() uint64 { return load64(&n.bytes) }

// Everything below needs the owner word.

// RecvGroup is one receive, or the sends that fill it.
type RecvGroup C.struct_keel_recv_group

// Group returns the group with a number from Done up to Posted.
func (n *Net) Group(seq uint32) *RecvGroup { return (*RecvGroup)(&n.c.groups[seq%MaxRecvGroups]) }

// First returns the group's first buffer.
func (g *RecvGroup) First() *Message { return (*Message)(g.first) }

// Finish says that a submitted group has been moved. Its requests finish in their turn.
func (g *RecvGroup) Finish() { g.lanes = 0 }

// Finished reports whether a submitted group has been moved.
func (g *RecvGroup) Finished() bool { return g.lanes == 0 }

// Waiting yields the posted groups that TCP has not been given, and counts each as submitted.
func (n *Net) Waiting(yield func(seq uint32, g *RecvGroup) bool) {
	for posted := n.Posted(); uint32(n.c.submitted) != posted; {
		seq := uint32(n.c.submitted)
		g := n.Group(seq)
		g.lanes = 1
		// The caller reads this word only as a hint, so it can do without STORE, which is slow in Go.
		n.c.submitted++
		if !yield(seq, g) {
			return
		}
	}
}

// Poll retires what has completed and submits nothing.
func (n *Net) Poll() { C.keel_net_poll(n.c) }

// Submit submits what is waiting.
func (n *Net) Submit() { C.keel_net_submit(n.c) }

// Settle finishes the sends before the group delivered, and reports whether that is
// one that the receiver can have reached.
func (n *Net) Settle(delivered uint32) bool {
	done := n.Done()
	if delivered-done > n.Submitted()-done {
		return false
	}
	for seq := done; seq != delivered; seq++ {
		n.Group(seq).Finish()
	}
	C.keel_net_advance(n.c)
	return true
}

// Unfinished yields every buffer that the transport may still touch.
func (n *Net) Unfinished(yield func(*Message) bool) {
	// Posting goes on meanwhile. A send leaves filled only after its group is counted.
	for filled := load32(&n.c.filled); filled != 0; filled &= filled - 1 {
		place := &n.c.filling[bits.TrailingZeros32(filled)]
		if !yield((*Message)(atomic.LoadPointer((*unsafe.Pointer)(unsafe.Pointer(place))))) {
			return
		}
	}
	for seq := n.Done(); seq != n.Posted(); seq++ {
		for m := n.Group(seq).First(); m != nil; m = m.next() {
			if !yield(m) {
				return
			}
		}
	}
	n.flushes(yield)
}

// flushes yields the flushes that have not finished.
func (n *Net) flushes(yield func(*Message) bool) {
	if load32(&n.c.flushes) == 0 {
		return
	}
	for i := range messageCount(int(n.c.max_width)) {
		m := &n.c.messages[i]
		if m.r.kind == C.KEEL_READBACK && load32(&m.r.pending) != 0 && !yield((*Message)(m)) {
			return
		}
	}
}

// FailFlushes ends the unfinished flushes of a connection that has ended, and with them all polling.
func (n *Net) FailFlushes(class errs.Class) {
	n.SetCQs(nil)
	for m := range n.flushes {
		fail(&m.r, class)
	}
}
