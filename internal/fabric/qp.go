package fabric

import (
	"context"
	"errors"
	"fmt"
	"math/rand/v2"

	"golang.org/x/sys/unix"

	"keel/internal/errs"
	"keel/internal/settings"
	"keel/internal/wire"
	"keel/internal/worker"
	"keel/verbs"
)

// inlineWish is the most that keeps a request within two 64-byte blocks on mlx5.
const inlineWish = 92

// CQ is a completion queue on a NIC. Its blocking calls, and those of its queue pairs, go through one agent.
type CQ struct {
	*verbs.CQ
	NIC   *NIC
	Depth int
	agent worker.Agent
}

// NewCQ creates a queue with room for depth completions.
func (n *NIC) NewCQ(ctx context.Context, agent worker.Agent, depth int) (*CQ, error) {
	cq := &CQ{NIC: n, Depth: depth, agent: agent}
	err := agent.Allocate(ctx, func() (err error) {
		cq.CQ, err = n.Device.NewCQ(depth)
		return err
	})
	if err != nil {
		return nil, err
	}
	return cq, nil
}

// Close destroys the queue.
func (cq *CQ) Close() error { return cq.agent.Release(cq.CQ.Close) }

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
	// Sends is the depth of its send queue.
	Sends int
	agent worker.Agent
}

// NewQP creates a queue pair that completes on cq, with the depths and rights in c.
func (cq *CQ) NewQP(ctx context.Context, c verbs.QPConfig) (*QP, error) {
	n := cq.NIC
	ib := &n.fabric.settings.IB
	c.CQ = cq.CQ
	c.Port = n.Port.Number
	n.mu.Lock()
	c.PKey = n.pkey
	n.mu.Unlock()
	if ib.Inline {
		c.Inline = inlineWish
	}
	q := &QP{NIC: n, Sends: c.Sends, agent: cq.agent}
	err := cq.agent.Allocate(ctx, func() (err error) {
		q.QP, err = n.PD.NewQP(c)
		if err == nil && ib.ECE {
			q.Local.ECE, err = q.ECE()
		}
		return err
	})
	if err != nil && q.QP != nil {
		err = errs.Join(err, q.Close())
	}
	if err != nil {
		return nil, err
	}
	q.Local.QP = q.Number
	// A random start keeps late packets of an earlier QP with this number out.
	q.Local.PSN = rand.Uint32N(1 << 24)
	return q, nil
}

// Halt puts the queue pair in the error state. Some NICs then report as flushed even the
// successes that have not been polled, so whoever needs those polls first.
func (q *QP) Halt() error { return q.agent.Release(q.QP.Halt) }

// Close destroys the queue pair.
func (q *QP) Close() error { return q.agent.Release(q.QP.Close) }

// Class is how a connection's packets are to be treated: their service level and traffic class.
type Class struct{ SL, TC uint8 }

// Code implements [wire.Message].
func (k *Class) Code(c *wire.Coder) { wire.Int(c, &k.SL, &k.TC) }

// ClassFor combines the settings, of which tc is the traffic class that applies, with a
// communicator's wish. NCCL puts the wish into both fields, on any link layer, and the NIC keeps the bits that fit.
func (f *Fabric) ClassFor(tc, wish int) Class {
	const serviceLevels = 16
	sl := f.settings.IB.SL
	if sl == settings.Unset {
		sl = max(wish, 0) % serviceLevels
	}
	if tc == settings.Unset {
		tc = max(wish, 0)
	}
	return Class{SL: uint8(sl), TC: uint8(tc)}
}

var (
	errNoRoute    = errors.New("check that the two ports are on one network, and the GID index")
	errUnresolved = errors.New("the address did not resolve")
)

// IsUnresolved reports whether err is a failure of [QP.Connect] that NCCL would try again, by NCCL_IB_MQP_RETRY_CNT.
func IsUnresolved(err error) bool { return errors.Is(err, errUnresolved) }

