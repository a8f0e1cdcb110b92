package sock

import (
	"net/netip"
	"time"
	"unsafe"

	"golang.org/x/sys/unix"
)

// Status is what the kernel knows of the other end of a TCP socket. The kernel of a
// process that is paused, or slow to read, still answers.
type Status struct {
	Remote netip.AddrPort
	// Open says that the connection has not ended, and Finished that the peer ended it with a FIN.
	Open, Finished bool
	// Quiet is how long nothing has come from the peer's kernel.
	Quiet time.Duration
	// InFlight says that sent bytes are unacknowledged, and Queued that any are, sent or not.
	InFlight, Queued bool
	// Busy says that more is on its way than a delayed acknowledgement explains.
	Busy bool
	// Retries counts the retransmissions, or the keepalives and window probes, that are unanswered.
	Retries int
}

func (f FD) info() (info unix.TCPInfo, ok bool) {
	size := uint32(unsafe.Sizeof(info))
	_, _, errno := unix.RawSyscall6(unix.SYS_GETSOCKOPT, uintptr(f.fd), unix.IPPROTO_TCP, unix.TCP_INFO,
		uintptr(unsafe.Pointer(&info)), uintptr(unsafe.Pointer(&size)), 0)
	return info, errno == 0
}

// Status allocates nothing. Its Remote is for the caller to fill in.
func (f FD) Status() Status {
	info, ok := f.info()
	if !ok {
		return Status{Open: true} // a kernel that will not tell gives no reason for doubt
	}
	s := Status{
		Open:     info.State == unix.BPF_TCP_ESTABLISHED || info.State == unix.BPF_TCP_FIN_WAIT1 || info.State == unix.BPF_TCP_FIN_WAIT2,
		Finished: info.State == unix.BPF_TCP_CLOSE_WAIT,
		Quiet:    time.Duration(min(info.Last_ack_recv, info.Last_data_recv)) * time.Millisecond,
		InFlight: info.Unacked > 0,
		Queued:   info.Unacked > 0 || info.Notsent_bytes > 0,
		Busy:     info.Unacked > 2 || info.Unacked > 0 && (info.Notsent_bytes > 0 || info.Retransmits > 0),
		Retries:  int(max(info.Retransmits, info.Probes)),
	}
	// A reset empties the queue, but leaves its length.
	if !s.Open {
		s.Queued = f.Unacknowledged() > 0
	}
	return s
}

// Status is [FD.Status]. It reports false once c is closed.
func (c *Conn) Status() (Status, bool) {
	c.mu.RLock()
	defer c.mu.RUnlock()
	if c.closing {
		return Status{}, false
	}
	s := c.fd.Status()
	s.Remote = c.Remote
	return s, true
}
