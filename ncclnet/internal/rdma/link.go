// Package rdma carries a connection over reliable-connected queue pairs.
//
// The receiver writes a credit for each buffer into the sender's ring. The sender
// writes the data there, ending with an immediate that completes the receive.
// When a path fails, both ends fence it and go on from the first group that the
// receiver has not completed, on whatever pair of NICs still works.
package rdma

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"slices"
	"sync/atomic"
	"time"
	"unsafe"

	"keel/internal/clock"
	"keel/internal/cmem"
	"keel/internal/errs"
	"keel/internal/fabric"
	"keel/internal/gate"
	"keel/internal/undo"
	"keel/ncclnet/internal/comm"
	"keel/verbs"
)

// counters count outstanding work requests, where the gate can lower them.
type counters struct{ credits, probes, markers atomic.Uint32 }

// link is what the two ends have in common.
type link struct {
	*comm.Comm
	block    *block
	lease    *verbs.Lease // on block
	counters *counters
	watch    *fabric.Watch
	undo     undo.Stack

	// These belong to the goroutine in Run.
	epoch       uint32 // of the path
	trial       path   // offered, and not yet committed
	away        bool
	announced   []*fabric.NIC // those of the path that was last published
	portChanged bool          // a NIC of the path has gone down or changed its address since this was last looked at

	// To change path takes both Registering and the gate's lock; to read it, either.
	path path

	// The gate's lock guards these.
	lanes  []lane
	wrs    []verbs.WR
	fenced bool
	halted bool // for good
	// flushless says that this path takes no more flushes.
	flushless bool
	trouble   error // the first fault of this path
	blamed    uint8 // a bit for each pair on which a transfer failed
	// These are as the last probe left them.
	probesThen, doneThen uint32
}

// prepare acquires what outlives any path.
func (l *link) prepare() (err error) {
	pages, err := cmem.Map(l.Ledger, int(unsafe.Sizeof(block{})))
	if err != nil {
		return err
	}
	l.undo.Push(func() error { return cmem.Unmap(l.Ledger, pages) })
	l.block = cmem.At[block](cmem.AddrOfBytes(pages))
	l.lease = l.Fabric.Cache.Lease(verbs.Memory{Addr: cmem.AddrOfBytes(pages), Size: uint64(len(pages))}, l.Fabric.PayloadAccess(true))
	l.undo.Push(l.lease.Close)
	if l.counters, err = cmem.New[counters](l.Ledger); err != nil {
		return err
	}
	l.undo.Do(func() { cmem.Free(l.Ledger, l.counters) })
	l.watch = l.Fabric.Watch(l.Channel.Wake)
	l.undo.Do(l.watch.Close)
	return nil
}

// Close implements [comm.Transport].
func (l *link) Close() error {
	err := errs.Join(l.trial.close(), l.path.close())
	if l.wrs != nil {
		cmem.Free(l.Ledger, &l.wrs[0])
	}
	return errs.Join(err, l.undo.Run())
}

// near reports whether GPU buffers of this connection may go through a NIC.
func (l *link) near(nic *fabric.NIC) bool {
	return slices.ContainsFunc(l.Device.NICs, nic.Near) && (nic.PeerMemory || !l.Device.PeerMemory) && (nic.DMABuf || !l.Device.DMABuf)
}

func (l *link) hasGPUMemory() bool {
	for _, r := range l.Regions {
		if r.Memory.GPU {
			return true
		}
	}
	return false
}

// spares returns the other NICs that could take over, the nearest first.
func (l *link) spares(gpu bool) []*fabric.NIC {
	spares := slices.DeleteFunc(slices.Clone(l.Fabric.NICs), func(nic *fabric.NIC) bool {
		return slices.Contains(l.Device.NICs, nic) || int(nic.Port.MaxMessage) < l.Device.MaxMessage || gpu && !l.near(nic)
	})
	home := l.Device.NICs[0]
	slices.SortStableFunc(spares, func(a, b *fabric.NIC) int { return cmp.Compare(home.Distance(a), home.Distance(b)) })
	return spares
}

// survey returns the state of every NIC that may carry the connection.
func (l *link) survey() []port {
	l.Registering.Lock()
	gpu := l.hasGPUMemory()
	l.Registering.Unlock()
	ports := describePorts(l.Device.NICs, true)
	return append(ports, describePorts(l.spares(gpu), false)...)
}

func describePorts(nics []*fabric.NIC, members bool) (ports []port) {
	for _, nic := range nics {
		address, err := nic.Address()
		p := port{NIC: uint8(nic.Index), Member: members, Up: err == nil, Settled: nic.Settled(), Address: address}
		if err != nil {
			p.Address.Name, p.Why = nic.Name, err.Error()
		}
		ports = append(ports, p)
	}
	return ports
}

