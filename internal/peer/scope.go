package peer

// An IPv6 link-local address does not say on which of this host's links it is to be found.

import (
	"context"
	"errors"
	"net/netip"

	"golang.org/x/sys/unix"

	"keel/internal/sock"
)

func needsScope(a netip.Addr) bool { return a.Is6() && a.IsLinkLocalUnicast() }

// scopes returns the interfaces on which to look for an address. There is at least one.
func (n *Node) scopes(to netip.AddrPort) (indices []int) {
	for _, i := range n.interfaces {
		if needsScope(to.Addr()) && needsScope(i.Addr.Addr()) {
			indices = append(indices, i.Index)
		}
	}
	if indices == nil {
		return []int{n.interfaces[0].Index}
	}
	return indices
}

// connect dials an address on every link that may have it, and takes the first host that answers.
func (n *Node) connect(ctx context.Context, to netip.AddrPort, via sock.Via, options []sock.Option) (*sock.Conn, error) {
	if via != (sock.Via{}) {
		return sock.DialVia(ctx, n.ledger, to, via, options)
	}
	scopes := n.scopes(to)
	if len(scopes) == 1 {
		return sock.Dial(ctx, n.ledger, to, scopes[0], options)
	}
	type result struct {
		conn *sock.Conn
		err  error
	}
	ctx, cancel := context.WithCancel(ctx)
	defer cancel()
	results := make(chan result, len(scopes))
	for _, scope := range scopes {
		n.tasks.Go(func() {
			r := result{err: context.Canceled}
			defer func() { results <- r }()
			r.conn, r.err = sock.Dial(ctx, n.ledger, to, scope, options)
		})
	}
	var best result
	answered := false
	for range scopes {
		r := <-results
		if !answered {
			best = r
			answered = r.err == nil || errors.Is(r.err, unix.ECONNREFUSED)
		} else if r.conn != nil {
			_ = r.conn.Close()
		}
		if answered {
			cancel()
		}
	}
	return best.conn, best.err
}
