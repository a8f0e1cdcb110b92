package sock

import (
	"time"
	"unsafe"

	"golang.org/x/sys/unix"
)

// Unacknowledged returns how many of the bytes that the socket has taken the peer's kernel is yet
// to acknowledge. The count outlasts a reset. The stream's end, once sent, counts as a byte.
// A kernel that will not tell is taken to have delivered everything.
func (f FD) Unacknowledged() uint64 {
	var queued int32
	_, _, _ = unix.RawSyscall(unix.SYS_IOCTL, uintptr(f.fd), unix.SIOCOUTQ, uintptr(unsafe.Pointer(&queued)))
	return uint64(max(queued, 0))
}

// Sending returns for how long in all the socket has had data on its way that the receiver had room for.
func (f FD) Sending() time.Duration {
	info, _ := f.info()
	return time.Duration(info.Busy_time-info.Rwnd_limited) * time.Microsecond
}

// Segments counts those that have arrived, keepalives too. It wraps around.
func (f FD) Segments() uint32 {
	info, _ := f.info()
	return info.Segs_in
}

// Abort ends both directions, and has Close reset the connection. What has been acknowledged stays readable.
func (f FD) Abort() {
	f.ResetOnClose()
	_ = unix.Shutdown(f.fd, unix.SHUT_RDWR) // it fails only on a connection that has ended
}

// Writable reports whether a write would return at once.
func (f FD) Writable() bool { return f.ready(unix.POLLOUT) }

// StopWriting makes the peer's reads fail once they have taken what was written.
func (f FD) StopWriting() { _ = unix.Shutdown(f.fd, unix.SHUT_WR) } // it fails only on a connection that has ended

// ResetOnClose makes Close drop what is undelivered, and free the local port at once.
func (f FD) ResetOnClose() {
	_ = unix.SetsockoptLinger(f.fd, unix.SOL_SOCKET, unix.SO_LINGER, &unix.Linger{Onoff: 1}) // or else a minute later
}

// WakeAt keeps arrivals from waking a waiter until some bytes are unread. A read still takes fewer.
// A kernel without the option always wakes.
func (f FD) WakeAt(bytes int) { f.setQuickly(Option{unix.SOL_SOCKET, unix.SO_RCVLOWAT, bytes}) }

// Push sends what [FD.Send] has let the kernel keep.
func (f FD) Push() { f.setQuickly(NoDelay) }

// setQuickly is for the data path. It does not tell the scheduler, and ignores a failure.
func (f FD) setQuickly(o Option) {
	value := int32(o.value)
	_, _, _ = unix.RawSyscall6(unix.SYS_SETSOCKOPT, uintptr(f.fd), uintptr(o.level), uintptr(o.name), uintptr(unsafe.Pointer(&value)), unsafe.Sizeof(value), 0)
}
