//go:build parity

package settings

/*
#include <stdint.h>
#include <stdlib.h>

static int64_t load_param(void *function, const char *name, int64_t otherwise) {
	int64_t (*load)(const char *, int64_t, int64_t, int64_t *, int8_t *) = function;
	int64_t cache = INT64_MIN;
	int8_t uncached = -1;
	return load(name, otherwise, INT64_MIN, &cache, &uncached);
}
*/
import "C"

import (
	"os"
	"unsafe"

	"keel/tests/nccl/builtin"
)

// readParam has NCCL's own function read a number from a variable.
type readParam struct {
	Name           string
	Default, Value int
}

func (r *readParam) Run() error {
	library, err := builtin.Open(os.Getenv("NCCL_LIB"))
	if err != nil {
		return err
	}
	function, err := library.Symbol("_Z13ncclLoadParamPKcllPlPa")
	if err != nil {
		return err
	}
	name := C.CString(r.Name)
	defer C.free(unsafe.Pointer(name))
	r.Value = int(C.load_param(function, name, C.int64_t(r.Default)))
	return nil
}
