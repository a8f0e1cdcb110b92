//go:build parity

package settings

// What a transport does with its sockets.

import (
	"fmt"
	"net/netip"
	"os"
	"slices"
	"strconv"

	"golang.org/x/sys/unix"

	"keel/tests/harness"
)

type socket struct {
	Local    netip.Addr
	Listens  bool
	Received uint64
	Sent     uint64
	// The sizes are 0 where they are left to the kernel.
	ReceiveBuffer, SendBuffer int
}

// inspectSockets lists the TCP sockets of a process.
type inspectSockets struct{ Sockets []socket }

func (i *inspectSockets) Run() error {
	const sendLocked, receiveLocked = 1, 2
	entries, err := os.ReadDir("/proc/self/fd")
	for _, entry := range entries {
		fd, _ := strconv.Atoi(entry.Name())
		info, err := unix.GetsockoptTCPInfo(fd, unix.IPPROTO_TCP, unix.TCP_INFO)
		if err != nil {
			continue
		}
		s := socket{Listens: info.State == unix.BPF_TCP_LISTEN, Received: info.Bytes_received, Sent: info.Bytes_sent}
		switch local, _ := unix.Getsockname(fd); local := local.(type) {
		case *unix.SockaddrInet4:
			s.Local = netip.AddrFrom4(local.Addr)
		case *unix.SockaddrInet6:
			s.Local = netip.AddrFrom16(local.Addr)
		}
		locks, err := unix.GetsockoptInt(fd, unix.SOL_SOCKET, unix.SO_BUF_LOCK)
		if err != nil {
			return fmt.Errorf("SO_BUF_LOCK, which takes Linux 5.14: %w", err)
		}
		if locks&receiveLocked != 0 {
			s.ReceiveBuffer, _ = unix.GetsockoptInt(fd, unix.SOL_SOCKET, unix.SO_RCVBUF)
		}
		if locks&sendLocked != 0 {
			s.SendBuffer, _ = unix.GetsockoptInt(fd, unix.SOL_SOCKET, unix.SO_SNDBUF)
		}
		i.Sockets = append(i.Sockets, s)
	}
	return err
}

func (s *side) sockets(p *harness.Process, listening bool) []socket {
	var all inspectSockets
	s.Must(p.Do(&all))
	return slices.DeleteFunc(all.Sockets, func(socket socket) bool { return socket.Listens != listening })
}

// watchStreams sends a small message through the first interface, and describes the
// sockets. control is how many the transport has beside the extra streams.
func (s *side) watchStreams(p *harness.Process, control int) {
	const size = 4000
	s.step("buffers", func() string {
		plugin := p.Open(s.table(builtinSocket))
		s.Connect(plugin, 0, plugin, 0).Prove(size)
		var receive, send []int
		for _, socket := range s.sockets(p, false) {
			if socket.Received >= size {
				receive = append(receive, socket.ReceiveBuffer)
			}
			if socket.Sent >= size {
				send = append(send, socket.SendBuffer)
			}
		}
		return fmt.Sprintf("receive %v, send %v", receive, send)
	})
	s.step("streams", func() (streams string) {
		// Keel opens them while the connection already works.
		_ = s.Poll(func() (bool, error) {
			streams = fmt.Sprint((len(s.sockets(p, false))-control)/2, " extra")
			return s.isBuiltin() || streams == s.builtin["streams"], nil
		})
		return streams
	})
	if s.facts["buffers"] == "" {
		delete(s.facts, "streams")
	}
}
