package doctor

import (
	"context"
	"fmt"
	"slices"

	"keel/cmd/keel/internal/job"
	"keel/cmd/keel/internal/ui"
	"keel/gin"
	"keel/ncclnet"
)

// path is the outcome of a probe from one host to another, between ports of the same number.
type path struct {
	From  int    `json:"from"`
	To    int    `json:"to"`
	Rail  int    `json:"rail"`
	Error string `json:"error,omitempty"`
	// Reaches lists the other rails of the peer that answered instead.
	Reaches []int `json:"reaches,omitempty"`
}

// tryCluster probes every rail from this host to every other, and returns what all hosts found.
func (rs *rails) tryCluster(ctx context.Context, g *gin.Group, h *host, out *ui.Output) ([]*host, []path, error) {
	hosts, err := job.Gather(ctx, g, h)
	if err != nil {
		return nil, nil, err
	}
	var mine []*ncclnet.Handle
	for _, r := range rs.all {
		mine = append(mine, r.handle())
	}
	handles, err := job.Gather(ctx, g, mine)
	if err != nil {
		return nil, nil, err
	}
	var paths []path
	// Each host starts with its neighbour, so that they do not all fall on the same one.
	for distance := 1; distance < g.Size(); distance++ {
		to := (g.Rank() + distance) % g.Size()
		for rail := range min(len(rs.all), len(handles[to])) {
			paths = append(paths, path{From: g.Rank(), To: to, Rail: rail})
		}
	}
	out.Progressf("trying %s", ui.Count(len(paths), "path"))
	inParallel(len(paths), func(i int) {
		p := &paths[i]
		if err := rs.all[p.Rail].try(ctx, handles[p.To][p.Rail]); err != nil {
			p.Error = err.Error()
		}
	})
	// On TCP the routing table picks the way out, so this would show nothing.
	if h.rdma() {
		rs.tryAcross(ctx, paths, handles)
	}
	all, err := job.Gather(ctx, g, paths)
	return hosts, slices.Concat(all...), err
}

// tryAcross looks for swapped cables behind the first failed path of each rail.
func (rs *rails) tryAcross(ctx context.Context, paths []path, handles [][]*ncclnet.Handle) {
	type attempt struct {
		*path
		other  int
		worked bool
	}
	var attempts []attempt
	for rail := range rs.all {
		if i := slices.IndexFunc(paths, func(p path) bool { return p.Rail == rail && p.Error != "" }); i >= 0 {
			for other := range handles[paths[i].To] {
				if other != rail {
					attempts = append(attempts, attempt{path: &paths[i], other: other})
				}
			}
		}
	}
	inParallel(len(attempts), func(i int) {
		a := &attempts[i]
		a.worked = rs.all[a.Rail].try(ctx, handles[a.To][a.other]) == nil
	})
	for _, a := range attempts {
		if a.worked {
			a.Reaches = append(a.Reaches, a.other)
		}
	}
}

func (h *host) String() string { return fmt.Sprintf("%s (rank %d)", h.Name, h.Rank) }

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
		fix := "Check the routes and firewalls between the two addresses: Keel listens on a TCP port that the kernel picks."
		if from.rdma() {
			fix = "Check that both ports are on one network or routed, that one MTU holds on every switch between them, and on RoCE that UDP port 4791 passes."
		}
		if len(first.Reaches) > 0 {
			fix = fmt.Sprintf("%s reaches %s instead: cable the hosts alike, and see that none has lost a port.", end(from, rail), end(to, first.Reaches[0]))
		}
		var suspect string
		for _, rank := range []int{first.From, first.To} {
			if len(failed) > 2 && !slices.ContainsFunc(failed, func(p path) bool { return p.From != rank && p.To != rank }) {
				suspect = ", all to or from " + r.Hosts[rank].String()
			}
		}
		r.Findings.addf(fault, "cluster", fix, "rail %d fails on %d of %d paths%s. From %s, %s, to %s, %s: %s", rail, len(failed), len(tried), suspect,
			end(from, rail), from.rails()[rail].Address, end(to, rail), to.rails()[rail].Address, first.Error)
	}
}
