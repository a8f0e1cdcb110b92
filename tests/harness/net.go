package harness

// #include "call.h"
import "C"

import "errors"

// MaxRequests is how many receives NCCL may have in flight on a comm.
const MaxRequests = C.NCCL_NET_MAX_REQUESTS

func optional(err error) error {
	if errors.Is(err, Absent) {
		return nil
	}
	return err
}

// Fuse calls makeVDevice, and returns the new device's index.
func (p *Plugin) Fuse(members ...int) (int, error) {
	c := call{op: C.OP_MAKE_VDEVICE, count: C.int(len(members))}
	for i, member := range members {
		c.members[i] = C.int(member)
	}
	return p.number("makeVDevice", &c)
}

// HintPeers calls setNetAttr, if the table has it.
func (p *Plugin) HintPeers(peers int) error {
	return optional(p.call("setNetAttr", &call{op: C.OP_SET_ATTR, count: C.int(peers)}))
}

// Comm is a sendComm or a recvComm.
type Comm struct {
	*resource
	Plugin *Plugin
	// OptionalCompletion presets irecv's request as NCCL does for LL and LL128, from v9.
	OptionalCompletion bool

	ref ref
}

// open makes a call that gives a comm once there is one.
func (p *Plugin) open(name string, c call, closeName string, closeOp uint32) (*Comm, error) {
	if err := p.call(name, &c); err != nil || c.out == 0 {
		return nil, err
	}
	return &Comm{Plugin: p, ref: c.out, resource: p.Process.own(p.resource, func() error {
		return p.call(closeName, &call{op: closeOp, object: c.out})
	})}, nil
}

// Dial is a connection in the making: the private copy of a handle that every connect call sees.
type Dial struct {
	plugin *Plugin
	dev    int
	handle *Buffer
}

// Dial prepares to connect. It makes no call.
func (p *Plugin) Dial(dev int, handle Handle) (*Dial, error) {
	b, err := p.placeHandles(handle)
	return &Dial{p, dev, b}, err
}

// Connect calls connect once, and returns nil until the comm is ready.
func (d *Dial) Connect() (*Comm, error) {
	comm, err := d.plugin.open("connect", call{op: C.OP_CONNECT, dev: C.int(d.dev), handle: ref(d.handle.address)}, "closeSend", C.OP_CLOSE_SEND)
	if comm != nil {
		d.handle.release()
	}
	return comm, err
}

// Accept calls accept once, and returns nil until the comm is ready.
func (l *Listener) Accept() (*Comm, error) {
	return l.plugin.open("accept", call{op: C.OP_ACCEPT, object: l.ref}, "closeRecv", C.OP_CLOSE_RECV)
}

// Register calls regMr, or regMrDmaBuf for [DMABuf] memory.
func (c *Comm) Register(s Span) (*Region, error) { return c.Plugin.register(c.resource, c.ref, s, 0) }

func (c *Comm) group(op uint32, spans []Span) *call {
	posting := &call{op: op, object: c.ref, count: C.int(len(spans))}
	for i, s := range spans {
		posting.spans[i] = s.byAddress()
	}
	return posting
}

// Isend calls isend once. A nil request means "retry".
func (c *Comm) Isend(s Span) (*Request, error) {
	return c.Plugin.post("isend", c.group(C.OP_ISEND, []Span{s}), Request{queue: c, sizes: 1})
}

// Irecv calls irecv once. A nil request means "retry".
func (c *Comm) Irecv(spans ...Span) (*Request, error) {
	posting := c.group(C.OP_IRECV, spans)
	if c.OptionalCompletion && c.Plugin.Table.Version >= 9 {
		posting.out = C.NCCL_NET_OPTIONAL_RECV_COMPLETION
	}
	return c.Plugin.post("irecv", posting, Request{queue: c, comm: c.ref, sizes: len(spans), receive: true})
}

// Iflush calls iflush. A nil request means "finished".
func (c *Comm) Iflush(spans ...Span) (*Request, error) {
	return c.Plugin.post("iflush", c.group(C.OP_IFLUSH, spans), Request{queue: c})
}
