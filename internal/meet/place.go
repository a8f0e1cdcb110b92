package meet

import (
	"context"
	"net"
	"net/netip"
	"strconv"
	"strings"

	"keel/internal/errs"
)

// Loopback is where a job on one host meets.
var Loopback = netip.AddrFrom4([4]byte{127, 0, 0, 1})

// Place is where ranks meet.
type Place struct {
	// Hosts is names or addresses of rank 0's host. Any one that leads there will do.
	Hosts []string
	Port  uint16
	// Spares is the ports that rank 0 turns to if something else holds Port.
	Spares []uint16
	// AfterStore says that Port follows from that of PyTorch's store, which no two jobs can share.
	AfterStore bool
	// Only, if it is an address of rank 0's host, is the only one on which rank 0 listens.
	Only netip.Addr
}

// ParsePlace reads a host and a port that a user has chosen.
func ParsePlace(address string) (Place, error) {
	host, service, _ := net.SplitHostPort(strings.TrimSpace(address))
	port, err := strconv.ParseUint(service, 10, 16)
	if err != nil || host == "" || port == 0 {
		return Place{}, errs.Argument.Errorf("the rendezvous %q is not a host and a port; KEEL_RENDEZVOUS takes one such as node0:29600 or [fd00::1]:29600", address)
	}
	only, _ := netip.ParseAddr(host) // a name leaves it invalid
	switch {
	case host == "localhost":
		only = Loopback
	case only.IsUnspecified():
		only = netip.Addr{}
	}
	return Place{Hosts: []string{host}, Port: uint16(port), Only: only.Unmap()}, nil
}

// String returns the first host and the port, or nothing for the zero Place.
func (p Place) String() string {
	if len(p.Hosts) == 0 {
		return ""
	}
	return net.JoinHostPort(p.Hosts[0], strconv.Itoa(int(p.Port)))
}

// lookUp returns all the addresses of a host, with their zones.
func lookUp(ctx context.Context, host string) (ips []netip.Addr, err error) {
	if ip, err := netip.ParseAddr(host); err == nil {
		return []netip.Addr{ip.Unmap()}, nil
	}
	found, err := net.DefaultResolver.LookupIPAddr(ctx, host)
	for _, a := range found {
		if ip, ok := netip.AddrFromSlice(a.IP); ok {
			ips = append(ips, ip.Unmap().WithZone(a.Zone))
		}
	}
	return ips, err
}

// scopeOf returns the index of the interface that an address's zone names, or 0.
func scopeOf(ip netip.Addr) int {
	if ip.Zone() == "" {
		return 0
	}
	if link, err := net.InterfaceByName(ip.Zone()); err == nil {
		return link.Index
	}
	index, _ := strconv.Atoi(ip.Zone())
	return index
}
