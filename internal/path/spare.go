package path

// This file is which NICs may stand in for a device's own. Host memory may take any. GPU memory
// may go as far as NCCL_KEEL_SPARE_LEVEL says, but through a CPU only on a NIC that has read it.

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"slices"

	"keel/internal/core"
	"keel/internal/errs"
	"keel/internal/fabric"
	"keel/internal/settings"
	"keel/internal/task"
	"keel/internal/undo"
	"keel/verbs"
)

// Spares returns the NICs that could take over from a device, the nearest first.
func Spares(s *settings.Settings, f *fabric.Fabric, d *core.Device, gpu bool) (spares []*fabric.NIC) {
	for _, nic := range f.Ports {
		if !slices.Contains(d.NICs, nic) && (!gpu || CheckGPU(d, nic, s.SpareLevel) == nil) {
			spares = append(spares, nic)
		}
	}
	home := d.NICs[0]
	slices.SortStableFunc(spares, func(a, b *fabric.NIC) int {
		return cmp.Or(cmp.Compare(home.Level(a), home.Level(b)), cmp.Compare(home.Distance(a), home.Distance(b)))
	})
	return spares
}

// levelOf returns how far a NIC is from the nearest of a device's own.
func levelOf(d *core.Device, nic *fabric.NIC) settings.Level {
	level := settings.SYS
	for _, own := range d.NICs {
		level = min(level, own.Level(nic))
	}
	return level
}

// IsDistant reports whether a NIC must go through a CPU to reach a GPU that is beside a device.
func IsDistant(d *core.Device, nic *fabric.NIC) bool {
	return levelOf(d, nic) > settings.PXB
}

// ErrNoGPU marks the errors of a spare that cannot serve GPU memory.
var ErrNoGPU = errors.New("cannot use GPU memory")

// CheckGPU returns why GPU memory that is meant for a device may not go through a NIC, or nil.
func CheckGPU(d *core.Device, nic *fabric.NIC, farthest settings.Level) error {
	var why string
	switch {
	case d.PeerMemory && !nic.PeerMemory, d.DMABuf && !nic.DMABuf:
		why = "cannot register it in the same way"
	case levelOf(d, nic) <= farthest:
		return nil
	case farthest == settings.PXB:
		why = "is not under the same PCI switch"
	default:
		why = "is on another CPU"
	}
	return fmt.Errorf("%w: %s does not reach the peer, and %s, which does, %s; check the rails, and NCCL_CROSS_NIC=0", ErrNoGPU, d.Name, nic.Name, why)
}

// Reader tries whether a pair's NIC reaches some memory. ACS, an IOMMU or the CPU itself can keep a NIC from a
// GPU although registering succeeds. The first transfer would then end the connection with a protection error.
type Reader struct {
	pair *Pair
	cq   *fabric.CQ
	qp   *fabric.QP
	undo undo.Stack
}

// NewReader returns a reader with queues of its own, so that a read which fails harms nothing. Its creator closes it.
func (p *Pair) NewReader(ctx context.Context) (_ *Reader, err error) {
	const depth = 2
	r := &Reader{pair: p}
	defer r.undo.OnError(&err)
	r.cq, err = p.NIC.NewCQ(ctx, p.agent, depth)
	if err != nil {
		return nil, err
	}
	r.undo.Push(r.cq.Close)
	r.qp, err = r.cq.NewQP(ctx, verbs.QPConfig{Sends: depth, Receives: 1, Access: verbs.RemoteRead})
	if err != nil {
		return nil, err
	}
	r.undo.Push(r.qp.Close)
	if err := r.qp.Loop(ctx, p.Address); err != nil {
		return nil, err
	}
	return r, nil
}

// Post begins to read the first and the last byte of some memory, which has a remote key. It does not wait.
func (r *Reader) Post(m verbs.Memory, key uint32) error {
	lane := Lane{QP: r.qp, Scratch: r.pair.Lanes[0].Scratch, PeerScratch: Target{m.Addr, key}}
	if err := lane.post(verbs.Read, 0, 1, 0); err != nil {
		return err
	}
	lane.PeerScratch.Addr += verbs.Addr(m.Size - 1)
	return lane.post(verbs.Read, 0, 1, verbs.Signaled)
}

// Await returns the outcome of the last Post, which was for m. After an error the reader can only be closed.
func (r *Reader) Await(ctx context.Context, m verbs.Memory) error {
	ctx, cancel := task.Timeout(ctx, connectProof, errors.New("it got no answer"))
	defer cancel()
	err := task.Poll(ctx, func() (bool, error) {
		wc, found, err := r.cq.Poll()
		if found && wc.Status != verbs.Success {
			err = fmt.Errorf("it failed with %s", wc.Status)
		}
		return found, err
	})
	if err == nil {
		return nil
	}
	return errs.System.Errorf("%w: the spare %s was to read %s, and %w; check PCI ACS and the IOMMU, or lower NCCL_KEEL_SPARE_LEVEL", ErrNoGPU, r.pair.NIC.Name, m, err)
}

// Close releases the reader's queues.
func (r *Reader) Close() error { return r.undo.Run() }
