//go:build parity

package faults

import (
	"fmt"
	"net/netip"
)

// family is a version of IP, by its name in nftables. It gives the test's network its addresses.
type family string

const (
	ipv4 family = "ip"
	ipv6 family = "ip6"
)

// The last part of an address on a host's link.
const (
	gatewayEnd = 1
	hostEnd    = 2
)

// address returns one on a host's link to a rail, with the length of the link's prefix.
func (f family) address(host, rail, end int) netip.Prefix {
	if f == ipv6 {
		return netip.MustParsePrefix(fmt.Sprintf("fd%d:%d::%d/64", 77+rail, host, end))
	}
	return netip.MustParsePrefix(fmt.Sprintf("10.%d.%d.%d/24", 77+rail, host, end))
}

func (f family) hostAddress(host, rail int) netip.Addr { return f.address(host, rail, hostEnd).Addr() }

// rail returns the prefix that holds all links to a rail.
func (f family) rail(rail int) netip.Prefix {
	return netip.PrefixFrom(f.hostAddress(0, rail), 16).Masked()
}

// middleboxAddress is where proxied connections and strangers come from. It lies on no rail.
func (f family) middleboxAddress() netip.Addr { return f.hostAddress(0, -1) }
