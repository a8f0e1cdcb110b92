package rdma

import (
	"errors"
	"fmt"
	"slices"

	"keel/internal/datapath"
	"keel/internal/fabric"
	"keel/ncclnet/internal/comm"
	"keel/verbs"
)

var errFar = errors.New("is not under the same PCI switch")

// Register implements [comm.Transport].
func (l *link) Register(r *comm.Region) error {
	r.Lease = l.Fabric.Cache.Lease(r.Memory, l.Fabric.PayloadAccess(false))
	// Every member that still exists gets its keys now, while a dma-buf can.
	for _, nic := range l.Device.NICs {
		_, err := r.Lease.On(nic.PD)
		if err != nil && !nic.Dead() && !fabric.Unreachable(err) && (l.path.uses(nic.PD) || r.Memory.DMABuf != nil) {
			return err
		}
	}
	if r.Memory.GPU && l.Kind == datapath.Receive && !l.Settings.IB.NoFlush {
		r.RequireFlush()
	}
	switch err := l.equip(l.path, r); {
	case err == nil:
		setKeys(l.path, r)
	case l.Settings.RecoveryTimeout > 0 && (l.path.explains(err) || errors.Is(err, errFar)):
		// The next path brings the keys and flush queue pairs that this one lacks.
		l.Locked(func() { l.lost(err) })
	default:
		return err
	}
	return r.Lease.ReleaseDescriptor(l.Settings.RecoveryTimeout > 0 && len(l.spares(true)) > 0)
}

// equip readies a path for a region. It needs Registering.
func (l *link) equip(ps path, r *comm.Region) error {
	for _, p := range ps {
		if r.Memory.GPU && !l.near(p.nic) {
			return fmt.Errorf("cannot use %s: %s does not reach the peer, and %s, which does, %w; check the rails, and NCCL_CROSS_NIC=0", r.Memory, l.Device.Name, p.nic.Name, errFar)
		}
		if _, err := r.Lease.On(p.nic.PD); err != nil {
			return err
		}
		if r.NeedsFlush() && !slices.ContainsFunc(ps, func(other *pair) bool { return other.nic == p.nic && other.flush != nil }) {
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

// setKeys needs a path that is equipped for the region.
func setKeys(ps path, r *comm.Region) {
	for i, p := range ps {
		mr, _ := r.Lease.On(p.nic.PD) // held since equip
		r.SetKeys(i, mr)
	}
}

// needs reports whether registrations in a domain are worth keeping.
func (l *link) needs(pd *verbs.PD) bool {
	return l.path.uses(pd) || slices.ContainsFunc(l.Device.NICs, func(nic *fabric.NIC) bool { return nic.PD == pd && !nic.Dead() })
}
