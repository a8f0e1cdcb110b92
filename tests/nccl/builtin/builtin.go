// Package builtin reaches the transports and private functions of a real,
// unstripped libnccl on a machine with no GPU.
package builtin

/*
#cgo CFLAGS: -Wall -Wextra -Werror -Wno-unused-parameter
#cgo LDFLAGS: -ldl
#include <stdlib.h>
#include "builtin.h"
*/
import "C"

import (
	"errors"
	"unsafe"
)

// Library is an open libnccl. It stays loaded until the process exits, and
// NCCL reads each of its settings and discovers its devices only once.
type Library struct{ c *C.struct_builtin }

// Open loads the libnccl at path.
func Open(path string) (*Library, error) {
	if path == "" {
		return nil, errors.New("no path to libnccl.so.2: set NCCL_LIB, or run make test-nccl")
	}
	cpath := C.CString(path)
	defer C.free(unsafe.Pointer(cpath))
	p, err := call(func(msg *C.char) unsafe.Pointer { return unsafe.Pointer(C.builtin_open(cpath, msg)) })
	if err != nil {
		return nil, err
	}
	return &Library{(*C.struct_builtin)(p)}, nil
}

// Symbol returns the address of a function or object by its mangled name,
// exported or not.
func (l *Library) Symbol(name string) (unsafe.Pointer, error) {
	cname := C.CString(name)
	defer C.free(unsafe.Pointer(cname))
	return call(func(msg *C.char) unsafe.Pointer { return C.builtin_symbol(l.c, cname, msg) })
}

// NetIB returns NCCL's verbs transport, an ncclNet_v12_t.
func (l *Library) NetIB() (unsafe.Pointer, error) {
	return call(func(msg *C.char) unsafe.Pointer { return C.builtin_net_ib(l.c, msg) })
}

// NetSocket returns NCCL's TCP transport, an ncclNet_v12_t.
func (l *Library) NetSocket() (unsafe.Pointer, error) {
	return call(func(msg *C.char) unsafe.Pointer { return C.builtin_net_socket(l.c, msg) })
}

// RMAIB returns NCCL's one-sided verbs backend, an ncclRma_v16_t. It makes NCCL
// see nvidia_peermem as loaded, so call it before the first init of any table.
func (l *Library) RMAIB() (unsafe.Pointer, error) {
	return call(func(msg *C.char) unsafe.Pointer { return C.builtin_rma_ib(l.c, msg) })
}

func call(f func(msg *C.char) unsafe.Pointer) (unsafe.Pointer, error) {
	var msg [C.BUILTIN_ERROR_SIZE]C.char
	if p := f(&msg[0]); p != nil {
		return p, nil
	}
	return nil, errors.New(C.GoString(&msg[0]))
}
