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

	"keel/internal/cmem"
	"keel/internal/errs"
	"keel/internal/fabric"
	"keel/internal/gate"
	"keel/internal/task"
	"keel/internal/undo"
	"keel/ncclnet/internal/comm"
	"keel/verbs"
)

// drainTimeout bounds the wait for a NIC to flush its queues. A dead one never does.
const drainTimeout = 500 * time.Millisecond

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
	epoch    uint32 // of the path
	trial    path   // offered, and not yet committed
	away     bool
	portDown bool      // a NIC of the path has gone down since this was last looked at
	probed   time.Time // when the outstanding probe was posted
	heard    time.Time // when the last one that succeeded was

	// To change path takes both Registering and the gate's lock; to read it, either.
	path path

	// The gate's lock guards these.
	lanes   []lane
	wrs     []verbs.WR
	fenced  bool
	halted  bool  // for good
	trouble error // the first fault of this path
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

// Register implements [comm.Transport].
func (l *link) Register(r *comm.Region) error {
	r.Lease = l.Fabric.Cache.Lease(r.Memory, l.Fabric.PayloadAccess(false))
	// Members that are off the path at present get their keys now, while a dma-buf can.
	for _, nic := range l.Device.NICs {
		if _, err := r.Lease.On(nic.PD); err != nil && (l.path.uses(nic.PD) || r.Memory.DMABuf != nil) {
			return err
		}
	}
	if r.Memory.GPU && l.Kind == gate.Receive && !l.Settings.IB.NoFlush {
		r.NeedsFlush = 1
	}
	if err := l.equip(l.path, r); err != nil {
		return err
	}
	setKeys(l.path, r)
	return r.Lease.ReleaseDescriptor(l.Settings.RecoveryTimeout > 0 && len(l.spares(true)) > 0)
}

// equip readies a path for a region. It needs Registering.
func (l *link) equip(ps path, r *comm.Region) error {
	for _, p := range ps {
		if r.Memory.GPU && !l.near(p.nic) {
			return fmt.Errorf("cannot use %s: %s does not reach the peer, and %s, which does, is not under the same PCI switch; check the rails, and NCCL_CROSS_NIC=0", r.Memory, l.Device.Name, p.nic.Name)
		}
		if _, err := r.Lease.On(p.nic.PD); err != nil {
			return err
		}
		if r.NeedsFlush != 0 && !slices.ContainsFunc(ps, func(other *pair) bool { return other.nic == p.nic && other.flush != nil }) {
			qp, err := p.newFlushQP()
			if err != nil {
				return err
			}
			l.Locked(func() { p.flush = qp })
		}
	}
	return nil
}

func setKeys(ps path, r *comm.Region) {
	for i, p := range ps {
		mr, _ := r.Lease.On(p.nic.PD) // held since equip
		r.LKeys[i], r.RKeys[i] = mr.LKey, mr.RKey
	}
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
	if err := dropped.close(); err != nil || !ok {
		return cmp.Or(err, comm.Garbled(errors.New("it keeps a pair that was not built")))
	}
	l.Registering.Lock()
	defer l.Registering.Unlock()
	for _, r := range l.Regions {
		if err := l.equip(next, r); err != nil {
			return fmt.Errorf("moving to another NIC: %w", err)
		}
	}
	lanes := next.lanes(l.Settings.IB.AdaptiveRouting)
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
		l.lanes, l.epoch, l.fenced, l.trouble, l.probed, l.Gate.Paused = lanes, epoch, false, nil, time.Time{}, 0
		*l.counters = counters{}
		l.Gate.SetCQs(cqs)
		for _, r := range l.Regions {
			setKeys(next, r)
		}
		if err = resume(); err != nil {
			l.Fail(err)
		}
	})
	if wrs != nil {
		cmem.Free(l.Ledger, &wrs[0])
	}
	err = errs.Join(err, l.drop())
	for _, r := range l.Regions {
		err = errs.Join(err, r.Lease.Trim(l.needs))
	}
	return err
}

// drop closes the trial.
func (l *link) drop() error {
	err := l.trial.close()
	l.trial = nil
	return errs.Join(err, l.lease.Trim(l.needs))
}

