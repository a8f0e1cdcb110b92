package doctor

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"maps"
	"slices"
	"time"

	"keel/cmd/keel/internal/confer"
	"keel/cmd/keel/internal/ui"
	"keel/internal/meet"
	"keel/internal/task"
	"keel/ncclnet"
)

// Rank 0 leads the examination of a cluster, and alone holds the results:
//
//  1. It waits for the other hosts, and each describes itself.
//  2. Their ports are sorted into rails (align.go).
//  3. Each host sends checked data to the others on every rail.
//  4. Where a rail fails, a host looks for swapped cables.
//  5. Some of the paths that work are timed (rate.go).
//  6. Rank 0 prints the report, and tells the others the verdict.

// path is the way from one host to another on a rail. The hosts are named by rank.
type path struct {
	From int `json:"from"`
	To   int `json:"to"`
	Rail int `json:"rail"`
	outcome
	// Reaches lists the other rails of the peer that answered instead.
	Reaches []int `json:"reaches,omitempty"`

	// confirmed says that a low rate has been measured again.
	confirmed bool
}

// cluster is rank 0's knowledge.
type cluster struct {
	command *Command
	leader  *confer.Leader[request, reply]
	rails   *rails
	out     *ui.Output

	// hosts is those that have described themselves, in the order of their ranks.
	hosts    []*host
	byRank   map[int]*host
	handles  map[int][]*ncclnet.Handle // by rank and port
	paths    []*path
	findings findings
}

// lead examines the cluster, and prints the report.
func (c *Command) lead(ctx context.Context, leader *confer.Leader[request, reply], size int, rs *rails, h *host, out *ui.Output) error {
	cl := &cluster{command: c, leader: leader, rails: rs, out: out, byRank: map[int]*host{0: h}, handles: map[int][]*ncclnet.Handle{}}
	cl.awaitHosts(ctx, size)
	cl.describe(ctx)
	alignRails(cl.hosts)
	cl.tryPaths(ctx)
	// On TCP the routing table picks the way out, so this would show nothing.
	if h.rdma() {
		cl.tryAcross(ctx)
	}
	cl.measureRates(ctx)
	if err := ctx.Err(); err != nil {
		return err
	}
	// A launcher kills the job at the first failed rank, so none learns the verdict before all is printed.
	err := c.conclude(out, newReport(cl.hosts, cl.paths, cl.findings))
	telling, cancel := task.Timeout(ctx, margin, context.DeadlineExceeded)
	defer cancel()
	leader.Ask(telling, func(int) request { return request{OK: new(err == nil)} })
	return err
}

func (cl *cluster) awaitHosts(ctx context.Context, size int) {
	cl.out.Progressf("waiting for %s", ui.Count(size-1, "other host"))
	ctx, cancel := cl.command.waitContext(ctx, 0)
	defer cancel()
	if absent, ok := errors.AsType[*meet.AbsentError](cl.leader.Await(ctx)); ok {
		cl.findings.addf(fault, "cluster", cannotConfer, "%s of %d could not confer, and went unchecked: %v", ui.Count(len(absent.Ranks), "host"), size, absent)
	}
}

// ask has every host, this one too, carry out its request. work is the longest that a host's part can take.
func (cl *cluster) ask(ctx context.Context, work time.Duration, of func(rank int) request) map[int]reply {
	own := make(chan reply, 1)
	go func() { own <- cl.rails.carryOut(ctx, cl.byRank[0], of(0)) }()
	asking, cancel := cl.command.waitContext(ctx, work)
	defer cancel()
	replies, lost := cl.leader.Ask(asking, func(rank int) request {
		r := of(rank)
		r.Limit = cl.command.wait() + work
		return r
	})
	replies[0] = <-own
	for _, rank := range slices.Sorted(maps.Keys(lost)) {
		name := fmt.Sprint("rank ", rank)
		if h := cl.byRank[rank]; h != nil {
			name = h.String()
		}
		cl.findings.addf(fault, "cluster", "See its output, and whether it was paused or killed.", "%s dropped out, so its paths may be untried: %v", name, lost[rank])
	}
	return replies
}

