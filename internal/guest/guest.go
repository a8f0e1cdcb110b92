// Package guest keeps the Go runtime out of the way of the process that loads
// the shared library. Importing it changes how the runtime starts, so only the
// library's main package does.
//
// Go's threads block every signal that the runtime lets them, and SIGURG and
// SIGPIPE stay the host's. For that the library is linked with asyncpreemptoff=1,
// and writes to sockets only with MSG_NOSIGNAL. Go keeps SIGSEGV, SIGBUS and
// SIGFPE, and passes on those that did not arise in Go code.
//
// The runtime does not see the host's environment or arguments, so in the library
// os.Getenv finds nothing. See environment.c.
package guest

/*
#cgo CFLAGS: -Wall -Wextra -Werror -Wno-unused-parameter
#include "guest.h"
*/
import "C"

import "runtime"

// procs is enough for NCCL's proxy threads, which stall each other for a whole time
// slice when they must share, and small on a host with hundreds of cores. Go's own
// choice is 1 if the loading thread is pinned.
const procs = 16

func init() {
	C.keel_go_started()
	runtime.GOMAXPROCS(procs)
}

// MoveHandlers gives SA_ONSTACK to the host's signal handlers, as the runtime
// did for those that it found at load. Without the flag, a signal to a thread
// that is inside Go overruns the goroutine's small stack.
func MoveHandlers() { C.keel_move_handlers() }
