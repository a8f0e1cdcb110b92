package stream

import (
	"cmp"
	"fmt"
	"net/netip"
	"slices"

	"keel/internal/peer"
	"keel/internal/sock"
	"keel/internal/wire"
)

const (
	// maxEndpoints bounds an offer, which a one-sided context sends to every rank.
	maxEndpoints = 8
	// A search begins a dial every 100 ms, so it reaches only so many pairs of interfaces in good time.
	maxPairs = 6
)

// Offer tells a peer where to dial its streams.
type Offer struct {
	Handle peer.Handle
	// Endpoints begins with the device's own, of which there are Members. The rest are spares.
	Endpoints []peer.Endpoint
	Members   uint8
}

// Code implements [wire.Message].
func (o *Offer) Code(c *wire.Coder) {
	o.Handle.Code(c)
	wire.List(c, &o.Endpoints, maxEndpoints, (*peer.Endpoint).Code)
	wire.Int(c, &o.Members)
}

// ParseOffer is the reverse of [wire.Encode].
func ParseOffer(b []byte) (*Offer, error) {
	o := new(Offer)
	if err := wire.Decode(b, o); err != nil {
		return nil, err
	}
	if len(o.Handle.Addrs) == 0 || o.Members == 0 || int(o.Members) > len(o.Endpoints) {
		return nil, fmt.Errorf("it has %d addresses, and %d interfaces for a device of %d", len(o.Handle.Addrs), len(o.Endpoints), o.Members)
	}
	return o, nil
}

// Offer passes to take the sockets that peers dial for a device with some member interfaces,
// until the handle's token is withdrawn from the node.
func (h *Hub) Offer(members []int, take func(peer.Stream)) (*Offer, error) {
	handle, err := h.node.Serve(peer.Service{Stream: take}, members[0])
	if err != nil {
		return nil, err
	}
	o := &Offer{Handle: handle}
	add := func(at int) {
		if len(o.Endpoints) == maxEndpoints {
			return
		}
		if e, listens := h.node.Endpoint(at, h.multihomed && !h.chosen[at].Addr.Addr().IsLoopback()); listens {
			o.Endpoints = append(o.Endpoints, e)
		}
	}
	for _, at := range members {
		add(at)
	}
	o.Members = uint8(max(len(o.Endpoints), 1)) // a spare stands in for a device that cannot listen
	for at := range h.chosen {
		if !slices.Contains(members, at) {
			add(at)
		}
	}
	return o, nil
}

// pair is an interface of this host and one of the peer's, by their positions in the hub and in the offer.
type pair struct{ local, remote int }

// Route is where a stream belongs: on a member of this end's device, and the peer's that matches it.
type Route struct {
	hub   *Hub
	offer *Offer
	home  pair
	// unroutable says that the interface has no route to the peer's, so the kernel's choice is all there is.
	unroutable bool
}

// Routes returns a route for each member of a device that reaches a member of the peer's, or else
// one that leaves the way to the kernel. The first is for the main stream, which carries all small
// messages, so the fastest members take turns at that place.
func (h *Hub) Routes(members []int, o *Offer) (routes []*Route) {
	uses := make([]int, o.Members)
	for _, local := range members {
		r := &Route{hub: h, offer: o, home: pair{local, 0}}
		// Of the peer's members that this one reaches, the least used is best, and then its namesake.
		order := positions(len(uses))
		slices.SortStableFunc(order, func(a, b int) int {
			return cmp.Or(cmp.Compare(uses[a], uses[b]), cmp.Compare(r.foreign(pair{local, a}), r.foreign(pair{local, b})))
		})
		if at := slices.IndexFunc(order, func(remote int) bool { return r.direct(pair{local, remote}) != nil }); at >= 0 {
			r.home.remote = order[at]
			uses[order[at]]++
			routes = append(routes, r)
		}
	}
	if routes == nil {
		return []*Route{{hub: h, offer: o, home: pair{members[0], 0}, unroutable: true}}
	}
	speed := func(r *Route) int { return h.speeds[r.home.local] }
	slices.SortStableFunc(routes, func(a, b *Route) int { return cmp.Compare(speed(b), speed(a)) })
	var fastest uint32
	for _, r := range routes {
		fastest += uint32(count(speed(r) == speed(routes[0])))
	}
	first := (h.turn.Add(1) - 1) % fastest
	routes[0], routes[first] = routes[first], routes[0]
	return routes
}

func positions(n int) []int {
	all := make([]int, n)
	for i := range all {
		all[i] = i
	}
	return all
}

func count(holds bool) int {
	if holds {
		return 1
	}
	return 0
}

// foreign is 0 if both interfaces have one name, which makes it likely that they share a network, and else 1.
func (r *Route) foreign(p pair) int {
	return count(r.hub.chosen[p.local].Name != r.offer.Endpoints[p.remote].Name)
}

// steers reports whether there is a choice of interface on the way to the peer.
func (r *Route) steers() bool {
	return r.hub.multihomed && !r.hub.owns(r.offer.Endpoints[0].Addr.Addr())
}

// direct returns the ways that lead from one interface to the other, the surest first, or nil.
func (r *Route) direct(p pair) []peer.Way {
	e := r.offer.Endpoints[p.remote]
	if !r.steers() {
		return []peer.Way{{To: e.Addr}}
	}
	via, ok := r.hub.via(r.hub.chosen[p.local], e.Addr.Addr())
	switch {
	case !ok:
		return nil
	case e.Tied == 0:
		return []peer.Way{{Via: via, To: e.Addr}}
	}
	return []peer.Way{{Via: via, To: netip.AddrPortFrom(e.Addr.Addr(), e.Tied)}, {Via: via, To: e.Addr}}
}

