// Package verbs is a thin binding of libibverbs, for InfiniBand and RoCE.
//
// The library is opened at run time, so a program that imports this package
// starts on hosts without it. Objects are released by Close, in the reverse
// order of their creation; nothing is left to finalizers. A domain or queue that others still use refuses
// to close, and an object that has been closed refuses calls. Any goroutine may make them.
package verbs

/*
#cgo CFLAGS: -I${SRCDIR}/../build/deps/include -Wall -Wextra -Werror -Wno-unused-parameter
#cgo LDFLAGS: -ldl
#include <stdlib.h>
#include "binding.h"
*/
import "C"

import (
	"cmp"
	"errors"
	"fmt"
	"math/bits"
	"sync"
	"unsafe"

	"golang.org/x/sys/unix"

	"keel/internal/cmem"
	"keel/internal/ledger"
)

// Addr is an address in this process, on its GPU, or in a peer.
type Addr = cmem.Addr

var ibv = &C.keel_ibv_library

var library struct {
	once sync.Once
	err  error
}

// Load opens the named file as libibverbs, or libibverbs.so.1 if the name is empty or
// that fails. Only the first call in a process has an effect, and [OpenDevices] makes one.
// It is for Keel's own packages, and may change in any release.
func Load(name string) error {
	library.once.Do(func() {
		preferred := C.CString(name)
		defer C.free(unsafe.Pointer(preferred))
		var why [256]C.char
		if C.keel_ibv_load(ibv, preferred, &why[0], C.size_t(len(why))) != 0 {
			library.err = errors.New(C.GoString(&why[0]))
		}
	})
	return library.err
}

// status turns the result of a call that returns an errno into an error.
func status(call string, errno C.int) error {
	if errno == 0 {
		return nil
	}
	return fmt.Errorf("%s: %w", call, unix.Errno(errno))
}

// refusal describes a call that returned no object.
func refusal(call string, errno error) error {
	return fmt.Errorf("%s: %w", call, cmp.Or(errno, error(unix.EIO)))
}

// Device is an open RDMA device.
type Device struct {
	Name string
	// Sysfs is the device's directory under class/infiniband.
	Sysfs string
	// Err, if not nil, says why the device could not be opened. Only its names are valid then.
	Err error

	GUID     uint64 // of the system image
	Vendor   uint32 // its PCI id, or its IEEE OUI, as the driver pleases
	Ports    int
	MaxQPs   int
	MaxWRs   int
	MaxCQEs  int
	MaxReads int // reads and atomics in flight on a queue pair, in either direction
	Atomics  bool

	context *C.struct_ibv_context
	ledger  *ledger.Ledger
	life    lifetime
}

// OpenDevices opens every device of this host. The caller closes each. Programs
// outside Keel pass a nil ledger.
func OpenDevices(l *ledger.Ledger) ([]*Device, error) {
	if err := Load(""); err != nil {
		return nil, err
	}
	var n C.int
	list, errno := C.keel_ibv_get_device_list(ibv, &n)
	if list == nil {
		return nil, refusal("ibv_get_device_list", errno)
	}
	defer C.keel_ibv_free_device_list(ibv, list)
	var devices []*Device
	for _, found := range unsafe.Slice(list, n) {
		d := &Device{Name: C.GoString(&found.name[0]), Sysfs: C.GoString(&found.ibdev_path[0]), ledger: l}
		d.Err = d.open(found)
		d.life.closed = d.context == nil
		devices = append(devices, d)
	}
	return devices, nil
}

func (d *Device) open(found *C.struct_ibv_device) error {
	context, errno := C.keel_ibv_open_device(ibv, found)
	if context == nil {
		return refusal("ibv_open_device", errno)
	}
	d.context = context
	d.ledger.Add(ledger.Device, 1)
	var attr C.struct_ibv_device_attr
	if err := status("ibv_query_device", C.keel_ibv_query_device(ibv, context, &attr)); err != nil {
		return err
	}
	d.GUID = bits.ReverseBytes64(uint64(attr.sys_image_guid))
	d.Vendor = uint32(attr.vendor_id)
	d.Ports = int(attr.phys_port_cnt)
	d.MaxQPs, d.MaxWRs, d.MaxCQEs = int(attr.max_qp), int(attr.max_qp_wr), int(attr.max_cqe)
	d.MaxReads = min(int(attr.max_qp_rd_atom), int(attr.max_qp_init_rd_atom), 255)
	d.Atomics = attr.atomic_cap != C.IBV_ATOMIC_NONE
	return nil
}

// Close releases the device, also one that carries an Err. If objects that were made on it are
// still open, the last of them does.
func (d *Device) Close() error {
	return d.life.endAfterDependants(func() error {
		d.ledger.Add(ledger.Device, -1)
		return status("ibv_close_device", C.keel_ibv_close_device(ibv, d.context))
	})
}
