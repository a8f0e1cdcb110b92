package doctor

// Over TCP, data that cannot take its own interfaces takes others. That saves a job, and would hide a fault.

import (
	"fmt"
	"slices"

	"keel/internal/settings"
)

// detour returns the way that the connection to a peer really takes, or "" if that is the rail's own.
// It is an error if the rail's interface has a route to the peer, and could not reach it.
func (r *rail) detour(peer string) (string, error) {
	in := r.net.Internals()
	if in.Transport != settings.TCP {
		return "", nil
	}
	own := r.net.Devices()[0].Name
	for _, f := range in.Monitor.Report().Flows {
		switch rerouted := f.State == "rerouted"; {
		case f.Kind != "send" || f.Peer != peer:
		case rerouted && f.NIC != own:
			return "", fmt.Errorf("nothing gets through %s, so a job's data would take %s in its place", own, f.NIC)
		case rerouted || f.NIC != own:
			return fmt.Sprintf("leaves by %s and arrives at %s", f.NIC, f.PeerNIC), nil
		}
	}
	return "", nil
}

// judgeDetours makes one finding of the paths on a rail that work, but over other interfaces.
func (r *report) judgeDetours(rail int, tried []*path) {
	const fix = "Where interfaces share a subnet, set net.ipv4.conf.all.arp_ignore=1 and arp_announce=2 on each host. Otherwise give each interface a route to its peers."
	detours := slices.DeleteFunc(slices.Clone(tried), func(p *path) bool { return p.Detour == "" })
	if len(detours) == 0 {
		return
	}
	first := detours[0]
	r.Findings.addf(warning, "cluster", fix, "rail %d takes other interfaces on %d of %d paths. From %s to %s, the data %s", rail, len(detours), len(tried),
		r.byRank[first.From].end(rail), r.byRank[first.To].end(rail), first.Detour)
}
