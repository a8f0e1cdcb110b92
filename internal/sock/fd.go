// Package sock provides the stream sockets under the control channel and the
// TCP transports. They are counted, never raise SIGPIPE, and are not inherited.
package sock

import (
	"io"
	"os"
	"unsafe"

	"golang.org/x/sys/unix"

	"keel/internal/cmem"
	"keel/internal/ledger"
)

// FD is a socket that nobody waits on: a call that would block moves no bytes.
// Go's poller does not watch it, so its traffic wakes no thread.
type FD struct {
	fd     int
	ledger *ledger.Ledger
}

// Span is a struct iovec: memory that is pinned or outside the Go heap.
type Span struct {
	Addr cmem.Addr
	Size uint64
}

// SpanOf returns the span of b.
func SpanOf(b []byte) Span { return Span{cmem.AddrOfBytes(b), uint64(len(b))} }

// After returns what follows the first n bytes.
func (s Span) After(n uint64) Span { return Span{s.Addr + cmem.Addr(n), s.Size - n} }

// Fill copies as much of b as fits, and returns what is left of both.
func (s Span) Fill(b []byte) (Span, []byte) {
	n := min(uint64(len(b)), s.Size)
	cmem.CopyForward(s.Addr, b[:n])
	return s.After(n), b[n:]
}

// Advance drops the first n bytes of spans, and the empty spans that then lead.
func Advance(spans []Span, n int) []Span {
	left := uint64(n)
	for len(spans) > 0 && left >= spans[0].Size {
		left -= spans[0].Size
		spans = spans[1:]
	}
	if len(spans) > 0 {
		spans[0] = spans[0].After(left)
	}
	return spans
}

// quickBytes is the most that a call may move without telling the scheduler, which
// costs 100 ns and may wake a thread. Such a call holds up a collection for 0.3 ms.
// The addition is for the headers around a payload of 1 MiB.
const quickBytes = 1<<20 + 4<<10

// direction is one of the two ways in which bytes move, by the name of its call.
type direction string

const (
	outward direction = "send"
	inward  direction = "recv"
)

// Send writes as much of spans as the socket takes. With more, the kernel may keep a packet that is not full.
// That leaves with the next Send without more, with [FD.Push], when the socket is closed, or after
// a retransmission timeout, which is 0.2 s at least.
func (f FD) Send(spans []Span, more bool) (int, error) {
	flags := unix.MSG_NOSIGNAL
	if more {
		flags |= unix.MSG_MORE
	}
	return f.transfer(outward, spans, flags)
}

// Receive fills as much of spans as has arrived. The stream's end is [io.EOF].
func (f FD) Receive(spans []Span) (int, error) { return f.transfer(inward, spans, 0) }

func (f FD) transfer(d direction, spans []Span, flags int) (int, error) {
	if err := f.ledger.Try(string(d)); err != nil {
		return 0, os.NewSyscallError(string(d), err)
	}
	for {
		switch n, errno := f.move(d, spans, flags); {
		case errno == unix.EINTR:
		case errno == unix.EAGAIN:
			return 0, nil
		case errno != 0:
			return 0, os.NewSyscallError(string(d), errno)
		case n == 0 && d == inward:
			return 0, io.EOF
		default:
			return n, nil
		}
	}
}

// move makes the system call. The kernel takes one span with less work than a list.
func (f FD) move(d direction, spans []Span, flags int) (int, unix.Errno) {
	one, list := uintptr(unix.SYS_SENDTO), uintptr(unix.SYS_SENDMSG)
	if d == inward {
		one, list = unix.SYS_RECVFROM, unix.SYS_RECVMSG
	}
	var total uint64
	for _, s := range spans {
		total += s.Size
	}
	message := unix.Msghdr{Iov: (*unix.Iovec)(unsafe.Pointer(&spans[0])), Iovlen: uint64(len(spans))}
	var n uintptr
	var errno unix.Errno
	switch {
	case total > quickBytes:
		n, _, errno = unix.Syscall(list, uintptr(f.fd), uintptr(unsafe.Pointer(&message)), uintptr(flags))
	case len(spans) > 1:
		n, _, errno = unix.RawSyscall(list, uintptr(f.fd), uintptr(unsafe.Pointer(&message)), uintptr(flags))
	default:
		n, _, errno = unix.RawSyscall6(one, uintptr(f.fd), uintptr(spans[0].Addr), uintptr(total), uintptr(flags), 0, 0)
	}
	return int(n), errno
}

// ready errs on the side of yes.
func (f FD) ready(events int16) bool {
	n, err := unix.Poll([]unix.PollFd{{Fd: int32(f.fd), Events: events}}, 0)
	return n > 0 || err != nil
}

// Close releases the socket.
func (f FD) Close() error {
	f.ledger.Add(ledger.Socket, -1)
	return os.NewSyscallError("close", unix.Close(f.fd))
}
