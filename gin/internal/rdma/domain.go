// Package rdma carries one-sided operations over reliable-connected queue pairs.
//
// Each lane is one queue pair, which serves both directions. A signal is a
// fetch-and-add behind its data, and so is never replayed: lanes ride out a flap
// on the NIC's retries, and fail when those run out. Only set-up can choose another NIC for a lane.
package rdma

import (
	"errors"
	"maps"
	"slices"
	"sync"

	"golang.org/x/sys/unix"

	"keel/internal/core"
	"keel/internal/datapath"
	"keel/internal/errs"
	"keel/internal/fabric"
	"keel/internal/mem"
	"keel/internal/path"
	"keel/internal/settings"
	"keel/verbs"
)

// Domain implements [engine.Domain]. It has the members: the NICs on which a group's windows have keys.
//
// Those are the device's own, and the spares that lanes need. Ranks exchange a window's keys only
// once, so a spare can join only while there is no window. In case the windows come before the
// lanes, the first one brings in the spares that the device's connections have had to take.
type Domain struct {
	in     *core.Instance
	device *core.Device

	// mu is never held across a verbs call.
	mu      sync.Mutex
	members [datapath.MaxNICs]*fabric.NIC // nil where there is none
	users   [datapath.MaxNICs]int         // how many contexts use each
	regions map[*mem.Region]struct{}
}

// NewDomain returns the domain of a group on a device.
func NewDomain(in *core.Instance, device *core.Device) *Domain {
	d := &Domain{in: in, device: device, regions: map[*mem.Region]struct{}{}}
	copy(d.members[:], device.NICs)
	return d
}

func (d *Domain) isSpare(member int) bool { return member >= len(d.device.NICs) }

// spares returns the NICs that a lane could take, the nearest first.
func (d *Domain) spares() []*fabric.NIC {
	d.mu.Lock()
	defer d.mu.Unlock()
	return slices.DeleteFunc(path.Spares(d.in.Settings, d.in.Fabric, d.device, false), func(nic *fabric.NIC) bool {
		return !nic.Device.Atomics || len(d.regions) > 0 && !slices.Contains(d.members[:], nic)
	})
}

// checkGPU returns why a spare may not carry GPU memory, or nil. A lane keeps its NIC for good, so that must be
// as near to the GPU as the one that NCCL chose, unless NCCL itself would have taken any.
func (d *Domain) checkGPU(nic *fabric.NIC) error {
	farthest := settings.PXB
	if d.in.Settings.IB.SubnetAware {
		farthest = settings.SYS
	}
	return path.CheckGPU(d.device, nic, farthest)
}

var errNoKeys = path.Failure{Kind: path.Conclusive, Text: "the group's windows have no keys for a further NIC"}

// use returns the member that a NIC is or becomes. It stays one until [Domain.leave].
func (d *Domain) use(nic *fabric.NIC) (member int, err error) {
	d.mu.Lock()
	defer d.mu.Unlock()
	member = d.join(nic)
	if member < 0 {
		return 0, errNoKeys
	}
	d.users[member]++
	return member, nil
}

// join returns -1 if the NIC cannot be a member. It needs d.mu.
func (d *Domain) join(nic *fabric.NIC) (member int) {
	member = slices.Index(d.members[:], nic)
	if member >= 0 || len(d.regions) > 0 {
		return member
	}
	member = slices.Index(d.members[:], nil)
	if member >= 0 {
		d.members[member] = nic
	}
	return member
}

func (d *Domain) leave(member int) {
	d.mu.Lock()
	defer d.mu.Unlock()
	d.users[member]--
	if len(d.regions) == 0 {
		d.forgetUnused()
	}
}

// forgetUnused takes out the spares that no context uses, and returns them. It needs d.mu.
func (d *Domain) forgetUnused() (unused []*fabric.NIC) {
	for member, nic := range d.members {
		if nic != nil && d.isSpare(member) && d.users[member] == 0 {
			unused = append(unused, nic)
			d.members[member] = nil
		}
	}
	return unused
}

// dropUnused gives up the spares that no context uses, with their registrations. It reports whether there were any.
func (d *Domain) dropUnused() bool {
	d.mu.Lock()
	unused := d.forgetUnused()
	members := d.members
	var regions []*mem.Region
	if len(unused) > 0 {
		regions = slices.Collect(maps.Keys(d.regions))
	}
	d.mu.Unlock()
	needed := func(pd *verbs.PD) bool {
		return slices.ContainsFunc(members[:], func(nic *fabric.NIC) bool { return nic != nil && nic.PD == pd })
	}
	for _, r := range regions {
		if err := r.Trim(needed); err != nil {
			d.in.Log.Warnf("giving up a spare NIC for one-sided traffic: %v", err)
		}
	}
	return len(unused) > 0
}

// Expose implements [engine.Domain]. Closing the region is what makes its keys useless.
func (d *Domain) Expose(r *mem.Region, w *datapath.Window, own *datapath.Remote) (withdraw func(), err error) {
	d.add(r)
	withdraw = func() { d.remove(r) }
	spare, err := d.register(r, w, own)
	// A spare that no lane has needed yet is no reason to refuse a window.
	if (spare || errors.Is(err, unix.ENOMEM)) && d.dropUnused() {
		_, err = d.register(r, w, own)
	}
	if err != nil {
		withdraw()
		return nil, err
	}
	return withdraw, nil
}

func (d *Domain) add(r *mem.Region) {
	d.mu.Lock()
	defer d.mu.Unlock()
	if len(d.regions) == 0 {
		for _, nic := range d.device.NICs[0].Detours() {
			d.join(nic)
		}
	}
	d.regions[r] = struct{}{}
}

func (d *Domain) remove(r *mem.Region) {
	d.mu.Lock()
	defer d.mu.Unlock()
	delete(d.regions, r)
	if len(d.regions) == 0 {
		d.forgetUnused()
	}
}

// register gives a region its keys on each member. If that fails, it says whether it did so on a spare.
func (d *Domain) register(r *mem.Region, w *datapath.Window, own *datapath.Remote) (onSpare bool, err error) {
	d.mu.Lock()
	members := d.members
	d.mu.Unlock()
	for member, nic := range members {
		if nic == nil || nic.Dead() {
			continue
		}
		if d.isSpare(member) && r.Memory().GPU {
			if err := d.checkGPU(nic); err != nil {
				return true, errs.Remote.Errorf("%w", err)
			}
		}
		var mr *verbs.MR
		err := d.in.Fabric.WithRecall(func() (err error) {
			mr, err = r.Register(nic.PD)
			return err
		})
		if err != nil {
			return d.isSpare(member), err
		}
		w.SetLocalKey(member, mr.LKey)
		own.RKeys[member] = mr.RKey
	}
	return false, nil
}
