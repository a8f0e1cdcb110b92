package datapath

/*
#include "net.h"

// Go may not pass C pointers to its own memory, so these take and return values.
struct keel_buffers {
	uint64_t data[KEEL_BUFFERS];
	size_t sizes[KEEL_BUFFERS];
	int filled[KEEL_BUFFERS], tags[KEEL_BUFFERS];
	struct keel_region *regions[KEEL_BUFFERS];
};
struct keel_posted { int result; struct keel_message *request; };
struct keel_tested { int result, done, sizes[KEEL_BUFFERS]; };

static struct keel_posted keel_go_post(struct keel_net *c, int kind, int n, struct keel_buffers b) {
	struct keel_posted p;
	void *data[KEEL_BUFFERS];
	for (int i = 0; i < KEEL_BUFFERS; i++) data[i] = (void *)(uintptr_t)b.data[i];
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
	"unsafe"

	"keel/internal/cmem"
	"keel/internal/errs"
	"keel/internal/ledger"
	"keel/internal/mem"
	"keel/verbs"
)

// Region is a registration with one connection. Its address is NCCL's mhandle.
type Region C.struct_keel_region

// NewRegion returns a region without keys, which covers the pages of m. [cmem.Free] releases it.
func (n *Net) NewRegion(l *ledger.Ledger, m verbs.Memory) (*Region, error) {
	r, err := cmem.New[Region](l)
	if err != nil {
		return nil, err
	}
	pages := m.Pages()
	*r = Region{addr: C.uint64_t(pages.Addr), size: C.uint64_t(pages.Size), net: n.c, gpu: C.bool(m.GPU), opaque: opaque(m)}
	return r, nil
}

func opaque(m verbs.Memory) C.bool { return C.bool(mem.KindOf(m).Opaque()) }

// SetKeys gives the region its keys for the pair of NICs at a position in the path.
func (r *Region) SetKeys(pair int, mr *verbs.MR) {
	r.lkeys[pair] = C.uint32_t(mr.LKey)
	r.rkeys[pair] = C.uint32_t(mr.RKey)
}

// RequireFlush has iflush read back what is received into the region.
func (r *Region) RequireFlush() { r.needs_flush = true }

// NeedsFlush reports whether [Region.RequireFlush] has been called.
func (r *Region) NeedsFlush() bool { return bool(r.needs_flush) }

// Message is one buffer of a send, receive or flush. Its address is NCCL's request.
type Message C.struct_keel_message

// Addr returns where the buffer starts.
func (m *Message) Addr() cmem.Addr { return cmem.Addr(m.addr) }

// Size of a receive is its room until [Message.SetSize], and then what has arrived.
func (m *Message) Size() uint32 { return uint32(m.size) }

// SetSize gives a receive the size of what is sent into it. It needs the owner word.
func (m *Message) SetSize(size uint32) { m.size = C.uint32_t(size) }

// Region is nil if the size is 0, and may be on TCP.
func (m *Message) Region() *Region { return (*Region)(m.region) }

// Memory describes the buffer.
func (m *Message) Memory() verbs.Memory {
	return verbs.Memory{Addr: m.Addr(), Size: uint64(m.size), GPU: m.region != nil && bool(m.region.gpu)}
}

func (m *Message) next() *Message { return (*Message)(unsafe.Pointer(m.r.next)) }

// Buffer is an argument of [Net.Post].
type Buffer struct {
	Addr   cmem.Addr
	Size   int
	Tag    int
	Region *Region
}

// Post is isend, irecv or iflush for a caller in Go.
func (n *Net) Post(kind Kind, buffers ...Buffer) (*Message, error) {
	if len(buffers) > MaxBuffers {
		return nil, errs.Argument.Errorf("%d buffers in one call; at most %d fit", len(buffers), MaxBuffers)
	}
	var all C.struct_keel_buffers
	for i, b := range buffers {
		if b.Size < 0 {
			return nil, errs.Argument.Errorf("a buffer of %d bytes", b.Size)
		}
		all.data[i] = C.uint64_t(b.Addr)
		all.sizes[i] = C.size_t(b.Size)
		all.filled[i] = C.int(min(b.Size, 1))
		all.tags[i] = C.int(b.Tag)
		all.regions[i] = (*C.struct_keel_region)(b.Region)
	}
	posted := C.keel_go_post(n.c, C.int(kind), C.int(len(buffers)), all)
	return (*Message)(posted.request), n.Anchor().explain(posted.result)
}

// Test is test for a caller in Go. It fills as much of sizes as there is.
func (m *Message) Test(sizes []int) (done bool, err error) {
	anchor := (*Head)(m.r.head).Anchor()
	tested := C.keel_go_test((*C.struct_keel_message)(m))
	for i := range min(len(sizes), MaxBuffers) {
		sizes[i] = int(tested.sizes[i])
	}
	return tested.done != 0, anchor.explain(tested.result)
}
