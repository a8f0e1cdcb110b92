package datapath

// #include "rma.h"
import "C"

import (
	"sync/atomic"
	"unsafe"

	"keel/internal/cmem"
	"keel/internal/ledger"
	"keel/verbs"
)

// Window is memory that a group has registered. Its address is NCCL's mhandle.
type Window C.struct_keel_window

// Remote is one rank's part of a window.
type Remote struct {
	Addr cmem.Addr
	Size uint64
	// RKeys are by member NIC. TCP has its own key in the first.
	RKeys [MaxNICs]uint32
}

var lastWindowID atomic.Uint32

// NewWindow returns a window on m, in which no rank has a part yet. The team tells the
// windows and contexts of one group from those of another.
func NewWindow(l *ledger.Ledger, m verbs.Memory, team uint64, ranks int) (*Window, error) {
	w, err := cmem.New[Window](l)
	if err != nil {
		return nil, err
	}
	remotes, err := cmem.Make[C.struct_keel_remote](l, ranks)
	if err != nil {
		cmem.Free(l, w)
		return nil, err
	}
	*w = Window{addr: C.uint64_t(m.Addr), size: C.uint64_t(m.Size), team: C.uint64_t(team), remotes: &remotes[0], gpu: C.bool(m.GPU), opaque: opaque(m)}
	for w.id == 0 {
		w.id = C.uint32_t(lastWindowID.Add(1))
	}
	return w, nil
}

// Free releases the window. No operation points to it, not even one that is unfinished.
func (w *Window) Free(l *ledger.Ledger) {
	cmem.Free(l, w.remotes)
	cmem.Free(l, w)
}

// Addr returns where this rank's memory starts.
func (w *Window) Addr() cmem.Addr { return cmem.Addr(w.addr) }

// ReadInto reports whether a get into the window may have needed a flush.
func (w *Window) ReadInto() bool { return load32(&w.read_into) != 0 }

// SetLocalKey gives the window its key for a member NIC.
func (w *Window) SetLocalKey(nic int, lkey uint32) { w.lkeys[nic] = C.uint32_t(lkey) }

func (w *Window) remote(rank int) *C.struct_keel_remote {
	return &unsafe.Slice(w.remotes, rank+1)[rank]
}

// On returns a rank's part.
func (w *Window) On(rank int) Remote {
	r := w.remote(rank)
	return Remote{cmem.Addr(r.addr), uint64(r.size), *keysOf(&r.rkeys)}
}

// SetOn gives a rank its part.
func (w *Window) SetOn(rank int, part Remote) {
	r := w.remote(rank)
	r.addr = C.uint64_t(part.Addr)
	r.size = C.uint64_t(part.Size)
	*keysOf(&r.rkeys) = part.RKeys
}

func keysOf(keys *[MaxNICs]C.uint32_t) *[MaxNICs]uint32 {
	return (*[MaxNICs]uint32)(unsafe.Pointer(keys))
}
