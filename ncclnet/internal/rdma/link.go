// Package rdma carries a connection over reliable-connected queue pairs.
//
// The data path, which is in C, moves the messages. This package gives it the queue pairs.
// When a path fails, both ends fence it and go on from the first group that the
// receiver has not completed, on whatever pair of NICs still works.
package rdma

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"slices"
	"time"
	"unsafe"

	"keel/internal/clock"
	"keel/internal/cmem"
	"keel/internal/datapath"
	"keel/internal/errs"
	"keel/internal/fabric"
	"keel/internal/mem"
	"keel/internal/undo"
	"keel/ncclnet/internal/comm"
	"keel/verbs"
)

// link is what the two ends have in common.
type link struct {
	*comm.Comm
	block *block
	lease *mem.Region // on block
	watch *fabric.Watch
	undo  undo.Stack
	// split has a receiver stripe each group over all lanes, and not over one for each pair of NICs.
	split bool

	// These belong to the goroutine in Run.
	epoch       uint32 // of the path
	trial       path   // offered, and not yet committed
	away        bool
	announced   []*fabric.NIC // those of the path that was last published
	portChanged bool          // a NIC of the path has gone down or changed its address since this was last looked at

	// To change path takes both Registering and the owner word; to read it, either.
	path path

	// The owner word guards these.
	lanes   []datapath.Lane
	fenced  bool
	halted  bool  // for good
	trouble error // the first fault of this path
	blamed  uint8 // a bit for each pair on which a transfer failed
	// These are as the last probe left them.
	probesThen int
	doneThen   uint32
}

// prepare acquires what outlives any path.
func (l *link) prepare() (err error) {
	pages, err := cmem.Map(l.Ledger, int(unsafe.Sizeof(block{})))
	if err != nil {
		return err
	}
	l.undo.Push(func() error { return cmem.Unmap(l.Ledger, pages) })
	l.block = cmem.At[block](cmem.AddrOfBytes(pages))
	l.lease = l.Memory.NewRegion(verbs.Memory{Addr: cmem.AddrOfBytes(pages), Size: uint64(len(pages))}, mem.Access{Strict: true})
	l.undo.Push(l.lease.Close)
	l.Data.SetRings(&l.block.rings)
	l.watch = l.Fabric.Watch(l.Channel.Wake)
	l.undo.Do(l.watch.Close)
	return nil
}

// Close implements [comm.Transport].
func (l *link) Close() error {
	return errs.Join(l.trial.close(), l.path.close(), l.undo.Run())
}

// near reports whether GPU buffers of this connection may go through a NIC.
func (l *link) near(nic *fabric.NIC) bool {
	return slices.ContainsFunc(l.Device.NICs, nic.Near) && (nic.PeerMemory || !l.Device.PeerMemory) && (nic.DMABuf || !l.Device.DMABuf)
}

// spares returns the other NICs that could take over, the nearest first.
func (l *link) spares(gpu bool) []*fabric.NIC {
	spares := slices.DeleteFunc(slices.Clone(l.Fabric.NICs), func(nic *fabric.NIC) bool {
		return slices.Contains(l.Device.NICs, nic) || gpu && !l.near(nic)
	})
	home := l.Device.NICs[0]
	slices.SortStableFunc(spares, func(a, b *fabric.NIC) int { return cmp.Compare(home.Distance(a), home.Distance(b)) })
	return spares
}

// survey returns the state of every NIC that may carry the connection.
func (l *link) survey() []port {
	ports := describePorts(l.Device.NICs, true)
	return append(ports, describePorts(l.spares(l.Regions.HasGPUMemory()), false)...)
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

// adopt moves the connection to the trial's pairs at some positions. The present
// path, if any, is fenced. resume runs with the owner word, on the new path.
func (l *link) adopt(positions []byte, epoch uint32, resume func() error) (err error) {
	next, ok := l.trial.take(positions)
	dropped := l.trial
	l.trial = next
	if l.released(dropped.close()); !ok {
		return comm.Garbled(errors.New("it keeps a pair that was not built"))
	}
	l.Registering.Lock()
	defer l.Registering.Unlock()
	fault := l.equip(next, l.Regions.HasGPUMemory())
	for _, p := range next {
		if fault == nil {
			fault = l.Regions.Register(context.Background(), p.nic.PD)
		}
	}
	// GPU memory may have come since the survey. The next one leaves far NICs out.
	if fault != nil && !next.explains(fault) && !errors.Is(fault, errFar) {
		return fmt.Errorf("moving to another NIC: %w", fault)
	}
	lanes := next.lanes(&l.Settings.IB)
	if len(lanes) > datapath.MaxLanes {
		return comm.Garbled(fmt.Errorf("it keeps %d queue pairs", len(lanes)))
	}
	stripes := len(next)
	if l.split {
		stripes = len(lanes)
	}
	var cqs []*verbs.CQ
	for _, p := range next {
		cqs = append(cqs, p.cq)
	}
	l.Locked(func() {
		if l.halted || l.Data.Failed() {
			err = context.Canceled
			return
		}
		l.path, l.trial = next, l.path
		l.lanes, l.epoch = lanes, epoch
		l.fenced, l.trouble, l.blamed = false, nil, 0
		l.Data.Attach(cqs, lanes, stripes)
		l.attachLoopbacks()
		if fault != nil {
			l.lost(fault)
		} else {
			for handle, r := range l.Regions.All {
				setKeys(next, handle, r)
			}
		}
		if err = resume(); err != nil {
			l.Fail(err)
		}
	})
	l.drop()
	l.released(l.Regions.Trim(l.needs))
	// An event that came during the trial was not for the path of that time.
	l.portChanged = slices.ContainsFunc(l.path, (*pair).outdated) || l.portChanged
	return err
}

// attachLoopbacks gives the data path the queue pairs for flushes. It needs the owner word.
func (l *link) attachLoopbacks() {
	for i, p := range l.path {
		if p.flush != nil {
			l.Data.AttachLoopback(i, p.flush.QP, cmem.AddrOf(l.block)+proofAt, p.block.LKey)
		}
	}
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
