package doctor

import (
	"cmp"
	"fmt"
	"maps"
	"regexp"
	"slices"
	"strconv"
	"strings"

	"keel/internal/settings"
)

// ofOneHost are the settings that may rightly differ between hosts, or whose outcome is compared instead.
var ofOneHost = []string{"NCCL_KEEL_TRANSPORT", "NCCL_IB_DISABLE", "NCCL_IB_HCA", "NCCL_IB_GID_INDEX", "NCCL_IB_ADDR_RANGE", "NCCL_SOCKET_IFNAME"}

const (
	compareConf = "Compare each host's nccl.conf; mpirun passes a variable on only with -x."
	oneValue    = "Give it one value everywhere. " + compareConf
)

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
			check(r.Hosts, warning, v.Name, oneValue, func(h *host) string { return cmp.Or(inForce[h][v.Name], "unset") })
		}
	}
	for _, name := range r.namesOfNCCL() {
		check(r.Hosts, warning, name, oneValue, func(h *host) string { return h.forNCCL(name) })
	}
	r.comparePlugins()
	alike := slices.DeleteFunc(slices.Clone(r.Hosts), func(h *host) bool { return h.Transport != r.Hosts[0].Transport })
	check(alike, warning, "the number of rails", "Bring the missing ports up, or choose the same ones everywhere with NCCL_IB_HCA or NCCL_SOCKET_IFNAME.",
		func(h *host) string { return fmt.Sprint(len(h.rails())) })
	for rail := range r.railCount() {
		having := slices.DeleteFunc(slices.Clone(alike), func(h *host) bool { return h.port(rail) == nil })
		of := func(value func(*port) string) func(*host) string {
			return func(h *host) string { return value(h.port(rail)) }
		}
		on := fmt.Sprint(" of rail ", rail)
		check(having, fault, "the link layer"+on, "Choose ports of one kind with NCCL_IB_HCA, give them addresses of one family, and unset NCCL_IB_GID_INDEX.", of(func(p *port) string { return p.Kind }))
		check(having, warning, "the MTU"+on, "Set one MTU on these interfaces and their switch ports: ip link set NAME mtu N.", of(func(p *port) string { return fmt.Sprint(p.MTU) }))
		check(having, warning, "the rate"+on, "Check the slower links' cables and switch ports.", of((*port).rate))
	}
}

// comparePlugins finds the hosts that would run without Keel beside others that load it. No job starts then.
func (r *report) comparePlugins() {
	var without []string
	for _, h := range r.Hosts {
		if h.Plugin.Path == "" {
			without = append(without, h.String())
		}
	}
	if len(without) > 0 && len(without) < len(r.Hosts) {
		r.Findings.addf(fault, "cluster", "Install the library and set NCCL_NET_PLUGIN alike on every host. "+compareConf,
			"every job would fail, because NCCL would not load Keel on %s, and would on the other hosts", some(without))
	}
}

// ofNCCLOnOneHost matches NCCL's own variables that may rightly differ: logs, places, identities, and the choice of plugins.
var ofNCCLOnOneHost = regexp.MustCompile(`^NCCL_(DEBUG|TOPO_|RAS_|OOB_|PROFILER|INSPECTOR|HOSTID$|NET$|NET_PLUGIN$)|_(FILE|DIR|PATH|HOME|ROOT|LIB)$`)

// namesOfNCCL returns the variables that some host gives NCCL itself, and on which its ranks should agree.
func (r *report) namesOfNCCL() []string {
	names := map[string]bool{}
	for _, h := range r.Hosts {
		for _, s := range h.Settings {
			names[s.Name] = true
		}
	}
	for _, v := range settings.Table() {
		if v.Supported() {
			delete(names, v.Name)
		}
	}
	return slices.DeleteFunc(slices.Sorted(maps.Keys(names)), ofNCCLOnOneHost.MatchString)
}

// forNCCL returns a variable's value in one spelling: NCCL ignores the case of names, and reads numbers in any base.
func (h *host) forNCCL(name string) string {
	i := slices.IndexFunc(h.Settings, func(s setting) bool { return s.Name == name })
	if i < 0 || h.Settings[i].Value == "" {
		return "unset"
	}
	value := strings.TrimSpace(h.Settings[i].Value)
	if n, err := strconv.ParseInt(value, 0, 64); err == nil {
		return fmt.Sprint(n)
	}
	return strings.ToUpper(value)
}

// differences returns such as "1024 on a; 4096 on b, c", or "" if all have the same value. Empty values are unknown.
func differences[T any](all []T, name, value func(T) string) string {
	var values, groups []string
	names := map[string][]string{}
	for _, x := range all {
		v := value(x)
		if v == "" {
			continue
		}
		if names[v] == nil {
			values = append(values, v)
		}
		names[v] = append(names[v], name(x))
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