func (l *link) needs(pd *verbs.PD) bool {
	return l.path.uses(pd) || slices.ContainsFunc(l.Device.NICs, func(nic *fabric.NIC) bool { return nic.PD == pd })
}

// arrive publishes the new path. cause is why the last one was left, if any.
func (l *link) arrive(away bool, cause error, since time.Time) {
	before := l.Route.Load()
	route := comm.Route{State: "ok", Recoveries: before.Recoveries}
	if route.NIC, route.PeerNIC = l.path.names(); away {
		route.State = "rerouted"
	}
	switch {
	case before.State != "connecting":
		route.Recoveries++
		l.Monitor.Recoveries.Inc()
		log := l.Log.Warnf
		if cause == nil {
			log, cause = l.Log.Infof, errors.New("its own ports work again")
		}
		log("%s: moved from %s-%s to %s-%s in %s, because %v", l, before.NIC, before.PeerNIC, route.NIC, route.PeerNIC, time.Since(since).Round(100*time.Microsecond), cause)
	case away:
		l.Log.Warnf("%s: using %s-%s, because %v", l, route.NIC, route.PeerNIC, cause)
	}
	l.away = away
	l.Route.Store(&route)
	l.Ready()
}

// stop puts the data queue pairs in the error state, and with flushes the others too.
// It needs the gate's lock.
func (l *link) stop(flushes bool) (err error) {
	for _, p := range l.path {
		for _, qp := range p.qps {
			err = errs.Join(err, qp.Halt())
		}
		if flushes && p.flush != nil {
			err = errs.Join(err, p.flush.Halt())
		}
	}
	return err
}

// Halt implements [comm.Transport].
func (l *link) Halt(flushes bool) {
	if !l.halted || flushes && !l.fenced {
		if err := l.stop(flushes); err != nil {
			// Deregistering keeps the NIC from the buffers all the same.
			l.Log.Infof("%s: %v", l, err)
		}
	}
	l.halted, l.Gate.Paused = true, 1
	if l.fenced = l.fenced || flushes; l.fenced {
		l.failFlushes()
	}
}

// failFlushes needs the gate's lock, and a connection that has ended.
func (l *link) failFlushes() {
	l.Gate.SetCQs(nil)
	for m := range l.Gate.Flushes {
		m.Fail(max(errs.ClassOf(l.Gate.Anchor().Cause()), errs.System))
	}
}

// fence stops the path and takes in every completion that it produced.
func (l *link) fence(ctx context.Context) (err error) {
	l.Locked(func() {
		if l.fenced || l.halted {
			return
		}
		l.fenced, l.Gate.Paused = true, 1
		// A marker completes behind all that its queue holds.
		for i := range l.lanes {
			if l.mark(&l.lanes[i]) == nil {
				l.counters.markers.Add(1)
			}
		}
		err = l.stop(true)
	})
	if err != nil && !fabric.Unreachable(err) && !slices.ContainsFunc(l.path, func(p *pair) bool { return p.nic.Dead() }) {
		return fmt.Errorf("fencing a path: %w", err)
	}
	route := *l.Route.Load()
	route.State = "recovering"
	l.Route.Store(&route)
	deadline := time.Now().Add(drainTimeout)
	return task.Poll(ctx, func() (bool, error) {
		l.Locked(l.Gate.Poll)
		return l.counters.markers.Load() == 0 || time.Now().After(deadline), nil
	})
}

func (l *link) mark(ln *lane) error {
	if l.Kind == gate.Receive {
		return ln.owner.PostReceives(gate.CounterID(&l.counters.markers), 1)
	}
	return l.poke(ln, &l.counters.markers)
}

// poke posts an empty write, whose success lowers a counter.
func (l *link) poke(ln *lane, counter *atomic.Uint32) error {
	var w verbs.WR
	w.Set(verbs.Write, gate.CounterID(counter), cmem.AddrOf(l.block), ln.lkey, ln.peerBlock, ln.rkey, 0)
	w.Flags = verbs.Signaled
	return ln.owner.Post(w)
}
