package rendezvous

import (
	"context"
	"fmt"
	"net"
	"net/netip"
	"slices"
	"strconv"

	"keel/internal/errs"
)

// resolve returns where the other ranks dial, and where rank 0 listens.
func resolve(ctx context.Context, address string) (dial, listen netip.AddrPort, err error) {
	host, service, _ := net.SplitHostPort(address)
	port, err := strconv.ParseUint(service, 10, 16)
	if err != nil || host == "" || port == 0 {
		return dial, listen, errs.Argument.Errorf("the rendezvous %q is not a host and a port", address)
	}
	found, err := net.DefaultResolver.LookupNetIP(ctx, "ip", host)
	if err != nil {
		return dial, listen, fmt.Errorf("the rendezvous %q: %w", address, err)
	}
	// Every rank must pick the same family.
	firstIPv4 := slices.IndexFunc(found, func(ip netip.Addr) bool { return ip.Unmap().Is4() })
	ip := found[max(firstIPv4, 0)].Unmap()
	dial = netip.AddrPortFrom(ip, uint16(port))
	// A host's own name often leads to loopback there, and elsewhere for its peers.
	switch _, notLiteral := netip.ParseAddr(host); {
	case notLiteral == nil || host == "localhost":
		return dial, dial, nil
	case ip.Is4():
		return dial, netip.AddrPortFrom(netip.IPv4Unspecified(), dial.Port()), nil
	}
	return dial, netip.AddrPortFrom(netip.IPv6Unspecified(), dial.Port()), nil
}