func (cl *cluster) describe(ctx context.Context) {
	replies := cl.ask(ctx, 0, func(int) request { return request{Describe: true} })
	for _, rank := range slices.Sorted(maps.Keys(replies)) {
		h, handles := replies[rank].Host, replies[rank].Handles
		if h == nil || slices.Contains(h.Ports, nil) || slices.Contains(h.Interfaces, nil) || len(handles) != len(h.rails()) {
			cl.findings.addf(fault, "cluster", "Install the same release on every host.", "rank %d describes itself in a way that rank 0 cannot read", rank)
			continue
		}
		h.Rank = rank
		cl.hosts = append(cl.hosts, h)
		cl.byRank[rank] = h
		cl.handles[rank] = handles
	}
}

// attempt is a probe along a path, to some rail of its far host.
type attempt struct {
	*path
	farRail int
}

// run carries out attempts, all hosts at once, and calls done for each that a host has replied to.
// With measure, it times them.
func (cl *cluster) run(ctx context.Context, attempts []attempt, measure time.Duration, done func(attempt, outcome)) {
	if len(attempts) == 0 {
		return
	}
	byRank := map[int][]attempt{}
	var most int
	for _, a := range attempts {
		byRank[a.From] = append(byRank[a.From], a)
		most = max(most, len(byRank[a.From]))
	}
	turns := most/mostProbes + 1
	if measure > 0 {
		turns = most * 2 // of a measurement's transfers, only the last two can take long
	}
	replies := cl.ask(ctx, time.Duration(turns)*cl.command.Timeout, func(rank int) request {
		r := request{Measure: measure}
		for _, a := range byRank[rank] {
			r.Probes = append(r.Probes, probe{cl.byRank[rank].onRail[a.Rail], cl.handles[a.To][cl.byRank[a.To].onRail[a.farRail]]})
		}
		return r
	})
	for rank, r := range replies {
		for i, o := range r.Outcomes[:min(len(r.Outcomes), len(byRank[rank]))] {
			done(byRank[rank][i], o)
		}
	}
}

// spread returns up to most of the numbers from 1 to n: the first, the last, and others evenly between them.
func spread(n, most int) (numbers []int) {
	count := min(n, most)
	for i := range count {
		numbers = append(numbers, 1+i*(n-1)/max(count-1, 1))
	}
	return numbers
}

// tryPaths probes every rail from each host to the others, or in a large cluster to some of them.
func (cl *cluster) tryPaths(ctx context.Context) {
	var attempts []attempt
	// Each host starts with its neighbour, so that they do not all fall on the same one.
	for _, distance := range spread(len(cl.hosts)-1, cl.command.Peers) {
		for i, from := range cl.hosts {
			to := cl.hosts[(i+distance)%len(cl.hosts)]
			for rail := range from.onRail {
				if to.port(rail) != nil {
					attempts = append(attempts, attempt{&path{From: from.Rank, To: to.Rank, Rail: rail}, rail})
				}
			}
		}
	}
	cl.out.Progressf("trying %s", ui.Count(len(attempts), "path"))
	cl.run(ctx, attempts, 0, func(a attempt, o outcome) {
		a.outcome = o
		cl.paths = append(cl.paths, a.path)
	})
	slices.SortFunc(cl.paths, func(a, b *path) int {
		return cmp.Or(cmp.Compare(a.From, b.From), cmp.Compare(a.To, b.To), cmp.Compare(a.Rail, b.Rail))
	})
}

// tryAcross looks for swapped cables behind the first failed path of each port.
func (cl *cluster) tryAcross(ctx context.Context) {
	var attempts []attempt
	seen := map[[2]int]bool{}
	for _, p := range cl.paths {
		start := [2]int{p.From, p.Rail}
		if p.Error == "" || seen[start] {
			continue
		}
		seen[start] = true
		for _, other := range slices.Sorted(maps.Keys(cl.byRank[p.To].onRail)) {
			if other != p.Rail {
				attempts = append(attempts, attempt{p, other})
			}
		}
	}
	cl.run(ctx, attempts, 0, func(a attempt, o outcome) {
		if o.Error == "" {
			a.Reaches = append(a.Reaches, a.farRail)
		}
	})
}
