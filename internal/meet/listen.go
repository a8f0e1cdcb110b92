package meet

import (
	"cmp"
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
	twinTimeout = time.Second
	bindPause   = 250 * time.Millisecond
	portCure    = "set KEEL_RENDEZVOUS=host:port on every rank, with a port that is free on rank 0's host"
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
		spares := m.Place.Spares
		if len(spares) > 0 && m.hasTwin(ctx) {
			spares = nil
			err = fmt.Errorf("%w, by a rank 0 whose job has the same id", err)
		}
		for _, port := range spares {
			if l, err := m.listenOn(port); !unavailable(err) {
				return l, err
			}
		}
		if clock.Since(start) >= handover || task.Sleep(ctx, bindPause) != nil {
			return nil, fmt.Errorf("%w; %s", err, portCure)
		}
	}
}

// hasTwin reports whether whoever holds the place's port would welcome this job's ranks.
// A spare is no use then, since they would never get to it.
func (m *Meeting) hasTwin(ctx context.Context) bool {
	ctx, cancel := task.Timeout(ctx, twinTimeout, errSilent)
	defer cancel()
	c, err := m.dial(ctx, netip.AddrPortFrom(cmp.Or(m.Place.Only, Loopback), m.Place.Port))
	if err != nil {
		return false
	}
	defer c.Close()
	var r reply
	return exchange(ctx, c, 0, m.knock(), &r) == nil && r.kind == welcomed
}

// listenOn listens on all addresses of both families, unless the place has only one.
// The host's name is never looked up: here it may lead to loopback, to a service or a NAT in front of this host, or nowhere.
func (m *Meeting) listenOn(port uint16) (*sock.Listener, error) {
	at := func(ip netip.Addr, more ...sock.Option) (*sock.Listener, error) {
		return sock.Listen(m.Ledger, netip.AddrPortFrom(ip, port), scopeOf(ip), slices.Concat(greeting.ListenOptions, connOptions, more))
	}
	if m.Place.Only.IsValid() {
		if l, err := at(m.Place.Only); !errors.Is(err, unix.EADDRNOTAVAIL) {
			return l, err
		}
	}
	l, err := at(netip.IPv6Unspecified(), sock.DualStack)
	if errors.Is(err, unix.EAFNOSUPPORT) || errors.Is(err, unix.EADDRNOTAVAIL) {
		l, err = at(netip.IPv4Unspecified())
	}
	return l, err
}

// serve accepts on a listener until the root is closed.
func (r *Root) serve(l *sock.Listener) {
	r.mu.Lock()
	r.listening = l.Addr
	r.mu.Unlock()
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
			r.serve(l)
			return
		}
	}
}
