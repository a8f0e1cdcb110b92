package harness

/*
#cgo CFLAGS: -I${SRCDIR}/../../include -Wall -Werror
#include "call.h"

static const char *string_at(harness_ref address) { return PTR(address); }
*/
import "C"

import (
	"fmt"
	"unsafe"

	_ "keel/include" // so that an edit to a header rebuilds this package
	"keel/plugin"
)

// Family is a kind of plugin table.
type Family int

// The families.
const (
	Net Family = C.FAMILY_NET
	GIN Family = C.FAMILY_GIN
	RMA Family = C.FAMILY_RMA
)

func (f Family) String() string { return [...]string{"Net", "Gin", "Rma"}[f] }

// Table names one plugin table.
type Table struct {
	Family  Family
	Version int
	// Builtin is the symbol of a table inside libnccl, or empty for Keel's.
	Builtin string
}

// The newest of Keel's tables.
var (
	NewestNet = Table{Family: Net, Version: 12}
	NewestRMA = Table{Family: RMA, Version: 16}
)

func (t Table) String() string { return fmt.Sprintf("%vV%d", t.Family, t.Version) }

// Symbol is the name under which a plugin exports the table.
func (t Table) Symbol() string { return fmt.Sprintf("nccl%vPlugin_v%d", t.Family, t.Version) }

func versions(f Family, first, last int) (tables []Table) {
	for v := first; v <= last; v++ {
		tables = append(tables, Table{Family: f, Version: v})
	}
	return tables
}

// builtinTables is set where the build has NCCL's built-in transports.
var builtinTables map[string]func() (unsafe.Pointer, error)

func (t Table) address() (unsafe.Pointer, error) {
	if t.Builtin != "" {
		return builtinTables[t.Builtin]()
	}
	if p := plugin.Table(t.Symbol()); p != nil {
		return p, nil
	}
	return nil, fmt.Errorf("the plugin has no %s", t.Symbol())
}

// Result is an ncclResult_t other than success, or what the harness saw go wrong with a call.
type Result int

// The results, for [errors.Is].
const (
	SystemError     Result = C.ncclSystemError
	InternalError   Result = C.ncclInternalError
	InvalidArgument Result = C.ncclInvalidArgument
	InvalidUsage    Result = C.ncclInvalidUsage
	RemoteError     Result = C.ncclRemoteError
	// Absent means that the version has no such member, or that the table leaves it NULL.
	Absent Result = C.RESULT_ABSENT
	// Overrun means that the call wrote beyond one of its outputs.
	Overrun Result = C.RESULT_OVERRUN
	// Unwritten means that the call succeeded without storing an output that NCCL reads.
	Unwritten Result = C.RESULT_UNWRITTEN
)

var resultNames = map[Result]string{
	SystemError:     "ncclSystemError",
	InternalError:   "ncclInternalError",
	InvalidArgument: "ncclInvalidArgument",
	InvalidUsage:    "ncclInvalidUsage",
	RemoteError:     "ncclRemoteError",
	Absent:          "not in the table",
	Overrun:         "wrote beyond an output",
	Unwritten:       "left an output unwritten",
}

func (r Result) Error() string {
	if name, ok := resultNames[r]; ok {
		return name
	}
	return fmt.Sprintf("ncclResult_t %d", int(r))
}

type (
	call = C.struct_harness_call
	// ref is a pointer in the process that makes the call.
	ref = C.harness_ref
)

// What outputs hold before a call, to show whether it wrote them.
const (
	staleRef    ref   = 0x5a5a5a5a5a58
	staleNumber C.int = -0x5a5a5a5a
)

func bytesOf(c *call) []byte { return unsafe.Slice((*byte)(unsafe.Pointer(c)), unsafe.Sizeof(*c)) }

type invoke struct {
	Table Table
	Call  []byte
}

func (i *invoke) Run() error {
	table, err := i.Table.address()
	if err == nil {
		C.harness_invoke(table, (*call)(unsafe.Pointer(&i.Call[0])))
	}
	return err
}

type readString struct {
	Address uint64
	Text    string
}

func (r *readString) Run() error {
	r.Text = C.GoString(C.string_at(ref(r.Address)))
	return nil
}

func logTo(fd uintptr) { C.harness_log_to(C.int(fd)) }
