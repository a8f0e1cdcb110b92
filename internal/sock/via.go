package sock

// A socket leaves by whichever interface the kernel's routes name for its destination. This
// file asks the kernel which that is, and ties a socket to another. None of it needs root.

import (
	"encoding/binary"
	"net/netip"
	"os"
	"syscall"
	"unsafe"

	"golang.org/x/sys/unix"

	"keel/internal/cmem"
)

// Via is where a connection starts. The zero Via leaves that to the kernel.
type Via struct {
	// Source, if valid, is the local address. Routing rules may choose an interface by it.
	Source netip.Addr
	// Device, if not 0, is the index of the only interface that the socket sends and receives on.
	Device int
}

// OnDevice ties a socket to the interface with an index. Before Linux 5.7 only root may.
func OnDevice(index int) Option { return Option{unix.SOL_SOCKET, unix.SO_BINDTOIFINDEX, index} }

// bind readies an unconnected socket. Where it cannot be tied, [Conn.Egress] shows what it does instead.
func (f FD) bind(via Via) error {
	if via.Device != 0 {
		_ = f.Set(OnDevice(via.Device))
	}
	if !via.Source.IsValid() {
		return nil
	}
	// Without this, bind would take a port that no other connection can share.
	_ = f.Set(Option{unix.IPPROTO_IP, unix.IP_BIND_ADDRESS_NO_PORT, 1})
	_, address := sockaddr(netip.AddrPortFrom(via.Source, 0), via.Device)
	err := f.ledger.Try("bind")
	if err == nil {
		err = unix.Bind(f.fd, address)
	}
	return os.NewSyscallError("bind", err)
}

// Via returns where a connected socket starts.
func (f FD) Via() Via {
	// A kernel that will not tell leaves a part zero.
	address, _ := unix.Getsockname(f.fd)
	index, _ := unix.GetsockoptInt(f.fd, unix.SOL_SOCKET, unix.SO_BINDTOIFINDEX)
	return Via{Source: addrPort(address).Addr(), Device: max(index, 0)}
}

// Via is [FD.Via]. It is zero once c is closed.
func (c *Conn) Via() (via Via) {
	_ = c.Try(func(fd FD) error {
		via = fd.Via()
		return nil
	})
	return via
}

// Egress returns the index of the interface by which the connection sends, or 0 if the kernel does not say.
func (c *Conn) Egress() int {
	via := c.Via()
	if via.Device != 0 {
		return via.Device
	}
	return Egress(c.Remote.Addr(), via)
}

// Ingress returns the index of the interface on which an accepted connection came in, or 0 if
// the kernel does not say. With IPv4, a host answers on any interface for any of its addresses.
func (c *Conn) Ingress() (index int) {
	index = c.Via().Device
	if index != 0 || !c.Remote.Addr().Is4() {
		return index
	}
	_ = c.Try(func(fd FD) error {
		var control struct {
			unix.Cmsghdr
			info unix.Inet4Pktinfo
		}
		size := uint32(unsafe.Sizeof(control))
		if unix.SetsockoptInt(fd.fd, unix.IPPROTO_IP, unix.IP_PKTINFO, 1) == nil {
			_, _, _ = unix.RawSyscall6(unix.SYS_GETSOCKOPT, uintptr(fd.fd), unix.IPPROTO_IP, unix.IP_PKTOPTIONS,
				uintptr(unsafe.Pointer(&control)), uintptr(unsafe.Pointer(&size)), 0)
		}
		index = int(control.info.Ifindex)
		return nil
	})
	return index
}

// Egress returns the index of the interface that the kernel's routes name for a destination.
// It is 0 if there is no route, or if the kernel cannot be asked.
func Egress(to netip.Addr, via Via) int {
	reply, err := askKernel(routeRequest(to, via))
	if err != nil || len(reply) == 0 || reply[0].Header.Type != unix.RTM_NEWROUTE {
		return 0
	}
	attributes, _ := syscall.ParseNetlinkRouteAttr(&reply[0]) // a damaged reply has none
	for _, a := range attributes {
		if a.Attr.Type == unix.RTA_OIF && len(a.Value) == 4 {
			return int(binary.NativeEndian.Uint32(a.Value))
		}
	}
	return via.Device // a route with several next hops names no interface, but has matched this one
}

// routeRequest is the message of "ip route get".
func routeRequest(to netip.Addr, via Via) []byte {
	route := unix.RtMsg{Family: unix.AF_INET6, Dst_len: uint8(to.BitLen())}
	if to.Is4() {
		route.Family = unix.AF_INET
	}
	var attributes []byte
	add := func(kind uint16, value []byte) {
		attributes = append(attributes, cmem.BytesOf(&unix.RtAttr{Len: uint16(unix.SizeofRtAttr + len(value)), Type: kind})...)
		attributes = append(attributes, value...)
	}
	add(unix.RTA_DST, to.AsSlice())
	if via.Source.IsValid() {
		route.Src_len = uint8(via.Source.BitLen())
		add(unix.RTA_SRC, via.Source.AsSlice())
	}
	if via.Device != 0 {
		// Otherwise the kernel takes any destination for a neighbour on that interface.
		route.Flags = unix.RTM_F_FIB_MATCH
		add(unix.RTA_OIF, binary.NativeEndian.AppendUint32(nil, uint32(via.Device)))
	}
	header := unix.NlMsghdr{Len: uint32(unix.SizeofNlMsghdr + unix.SizeofRtMsg + len(attributes)), Type: unix.RTM_GETROUTE, Flags: unix.NLM_F_REQUEST}
	return append(append(cmem.BytesOf(&header), cmem.BytesOf(&route)...), attributes...)
}

// askKernel does not wait: the reply is there when the request has been sent.
func askKernel(request []byte) ([]syscall.NetlinkMessage, error) {
	fd, err := unix.Socket(unix.AF_NETLINK, unix.SOCK_RAW|unix.SOCK_CLOEXEC|unix.SOCK_NONBLOCK, unix.NETLINK_ROUTE)
	if err != nil {
		return nil, err
	}
	defer func() { _ = unix.Close(fd) }()
	if _, err := unix.Write(fd, request); err != nil {
		return nil, err
	}
	reply := make([]byte, 4096)
	n, err := unix.Read(fd, reply)
	if err != nil {
		return nil, err
	}
	return syscall.ParseNetlinkMessage(reply[:n])
}
