package doctor

import (
	"cmp"
	"fmt"
	"slices"
	"strings"

	"keel/internal/settings"
)

// ofOneHost are the settings that may rightly differ between hosts, or whose outcome is compared instead.
var ofOneHost = []string{"NCCL_KEEL_TRANSPORT", "NCCL_IB_DISABLE", "NCCL_IB_HCA", "NCCL_IB_GID_INDEX", "NCCL_IB_ADDR_RANGE", "NCCL_SOCKET_IFNAME"}

// compareHosts finds where hosts that should be alike are not.
func (r *report) compareHosts() {
	check := func(hosts []*host, l level, what, fix string, value func(*host) string) {
		if split := differences(hosts, (*host).String, value); split != "" {
			r.Findings.addf(l, "cluster", fix, "the hosts differ in %s: %s", what, split)
		}
	}
	const sameRelease = "Install the same release on every host."
	check(r.Hosts, warning, "the version of the command", sameRelease, func(h *host) string { return h.Release })
	check(r.Hosts, warning, "the version of the plugin", sameRelease, func(h *host) string { return h.Plugin.Release })
	check(r.Hosts, fault, "transport", "Mend RDMA on the hosts that use TCP, or set NCCL_KEEL_TRANSPORT=tcp on all.", func(h *host) string { return h.Transport })
	inForce := map[*host]map[string]string{}
	for _, h := range r.Hosts {
		inForce[h] = h.inForce()
	}
	for _, v := range settings.Table() {
		if v.Supported() && !slices.Contains(ofOneHost, v.Name) {
			check(r.Hosts, warning, v.Name, "Give it one value everywhere. Compare each host's nccl.conf; mpirun passes a variable on only with -x.",
				func(h *host) string { return cmp.Or(inForce[h][v.Name], "unset") })
		}
	}
	alike := slices.DeleteFunc(slices.Clone(r.Hosts), func(h *host) bool { return h.Transport != r.Hosts[0].Transport })
	check(alike, warning, "the number of rails", "Bring the missing ports up, or choose the same ones everywhere with NCCL_IB_HCA or NCCL_SOCKET_IFNAME.",
		func(h *host) string { return fmt.Sprint(len(h.rails())) })
	for rail := range r.railCount() {
		having := slices.DeleteFunc(slices.Clone(alike), func(h *host) bool { return rail >= len(h.rails()) })
		of := func(value func(*port) string) func(*host) string {
			return func(h *host) string { return value(h.rails()[rail]) }
		}
		on := fmt.Sprint(" of rail ", rail)
		check(having, fault, "the link layer"+on, "Choose ports of one kind with NCCL_IB_HCA, give them addresses of one family, and unset NCCL_IB_GID_INDEX.", of(func(p *port) string { return p.Kind }))
		check(having, warning, "the MTU"+on, "Set one MTU on these interfaces and their switch ports: ip link set NAME mtu N.", of(func(p *port) string { return fmt.Sprint(p.MTU) }))
		check(having, warning, "the rate"+on, "Check the slower links' cables and switch ports.", of((*port).rate))
	}
}

func (r *report) railCount() (n int) {
	for _, h := range r.Hosts {
		n = max(n, len(h.rails()))
	}
	return n
}

// judgePaths makes one finding of the failures on each rail.
func (r *report) judgePaths() {
	for rail := range r.railCount() {
		tried := slices.DeleteFunc(slices.Clone(r.Paths), func(p path) bool { return p.Rail != rail })
		failed := slices.DeleteFunc(slices.Clone(tried), func(p path) bool { return p.Error == "" })
		if len(failed) == 0 {
			continue
		}
		first := failed[0]
		from, to := r.Hosts[first.From], r.Hosts[first.To]
		end := func(h *host, rail int) string { return fmt.Sprintf("%s on %s", h.rails()[rail].Name, h) }
		var fix string
		switch {
		case len(first.Reaches) > 0:
			fix = fmt.Sprintf("%s reaches %s instead: cable the hosts alike, and see that none has lost a port.", end(from, rail), end(to, first.Reaches[0]))
		case from.Transport != to.Transport:
			fix = "Give the hosts one transport first."
		case from.rdma():
			fix = "Check that both ports are on one network or routed, that one MTU holds on every switch between them, and on RoCE that UDP port 4791 passes."
		case first.Connected:
			fix = "Small packets pass, so look for a switch port or router between them whose MTU is below the interfaces'."
		default:
			fix = "Check the cables, routes and firewalls between the two addresses: Keel listens on a TCP port that the kernel picks."
		}
		var suspect string
		inAll := func(rank int) bool {
			return !slices.ContainsFunc(failed, func(p path) bool { return p.From != rank && p.To != rank })
		}
		// Failures between just two hosts accuse neither.
		if common := slices.DeleteFunc([]*host{from, to}, func(h *host) bool { return !inAll(h.Rank) }); len(common) == 1 {
			suspect = ", all to or from " + common[0].String()
		}
		r.Findings.addf(fault, "cluster", fix, "rail %d fails on %d of %d paths%s. From %s, %s, to %s, %s: %s", rail, len(failed), len(tried), suspect,
			end(from, rail), from.rails()[rail].Address, end(to, rail), to.rails()[rail].Address, first.Error)
	}
}

// differences returns such as "1024 on a; 4096 on b, c", or "" if all have the same value. Empty values are unknown.
func differences[T any](all []T, name, value func(T) string) string {
	var values, groups []string
	names := map[string][]string{}
	for _, x := range all {
		if v := value(x); v != "" {
			if names[v] = append(names[v], name(x)); len(names[v]) == 1 {
				values = append(values, v)
			}
		}
	}
	if len(values) < 2 {
		return ""
	}
	for _, v := range values {
		groups = append(groups, v+" on "+some(names[v]))
	}
	return strings.Join(groups, "; ")
}

func some(names []string) string {
	const most = 4
	if len(names) > most {
		return fmt.Sprintf("%s and %d more", strings.Join(names[:most], ", "), len(names)-most)
	}
	return strings.Join(names, ", ")
}
