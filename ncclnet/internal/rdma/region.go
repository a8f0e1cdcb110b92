package rdma

import (
	"errors"
	"fmt"
	"slices"

	"keel/internal/datapath"
	"keel/internal/fabric"
	"keel/internal/mem"
	"keel/verbs"
)

var errFar = errors.New("is not under the same PCI switch")

// Register implements [comm.Transport].
func (l *link) Register(handle *datapath.Region, r *mem.Region) error {
	m := r.Memory()
	// Every member that still exists gets its keys now, while a dma-buf can.
	for _, nic := range l.Device.NICs {
		_, err := r.Register(nic.PD)
		if err != nil && !nic.Dead() && !fabric.Unreachable(err) && (l.path.uses(nic.PD) || m.DMABuf != nil) {
			return err
		}
	}
	if m.GPU && l.flushes() {
		handle.RequireFlush()
	}
	err := l.equip(l.path, m.GPU)
	for _, p := range l.path {
		if err == nil {
			_, err = r.Register(p.nic.PD)
		}
	}
	switch {
	case err == nil:
		setKeys(l.path, handle, r)
	case l.Settings.RecoveryTimeout > 0 && (l.path.explains(err) || errors.Is(err, errFar)):
		// The next path brings the keys and flush queue pairs that this one lacks.
		l.Locked(func() { l.lost(err) })
	default:
		return err
	}
	return r.ReleaseDescriptor(l.Settings.RecoveryTimeout > 0 && len(l.spares(true)) > 0)
}

func (l *link) flushes() bool { return l.Kind == datapath.Receive && !l.Settings.IB.NoFlush }

// equip readies a path for GPU memory, if there is any. It needs Registering.
func (l *link) equip(ps path, gpu bool) error {
	for _, p := range ps {
		if gpu && !l.near(p.nic) {
			return fmt.Errorf("cannot use GPU memory: %s does not reach the peer, and %s, which does, %w; check the rails, and NCCL_CROSS_NIC=0", l.Device.Name, p.nic.Name, errFar)
		}
		if gpu && l.flushes() && !slices.ContainsFunc(ps, func(other *pair) bool { return other.nic == p.nic && other.flush != nil }) {
			qp, err := p.newFlushQP()
			if err != nil {
				return err
			}
			l.Locked(func() {
				p.flush = qp
				l.attachLoopbacks()
			})
		}
	}
	return nil
}

// setKeys needs a region that is registered on the path.
func setKeys(ps path, handle *datapath.Region, r *mem.Region) {
	for i, p := range ps {
		handle.SetKeys(i, r.Keys(p.nic.PD))
	}
}

// needs reports whether registrations in a domain are worth keeping.
func (l *link) needs(pd *verbs.PD) bool {
	return l.path.uses(pd) || slices.ContainsFunc(l.Device.NICs, func(nic *fabric.NIC) bool { return nic.PD == pd && !nic.Dead() })
}
