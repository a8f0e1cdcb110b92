package fabric

import (
	"context"
	"encoding/binary"
	"errors"
	"fmt"
	"math/rand/v2"
	"time"

	"golang.org/x/sys/unix"

	"keel/internal/errs"
	"keel/internal/settings"
	"keel/internal/task"
	"keel/internal/wire"
	"keel/verbs"
)

// inlineWish is the most that keeps a request within two 64-byte blocks on mlx5.
const inlineWish = 92

// Endpoint is a queue pair as its peer needs to know it.
type Endpoint struct {
	QP, PSN uint32
	ECE     verbs.ECE
}

// Code implements [wire.Message].
func (e *Endpoint) Code(c *wire.Coder) { wire.Int(c, &e.QP, &e.PSN, &e.ECE.Vendor, &e.ECE.Options) }

// QP is a queue pair on a NIC, with both ends' names.
type QP struct {
	*verbs.QP
	NIC           *NIC
	Local, Remote Endpoint
}

// NewQP creates a queue pair with the depths and rights in c.
func (n *NIC) NewQP(c verbs.QPConfig) (*QP, error) {
	ib := &n.fabric.settings.IB
	n.mu.Lock()
	c.Port, c.PKey = n.Port.Number, n.pkey
	n.mu.Unlock()
	if ib.Inline {
		c.Inline = inlineWish
	}
	qp, err := n.PD.NewQP(c)
	if err != nil {
		return nil, err
	}
	// A random start keeps late packets of an earlier QP with this number out.
	q := &QP{QP: qp, NIC: n, Local: Endpoint{QP: qp.Number, PSN: rand.Uint32N(1 << 24)}}
	if ib.ECE {
		if q.Local.ECE, err = qp.ECE(); err != nil {
			return nil, errs.Join(err, qp.Close())
		}
	}
	return q, nil
}

// Class is how a connection's packets are to be treated.
type Class struct{ SL, TC uint8 }

// Code implements [wire.Message].
func (k *Class) Code(c *wire.Coder) { wire.Int(c, &k.SL, &k.TC) }

// ClassFor combines the settings, of which tc is the traffic class that applies,
// with a communicator's wish.
func (n *NIC) ClassFor(tc, wish int) Class {
	sl := n.fabric.settings.IB.SL
	if n.Port.Link == verbs.InfiniBand && sl == settings.Unset && wish <= 15 {
		sl = wish
	}
	if n.Port.Link == verbs.Ethernet && tc == settings.Unset && wish <= 255 {
		tc = wish
	}
	return Class{uint8(max(sl, 0)), uint8(max(tc, 0))}
}

// Compatible returns why two ports can never talk, or nil.
func Compatible(local, remote Address) error {
	switch {
	case local.Link != remote.Link:
		return errs.Usage.Errorf("%s is %s but the peer's %s is %s; choose ports of one kind with NCCL_IB_HCA", local, local.Link, remote, remote.Link)
	case local.Link == verbs.Ethernet && (local.GID.Version != remote.GID.Version || local.GID.IP().Is4() != remote.GID.IP().Is4()):
		return errs.Usage.Errorf("%s and the peer's %s differ in RoCE version or address family; check NCCL_IB_GID_INDEX and the ports' addresses", local, remote)
	case remote.MTU < 256 || remote.MTU > 4096 || remote.Reads == 0 || remote.MaxMessage == 0:
		return errs.Remote.Errorf("the peer's %s claims an MTU of %d, %d reads and messages of %d bytes", remote, remote.MTU, remote.Reads, remote.MaxMessage)
	}
	return nil
}

// Negotiate takes up the peer's ECE options and puts the outcome in q.Local. The
// end that answers calls it before replying, and the other on the reply.
func (q *QP) Negotiate(theirs verbs.ECE) (err error) {
	agreed := theirs != (verbs.ECE{}) && theirs.Vendor == q.Local.ECE.Vendor
	if agreed {
		agreed, err = q.SetECE(theirs)
	}
	if !agreed {
		q.Local.ECE = verbs.ECE{}
	}
	return err
}

// NeverWorked ends the error for a path that fails its first trial.
const NeverWorked = "which has never worked; check that the two ports are on one network, the GID index, and firewalls for UDP port 4791"

var errNoRoute = errors.New("check that the two ports are on one network, and the GID index")

