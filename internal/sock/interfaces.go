package sock

import (
	"cmp"
	"fmt"
	"net"
	"net/netip"
	"regexp"
	"slices"
	"strings"

	"golang.org/x/sys/unix"

	"keel/internal/errs"
	"keel/internal/settings"
)

// maxInterfaces is NCCL's own limit.
const maxInterfaces = 16

// Interface is a network interface, with the address by which Keel would use it.
// As for NCCL, an address with a label of its own, such as eth0:1, is another interface.
type Interface struct {
	Name  string
	Index int
	MTU   int
	Addr  netip.Prefix
	// Bootstrap marks the one on which NCCL's ranks have found each other, which is thus known to work.
	Bootstrap bool
	// Rejected says why the interface is not used, or is empty.
	Rejected string
}

// Listing is a host's interfaces, and what there is to say of the settings that choose among them.
type Listing struct {
	// All has the chosen ones first.
	All []Interface
	// Remarks concern what is probably meant, and Warnings what is not.
	Remarks, Warnings []string
}

// Interfaces lists every interface. It fails if none is chosen.
func Interfaces(s *settings.Socket) (list Listing, err error) {
	links, err := net.Interfaces()
	if err != nil {
		return list, fmt.Errorf("listing network interfaces: %w", err)
	}
	addresses, err := addressesOf(links, unix.IFF_RUNNING)
	if err != nil {
		return list, fmt.Errorf("listing network addresses: %w", err)
	}
	usable := firstOfEach(slices.DeleteFunc(slices.Clone(addresses), func(i Interface) bool {
		return s.Family != settings.AnyFamily && i.Addr.Addr().Is4() != (s.Family == settings.IPv4)
	}))
	var c choice
	if s.Interfaces.Text != "" {
		c = byFilter(usable, &s.Interfaces)
	} else {
		c = automatic(usable, addresses, s.CommID)
	}

	all := slices.Clone(c.chosen)
	for n := maxInterfaces; n < len(all); n++ {
		all[n].Rejected = fmt.Sprintf("comes after the first %d", maxInterfaces)
	}
	for _, i := range usable {
		i.Rejected = c.whyNot(i)
		all = append(all, i)
	}
	for _, link := range links {
		all = append(all, Interface{Name: link.Name, Index: link.Index, MTU: link.MTU, Rejected: whyUnusable(link, s.Family)})
	}
	all = firstOfEach(all)

	var names []settings.Candidate
	var reasons []string
	for _, i := range all {
		names = append(names, settings.Candidate{Name: i.Name, Port: settings.Unset, Unusable: !i.Addr.IsValid()})
		reasons = append(reasons, i.Name+" "+i.Rejected)
	}
	const variable = "NCCL_SOCKET_IFNAME"
	list = Listing{All: all, Warnings: append(s.Interfaces.Accidents(variable, names), c.warnings...)}
	unmatched := s.Interfaces.Unmatched(variable, names)
	if len(c.chosen) == 0 {
		list.Warnings = append(list.Warnings, unmatched...)
		return list, errs.Usage.Errorf("no network interface is usable (%s); check NCCL_SOCKET_IFNAME and NCCL_SOCKET_FAMILY", strings.Join(reasons, "; "))
	}
	list.Remarks = unmatched
	return list, nil
}

// Renew returns an earlier list with the addresses that its interfaces have now, whether or not
// they have a carrier. It returns nil if none of the chosen ones has an address left.
func Renew(earlier []Interface) []Interface {
	links, _ := net.Interfaces() // a failure leaves nothing to renew
	present, _ := addressesOf(links, unix.IFF_UP)
	all := slices.Clone(earlier)
	usable := false
	for at, was := range all {
		alike := only(present, func(i Interface) bool {
			return i.Name == was.Name && was.Addr.IsValid() && i.Addr.Addr().Is4() == was.Addr.Addr().Is4()
		})
		if len(alike) == 0 {
			continue
		}
		same := slices.IndexFunc(alike, func(i Interface) bool { return i.Addr == was.Addr })
		now := alike[max(same, 0)]
		all[at].Index, all[at].MTU, all[at].Addr = now.Index, now.MTU, now.Addr
		usable = usable || was.Rejected == ""
	}
	if !usable {
		return nil
	}
	return all
}

// Chosen returns the interfaces in use, of a list from [Interfaces].
func Chosen(all []Interface) []Interface {
	return only(all, func(i Interface) bool { return i.Rejected == "" })
}

func only(all []Interface, keep func(Interface) bool) []Interface {
	return slices.DeleteFunc(slices.Clone(all), func(i Interface) bool { return !keep(i) })
}

// firstOfEach keeps the first entry with each name.
func firstOfEach(all []Interface) []Interface {
	seen := map[string]bool{}
	return only(all, func(i Interface) bool {
		first := !seen[i.Name]
		seen[i.Name] = true
		return first
	})
}

func whyUnusable(link net.Interface, family settings.Family) string {
	switch {
	case link.Flags&net.FlagRunning == 0:
		return "is down"
	case family != settings.AnyFamily:
		return "has no address of the family that NCCL_SOCKET_FAMILY asks for"
	}
	return "has no address"
}

