package datapath

// #include "rma.h"
import "C"

import (
	"keel/internal/cmem"
	"keel/internal/errs"
)

// Oversize is the error for a send that is larger than its receive.
func Oversize(size, room uint64) error {
	return errs.Usage.Errorf("a send of %d bytes met a receive of %d bytes; check that all ranks make the same calls with the same counts, and have the same NCCL_PROTO, NCCL_ALGO and NCCL_BUFFSIZE", size, room)
}

var sides = map[uint64]string{C.KEEL_OUTSIDE_LOCAL: "local", C.KEEL_OUTSIDE_REMOTE: "remote", C.KEEL_OUTSIDE_SIGNAL: "signal"}

// rejection puts the numbers of a refused call into words.
func rejection(d *C.struct_keel_detail) error {
	a, b, c := uint64(d.numbers[0]), uint64(d.numbers[1]), uint64(d.numbers[2])
	invalid := errs.Argument.Errorf
	switch d.reason {
	case C.KEEL_WRONG_END:
		return invalid("this end of the connection does not take that call")
	case C.KEEL_BAD_COUNT:
		return invalid("a receive of %d buffers; the device takes 1 to %d", int64(a), b)
	case C.KEEL_FOREIGN_REGION:
		return invalid("the buffer at %#x comes without a registration of this connection", a)
	case C.KEEL_OUTSIDE_REGION:
		r := cmem.At[Region](cmem.Addr(c))
		return invalid("%d bytes at %#x lie outside their registration of %d bytes at %s", b, a, r.size, cmem.Addr(r.addr))
	case C.KEEL_TOO_LARGE:
		return invalid("a send of %d bytes; the device takes at most %d", a, b)
	case C.KEEL_TOO_MANY_FLUSHES:
		return errs.Usage.Errorf("more than %d flushes are outstanding", a)
	case C.KEEL_BAD_INDEX:
		return invalid("context index %d; there are %d", int64(a), b)
	case C.KEEL_BAD_RANK:
		if a < b {
			return invalid("rank %d is not a peer of this context, whose rank stride leaves it out", a)
		}
		return invalid("rank %d; the group has %d ranks", a, b)
	case C.KEEL_FOREIGN_WINDOW:
		return invalid("the %s window is missing, or belongs to another group", sides[a])
	case C.KEEL_OUTSIDE_LOCAL, C.KEEL_OUTSIDE_REMOTE, C.KEEL_OUTSIDE_SIGNAL:
		return invalid("%d bytes at offset %d lie outside the %s window of %d bytes", b, a, sides[uint64(d.reason)], c)
	case C.KEEL_MISALIGNED:
		return invalid("a signal at offset %d of the window at %#x on rank %d is not aligned to 8 bytes", a, b, c)
	case C.KEEL_BAD_SIGNAL_OP:
		return invalid("signal operation %d; 1 increments and 2 adds", int32(a&^C.KEEL_SIGNAL_ZERO))
	case C.KEEL_OVERSIZE:
		return Oversize(a, b)
	case C.KEEL_BAD_STRIPES:
		return errs.Remote.Errorf("the peer's credit names %d queue pairs from %d on, of %d", a, b, c)
	default:
		return errs.Remote.Errorf("the peer claims to have sent %d bytes into a receive of %d", a, b)
	}
}
