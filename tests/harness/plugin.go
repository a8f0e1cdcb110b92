package harness

// #include "call.h"
import "C"

import (
	"cmp"
	"fmt"
	"unsafe"
)

// NoTrafficClass leaves the traffic class to the plugin.
const NoTrafficClass = C.NCCL_NET_TRAFFIC_CLASS_UNDEF

// Plugin is one init of a table in one process, as one NCCL communicator has it.
type Plugin struct {
	*resource
	Process *Process
	Table   Table
	// Bare makes calls pass NULL wherever some NCCL release does: for device
	// handles, profiler handles and the sizes of test.
	Bare bool

	ctx          ref
	trafficClass int
}

// Init calls the table's init. The test's end finalizes the result, unless Close has.
func (p *Process) Init(table Table, trafficClass int) (*Plugin, error) {
	pl := &Plugin{Process: p, Table: table, trafficClass: trafficClass}
	c := call{op: C.OP_INIT, comm_id: 0x6b65656c}
	if err := pl.call("init", &c); err != nil {
		return nil, err
	}
	pl.ctx = c.out
	pl.resource = p.own(nil, func() error {
		if table.Family == Net && table.Version < 11 {
			return nil
		}
		return pl.call("finalize", &call{op: C.OP_FINALIZE})
	})
	return pl, nil
}

// Open is Init for a test that needs it to succeed.
func (p *Process) Open(table Table) *Plugin {
	p.world.T.Helper()
	pl, err := p.Init(table, NoTrafficClass)
	p.world.Must(err)
	return pl
}

// WithContext returns a view of p that passes the context of other, or NULL if other is nil.
func (p *Plugin) WithContext(other *Plugin) *Plugin {
	view := *p
	view.ctx = 0
	if other != nil {
		view.ctx = other.ctx
	}
	return &view
}

// WithForeignContext returns a view of p whose context points at b, like that of another plugin.
func (p *Plugin) WithForeignContext(b *Buffer) *Plugin {
	view := *p
	view.ctx = ref(b.address)
	return &view
}

// FinalizeNull calls finalize with a NULL context.
func (p *Plugin) FinalizeNull() error {
	return p.WithContext(nil).call("finalize", &call{op: C.OP_FINALIZE})
}

func (p *Plugin) call(name string, c *call) error {
	c.family, c.version = uint32(p.Table.Family), C.int(p.Table.Version)
	c.ctx, c.omit_optional = p.ctx, C.bool(p.Bare)
	if c.op != C.OP_CREATE_CONTEXT {
		c.traffic_class = C.int(p.trafficClass)
	}
	command := invoke{p.Table, bytesOf(c)}
	err := p.Process.Do(&command)
	if copy(bytesOf(c), command.Call); err == nil && c.result != 0 {
		err = Result(c.result)
	}
	if err != nil {
		return fmt.Errorf("%s: %w", name, err)
	}
	return nil
}

// pointer makes a call that must overwrite what c.out holds, and returns what it stored.
func (p *Plugin) pointer(name string, c *call) (ref, error) {
	preset := cmp.Or(c.out, staleRef)
	c.out = preset
	if err := p.call(name, c); err != nil {
		return 0, err
	}
	if c.out == preset {
		return 0, fmt.Errorf("%s: %w", name, Unwritten)
	}
	return c.out, nil
}

// number is pointer for an int output.
func (p *Plugin) number(name string, c *call) (int, error) {
	c.number = staleNumber
	if err := p.call(name, c); err != nil {
		return 0, err
	}
	if c.number == staleNumber {
		return 0, fmt.Errorf("%s: %w", name, Unwritten)
	}
	return int(c.number), nil
}

// Name returns the table's name.
func (p *Plugin) Name() (string, error) {
	address, err := p.pointer("name", &call{op: C.OP_NAME})
	if err != nil {
		return "", err
	}
	return p.Process.StringAt(uint64(address))
}

// Devices calls devices.
func (p *Plugin) Devices() (int, error) { return p.number("devices", &call{op: C.OP_DEVICES}) }

// Properties are those of any version. What a version lacks is zero.
type Properties struct {
	Name, PCIPath string
	// NameAt is where the name lies, which NCCL reads long after the call.
	NameAt                    uint64
	GUID                      uint64
	Memory                    MemoryType
	RegIsGlobal, ForceFlush   int
	Speed, Port               int
	Latency                   float32
	MaxComms, MaxRecvs        int
	DeviceType, DeviceVersion int
	Members                   []int
	MaxP2P, MaxColl           uint64
	MaxMultiRequest           int
	Rail, Plane               int
}

// Properties calls getProperties.
func (p *Plugin) Properties(dev int) (Properties, error) {
	c := call{op: C.OP_PROPERTIES, dev: C.int(dev)}
	if err := p.call("getProperties", &c); err != nil {
		return Properties{}, err
	}
	from := c.props
	props := Properties{
		NameAt: uint64(from.name), GUID: uint64(from.guid), Memory: MemoryType(from.ptr_support),
		RegIsGlobal: int(from.reg_is_global), ForceFlush: int(from.force_flush),
		Speed: int(from.speed), Port: int(from.port), Latency: float32(from.latency),
		MaxComms: int(from.max_comms), MaxRecvs: int(from.max_recvs),
		DeviceType: int(from.device_type), DeviceVersion: int(from.device_version),
		MaxP2P: uint64(from.max_p2p), MaxColl: uint64(from.max_coll),
		MaxMultiRequest: int(from.max_multi_request), Rail: int(from.rail), Plane: int(from.plane),
	}
	if c.count < 0 || int(c.count) > len(c.members) {
		return props, fmt.Errorf("getProperties: %d members: %w", c.count, Unwritten)
	}
	for _, member := range c.members[:c.count] {
		props.Members = append(props.Members, int(member))
	}
	var nameErr, pathErr error
	props.Name, nameErr = p.Process.StringAt(props.NameAt)
	props.PCIPath, pathErr = p.Process.StringAt(uint64(from.pci_path))
	return props, cmp.Or(nameErr, pathErr)
}

