// Package rdma carries one-sided operations over reliable-connected queue pairs.
//
// Each lane is one queue pair, which serves both directions. A signal is a
// fetch-and-add behind its data, and so is never replayed: lanes ride out a flap
// on the NIC's retries, and fail when those run out.
package rdma

import (
	"keel/gin/internal/engine"
	"keel/internal/core"
	"keel/internal/datapath"
	"keel/internal/undo"
	"keel/verbs"
)

// Domain implements [engine.Domain].
type Domain struct {
	Instance *core.Instance
	Device   *core.Device
}

// Expose implements [engine.Domain]. It shares no registration with other users
// of the memory, since releasing one must make its key useless.
func (d Domain) Expose(m verbs.Memory, e engine.Exposure, w *datapath.Window, own *datapath.Remote) (_ func() error, err error) {
	access := d.Instance.Fabric.PayloadAccess(e == engine.Strict) | verbs.RemoteAtomic
	if e == engine.Private {
		access &= verbs.LocalWrite | verbs.RelaxedOrdering
	}
	release := new(undo.Stack)
	defer release.OnError(&err)
	for i, nic := range d.Device.NICs {
		mr, err := nic.PD.Register(m, access)
		if err != nil {
			return nil, err
		}
		release.Push(mr.Close)
		w.SetLocalKey(i, mr.LKey)
		own.RKeys[i] = mr.RKey
	}
	return release.Run, nil
}
