package plugin

/*
#include <dlfcn.h>
#include "tables.h"

static inline bool keel_cuda_loaded(void) {
	void *driver = dlopen("libcuda.so.1", RTLD_LAZY | RTLD_NOLOAD);
	if (driver) dlclose(driver);
	return driver != NULL;
}
*/
import "C"

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"slices"
	"sync"
	"unsafe"

	"keel/gin"
	"keel/internal/cmem"
	"keel/internal/core"
	"keel/internal/errs"
	"keel/internal/fabric"
	"keel/internal/settings"
	"keel/ncclnet"
)

//export keelInitOneSided
func keelInitOneSided(ctx *C.keel_ref) C.int {
	declined := errs.None
	class := run(func() error {
		r, err := host.begin(&session{trafficClass: settings.Unset})
		if err != nil {
			return err
		}
		net, err := host.network()
		if err != nil {
			return errs.Join(err, host.end(r))
		}
		caller := callersRelease()
		if reason := cmp.Or(suitable(net), caller.keepsOwnGIN(net.Internals().Settings)); reason != nil {
			// NCCL asks for every communicator, and goes on without. A warning would
			// also replace the text of ncclGetLastError.
			log(false, "GIN and RMA are left to NCCL: "+reason.Error())
			declined = errs.ClassOf(reason)
			return host.end(r)
		}
		caller.noteLostHostRMA()
		*ctx = C.keel_ref(r)
		return nil
	})
	return max(class, C.int(declined))
}

// suitable says why no device can serve NCCL's one-sided users. One that can is enough:
// NCCL picks the NICs near its GPUs, and a front-end port that lacks something is never asked.
func suitable(net *ncclnet.Net) (first error) {
	cuda := bool(C.keel_cuda_loaded())
	for _, d := range net.Internals().Devices() {
		err := lacks(d, cuda)
		if err == nil {
			return nil
		}
		first = cmp.Or(first, err)
	}
	return first
}

// lacks says what a device is missing. With CUDA, NCCL's one-sided users register GPU
// memory whatever a table advertises, and then cannot turn to another backend.
func lacks(d *core.Device, cuda bool) error {
	switch {
	case cuda && len(d.NICs) == 0:
		return errors.New("a CUDA driver is loaded, and TCP cannot reach GPU memory")
	case cuda && !d.PeerMemory && !d.DMABuf:
		return fmt.Errorf("a CUDA driver is loaded, and %s cannot register GPU memory; load nvidia_peermem, or use a driver with dma-buf", d.Name)
	case slices.ContainsFunc(d.NICs, func(n *fabric.NIC) bool { return !n.Device.Atomics }):
		return fmt.Errorf("%s has no RDMA atomics, which signals need", d.Name)
	}
	return nil
}

var ginDisplaced sync.Once

// keelStartGIN runs when NCCL connects through a GIN table. Their init is too early for the
// warning: NCCL calls that for every communicator, and from 2.30.7 then passes them over.
//
//export keelStartGIN
func keelStartGIN() C.int {
	return run(func() error {
		net, err := host.network()
		if err != nil {
			return err
		}
		in := net.Internals()
		if core.GPUDrivenGIN(in.Settings, in.NICs()) {
			ginDisplaced.Do(func() { log(true, core.DisplacedGIN.String()) })
		}
		return nil
	})
}

// team is a collComm. Closing it closes its windows and contexts, whose handles then go too.
type team struct {
	*gin.Group
	members *session
}

func (t team) Close() error { return errs.Join(host.sweep(t.members), t.Group.Close()) }

//export keelJoin
func keelJoin(buffers *unsafe.Pointer, ranks, rank, indices C.int, listenComm C.keel_ref, collComm *C.keel_ref) C.int {
	return run(func() error {
		net, err := host.network()
		if err != nil {
			return err
		}
		l, owner, err := find[*listening](ref(listenComm), "a listener")
		if err != nil {
			return err
		}
		if buffers == nil {
			return errNoHandle
		}
		var handles []ncclnet.Handle
		for _, buffer := range unsafe.Slice(buffers, max(ranks, 0)) {
			if buffer == nil {
				return errNoHandle
			}
			handles = append(handles, (*handle)(buffer).Handle)
		}
		g, err := gin.Connect(context.Background(), net, l.Listener, handles, int(rank))
		if err != nil {
			return err
		}
		var at ref
		if indices > 0 {
			lanes, err := g.Internals().NewLanes(context.Background(), int(indices), 1, settings.Unset)
			if err != nil {
				return errs.Join(err, g.Close())
			}
			lanes.Data.Anchor().Delay.Store(newDelay(lanes.Instance))
			at = ref(lanes.Data.Addr())
		}
		*collComm = C.keel_ref(host.keep(at, team{g, new(session)}, owner))
		return nil
	})
}

//export keelCreateContext
func keelCreateContext(collComm C.keel_ref, indices, stride, trafficClass C.int, out *C.keel_ref) C.int {
	return run(func() error {
		t, _, err := find[team](ref(collComm), "a collComm")
		if err != nil {
			return err
		}
		// A stride that was left at zero means all ranks.
		if stride == 0 {
			stride = 1
		}
		lanes, err := t.Internals().NewLanes(context.Background(), int(indices), int(stride), int(trafficClass))
		if err == nil {
			lanes.Data.Anchor().Delay.Store(newDelay(lanes.Instance))
			*out = C.keel_ref(host.keep(ref(lanes.Data.Addr()), lanes, t.members))
		}
		return err
	})
}

//export keelRegisterWindow
func keelRegisterWindow(collComm C.keel_ref, m C.struct_keel_memory, mhandle *C.keel_ref) C.int {
	return run(func() error {
		t, _, err := find[team](ref(collComm), "a collComm")
		if err != nil {
			return err
		}
		memory, err := memoryOf(m)
		if err != nil && !m.dmabuf {
			// The other ranks are to get the error, and not wait for this one.
			_, err = t.Internals().Share(context.Background(), nil, err)
		}
		if err != nil {
			return err
		}
		w, err := t.Internals().Register(context.Background(), memory, m.flags&C.NCCL_NET_MR_FLAG_FORCE_SO != 0)
		if err == nil {
			*mhandle = C.keel_ref(host.keep(ref(cmem.AddrOf(w.Data())), w, t.members))
		}
		return err
	})
}