// via returns how to make a socket leave by an interface for an address, if it can.
func (h *Hub) via(from sock.Interface, to netip.Addr) (sock.Via, bool) {
	source := from.Addr.Addr()
	loose, tied := sock.Via{Source: source}, sock.Via{Source: source, Device: from.Index}
	neighbour := from.Addr.Contains(to)
	switch {
	case source.Is4() != to.Is4() || source.IsLoopback():
		return sock.Via{}, false
	case to.Is6() && to.IsLinkLocalUnicast():
		return tied, source.IsLinkLocalUnicast()
	case !neighbour && slices.ContainsFunc(h.all, func(other sock.Interface) bool { return other.Addr.Contains(to) }):
		return sock.Via{}, false // a detour through a router would be slower than what NCCL does
	// A socket that is not tied also takes replies that come in elsewhere.
	case sock.Egress(to, loose) == from.Index:
		return loose, true
	}
	return tied, neighbour || sock.Egress(to, tied) == from.Index
}

// alternatives returns the ways to try for a stream that is in some condition on a path.
// After a reset the same path comes first. After a stall it comes last, and only once that has lasted.
func (r *Route) alternatives(from path, c condition) (ways []peer.Way) {
	const first, last = -1, 4
	var pairs []pair
	for remote := range r.offer.Endpoints {
		for local := range r.hub.chosen {
			pairs = append(pairs, pair{local, remote})
		}
	}
	shared := func(p pair) int {
		return count(r.hub.chosen[p.local].Index == from.index) + count(p.remote == from.remote)
	}
	rank := func(p pair) int {
		switch {
		case shared(p) < 2:
			return 2*shared(p) + r.foreign(p)
		case c == broken:
			return first
		}
		return last
	}
	slices.SortStableFunc(pairs, func(a, b pair) int { return cmp.Compare(rank(a), rank(b)) })
	found := 0
	for _, p := range pairs {
		if found == maxPairs || !r.steers() || c == stalled && rank(p) == last {
			break
		}
		direct := r.direct(p)
		ways = append(ways, direct...)
		found += count(direct != nil)
	}
	// What is left is to let the kernel choose, as NCCL does.
	for i := range r.offer.Endpoints {
		remote := (max(from.remote, 0) + count(c != broken) + i) % len(r.offer.Endpoints)
		to := r.offer.Endpoints[remote].Addr
		same := remote == from.remote && (!r.steers() || sock.Egress(to.Addr(), sock.Via{}) == from.index)
		if !same || c != stalled {
			ways = append(ways, peer.Way{To: to})
		}
	}
	return ways
}

// path is where a socket really runs.
type path struct {
	// nic and index are this host's interface.
	nic   string
	index int
	// remote is the position of the peer's endpoint in its offer, or -1. addr is where any dial reaches that.
	remote int
	addr   netip.AddrPort
	// stray names the peer's interface that takes the traffic, if that is not the address's own.
	stray string
	// away says that this is not where the stream belongs.
	away bool
}

func (p path) peerNIC() string {
	if p.stray != "" {
		return fmt.Sprintf("%s on %s", p.addr.Addr(), p.stray)
	}
	return p.addr.Addr().String()
}

func (p path) String() string { return p.nic + "-" + p.peerNIC() }

// homePath returns the path of a stream that is where it belongs.
func (r *Route) homePath() path {
	own := r.hub.chosen[r.home.local]
	return path{nic: own.Name, index: own.Index, remote: r.home.remote, addr: r.offer.Endpoints[r.home.remote].Addr}
}

// dialledPath returns the path of a socket that this end has dialled.
func (r *Route) dialledPath(conn *sock.Conn, stray string) path {
	home := r.homePath()
	p := path{nic: home.nic, index: home.index, addr: conn.Remote, stray: stray}
	p.remote = slices.IndexFunc(r.offer.Endpoints, func(e peer.Endpoint) bool {
		return e.Addr == conn.Remote || netip.AddrPortFrom(e.Addr.Addr(), e.Tied) == conn.Remote
	})
	if p.remote >= 0 {
		p.addr = r.offer.Endpoints[p.remote].Addr
	}
	if r.steers() {
		index := cmp.Or(conn.Egress(), r.hub.holderOf(conn.Via().Source).Index, home.index)
		if index != home.index {
			p.nic, p.index = r.hub.interfaceAt(index).Name, index
		}
	}
	p.away = !r.unroutable && p != home
	return p
}

// arrivalPath returns the path of a socket that a peer has dialled, for a device with some members.
func (h *Hub) arrivalPath(conn *sock.Conn, members []int) path {
	own := h.chosen[members[0]]
	p := path{addr: conn.Remote}
	if len(h.chosen) > 1 || h.multihomed {
		local := conn.Via().Source
		if holder := h.holderOf(local); holder.Name != "" {
			own = holder
		}
		// Where interfaces share a subnet, any of them may have answered the peer's ARP request.
		if other := h.interfaceAt(conn.Ingress()); other.Index != own.Index && other.Addr.Contains(local) && local.Is4() {
			own, p.stray = other, other.Name
		}
	}
	p.nic, p.index = own.Name, own.Index
	p.away = !slices.ContainsFunc(members, func(at int) bool { return h.chosen[at].Index == own.Index })
	return p
}
