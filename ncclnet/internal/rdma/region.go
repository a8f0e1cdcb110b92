package rdma

// A region is always registered on the device's own NICs, so that the way home needs no locked
// memory. It is registered on a spare only while the connection runs there, or is about to.

import (
	"context"
	"errors"
	"fmt"
	"slices"

	"golang.org/x/sys/unix"

	"keel/internal/datapath"
	"keel/internal/errs"
	"keel/internal/fabric"
	"keel/internal/mem"
	"keel/internal/path"
	"keel/verbs"
)

// Register implements [comm.Transport].
func (l *verbsLink) Register(handle *datapath.Region, r *mem.Region) error {
	c, m := l.comm, r.Memory()
	if m.GPU {
		r.KeepOrderIn(l.isDistant)
	}
	atHome := true
	for _, nic := range c.Device.NICs {
		err := c.Instance.Fabric.WithRecall(func() error {
			_, err := r.Register(nic.PD)
			return err
		})
		// A dma-buf gets no second chance, since its descriptor will be closed.
		if err != nil && !nic.Dead() && !fabric.Unreachable(err) && (l.path.Uses(nic.PD) || m.DMABuf != nil) {
			return err
		}
		atHome = atHome && err == nil
	}
	if m.GPU && l.flushes() {
		handle.RequireFlush()
	}
	recovers := c.Instance.Settings.RecoveryTimeout > 0
	switch err := l.registerOnPath(r); {
	case err == nil:
		setKeys(l.path, handle, r)
	case recovers && (l.path.Explains(err) || errors.Is(err, path.ErrNoGPU) || atHome && l.path.HasSpare(c.Device)):
		// The next path brings the keys and flush queue pairs that this one lacks.
		l.Break(path.Fault{Err: err, Local: true})
	default:
		return err
	}
	if err := r.ReleaseDescriptor(recovers && m.DMABuf != nil && len(path.Spares(c.Instance.Settings, c.Instance.Fabric, c.Device, true)) > 0); err != nil {
		c.Instance.Log.Infof("%s: %v; while that memory is registered, the connection has no spare", l, err)
	}
	return nil
}

// registerOnPath readies the present path for one more region. It needs Registering.
func (l *verbsLink) registerOnPath(r *mem.Region) error {
	if r.Memory().GPU {
		err := l.equipForGPU(context.Background(), l.path)
		if errors.Is(err, unix.ENOMEM) && !l.path.HasSpare(l.comm.Device) {
			err = l.comm.Instance.Fabric.WithRecall(func() error { return l.equipForGPU(context.Background(), l.path) })
		}
		if err != nil {
			return err
		}
		l.comm.Locked(l.attachLoopbacks)
	}
	for _, p := range l.path {
		if _, err := r.Register(p.NIC.PD); err != nil {
			return err
		}
	}
	return l.readDistantly(context.Background(), l.path, r)
}

func (l *verbsLink) flushes() bool { return l.receives() && !l.comm.Instance.Settings.IB.NoFlush }

// equipForGPU checks that a path may carry GPU memory, and gives each of its NICs a queue pair for flushes.
func (l *verbsLink) equipForGPU(ctx context.Context, pairs path.Path) error {
	c := l.comm
	for _, p := range pairs {
		if err := path.CheckGPU(c.Device, p.NIC, c.Instance.Settings.SpareLevel); err != nil {
			return err
		}
		equipped := slices.ContainsFunc(pairs, func(other *path.Pair) bool { return other.NIC == p.NIC && other.Loopback() != nil })
		if !l.flushes() || equipped {
			continue
		}
		if err := p.AddLoopback(ctx); err != nil {
			return err
		}
	}
	return nil
}

// setKeys needs a region that is registered on the path.
func setKeys(pairs path.Path, handle *datapath.Region, r *mem.Region) {
	for position, p := range pairs {
		// Only a path that has been vacated lacks them, and that carries nothing.
		if mr := r.Keys(p.NIC.PD); mr != nil {
			handle.SetKeys(position, mr)
		}
	}
}

// OnGPU implements [path.Traffic].
func (l *verbsLink) OnGPU() bool { return l.comm.Regions.HasGPUMemory() }

// Prepare implements [path.Traffic].
func (l *verbsLink) Prepare(ctx context.Context, next path.Path) error {
	c := l.comm
	if next.HasSpare(c.Device) && c.Instance.Fabric.RecallsLoans() {
		return path.ErrRecalled
	}
	if l.OnGPU() {
		if err := l.equipForGPU(ctx, next); err != nil {
			return err
		}
	}
	var domains []*verbs.PD
	for _, p := range next {
		domains = append(domains, p.NIC.PD)
	}
	if err := c.Regions.Register(ctx, domains...); err != nil {
		return fmt.Errorf("moving to another NIC: %w", err)
	}
	return l.readNewRegions(ctx, next)
}

// Trim implements [path.Traffic].
func (l *verbsLink) Trim() error {
	l.read = nil
	return l.comm.Regions.Trim(func(pd *verbs.PD) bool { return l.path.Uses(pd) || l.isHome(pd) })
}

// Vacate implements [path.Traffic]. The next path takes the flushes.
func (l *verbsLink) Vacate() error {
	l.Break(path.Fault{Local: true})
	return errs.Join(l.stop(), l.comm.Regions.Trim(l.isHome))
}

func (l *verbsLink) isHome(pd *verbs.PD) bool {
	return slices.ContainsFunc(l.comm.Device.NICs, func(nic *fabric.NIC) bool { return nic.PD == pd && !nic.Dead() })
}
