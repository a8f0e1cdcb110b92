package stream

import (
	"net/netip"
	"time"

	"keel/internal/peer"
	"keel/internal/sock"
)

// socket is one TCP connection of a stream, whose lock guards it.
type socket struct {
	fd sock.FD
	// conn is nil if Go's poller does not watch the socket.
	conn *sock.Conn
	path path
	// remote is the address and port at its other end.
	remote netip.AddrPort
	// next is the position of the next byte that a read will return.
	next Position
	// ended is why it takes no more, and dry says that all which it will ever bring has been read.
	ended error
	dry   bool
	// Once it is closed, last stands in for its status.
	closed bool
	last   sock.Status
	// probing says that its keepalives are on.
	probing bool

	// waits are made once for each direction, so that waiting allocates nothing.
	waits [directions]func() error
	// interrupted says that a deadline has been set in order to end a wait.
	interrupted bool
}

// newSocket takes over a connection whose greetings are done. It needs s.mu.
func (s *Stream) newSocket(conn *sock.Conn, p path) *socket {
	_ = conn.Set(s.config.Options)
	k := &socket{fd: conn.FD(), conn: conn, path: p, remote: conn.Remote, next: s.received}
	if s.config.Polled {
		// This takes a free descriptor for a moment. Without one, the traffic wakes a thread in vain.
		if fd, err := conn.Detach(); err == nil {
			k.fd, k.conn = fd, nil
		}
	}
	if s.bulk {
		_ = k.fd.Set(sock.QuickAck)
	}
	if s.muted {
		k.mute(true)
	}
	return k
}

func (k *socket) status() sock.Status {
	if k.closed {
		return k.last
	}
	status := k.fd.Status()
	status.Remote = k.path.addr
	return status
}

// way returns how to dial a connection that runs beside this one.
func (k *socket) way() peer.Way { return peer.Way{Via: k.fd.Via(), To: k.remote} }

// interrupt ends a wait for the socket.
func (k *socket) interrupt() {
	if k.conn != nil && !k.closed && !k.interrupted {
		k.interrupted = true
		_ = k.conn.SetDeadline(time.Unix(0, 1)) // it fails only on a closed socket
	}
}

// retire marks sockets as closed, and returns those that were not. It needs the stream's lock.
// [closeAll] must do without that, since closing waits for a waiter, which may want the lock.
func retire(sockets ...*socket) (unused []*socket) {
	for _, k := range sockets {
		if k == nil || k.closed {
			continue
		}
		if k.ended != nil {
			k.last = k.status()
		}
		k.closed = true
		unused = append(unused, k)
	}
	return unused
}

func closeAll(sockets []*socket) {
	// A descriptor is gone whatever closing says.
	for _, k := range sockets {
		if k.conn != nil {
			_ = k.conn.Close()
		} else {
			_ = k.fd.Close()
		}
	}
}