// Connect joins q, whose port has the address local, to a peer's queue pair.
func (q *QP) Connect(ctx context.Context, local, remote Address, peer Endpoint, class Class) error {
	f := q.NIC.fabric
	ib := &f.settings.IB
	if local.MTU != remote.MTU {
		f.warnOnce(fmt.Sprint("mtu ", min(local.MTU, remote.MTU), max(local.MTU, remote.MTU)), "%s has an MTU of %d but a peer's %s has %d; such connections use the smaller", local.Name, local.MTU, remote.Name, remote.MTU)
	}
	q.Remote = peer
	r := verbs.Route{
		QP: peer.QP, LocalPSN: q.Local.PSN, RemotePSN: peer.PSN, LID: remote.LID, Global: true, GID: remote.GID.Raw, GIDIndex: local.GID.Index,
		MTU: int(min(local.MTU, remote.MTU)), SL: int(class.SL), TrafficClass: int(class.TC),
		Timeout: ib.Timeout, Retries: ib.Retries, Reads: int(min(local.Reads, remote.Reads)),
	}
	if local.Link == verbs.InfiniBand {
		routed := subnet(local.GID) != subnet(remote.GID)
		if r.Global = routed || local.NeedsGRH || remote.NeedsGRH; routed && remote.GID.FLID() != 0 {
			r.LID = remote.GID.FLID()
		}
	}
	for attempt := 1; ; attempt++ {
		err := q.QP.Connect(r)
		if err == nil && q.Local.ECE != (verbs.ECE{}) {
			q.Local.ECE, err = q.ECE()
		}
		if err == nil {
			return nil
		}
		// The kernel's routing answers so for some pairs of addresses, and for a GID that has just gone.
		if errors.Is(err, unix.EINVAL) || errors.Is(err, unix.EADDRNOTAVAIL) || errors.Is(err, unix.ENOENT) {
			err = fmt.Errorf("%w; %w", err, errNoRoute)
		}
		err = fmt.Errorf("connecting %s QP %d to %s QP %d: %w", local, q.Number, remote, peer.QP, err)
		repeat := errors.Is(err, unix.ETIMEDOUT) || ib.ModifyRetryAll
		if !repeat || attempt > ib.ModifyRetries || task.Sleep(ctx, time.Duration(attempt*ib.ModifyPauseMillis)*time.Millisecond) != nil {
			return err
		}
	}
}

// Loop connects q to itself.
func (q *QP) Loop(ctx context.Context, local Address) error {
	q.Local.ECE = verbs.ECE{}
	return q.Connect(ctx, local, local, q.Local, Class{})
}

// subnet returns the bits of an InfiniBand prefix that routers go by.
func subnet(g verbs.GID) uint16 { return binary.BigEndian.Uint16(g.Raw[6:]) }

// Unreachable reports whether err says that a device, a port or a route is missing,
// as opposed to this host being unable to make a queue pair. The kernel answers EIO
// for a device that it has removed.
func Unreachable(err error) bool {
	for _, cause := range []error{errDown, errNoRoute, unix.ETIMEDOUT, unix.ENETUNREACH, unix.EHOSTUNREACH, unix.ENETDOWN, unix.ENODEV, unix.ENODATA, unix.EIO} {
		if errors.Is(err, cause) {
			return true
		}
	}
	return false
}

// Failure describes a failed completion. what is the request, from the caller's
// own records, since the completion's other fields are undefined.
func (f *Fabric) Failure(wc verbs.Completion, what, ends string, gpu bool) error {
	class, hint := errs.System, "see dmesg for the NIC's own report"
	switch {
	case wc.Status.BlamesPath():
		class = errs.Remote
		hint = fmt.Sprintf("the path had worked, and the NIC retries for %s; check both links, the switches between them and the peer's host", f.settings.IB.RetryText())
	case wc.Status == verbs.LocalProtection && gpu:
		hint = "check that PCI ACS and the IOMMU let the NIC reach the GPU, and that the buffer was not freed"
	case wc.Status == verbs.LocalProtection:
		hint = "check that the buffer was not freed or deregistered"
	case wc.Status == verbs.RemoteAccess, wc.Status == verbs.RemoteOperation:
		class, hint = errs.Remote, "check that the peer has not deregistered its buffer, and ACS and the IOMMU there if that is GPU memory"
	}
	return class.Errorf("%s failed with %s, vendor code %#x, on %s; %s", what, wc.Status, wc.Vendor, ends, hint)
}
