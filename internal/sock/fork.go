package sock

/*
#cgo CFLAGS: -D_GNU_SOURCE -Wall -Wextra -Werror -Wno-unused-parameter
#include "fork.h"
*/
import "C"

import (
	"fmt"
	"os"

	"golang.org/x/sys/unix"

	"keel/internal/ledger"
)

// origin is a way to come by a socket.
type origin struct {
	call string
	how  C.enum_keel_sock_origin
}

var (
	created    = origin{"socket", C.KEEL_SOCK_CREATE}
	accepted   = origin{"accept", C.KEEL_SOCK_ACCEPT}
	duplicated = origin{"dup", C.KEEL_SOCK_DUPLICATE}
)

// obtain returns a non-blocking socket that no child process will inherit. Its
// argument is an address family or a descriptor.
func obtain(l *ledger.Ledger, o origin, arg int) (int, error) {
	err := l.Try(o.call)
	if err == nil {
		fd := int(C.keel_sock_obtain(o.how, C.int(arg)))
		if fd >= 0 {
			l.Add(ledger.Socket, 1)
			return fd, nil
		}
		err = unix.Errno(-fd)
	}
	var limit unix.Rlimit
	if err == unix.EMFILE && unix.Getrlimit(unix.RLIMIT_NOFILE, &limit) == nil { //nolint:errorlint // never wrapped here
		return -1, fmt.Errorf("%s: %w; this process may hold %d descriptors, raise that with ulimit -n", o.call, err, limit.Cur)
	}
	return -1, os.NewSyscallError(o.call, err)
}
