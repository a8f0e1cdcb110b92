package sock

import (
	"cmp"
	"fmt"
	"net"
	"net/netip"
	"slices"
	"strings"

	"keel/internal/errs"
	"keel/internal/settings"
)

// maxInterfaces is NCCL's own limit.
const maxInterfaces = 16

// Interface is a network interface, with the address by which Keel would use it.
type Interface struct {
	Name  string
	Index int
	MTU   int
	Addr  netip.Prefix
	// Rejected says why the interface is not used, or is empty.
	Rejected string
}

// Interfaces lists every interface, the chosen ones first. It fails if none is chosen.
func Interfaces(s *settings.Socket) (all []Interface, warnings []string, err error) {
	found, err := net.Interfaces()
	if err != nil {
		return nil, nil, fmt.Errorf("listing network interfaces: %w", err)
	}
	var names []settings.Candidate
	for _, f := range found {
		all = append(all, describe(f, s.Family))
		names = append(names, settings.Candidate{Name: f.Name, Port: settings.Unset})
	}
	warnings = s.Interfaces.Surprises("NCCL_SOCKET_IFNAME", names)
	if choose(all, s); len(Chosen(all)) > 0 {
		return all, warnings, nil
	}
	var reasons []string
	for _, i := range all {
		reasons = append(reasons, i.Name+" "+i.Rejected)
	}
	return all, warnings, errs.Usage.Errorf("no network interface is usable (%s); check NCCL_SOCKET_IFNAME and NCCL_SOCKET_FAMILY", strings.Join(reasons, "; "))
}

// Chosen returns the interfaces in use, of a list from [Interfaces].
func Chosen(all []Interface) []Interface {
	return slices.DeleteFunc(slices.Clone(all), func(i Interface) bool { return i.Rejected != "" })
}

func describe(f net.Interface, family settings.Family) Interface {
	i := Interface{Name: f.Name, Index: f.Index, MTU: f.MTU}
	addrs, err := f.Addrs()
	for _, a := range addrs {
		p, err := netip.ParsePrefix(a.String())
		if err != nil || family != settings.AnyFamily && p.Addr().Is4() != (family == settings.IPv4) {
			continue
		}
		if !i.Addr.IsValid() || addressRank(p.Addr()) < addressRank(i.Addr.Addr()) {
			i.Addr = p
		}
	}
	switch {
	case f.Flags&net.FlagUp == 0 || f.Flags&net.FlagRunning == 0:
		i.Rejected = "is down"
	case err != nil:
		i.Rejected = "has addresses that cannot be read: " + err.Error()
	case !i.Addr.IsValid() && family != settings.AnyFamily:
		i.Rejected = "has no address of the family that NCCL_SOCKET_FAMILY asks for"
	case !i.Addr.IsValid():
		i.Rejected = "has no address"
	}
	return i
}

func addressRank(a netip.Addr) int {
	switch {
	case a.IsLinkLocalUnicast():
		return 2
	case a.Is6():
		return 1
	}
	return 0
}

// choose keeps the best class of the interfaces that the filter admits.
func choose(all []Interface, s *settings.Socket) {
	best := len(classes)
	for n := range all {
		i := &all[n]
		if _, ok := s.Interfaces.Select(i.Name, settings.Unset); !ok && i.Rejected == "" {
			i.Rejected = "is not selected by NCCL_SOCKET_IFNAME=" + s.Interfaces.Text
		}
		if i.Rejected == "" {
			best = min(best, classOf(*i, s))
		}
	}
	kept := 0
	for n := range all {
		switch i := &all[n]; {
		case i.Rejected != "":
		case classOf(*i, s) > best:
			i.Rejected = "ranks below " + classes[best].name
		case kept == maxInterfaces:
			i.Rejected = fmt.Sprintf("comes after the first %d", maxInterfaces)
		default:
			kept++
		}
	}
	slices.SortStableFunc(all, func(a, b Interface) int { return cmp.Compare(min(len(a.Rejected), 1), min(len(b.Rejected), 1)) })
}

func prefixed(i Interface, prefixes ...string) bool {
	return slices.ContainsFunc(prefixes, func(p string) bool { return strings.HasPrefix(i.Name, p) })
}

func routable(i Interface) bool { return !i.Addr.Addr().IsLinkLocalUnicast() }
func loopback(i Interface) bool { return i.Name == "lo" }
func bridge(i Interface) bool   { return prefixed(i, "docker", "br-", "virbr", "cni", "podman") }

// The classes of interface, best first. They follow NCCL's order, but container
// bridges and link-local addresses give way to links that lead somewhere.
var classes = []struct {
	name string
	has  func(Interface, *settings.Socket) bool
}{
	{"those named by NCCL_SOCKET_IFNAME", func(_ Interface, s *settings.Socket) bool {
		return len(s.Interfaces.Terms) > 0 && !s.Interfaces.Exclude
	}},
	{"IP over InfiniBand", func(i Interface, _ *settings.Socket) bool { return prefixed(i, "ib") && routable(i) }},
	{"the subnet of NCCL_COMM_ID", func(i Interface, s *settings.Socket) bool {
		root, err := netip.ParseAddrPort(s.CommID)
		return err == nil && i.Addr.Contains(root.Addr().WithZone(""))
	}},
	{"routable links", func(i Interface, _ *settings.Socket) bool { return routable(i) && !bridge(i) && !loopback(i) }},
	{"link-local links", func(i Interface, _ *settings.Socket) bool { return !bridge(i) && !loopback(i) }},
	{"container bridges", func(i Interface, _ *settings.Socket) bool { return bridge(i) && !prefixed(i, "virbr") }},
	{"loopback", func(i Interface, _ *settings.Socket) bool { return loopback(i) }},
}

func classOf(i Interface, s *settings.Socket) int {
	for n, class := range classes {
		if class.has(i, s) {
			return n
		}
	}
	return len(classes)
}
