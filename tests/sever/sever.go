// Package sever breaks the TCP connections of this process as a network does, without root.
// It takes them all, so a test that uses it must not run beside another.
package sever

import (
	"os"
	"strconv"
	"unsafe"

	"golang.org/x/sys/unix"
)

// Socket is one end of a connection. Its owner may close it at any time, so no call on it has to succeed.
type Socket int

// Sockets returns the TCP sockets that are connected.
func Sockets() (all []Socket) {
	entries, _ := os.ReadDir("/proc/self/fd")
	for _, entry := range entries {
		fd, _ := strconv.Atoi(entry.Name())
		protocol, _ := unix.GetsockoptInt(fd, unix.SOL_SOCKET, unix.SO_PROTOCOL)
		if _, err := unix.Getpeername(fd); err == nil && protocol == unix.IPPROTO_TCP {
			all = append(all, Socket(fd))
		}
	}
	return all
}

// Truncate makes the socket lose all but the first bytes of each segment. Its peer's data then
// stops that far into the next one, and only what came before is acknowledged.
func (s Socket) Truncate(bytes int) {
	const dataOffset = 12 // of the byte whose upper half is the header's length in words
	program := []unix.SockFilter{
		{Code: unix.BPF_LD | unix.BPF_B | unix.BPF_ABS, K: dataOffset},
		{Code: unix.BPF_ALU | unix.BPF_RSH | unix.BPF_K, K: 4},
		{Code: unix.BPF_ALU | unix.BPF_LSH | unix.BPF_K, K: 2},
		{Code: unix.BPF_ALU | unix.BPF_ADD | unix.BPF_K, K: uint32(bytes)},
		{Code: unix.BPF_RET | unix.BPF_A},
	}
	_ = unix.SetsockoptSockFprog(int(s), unix.SOL_SOCKET, unix.SO_ATTACH_FILTER, &unix.SockFprog{Len: uint16(len(program)), Filter: &program[0]})
}

// Break ends both directions. What has arrived stays readable, and what comes later draws a reset.
func (s Socket) Break() { _ = unix.Shutdown(int(s), unix.SHUT_RDWR) }

// Forget resets the connection and drops what has arrived, as a proxy does that dies.
func (s Socket) Forget() {
	nowhere := unix.RawSockaddr{Family: unix.AF_UNSPEC}
	_, _, _ = unix.Syscall(unix.SYS_CONNECT, uintptr(s), uintptr(unsafe.Pointer(&nowhere)), unsafe.Sizeof(nowhere))
}

// Cut truncates every connection, and returns the function that breaks them all, and any that are newer.
func Cut(bytes int) (finish func()) {
	for _, s := range Sockets() {
		s.Truncate(bytes)
	}
	return func() {
		for _, s := range Sockets() {
			s.Break()
		}
	}
}
