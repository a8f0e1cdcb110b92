package settings

/*
#include <stdlib.h>

extern char **environ;
static const char *keel_environ(int i) { return environ ? environ[i] : NULL; }
*/
import "C"

import (
	"strings"
	"unsafe"
)

// Env maps the names of variables to their values.
type Env map[string]string

// ProcessEnv returns the variables that concern Keel, as C sees them now. Go's
// own copy of the environment lacks what the host or nccl.conf set after start.
func ProcessEnv() Env {
	env := Env{}
	for i := C.int(0); ; i++ {
		entry := C.keel_environ(i)
		if entry == nil {
			return env
		}
		name, _, _ := strings.Cut(C.GoString(entry), "=")
		if strings.HasPrefix(name, "NCCL_") || name == sysfsPath {
			cname := C.CString(name)
			env[name] = C.GoString(C.getenv(cname))
			C.free(unsafe.Pointer(cname))
		}
	}
}