// Connect joins q, whose port has the address local, to a peer's queue pair. It tries once.
//
// It takes up the peer's ECE options, and leaves in q.Local those that both NICs have. So the end
// that answers connects before it replies, and the other on the reply.
func (q *QP) Connect(ctx context.Context, local, remote Address, peer Endpoint, class Class) error {
	f := q.NIC.fabric
	local, remote = Agree(local, remote)
	if local.MTU != remote.MTU {
		key := fmt.Sprint("mtu ", min(local.MTU, remote.MTU), max(local.MTU, remote.MTU))
		f.warnOnce(key, "%s has an MTU of %d but a peer's %s has %d; such connections use the smaller", local.Name, local.MTU, remote.Name, remote.MTU)
	}
	q.Remote = peer
	route := q.route(local, remote, class)
	err := q.NIC.neighbours.resolve(ctx, q.agent, remote.GID, func() error { return q.transition(route) })
	switch {
	case err == nil || ctx.Err() != nil && errors.Is(err, context.Cause(ctx)):
		return err
	case errors.Is(err, unix.ETIMEDOUT) || f.settings.IB.ModifyRetryAll:
		err = fmt.Errorf("%w: %w; %w", errUnresolved, err, errNoRoute)
	case errors.Is(err, unix.EINVAL) || errors.Is(err, unix.EADDRNOTAVAIL) || errors.Is(err, unix.ENOENT):
		// The kernel's routing answers so for some pairs of addresses, and for a GID that has just gone.
		err = fmt.Errorf("%w; %w", err, errNoRoute)
	}
	return fmt.Errorf("connecting %s QP %d to %s QP %d: %w", local, q.Number, remote, peer.QP, err)
}

func (q *QP) route(local, remote Address, class Class) verbs.Route {
	ib := &q.NIC.fabric.settings.IB
	r := verbs.Route{
		QP: q.Remote.QP, LocalPSN: q.Local.PSN, RemotePSN: q.Remote.PSN, LID: remote.LID, Global: true, GID: remote.GID.Raw, GIDIndex: local.GID.Index,
		MTU: int(min(local.MTU, remote.MTU)), SL: int(class.SL), TrafficClass: int(class.TC),
		Timeout: ib.Timeout, Retries: ib.Retries, Reads: int(min(local.Reads, remote.Reads)),
	}
	if local.Link == verbs.InfiniBand {
		routed := ibSubnet(local.GID) != ibSubnet(remote.GID)
		r.Global = routed || local.NeedsGRH || remote.NeedsGRH
		if routed && remote.GID.FLID() != 0 {
			r.LID = remote.GID.FLID()
		}
	}
	return r
}

// transition takes q to RTS, with the ECE options that it shares with q.Remote.
func (q *QP) transition(route verbs.Route) (err error) {
	theirs := q.Remote.ECE
	agreed := theirs != (verbs.ECE{}) && theirs.Vendor == q.Local.ECE.Vendor
	if agreed {
		agreed, err = q.SetECE(theirs)
	}
	if err == nil {
		err = q.QP.Connect(route)
	}
	q.Local.ECE = verbs.ECE{}
	if err == nil && agreed {
		q.Local.ECE, err = q.ECE()
	}
	return err
}

// Loop connects q to itself.
func (q *QP) Loop(ctx context.Context, local Address) error {
	q.Local.ECE = verbs.ECE{}
	return q.Connect(ctx, local, local, q.Local, Class{})
}

// Unreachable reports whether err says that a device, a port or a route is missing,
// as opposed to this host being unable to make a queue pair. The kernel answers EIO
// for a device that it has removed.
func Unreachable(err error) bool {
	for _, cause := range []error{errNoRoute, unix.ETIMEDOUT, unix.ENETUNREACH, unix.EHOSTUNREACH, unix.ENETDOWN, unix.ENODEV, unix.ENODATA, unix.EIO} {
		if errors.Is(err, cause) {
			return true
		}
	}
	return IsDown(err)
}

// PayloadAccess returns the rights with which users' memory is registered.
func (f *Fabric) PayloadAccess(strict bool) verbs.Access {
	access := verbs.LocalWrite | verbs.RemoteWrite | verbs.RemoteRead
	if !strict && f.settings.IB.RelaxedOrdering != 0 {
		access |= verbs.RelaxedOrdering
	}
	return access
}

// Failure describes a completion of this NIC that has failed. what is the request, from the
// caller's own records, since the completion's other fields are undefined.
func (n *NIC) Failure(wc verbs.Completion, what, ends string, gpu bool) error {
	class, hint := errs.System, "see dmesg for the NIC's own report"
	switch {
	case wc.Status.BlamesPath():
		class = errs.Remote
		hint = fmt.Sprintf("the path had worked, and the NIC retries for %s; check both links, the switches between them and the peer's host", n.RetryText())
	case wc.Status == verbs.LocalProtection && gpu:
		hint = "check that PCI ACS and the IOMMU let the NIC reach the GPU, and that the buffer was not freed"
	case wc.Status == verbs.LocalProtection:
		hint = "check that the buffer was not freed or deregistered"
	case wc.Status == verbs.RemoteAccess, wc.Status == verbs.RemoteOperation:
		class = errs.Remote
		hint = "check that the peer has not deregistered its buffer, and ACS and the IOMMU there if that is GPU memory"
	}
	return class.Errorf("%s failed with %s, vendor code %#x, on %s; %s", what, wc.Status, wc.Vendor, ends, hint)
}
