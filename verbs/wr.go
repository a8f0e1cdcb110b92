package verbs

// #include "binding.h"
import "C"

import (
	"unsafe"

	"keel/internal/cmem"
)

// Opcode is what a work request does.
type Opcode uint32

// The operations.
const (
	Write    Opcode = C.IBV_WR_RDMA_WRITE
	WriteImm Opcode = C.IBV_WR_RDMA_WRITE_WITH_IMM
	Read     Opcode = C.IBV_WR_RDMA_READ
	FetchAdd Opcode = C.IBV_WR_ATOMIC_FETCH_AND_ADD
)

// Flags modify a work request.
type Flags uint32

// The flags.
const (
	Signaled Flags = C.IBV_SEND_SIGNALED
	Inline   Flags = C.IBV_SEND_INLINE
)

// WR is a struct ibv_send_wr followed by its one buffer. Requests that are
// chained must lie outside the Go heap.
type WR struct {
	ID      uint64
	next    Addr
	list    Addr
	buffers int32
	Opcode  Opcode
	Flags   Flags
	// Imm reaches the peer's Completion with its bytes in the same order.
	Imm       uint32
	remote    Addr
	operand   uint64 // an RDMA request has its key in the low half
	_         uint64
	atomicKey uint32
	_         [60]byte

	local  Addr
	length uint32
	lkey   uint32
}

var _ [unsafe.Offsetof(WR{}.local)]byte = [C.sizeof_struct_ibv_send_wr]byte{}

// Set makes w the end of a chain, moving length bytes between local and remote.
func (w *WR) Set(op Opcode, id uint64, local Addr, lkey uint32, remote Addr, rkey, length uint32) {
	w.ID, w.Opcode, w.Flags, w.next = id, op, 0, 0
	// An empty buffer would mean 2 GiB to some NICs.
	w.list, w.buffers = cmem.AddrOf(&w.local), int32(min(length, 1))
	w.local, w.length, w.lkey = local, length, lkey
	w.remote, w.operand = remote, uint64(rkey)
}

// SetFetchAdd makes w the end of a chain, adding value at remote. The old value goes to local.
func (w *WR) SetFetchAdd(id uint64, local Addr, lkey uint32, remote Addr, rkey uint32, value uint64) {
	w.Set(FetchAdd, id, local, lkey, remote, 0, 8)
	w.operand, w.atomicKey = value, rkey
}

// Chain puts next behind w.
func (w *WR) Chain(next *WR) { w.next = cmem.AddrOf(next) }

// Post posts one request.
func (q *QP) Post(w WR) error {
	if err := q.life.enter(); err != nil {
		return err
	}
	defer q.life.leave()
	w.next, w.list = 0, 0
	return status("ibv_post_send", C.keel_ibv_post_send(q.qp, *(*C.struct_ibv_send_wr)(unsafe.Pointer(&w)), *(*C.struct_ibv_sge)(unsafe.Pointer(&w.local))))
}

// PostReceives posts n receives without buffers, which is all that [WriteImm] needs.
func (q *QP) PostReceives(id uint64, n int) error {
	if err := q.life.enter(); err != nil {
		return err
	}
	defer q.life.leave()
	return status("ibv_post_recv", C.keel_ibv_post_empty_recvs(q.qp, C.uint64_t(id), C.int(n)))
}
