// Package plugin holds the tables that NCCL looks up, for every version that Keel
// serves. The library in plugin/lib exports them; a Go program links them in
// instead, since a process can have only one Go runtime.
package plugin

/*
#cgo CFLAGS: -O2 -fno-strict-aliasing -I${SRCDIR}/../include -I${SRCDIR}/../build/deps/include -Wall -Wextra -Werror -Wno-unused-parameter
#include <stdlib.h>
#include "tables.h"
*/
import "C"

import (
	"errors"
	"unsafe"

	_ "keel/include"           // so that a change to a header rebuilds this package
	_ "keel/internal/datapath" // likewise
	"keel/internal/errs"
	"keel/internal/ledger"
	"keel/internal/task"
)

// Table returns the table with an exported name such as "ncclNetPlugin_v12", or nil.
func Table(symbol string) unsafe.Pointer {
	name := C.CString(symbol)
	defer C.free(unsafe.Pointer(name))
	return C.keel_table(name)
}

// Ledger is for Keel's own packages. It may change in any release.
func Ledger() *ledger.Ledger { return &host.ledger }

// Unload stands in for the finalize that net tables before v11 lack.
func Unload() { run(host.dropLegacy) }

func log(warning bool, line string) {
	text := C.CString(line)
	defer C.free(unsafe.Pointer(text))
	C.keel_log(C.bool(warning), text)
}

// run makes a call from NCCL. It logs the error or panic, and returns its class.
func run(call func() error) (class C.int) {
	report := func(err error) {
		if !errors.As(err, new(logged)) {
			log(true, err.Error())
		}
		class = C.int(errs.ClassOf(err))
	}
	defer task.Recover(report)
	if err := call(); err != nil {
		report(err)
	}
	return class
}
