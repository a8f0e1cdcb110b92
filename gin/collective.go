package gin

import (
	"context"
	"slices"
)

// Barrier returns once every rank has called it. It does not wait for operations;
// [Context.Fence] does.
func (g *Group) Barrier(ctx context.Context) error {
	c, err := g.begin(ctx, callBarrier)
	if err != nil {
		goto out
	}
	for round := range g.links {
		if _, err = c.swap(round, nil); err != nil {
			goto out
		}
	}
out:
	return c.finish(err)
}

// Allgather returns what every rank passed, by rank. The sizes may differ. It is
// meant for set-up: it copies, and moves at most 1 GiB in a round.
func (g *Group) Allgather(ctx context.Context, mine []byte) ([][]byte, error) {
	return g.allgather(ctx, callAllgather, slices.Clone(mine))
}

// allgather doubles what it holds in each round, starting from its own rank.
func (g *Group) allgather(ctx context.Context, kind callKind, mine []byte) (all [][]byte, err error) {
	held := [][]byte{mine}
	c, err := g.begin(ctx, kind)
	if err != nil {
		goto out
	}
	for round := range g.links {
		var more [][]byte
		if more, err = c.swap(round, held[:min(len(held), g.size-len(held))]); err != nil {
			goto out
		}
		held = append(held, more...)
	}
	all = g.byRank(held)
out:
	return all, c.finish(err)
}

// scatter gives each rank its own block and returns theirs, both by rank. A block
// travels down by one bit of its distance in each round.
func (g *Group) scatter(ctx context.Context, kind callKind, blocks [][]byte) (all [][]byte, err error) {
	held := make([][]byte, g.size)
	for distance := range held {
		held[distance] = blocks[(g.rank-distance+g.size)%g.size]
	}
	c, err := g.begin(ctx, kind)
	if err != nil {
		goto out
	}
	for round := range g.links {
		var moving [][]byte
		for distance, block := range held {
			if distance>>round&1 == 1 {
				moving = append(moving, block)
			}
		}
		if moving, err = c.swap(round, moving); err != nil {
			goto out
		}
		for distance := range held {
			if distance>>round&1 == 1 {
				held[distance], moving = moving[0], moving[1:]
			}
		}
	}
	all = g.byRank(held)
out:
	return all, c.finish(err)
}

// byRank reorders blocks that start with this rank's.
func (g *Group) byRank(held [][]byte) [][]byte {
	return slices.Concat(held[g.size-g.rank:], held[:g.size-g.rank])
}