// scratchSize is how many work requests one entry into Go may build.
func (l *link) scratchSize(lanes int) int {
	if l.Kind == gate.Receive {
		return gate.MaxNICs
	}
	return max(gate.MaxGroups, lanes*(gate.MaxGroup+1))
}

// adopt moves the connection to the trial's pairs at some positions. The present
// path, if any, is fenced. resume runs with the gate locked, on the new path.
func (l *link) adopt(positions []byte, epoch uint32, resume func() error) (err error) {
	next, ok := l.trial.take(positions)
	dropped := l.trial
	l.trial = next
	if l.released(dropped.close()); !ok {
		return comm.Garbled(errors.New("it keeps a pair that was not built"))
	}
	l.Registering.Lock()
	defer l.Registering.Unlock()
	var fault error
	for _, r := range l.Regions {
		fault = cmp.Or(fault, l.equip(next, r))
	}
	// GPU memory may have come since the survey. The next one leaves far NICs out.
	if fault != nil && !next.explains(fault) && !errors.Is(fault, errFar) {
		return fmt.Errorf("moving to another NIC: %w", fault)
	}
	lanes := next.lanes(&l.Settings.IB)
	wrs, err := cmem.Make[verbs.WR](l.Ledger, l.scratchSize(len(lanes)))
	if err != nil {
		return err
	}
	var cqs []*verbs.CQ
	for _, p := range next {
		cqs = append(cqs, p.cq)
	}
	l.Locked(func() {
		if l.halted || l.Gate.Failed() {
			err = context.Canceled
			return
		}
		l.path, l.trial, l.wrs, wrs = next, l.path, wrs, l.wrs
		l.lanes, l.epoch = lanes, epoch
		l.fenced, l.flushless, l.trouble, l.blamed, l.Gate.Paused = false, false, nil, 0, 0
		*l.counters = counters{}
		l.Gate.SetCQs(cqs)
		if fault != nil {
			l.lost(fault)
		} else {
			for _, r := range l.Regions {
				setKeys(next, r)
			}
		}
		if err = resume(); err != nil {
			l.Fail(err)
		}
	})
	if wrs != nil {
		cmem.Free(l.Ledger, &wrs[0])
	}
	l.drop()
	for _, r := range l.Regions {
		l.released(r.Lease.Trim(l.needs))
	}
	// An event that came during the trial was not for the path of that time.
	l.portChanged = slices.ContainsFunc(l.path, (*pair).outdated) || l.portChanged
	return err
}

// drop closes the trial.
func (l *link) drop() {
	l.released(errs.Join(l.trial.close(), l.lease.Trim(l.needs)))
	l.trial = nil
}

// released takes the outcome of giving up what is no longer used. A NIC that has
// failed may refuse even that, which is no reason to fail the connection.
func (l *link) released(err error) {
	if err != nil {
		l.Log.Warnf("%s: releasing a path that is not in use: %v", l, err)
	}
}

// arrive publishes the new path. cause is why the last one was left, if any.
func (l *link) arrive(away bool, cause error, since clock.Instant) {
	before := l.Route.Load()
	route := comm.Route{State: "ok", Recoveries: before.Recoveries}
	if route.NIC, route.PeerNIC = l.path.names(); away {
		route.State = "rerouted"
	}
	switch {
	case before.State != "connecting":
		route.Recoveries++
		l.Monitor.Recoveries.Inc()
		log := l.Log.Infof
		if cause == nil {
			cause = errors.New("its own ports work again")
		} else {
			log = l.logOfLeaving(l.announced, before.PeerNIC)
		}
		log("%s: moved from %s-%s to %s-%s in %s, because %v", l, before.NIC, before.PeerNIC, route.NIC, route.PeerNIC, clock.Since(since).Round(100*time.Microsecond), cause)
	case away:
		l.logOfLeaving(l.Device.NICs, "")("%s: using %s-%s, because %v", l, route.NIC, route.PeerNIC, cause)
	}
	l.announced = nil
	for _, p := range l.path {
		l.announced = append(l.announced, p.nic)
	}
	l.away = away
	l.Route.Store(&route)
	l.Ready()
}

// logOfLeaving returns the level at which to log that some NICs are not used.
func (l *link) logOfLeaving(near []*fabric.NIC, far string) func(format string, args ...any) {
	if l.Fabric.IsNews(near, fabric.FarEnd{Host: l.Channel.Peer().Host, NICs: far}) {
		return l.Log.Warnf
	}
	return l.Log.Infof
}
