package sock

import (
	"errors"
	"fmt"
	"net/netip"
	"os"
	"slices"

	"golang.org/x/sys/unix"

	"keel/internal/ledger"
)

func isAny(err error, errnos ...unix.Errno) bool {
	var errno unix.Errno
	return errors.As(err, &errno) && slices.Contains(errnos, errno)
}

// NoRoute reports whether err says that a router or a firewall would not pass a packet on.
func NoRoute(err error) bool {
	return isAny(err, unix.EHOSTUNREACH, unix.ENETUNREACH, unix.EHOSTDOWN, unix.ENETDOWN, unix.ENONET, unix.ENOPROTOOPT, unix.EACCES, unix.EPERM)
}

// Local reports whether err is this host's fault, rather than the peer's or the network's.
func Local(err error) bool {
	return errors.As(err, new(unix.Errno)) && !NoRoute(err) &&
		!isAny(err, unix.ECONNRESET, unix.ECONNREFUSED, unix.ECONNABORTED, unix.EPIPE, unix.ENOTCONN, unix.ETIMEDOUT)
}

// Refused reports whether err says that a dial was answered with a reset.
func Refused(err error) bool { return isAny(err, unix.ECONNREFUSED) }

// Shortage reports whether err says that descriptors or local ports have run out.
func Shortage(err error) bool { return isAny(err, unix.EMFILE, unix.ENFILE, unix.EADDRNOTAVAIL) }

func outOfPorts(err error) error {
	return fmt.Errorf("%w; this host has run out of local ports: widen net.ipv4.ip_local_port_range, or see with ss -tan what holds them", err)
}

// explainConnect tells apart the causes that connect reports by one number.
func explainConnect(err error, family int, address unix.Sockaddr) error {
	switch {
	case isAny(err, unix.EINVAL) && !canSendTo(family, address): // a blackhole route
	case !isAny(err, unix.EADDRNOTAVAIL):
		return err
	case canSendTo(family, address):
		return outOfPorts(err)
	}
	return os.NewSyscallError("connect", unix.ENETUNREACH)
}

// canSendTo reports whether this host has a route and a source address for an address.
// Connecting a datagram socket sends nothing.
func canSendTo(family int, address unix.Sockaddr) bool {
	fd, err := unix.Socket(family, unix.SOCK_DGRAM|unix.SOCK_CLOEXEC, 0)
	if err != nil {
		return true
	}
	defer func() { _ = unix.Close(fd) }()
	return !isAny(unix.Connect(fd, address), unix.EADDRNOTAVAIL, unix.EINVAL)
}

// Vacant reports whether nobody listens at an address of this host. Unlike a refusal,
// this cannot be a firewall's doing. The listener must have had [ReuseAddr].
func Vacant(l *ledger.Ledger, at netip.AddrPort, scope int) bool {
	family, address := sockaddr(at, scope)
	number, err := obtain(l, created, family)
	if err != nil {
		return false
	}
	fd := FD{number, l}
	defer func() { _ = fd.Close() }()
	return fd.Set(ReuseAddr) == nil && unix.Bind(number, address) == nil
}
