package doctor

import (
	"context"
	"errors"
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
	// Connected says that the two ends had met, and the data was what failed.
	Connected bool `json:"connected,omitempty"`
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
			p.Error, p.Connected = err.Error(), errors.Is(err, errConnected)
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
