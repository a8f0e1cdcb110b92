package meet

import (
	"context"
	"errors"
	"fmt"
	"net/netip"
	"slices"
	"time"

	"golang.org/x/sys/unix"

	"keel/internal/clock"
	"keel/internal/greeting"
	"keel/internal/sock"
	"keel/internal/task"
)

const (
	bindPause = 250 * time.Millisecond
	portCure  = "set KEEL_RENDEZVOUS=host:port on every rank, with a port that is free on rank 0's host"
)

// unavailable reports whether a failure to listen is one that another port would cure.
func unavailable(err error) bool {
	return errors.Is(err, unix.EADDRINUSE) || errors.Is(err, unix.EACCES)
}

// listen takes the place's port, or else a spare. If there is none, it gives the last job time to leave.
func (m *Meeting) listen(ctx context.Context) (*sock.Listener, error) {
	for start := clock.Now(); ; {
		l, err := m.listenOn(m.Place.Port)
		if !unavailable(err) {
			return l, err
		}
		for _, port := range m.Place.Spares {
			if l, err := m.listenOn(port); !unavailable(err) {
				return l, err
			}
		}
		if clock.Since(start) >= handover || task.Sleep(ctx, bindPause) != nil {
			return nil, fmt.Errorf("%w; %s", err, portCure)
		}
	}
}

// listenOn listens on all addresses of both families. The host's name is never looked up: here
// it may lead to loopback, to a service or a NAT in front of this host, or nowhere.
func (m *Meeting) listenOn(port uint16) (*sock.Listener, error) {
	at := func(ip netip.Addr, more ...sock.Option) (*sock.Listener, error) {
		return sock.Listen(m.Ledger, netip.AddrPortFrom(ip, port), scopeOf(ip), slices.Concat(greeting.ListenOptions, connOptions, more))
	}
	literal, _ := netip.ParseAddr(m.Place.Hosts[0]) // a name leaves it invalid
	literal = literal.Unmap()
	if m.Place.Private {
		return at(literal)
	}
	l, err := at(netip.IPv6Unspecified(), sock.DualStack)
	if errors.Is(err, unix.EAFNOSUPPORT) || errors.Is(err, unix.EADDRNOTAVAIL) {
		l, err = at(netip.IPv4Unspecified())
	}
	// Jobs may share a port if each is told an address of its own.
	if unavailable(err) && literal.IsValid() && len(m.Place.Spares) == 0 {
		if l, err := at(literal); err == nil {
			return l, nil
		}
	}
	return l, err
}

// serve accepts on a listener until the root is closed.
func (r *Root) serve(l *sock.Listener) {
	r.tasks.Go(func() { r.acceptor.Serve(r.ctx, l) })
	r.tasks.Go(func() {
		<-r.ctx.Done()
		_ = l.Close() // nothing was written to it
	})
}

// reclaim takes the place's own port as well, once that is free. It may be the only one that a firewall lets through.
func (r *Root) reclaim() {
	for task.Sleep(r.ctx, bindPause) == nil {
		if l, err := r.meeting.listenOn(r.meeting.Place.Port); err == nil {
			r.mu.Lock()
			r.spare = 0
			r.mu.Unlock()
			r.serve(l)
			return
		}
	}
}
