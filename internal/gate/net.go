package gate

/*
#include "gate.h"
#include "salt.h"

// Go may not pass C pointers to its own memory, so these take and return values.
struct keel_buffers {
	uint64_t data[KEEL_GROUP];
	size_t sizes[KEEL_GROUP];
	int filled[KEEL_GROUP], tags[KEEL_GROUP];
	struct keel_region *regions[KEEL_GROUP];
};
struct keel_posted { int result; struct keel_message *request; };
struct keel_tested { int result, done, sizes[KEEL_GROUP]; };

static struct keel_posted keel_go_post(struct keel_net *c, int kind, int n, struct keel_buffers b) {
	struct keel_posted p;
	void *data[KEEL_GROUP];
	for (int i = 0; i < KEEL_GROUP; i++) data[i] = (void *)(uintptr_t)b.data[i];
	p.result = kind == KEEL_SEND      ? keel_isend(c, data[0], b.sizes[0], b.tags[0], b.regions[0], &p.request)
	           : kind == KEEL_RECEIVE ? keel_irecv(c, n, data, b.sizes, b.tags, b.regions, &p.request)
	                                  : keel_iflush(c, n, data, b.filled, b.regions, &p.request);
	return p;
}

static struct keel_tested keel_go_test(struct keel_message *m) {
	struct keel_tested t = {0};
	t.result = keel_test(m, &t.done, t.sizes);
	return t;
}
*/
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
	// MaxGroup is how many buffers one receive may have.
	MaxGroup = C.KEEL_GROUP
	// MaxGroups is how many groups may be unfinished.
	MaxGroups = C.KEEL_WINDOW
	// Credits is the length of the credit ring, which MaxGroups full groups fill.
	Credits = C.KEEL_CREDITS
	// MaxLanes is how many queue pairs a connection may have.
	MaxLanes = 64
)

// Origin is where a connection's counters start: just short of wrapping, so that
// every run crosses the wrap and not only a run of days. Tests set it to other
// values before any connection exists; it is part of the wire version.
var Origin uint32 = math.MaxUint32 - 40

// Region is a registration with one connection. Its address is NCCL's mhandle.
type Region struct {
	Addr cmem.Addr
	Size uint64
	Net  *Net
	// These are 0 or 1.
	GPU, NeedsFlush uint32
	// The keys are by the position of the pair of NICs in the connection's path.
	LKeys, RKeys [MaxNICs]uint32
}

// Message is one buffer of a send, receive or flush.
type Message struct {
	Request
	Addr cmem.Addr
	// Region is nil if Size is 0, and may be with a software transport.
	Region *Region
	// Size of a receive is its room until it finishes, and then what arrived.
	Size, Seq uint32
	Tag       int32
	_         [3]uint32
}

// Next returns the next buffer of the group, or nil.
func (m *Message) Next() *Message { return (*Message)(unsafe.Pointer(m.next)) }

// Credit is a receiver's offer of one buffer, as it lies in the sender's ring.
type Credit struct {
	Addr  cmem.Addr
	Size  uint32
	Tag   int32
	RKeys [MaxNICs]uint32
	Shape
	position uint32
	stamp    uint64
}

// Shape says that a group of Width buffers is to be striped over Lanes queue pairs from FirstLane on.
type Shape struct{ Width, FirstLane, Lanes, zero uint8 }

// Offer makes the credit that of m, and valid at this position only. A NIC may write
// its bytes in any order, so the stamp covers them all.
//
// A torn credit mixes this one with that of the lap before, and the two often differ in few
// bits. In a stamp of rotations and XORs such differences can cancel, so this one multiplies
// the words in pairs. The gate's arrived computes the same.
func (c *Credit) Offer(m *Message, s Shape, position uint32) {
	addr, size, tag := m.Addr, m.Size, m.Tag
	keys := (*[4]uint64)(unsafe.Pointer(&c.RKeys))
	k0, k1, k2, k3 := uint64(0), uint64(0), uint64(0), uint64(0)
	if m.Region != nil {
		from := (*[4]uint64)(unsafe.Pointer(&m.Region.RKeys))
		k0, k1, k2, k3 = from[0], from[1], from[2], from[3]
	}
	c.Addr, c.Size, c.Tag, c.Shape, c.position = addr, size, tag, s, position
	keys[0], keys[1], keys[2], keys[3] = k0, k1, k2, k3
	room := uint64(size) ^ uint64(uint32(tag))<<32
	shape := uint64(s.Width) ^ uint64(s.FirstLane)<<8 ^ uint64(s.Lanes)<<16 ^ uint64(position)<<32
	c.stamp = fold(uint64(addr)^C.KEEL_SALT_0, room^C.KEEL_SALT_1) + fold(k0^C.KEEL_SALT_2, k1^C.KEEL_SALT_3) +
		fold(k2^C.KEEL_SALT_4, k3^C.KEEL_SALT_5) + fold(shape^C.KEEL_SALT_6, C.KEEL_SALT_7)
}

