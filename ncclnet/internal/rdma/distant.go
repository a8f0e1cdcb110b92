package rdma

// A distant spare reaches the GPU through a CPU. That may not work at all, so the spare first reads each buffer.
//
// NCCL flushes there as it does nearby, and a flush already takes the NICs of the present path. But NCCL
// would not choose LL128 there, which trusts a line of 128 bytes once its last word has changed. A
// plugin cannot revoke that choice. It can keep the writes in order, by doing without relaxed ordering.

import (
	"context"
	"slices"

	"keel/internal/errs"
	"keel/internal/fabric"
	"keel/internal/mem"
	"keel/internal/path"
	"keel/verbs"
)

// isDistant reports whether a domain is that of a distant spare.
func (l *verbsLink) isDistant(pd *verbs.PD) bool {
	c := l.comm
	i := slices.IndexFunc(c.Instance.Fabric.Ports, func(nic *fabric.NIC) bool { return nic.PD == pd })
	return path.IsDistant(c.Device, c.Instance.Fabric.Ports[i])
}

// readNewRegions has the path in preparation read those that it has not read yet.
func (l *verbsLink) readNewRegions(ctx context.Context, next path.Path) error {
	if !l.OnGPU() || !slices.ContainsFunc(next, func(p *path.Pair) bool { return l.isDistant(p.NIC.PD) }) {
		return nil
	}
	var fresh []*mem.Region
	for _, r := range l.comm.Regions.All {
		// One that has been added just now has no keys yet, and waits for the next call.
		if !l.read[r] && r.Keys(next[0].NIC.PD) != nil {
			fresh = append(fresh, r)
		}
	}
	if err := l.readDistantly(ctx, next, fresh...); err != nil {
		return err
	}
	if l.read == nil {
		l.read = map[*mem.Region]bool{}
	}
	for _, r := range fresh {
		l.read[r] = true
	}
	return nil
}

// readDistantly has each distant NIC of a path read those of some regions that lie on a GPU.
func (l *verbsLink) readDistantly(ctx context.Context, pairs path.Path, regions ...*mem.Region) error {
	regions = slices.DeleteFunc(slices.Clone(regions), func(r *mem.Region) bool { return !r.Memory().GPU || r.Memory().Size == 0 })
	for _, p := range pairs {
		if len(regions) == 0 || !l.isDistant(p.NIC.PD) {
			continue
		}
		if err := read(ctx, p, regions); err != nil {
			return err
		}
	}
	return nil
}

func read(ctx context.Context, p *path.Pair, regions []*mem.Region) (err error) {
	reader, err := p.NewReader(ctx)
	if err != nil {
		return err
	}
	defer func() { err = errs.Join(err, reader.Close()) }()
	for _, r := range regions {
		// The user may deregister at any moment. If that fails a read, the next round tries again.
		posted, err := r.WithKeys(p.NIC.PD, func(mr *verbs.MR) error { return reader.Post(r.Memory(), mr.RKey) })
		if posted && err == nil {
			err = reader.Await(ctx, r.Memory())
		}
		if err != nil {
			return err
		}
	}
	return nil
}
