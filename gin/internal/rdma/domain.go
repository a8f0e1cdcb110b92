// Package rdma carries one-sided operations over reliable-connected queue pairs.
//
// Each lane is one queue pair, which serves both directions. A signal is a
// fetch-and-add behind its data, and so is never replayed: lanes ride out a flap
// on the NIC's retries, and fail when those run out.
package rdma

import (
	"keel/internal/core"
	"keel/internal/datapath"
	"keel/internal/mem"
)

// Domain implements [engine.Domain].
type Domain struct {
	Instance *core.Instance
	Device   *core.Device
}

// Expose implements [engine.Domain]. Closing the region is what makes its keys useless.
func (d Domain) Expose(r *mem.Region, w *datapath.Window, own *datapath.Remote) (withdraw func(), err error) {
	for member, nic := range d.Device.NICs {
		mr, err := r.Register(nic.PD)
		if err != nil {
			return nil, err
		}
		w.SetLocalKey(member, mr.LKey)
		own.RKeys[member] = mr.RKey
	}
	return func() {}, nil
}