// fold returns both halves of a product in one word, so that each bit of a factor reaches all of it.
func fold(a, b uint64) uint64 {
	high, low := bits.Mul64(a, b)
	return high ^ low
}

// Group is one receive, or the sends that fill it.
type Group struct {
	// Lanes has a bit for each queue pair that is still to complete. The handler sets
	// it on submitting; the gate finishes a submitted group when it is 0.
	Lanes uint64
	First *Message
	// Position counts the buffers before this group.
	Position, Width uint32
}

// Net is the gate of one end of a connection. Its address is NCCL's comm.
type Net struct {
	Head
	// Credits is the ring of a verbs sender, and Sizes the record of a verbs receiver.
	Credits *[Credits]Credit
	Sizes   *[Credits + MaxGroup]uint32
	kind    uint32
	// Paused, if 1, stops submitting.
	Paused   uint32
	maxWidth uint32
	MaxSize  uint32
	// These count groups, and wrap. The handler advances Submitted.
	Posted    atomic.Uint32
	Submitted uint32
	Done      atomic.Uint32
	tested    uint32

	// These count buffers: those posted, and those done.
	position, donePosition uint32
	// filled has a bit for each send that waits for the rest of its group.
	filled  atomic.Uint32
	flushes uint32
	// Flush is the request of a [Flush] event.
	Flush   *Message
	filling [MaxGroup]*Message
	groups  [MaxGroups]Group
	// Truncates, set before first use, cuts a send on verbs down to its receive.
	Truncates bool
}

var (
	_ [unsafe.Sizeof(Region{})]byte  = [C.sizeof_struct_keel_region]byte{}
	_ [unsafe.Sizeof(Message{})]byte = [C.sizeof_struct_keel_message]byte{}
	_ [unsafe.Sizeof(Credit{})]byte  = [C.sizeof_struct_keel_credit]byte{}
	_ [unsafe.Sizeof(Net{})]byte     = [C.sizeof_struct_keel_net]byte{}
)

// netBlock is a gate and its requests, as one allocation.
type netBlock struct {
	Net
	_        [64 - unsafe.Sizeof(Net{})%64]byte
	messages [Credits + MaxGroups]Message
}

// NewNet returns the gate of the end that does kind. A software transport takes
// one buffer a receive, and its sends need no credit.
func NewNet(l *ledger.Ledger, log logging.Func, kind Kind, software bool) (*Net, error) {
	block, err := cmem.New[netBlock](l)
	if err != nil {
		return nil, err
	}
	n := &block.Net
	n.init(log, software)
	n.kind, n.maxWidth, n.MaxSize = uint32(kind), MaxGroup, math.MaxInt32
	if software {
		n.maxWidth = 1
	}
	n.Posted.Store(Origin)
	n.Done.Store(Origin)
	n.Submitted, n.tested, n.position, n.donePosition = Origin, Origin, Origin, Origin
	for i := len(block.messages) - 1; i >= 0; i-- {
		n.addFree(&block.messages[i].Request)
	}
	return n, nil
}

// Free releases the gate and its requests.
func (n *Net) Free(l *ledger.Ledger) {
	n.release()
	cmem.Free(l, n)
}

func (n *Net) c() *C.struct_keel_net { return (*C.struct_keel_net)(unsafe.Pointer(n)) }

// Group returns the group with a number from Done up to Posted.
func (n *Net) Group(seq uint32) *Group { return &n.groups[seq%MaxGroups] }

// SendID returns the id of a work request whose success ends a lane's part in all groups up to seq.
func SendID(lane int, seq uint32) uint64 { return uint64(seq)<<32 | uint64(lane)<<2 | C.KEEL_ID_SEND }