// choice is the interfaces to use, in the order of NCCL's device numbers.
type choice struct {
	chosen   []Interface
	whyNot   func(Interface) string
	warnings []string
}

// byFilter takes what NCCL takes, with one exception. A list of exclusions that forgets
// lo would put it first, where it reaches nothing that the others do not.
func byFilter(usable []Interface, filter *settings.Filter) choice {
	admitted := func(i Interface) bool {
		_, ok := filter.Select(i.Name, settings.Unset)
		return ok
	}
	chosen := only(usable, admitted)
	outward := only(chosen, func(i Interface) bool {
		return !isLoopback6(i) && (!i.Addr.Addr().IsLoopback() || !filter.Exclude)
	})
	if len(outward) > 0 {
		chosen = outward
	}
	if len(chosen) > 0 {
		chosen[0].Bootstrap = true
	}
	return choice{chosen: chosen, whyNot: func(i Interface) string {
		if admitted(i) {
			return "leads to no other host"
		}
		return "is not selected by NCCL_SOCKET_IFNAME=" + filter.Text
	}}
}

// isLoopback6 finds ::1. NCCL never takes it, and Keel only when there is nothing else.
func isLoopback6(i Interface) bool { return i.Addr.Addr() == netip.IPv6Loopback() }

func prefixed(prefixes ...string) func(Interface) bool {
	return func(i Interface) bool {
		return slices.ContainsFunc(prefixes, func(p string) bool { return strings.HasPrefix(i.Name, p) })
	}
}

var containerBridge = regexp.MustCompile(`^(br-[0-9a-f]{12}$|cni|podman)`)

// leadsOut is false for what seldom reaches another host: the bridge of a container
// network, or a link with only the IPv6 address that every link gets, as a container's veth.
func leadsOut(i Interface) bool {
	ip := i.Addr.Addr()
	return !containerBridge.MatchString(i.Name) && (ip.Is4() || !ip.IsLinkLocalUnicast())
}

// automatic takes the first class that has an interface, in NCCL's order. Within it, those
// that seldom lead out give way. NCCL's first always stays, since a job that has come as
// far as Keel has reached its other hosts through that one.
func automatic(usable, addresses []Interface, commID string) (c choice) {
	inward := prefixed("docker", "lo", "virbr")
	var first, doubtful []Interface
	for _, class := range []struct {
		name    string
		members func() []Interface
	}{
		{"IP over InfiniBand", func() []Interface { return only(usable, prefixed("ib")) }},
		{"the subnet of NCCL_COMM_ID", func() []Interface { return c.towards(commID, addresses) }},
		{"links that lead to other hosts", func() []Interface { return only(usable, func(i Interface) bool { return !inward(i) }) }},
	} {
		members := class.members()
		if doubtful == nil && len(members) > 0 {
			doubtful = members
			members[0].Bootstrap = true
			first = members[:1]
		}
		c.chosen = only(members, leadsOut)
		if len(c.chosen) > 0 {
			// It comes last, or as late as leaves it in use.
			c.chosen = firstOfEach(slices.Insert(c.chosen, min(len(c.chosen), maxInterfaces-1), first...))
			c.whyNot = below(class.name)
			return c
		}
	}
	c.chosen, c.whyNot = doubtful, below("links that may lead to other hosts")
	known := only(usable, func(i Interface) bool { return !isLoopback6(i) })
	for _, prefix := range []string{"docker", "lo", "virbr"} {
		if len(c.chosen) == 0 {
			c.chosen, c.whyNot = only(known, prefixed(prefix)), below("those whose names begin with "+prefix)
		}
	}
	if len(c.chosen) == 0 {
		c.chosen = only(usable, isLoopback6)
	}
	return c
}

func below(class string) func(Interface) string {
	return func(Interface) string { return "ranks below " + class }
}

// towards returns the first address on the subnet of NCCL_COMM_ID's host, of whatever family.
func (c *choice) towards(commID string, addresses []Interface) []Interface {
	if len(commID) < 2 {
		return nil
	}
	root, err := resolve(rootHost(commID))
	if err != nil {
		c.warnings = append(c.warnings, fmt.Sprintf("NCCL_COMM_ID=%q has no say in the choice of interface: %v", commID, err))
		return nil
	}
	near := only(addresses, func(i Interface) bool {
		return i.Addr.Contains(root.WithZone("")) && cmp.Or(root.Zone(), i.Name) == i.Name
	})
	return near[:min(len(near), 1)]
}

// rootHost returns the host of "host:port" or "[address%interface]:port". Of a list, NCCL takes the first.
func rootHost(commID string) string {
	if bracketed, ok := strings.CutPrefix(commID, "["); ok {
		host, _, _ := strings.Cut(bracketed, "]")
		return host
	}
	entry, _, _ := strings.Cut(strings.TrimLeft(commID, ","), ",")
	host, _, _ := strings.Cut(entry, ":")
	return host
}
