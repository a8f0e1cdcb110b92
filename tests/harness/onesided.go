package harness

// #include "call.h"
import "C"

import (
	"fmt"
)

// MRFlags are the flags of a symmetric registration.
type MRFlags uint64

// The flags.
const (
	StrictOrder MRFlags = C.NCCL_NET_MR_FLAG_FORCE_SO
	NeverReset  MRFlags = C.NCCL_NET_MR_FLAG_SIGNAL_NEVER_RESET
)

// SignalOp is what a signal does to its word.
type SignalOp uint32

// The operations.
const (
	Inc SignalOp = C.NCCL_NET_SIGNAL_OP_INC
	Add SignalOp = C.NCCL_NET_SIGNAL_OP_ADD
)

// Config describes a context object. Each table takes the fields that it knows.
type Config struct {
	Contexts, QueueDepth, TrafficClass, RankStride int
}

// Contexts returns the usual configuration with n context indices.
func Contexts(n int) Config { return Config{Contexts: n, TrafficClass: NoTrafficClass, RankStride: 1} }

func (cfg Config) call(op uint32, object ref) *call {
	return &call{op: op, object: object, contexts: C.int(cfg.Contexts), queue_depth: C.int(cfg.QueueDepth),
		traffic_class: C.int(cfg.TrafficClass), rank_stride: C.int(cfg.RankStride)}
}

// Coll is one rank's collComm.
type Coll struct {
	*resource
	Plugin *Plugin

	ref ref
}

// Join calls the collective connect. Only GIN v12 reads cfg here.
func (p *Plugin) Join(l *Listener, handles []Handle, rank int, cfg Config) (*Coll, error) {
	placed, err := p.placeHandles(handles...)
	if err != nil {
		return nil, err
	}
	defer placed.release()
	c := cfg.call(C.OP_CONNECT, l.ref)
	c.handle, c.ranks, c.rank = ref(placed.address), C.int(len(handles)), C.int(rank)
	coll := &Coll{Plugin: p}
	if coll.ref, err = p.pointer("connect", c); err != nil {
		return nil, err
	}
	coll.resource = p.Process.own(p.resource, func() error {
		return p.call("closeColl", &call{op: C.OP_CLOSE_COLL, object: coll.ref})
	})
	return coll, nil
}

// FlushesOnAnySignal calls getRmaProperties.
func (c *Coll) FlushesOnAnySignal() (bool, error) {
	answer, err := c.Plugin.number("getRmaProperties", &call{op: C.OP_RMA_PROPERTIES, object: c.ref})
	return answer != 0, err
}

// Register calls the collective regMrSym, or regMrSymDmaBuf for [DMABuf] memory.
func (c *Coll) Register(s Span, flags MRFlags) (*Region, error) {
	r, err := c.Plugin.register(c.resource, c.ref, s, flags)
	if err == nil && (r.mhandle == 0 || r.mhandle>>63 != 0) {
		return nil, fmt.Errorf("regMrSym: mhandle %#x cannot pass through a GPU descriptor", r.mhandle)
	}
	return r, err
}

// Context is a context object or, before GIN v13, the collComm in its place.
type Context struct {
	*resource
	coll *Coll
	ref  ref
}

// CreateContext calls the collective createContext, where NCCL would.
func (c *Coll) CreateContext(cfg Config) (*Context, error) {
	p := c.Plugin
	if p.Table.Version < 13 {
		return &Context{p.Process.own(c.resource, func() error { return nil }), c, c.ref}, nil
	}
	object, err := p.pointer("createContext", cfg.call(C.OP_CREATE_CONTEXT, c.ref))
	if err != nil {
		return nil, err
	}
	return &Context{coll: c, ref: object, resource: p.Process.own(c.resource, func() error {
		return p.call("destroyContext", &call{op: C.OP_DESTROY_CONTEXT, object: object})
	})}, nil
}

// Op is a put or a get. Its spans are all cut from the caller's own windows: Remote and
// Signal stand for the same offsets at Rank. The zero Span passes a NULL handle.
type Op struct {
	Rank, Index int
	// Local gives the size.
	Local, Remote Span
	// A SignalOp other than zero makes a put an iputSignal.
	SignalOp SignalOp
	Signal   Span
	Value    uint64
	Weak     bool
	// Aggregate hints that more follows, from RMA v15.
	Aggregate bool
}

func (x *Context) post(name string, kind uint32, op Op) (*Request, error) {
	c := call{
		op: kind, object: x.ref, rank: C.int(op.Rank), index: C.int(op.Index),
		local: op.Local.byOffset(), remote: op.Remote.byOffset(), signal: op.Signal.byOffset(),
		signal_op: C.uint32_t(op.SignalOp), signal_value: C.uint64_t(op.Value), strong: C.bool(!op.Weak),
	}
	if op.Aggregate {
		c.opt_flags = C.ncclRmaOptFlagsAggregateRequests
	}
	r, err := x.coll.Plugin.post(name, &c, Request{comm: x.coll.ref})
	if r == nil && err == nil {
		err = fmt.Errorf("%s: a NULL request, which NCCL cannot retry", name)
	}
	return r, err
}

// Put calls iput or iputSignal.
func (x *Context) Put(op Op) (*Request, error) {
	if op.SignalOp != 0 {
		return x.post("iputSignal", C.OP_IPUT_SIGNAL, op)
	}
	return x.post("iput", C.OP_IPUT, op)
}

// Get calls iget.
func (x *Context) Get(op Op) (*Request, error) { return x.post("iget", C.OP_IGET, op) }

// Flush calls iflush. A nil request means "finished".
func (x *Context) Flush(index, rank int, signals Span) (*Request, error) {
	c := call{op: C.OP_IFLUSH, object: x.ref, index: C.int(index), rank: C.int(rank), item: ref(signals.mhandle)}
	return x.coll.Plugin.post("iflush", &c, Request{comm: x.coll.ref})
}

// Progress calls the progress entry, if the table has one.
func (x *Context) Progress() error {
	return optional(x.coll.Plugin.call("progress", &call{op: C.OP_PROGRESS, object: x.ref}))
}

// Failed calls queryLastError.
func (x *Context) Failed() (bool, error) {
	answer, err := x.coll.Plugin.number("queryLastError", &call{op: C.OP_LAST_ERROR, object: x.ref})
	return answer != 0, err
}