// ReceiveID returns the id of a lane's receives.
func ReceiveID(lane int) uint64 { return uint64(lane)<<2 | C.KEEL_ID_RECEIVE }

// GroupOf returns the unfinished group that a work request with this id served, or nil.
func (n *Net) GroupOf(id uint64) *Group {
	seq, done := uint32(id>>32), n.Done.Load()
	if id&C.KEEL_ID_MASK != C.KEEL_ID_SEND || seq-done >= n.Posted.Load()-done {
		return nil
	}
	return n.Group(seq)
}

// Poll retires what has completed and submits nothing. It needs the lock.
func (n *Net) Poll() { C.keel_net_poll(n.c()) }

// Submit submits what is waiting. It needs the lock.
func (n *Net) Submit() { C.keel_net_submit(n.c()) }

// Settle finishes the sends before the group delivered, and reports whether that is
// one that the receiver can have reached. It needs the lock.
func (n *Net) Settle(delivered uint32) bool {
	done := n.Done.Load()
	if delivered-done > n.Submitted-done {
		return false
	}
	for seq := done; seq != delivered; seq++ {
		n.Group(seq).Lanes = 0
	}
	C.keel_net_advance(n.c())
	return true
}

// Rewind makes every unfinished group wait to be submitted again, and returns the
// position of the first. It needs the lock.
func (n *Net) Rewind() (position uint32) {
	n.Submitted = n.Done.Load()
	return n.donePosition
}

// Reflush raises a [Flush] event for each unfinished flush. It needs the lock.
func (n *Net) Reflush() {
	for m := range n.Flushes {
		C.keel_net_flush(n.c(), (*C.struct_keel_message)(unsafe.Pointer(m)))
	}
}

// Unfinished yields every buffer that the transport may still touch. It needs the lock.
func (n *Net) Unfinished(yield func(*Message) bool) {
	// Posting goes on meanwhile. A send leaves filled only after its group is counted.
	for filled := n.filled.Load(); filled != 0; filled &= filled - 1 {
		if !yield(n.filling[bits.TrailingZeros32(filled)]) {
			return
		}
	}
	for seq := n.Done.Load(); seq != n.Posted.Load(); seq++ {
		for m := n.Group(seq).First; m != nil; m = m.Next() {
			if !yield(m) {
				return
			}
		}
	}
	for m := range n.Flushes {
		if !yield(m) {
			return
		}
	}
}

// Flushes yields the flushes that have not finished. It needs the lock.
func (n *Net) Flushes(yield func(*Message) bool) {
	if n.flushes == 0 {
		return
	}
	all := &(*netBlock)(unsafe.Pointer(n)).messages
	for i := range all {
		if m := &all[i]; m.Kind == ReadBack && m.Pending.Load() != 0 && !yield(m) {
			return
		}
	}
}

// Buffer is an argument of [Net.Post].
type Buffer struct {
	Addr   cmem.Addr
	Size   int
	Tag    int
	Region *Region
}

// Post is isend, irecv or iflush for a caller in Go.
func (n *Net) Post(kind Kind, buffers ...Buffer) (*Message, error) {
	var all C.struct_keel_buffers
	for i, b := range buffers[:min(len(buffers), MaxGroup)] {
		if b.Size < 0 {
			return nil, errs.Argument.Errorf("a buffer of %d bytes", b.Size)
		}
		all.data[i], all.sizes[i], all.tags[i] = C.uint64_t(b.Addr), C.size_t(b.Size), C.int(b.Tag)
		all.filled[i], all.regions[i] = C.int(min(b.Size, 1)), (*C.struct_keel_region)(unsafe.Pointer(b.Region))
	}
	if len(buffers) > MaxGroup {
		return nil, errs.Argument.Errorf("%d buffers in one call; at most %d fit", len(buffers), MaxGroup)
	}
	posted := C.keel_go_post(n.c(), C.int(kind), C.int(len(buffers)), all)
	return (*Message)(unsafe.Pointer(posted.request)), n.anchor.explain(posted.result)
}

// Test is test for a caller in Go. It fills as much of sizes as there is.
func (m *Message) Test(sizes []int) (done bool, err error) {
	anchor := m.head.anchor
	tested := C.keel_go_test((*C.struct_keel_message)(unsafe.Pointer(m)))
	for i := range min(len(sizes), MaxGroup) {
		sizes[i] = int(tested.sizes[i])
	}
	return tested.done != 0, anchor.explain(tested.result)
}