// Handle is what listen gives a peer to connect with.
type Handle [C.NCCL_NET_HANDLE_MAXSIZE]byte

// Listener is a listenComm.
type Listener struct {
	*resource
	Handle Handle

	plugin *Plugin
	ref    ref
}

// Listen calls listen, with a handle that is not zeroed and is overwritten afterwards.
func (p *Plugin) Listen(dev int) (*Listener, error) {
	l := &Listener{plugin: p}
	scratch, err := p.Process.alloc(len(l.Handle), Host)
	if err != nil {
		return nil, err
	}
	defer scratch.release()
	if err := scratch.Fill(1); err != nil {
		return nil, err
	}
	if l.ref, err = p.pointer("listen", &call{op: C.OP_LISTEN, dev: C.int(dev), handle: ref(scratch.address)}); err != nil {
		return nil, err
	}
	l.resource = p.Process.own(p.resource, func() error {
		return p.call("closeListen", &call{op: C.OP_CLOSE_LISTEN, object: l.ref})
	})
	data, err := scratch.Read()
	copy(l.Handle[:], data)
	return l, err
}

// placeHandles copies handles into the plugin's process.
func (p *Plugin) placeHandles(handles ...Handle) (*Buffer, error) {
	data := unsafe.Slice(&handles[0][0], len(handles)*len(Handle{}))
	b, err := p.Process.alloc(len(data), Host)
	if err != nil {
		return nil, err
	}
	return b, b.Write(data)
}

// Region is a registration: an mhandle, or a window of a group.
type Region struct {
	*resource
	// Span is all of the registered memory.
	Span
}

// register is regMr, regMrSym or their dma-buf forms, whichever the table and the memory call for.
func (p *Plugin) register(owner *resource, object ref, s Span, flags MRFlags) (*Region, error) {
	c := call{op: C.OP_REG, object: object, memory_type: C.int(s.memory), mr_flags: C.uint64_t(flags)}
	c.spans[0] = s.byAddress()
	name := "regMr"
	if s.memory == DMABuf || s.memory == HostDMABuf {
		export := exportDMABuf{Address: s.buffer.address}
		if err := p.Process.Do(&export); err != nil {
			return nil, err
		}
		// NCCL closes the descriptor as soon as the call returns.
		defer p.Process.tidy(&closeFile{export.FD})
		name, c.op, c.memory_type = "regMrDmaBuf", C.OP_REG_DMABUF, C.int(cmp.Or(s.memory&Host, CUDA))
		c.fd, c.fd_offset = C.int(export.FD), C.uint64_t(export.Offset+s.start)
	}
	if err := p.call(name, &c); err != nil {
		return nil, err
	}
	s.mhandle, s.origin = uint64(c.out), s.start
	return &Region{Span: s, resource: p.Process.own(owner, func() error {
		return p.call("deregMr", &call{op: C.OP_DEREG, object: object, item: c.out})
	})}, nil
}

func (s Span) byAddress() C.struct_harness_span {
	span := C.struct_harness_span{mhandle: ref(s.mhandle), size: C.uint64_t(s.Size), tag: C.int(s.Tag)}
	if s.buffer != nil {
		span.at = C.uint64_t(s.Address())
	}
	return span
}

func (s Span) byOffset() C.struct_harness_span {
	return C.struct_harness_span{mhandle: ref(s.mhandle), at: C.uint64_t(s.start - s.origin), size: C.uint64_t(s.Size)}
}

// Request is an operation in flight. The nil Request is a NULL one.
type Request struct {
	// Sizes is what test reported when a send or receive finished.
	Sizes []int

	plugin    *Plugin
	comm, ref ref
	queue     *Comm // nil for a one-sided request
	sizes     int   // how many test is to report
	receive   bool
	done      bool
}

func (p *Plugin) post(name string, c *call, r Request) (*Request, error) {
	var err error
	if r.ref, err = p.pointer(name, c); r.ref == 0 {
		return nil, err
	}
	r.plugin = p
	return &r, nil
}

// Test calls test, unless the request is known to have finished.
func (r *Request) Test() (done bool, err error) {
	if r == nil || r.done {
		return true, nil
	}
	p := *r.plugin
	p.Bare = p.Bare || r.sizes == 0
	c := call{op: C.OP_TEST, object: r.comm, item: r.ref}
	for i := range c.sizes {
		c.sizes[i] = staleNumber
	}
	finished, err := p.number("test", &c)
	if finished == 0 {
		return false, err
	}
	r.done = true
	for i, size := range c.sizes {
		if i < r.sizes && !p.Bare {
			r.Sizes = append(r.Sizes, int(size))
		} else if size != staleNumber {
			return true, fmt.Errorf("test: size %d of %d: %w", i, r.sizes, Overrun)
		}
	}
	if r.receive {
		return true, optional(p.call("irecvConsumed", &call{op: C.OP_IRECV_CONSUMED, object: r.comm, item: r.ref, count: C.int(r.sizes)}))
	}
	return true, nil
}
