// Package simnic builds, loads and controls the simulated NIC, a stand-in for
// libibverbs that is as strict as hardware.
//
// Once it is loaded, dlopen("libibverbs.so.1") in this process finds it. Ranks
// are threads and see the same devices. There is one simulated NIC to a
// process, so tests that use it cannot run in parallel.
//
//	nic := simnic.Start(t, simnic.Default())
//	env := settings.Env{"SYSFS_PATH": nic.Sysfs()}
//
// Host memory is not pinned: unmapping it while it is registered and in use
// crashes the process. Memory that is mapped read-only can be registered only
// without write access, as on hardware. A work request has at most one buffer, and only
// reliable-connected queue pairs exist.
package simnic

/*
#cgo LDFLAGS: -ldl
#include "control.h"
*/
import "C"

import (
	"fmt"
	"path/filepath"
	"runtime"
	"sync"
	"testing"
	"unsafe"

	"golang.org/x/sys/unix"
)

// NIC controls the loaded library. Its methods are safe to call during traffic,
// except for Configure. Those that name a device, port or queue pair panic if
// there is none such, which is a mistake in the test.
type NIC struct {
	lib   unsafe.Pointer
	sysfs string
}

var load = sync.OnceValues(func() (*NIC, error) {
	dir, err := Build()
	if err != nil {
		return nil, err
	}
	path := C.CString(filepath.Join(dir, soname))
	defer C.free(unsafe.Pointer(path))
	// The text of dlerror belongs to the thread.
	runtime.LockOSThread()
	defer runtime.UnlockOSThread()
	var lib unsafe.Pointer
	if why := C.open_library(path, &lib); why != nil {
		return nil, fmt.Errorf("loading the simulated NIC: %s", C.GoString(why))
	}
	return &NIC{lib: lib}, nil
})

// Load builds the library if need be and loads it, once. It must come before
// anything in the process opens libibverbs.
func Load() (*NIC, error) { return load() }

// Start loads the library and configures it, with a sysfs tree in a directory
// of the test's. When the test ends, it fails on any violation that was not
// taken and on any verbs object that is still alive.
func Start(tb testing.TB, c Config) *NIC {
	tb.Helper()
	n, err := Load()
	if err != nil {
		tb.Fatal(err)
	}
	if c.Sysfs == "" {
		c.Sysfs = tb.TempDir()
	}
	if err := n.Configure(c); err != nil {
		tb.Fatal(err)
	}
	tb.Cleanup(func() {
		for _, v := range n.Violations() {
			tb.Errorf("the simulated NIC was misused: %s", v)
		}
		if live := n.Counters().Live; live != (Live{}) {
			tb.Errorf("verbs objects leaked: %+v", live)
		}
	})
	return n
}

// Sysfs returns the root of the made-up sysfs tree, the value for SYSFS_PATH.
func (n *NIC) Sysfs() string { return n.sysfs }

// setText copies s into a zeroed C array, cut to fit.
func setText(to []C.char, s string) {
	for i := range min(len(s), len(to)-1) {
		to[i] = C.char(s[i])
	}
}

func cName(s string) *C.char {
	var name [C.SIMNIC_NAME]C.char
	setText(name[:], s)
	return &name[0]
}

func must(errno C.int, format string, args ...any) {
	if errno != 0 {
		panic(fmt.Sprintf("simnic: %s: %v", fmt.Sprintf(format, args...), unix.Errno(errno)))
	}
}
