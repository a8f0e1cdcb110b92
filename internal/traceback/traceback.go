// Package traceback makes Go's crash reports and profiles show C frames.
//
// It names them with GCC's libbacktrace. Where the compiler comes without that
// library, the build tag nobacktrace leaves each frame as a file and an offset.
package traceback

/*
#cgo CFLAGS: -Wall -Wextra -Werror -Wno-unused-parameter
#cgo LDFLAGS: -ldl
#cgo !nobacktrace CFLAGS: -DKEEL_LIBBACKTRACE
#cgo !nobacktrace LDFLAGS: -lbacktrace

void keel_traceback(void *);
void keel_symbolize(void *);
*/
import "C"

import "runtime"

// Install hands the runtime a traceback and a symbolizer. It gives no context
// function, which would run on every call from C into Go.
func Install() { runtime.SetCgoTraceback(0, C.keel_traceback, nil, C.keel_symbolize) }
