package sock

import (
	"errors"
	"fmt"
	"math"
	"net/netip"
	"os"

	"golang.org/x/sys/unix"

	"keel/internal/errs"
	"keel/internal/ledger"
)

// Listener is a listening socket.
type Listener struct {
	Addr netip.AddrPort
	conn *Conn
}

// Listen listens on an address, whose port may be 0. Accepted sockets inherit the
// options. One that cannot be set is done without.
func Listen(l *ledger.Ledger, at netip.AddrPort, scope int, options []Option) (*Listener, error) {
	family, address := sockaddr(at, scope)
	listener, err := listen(l, family, address, options)
	if at.Port() == 0 && errors.Is(err, unix.EADDRINUSE) {
		err = outOfPorts(err)
	}
	if err != nil {
		return nil, fmt.Errorf("listening on %s: %w", at, err)
	}
	return listener, nil
}

// ListenLocal listens on an abstract Unix socket, which vanishes with the process.
func ListenLocal(l *ledger.Ledger, name string) (*Listener, error) {
	return listen(l, unix.AF_UNIX, &unix.SockaddrUnix{Name: "@" + name}, nil)
}

func listen(l *ledger.Ledger, family int, address unix.Sockaddr, options []Option) (*Listener, error) {
	fd, err := obtain(l, created, family)
	if err != nil {
		return nil, err
	}
	c := newConn(l, fd)
	unset := c.Set(options)
	err = os.NewSyscallError("bind", l.Try("bind"))
	if err == nil {
		err = os.NewSyscallError("bind", unix.Bind(fd, address))
	}
	if errors.Is(err, unix.EADDRINUSE) {
		err = errs.Join(unset, err) // ReuseAddr may be what is missing
	}
	if err == nil {
		// The kernel cuts the backlog down to somaxconn.
		err = os.NewSyscallError("listen", unix.Listen(fd, math.MaxInt32))
	}
	if err == nil {
		address, err = unix.Getsockname(fd)
	}
	if err != nil {
		return nil, errs.Join(err, c.Close())
	}
	return &Listener{addrPort(address), c}, nil
}

// Accept waits for a connection.
func (l *Listener) Accept() (c *Conn, err error) {
	err = l.conn.OnReadable(func(listening FD) (bool, error) {
		for {
			// Without this, a process that is out of descriptors would fail with nobody waiting.
			if !listening.ready(unix.POLLIN) {
				return false, nil
			}
			fd, err := obtain(listening.ledger, accepted, listening.fd)
			if errors.Is(err, unix.EAGAIN) || errors.Is(err, unix.ECONNABORTED) || errors.Is(err, unix.EINTR) {
				continue
			}
			if err == nil {
				c = newConn(listening.ledger, fd)
				peer, _ := unix.Getpeername(fd) // a peer that is gone already has no name
				c.Remote = addrPort(peer)
			}
			return true, err
		}
	})()
	return c, err
}

// Close ends Accept.
func (l *Listener) Close() error { return l.conn.Close() }

// PeerUser returns the user at the other end of a Unix socket.
func (c *Conn) PeerUser() (uid int, err error) {
	err = c.Try(func(fd FD) error {
		peer, err := unix.GetsockoptUcred(fd.fd, unix.SOL_SOCKET, unix.SO_PEERCRED)
		if err == nil {
			uid = int(peer.Uid)
		}
		return err
	})
	return uid, err
}
