package simnic

// #include "control.h"
import "C"

import (
	"cmp"
	"fmt"
	"net/netip"
	"os"
	"slices"
	"time"
	"unsafe"

	"golang.org/x/sys/unix"
)

// Config is a host's RDMA hardware. The zero Config has no devices.
type Config struct {
	Devices []Device
	// Peermem lets ibv_reg_mr take GPU memory, and shows nvidia_peermem in sysfs.
	Peermem bool
	// MaxRegistered, unless 0, is how many bytes may be registered before ENOMEM.
	MaxRegistered uint64
	// MaxPinned is the argument of [NIC.LimitPinned].
	MaxPinned int
	// ControlDelay is how long each control call takes: see [NIC.DelayCalls].
	ControlDelay time.Duration
	// ResolveTimeout, unless 0, makes RTR on RoCE look for its neighbour, as the kernel does. If
	// that is on another network, or either port does not carry, the call sleeps for this long and
	// gives ETIMEDOUT. Linux waits for a second.
	ResolveTimeout time.Duration
	// Sysfs is an empty directory in which to make up a sysfs tree, or "" for none. One
	// that holds a tree already is used as it is, which saves milliseconds.
	Sysfs string

	// Seed and MaxDelay are the arguments of [NIC.SetMode]. The default is fast mode.
	Seed     uint64
	MaxDelay time.Duration
	// RetryDelay is the argument of [NIC.SetRetryDelay], by default 50 ms.
	RetryDelay time.Duration
}

// Device is one NIC. Fields left zero get the defaults given, where i is its position.
type Device struct {
	Name string // "sim<i>"
	GUID uint64 // a distinct one
	// Provider is whose quirks it has.
	Provider Provider
	// PCI is its directory below devices/ in sysfs, such as
	// "pci0000:00/0000:00:01.0/0000:01:00.0". By default each has its own root port.
	PCI   string
	Ports []Port // one
	// NUMANode is what sysfs says of its CPU.
	NUMANode int
	// BarredFromGPU lets it register GPU memory and fails every access to that, as PCI ACS can.
	BarredFromGPU bool
	// Virtual leaves it without a place on any bus, like Soft-RoCE.
	Virtual bool
	// OpenError makes ibv_open_device fail.
	OpenError unix.Errno

	MaxQPs    int // 2^18
	MaxWRs    int // 32768
	MaxCQEs   int // 2^22 - 1
	MaxReads  int // 16
	MaxInline int // 512; negative for none
	NoAtomics bool
	DMABuf    bool
	// Unordered lets the pieces of a torn write land in any order even in strictly ordered
	// memory. Verbs promises rising order only where ibv_query_qp_data_in_order says so.
	// NCCL's own transport polls the end of a credit, and is not safe on such a device.
	Unordered bool
	// Truncates keeps the low bits of a timeout, retry count or service level that is
	// out of range, as mlx5 does, and counts no violation.
	Truncates bool
	// ECE is the options that the device offers, or 0 if it lacks ECE.
	ECE uint32
}

// Port is one port of a device.
type Port struct {
	InfiniBand bool // else RoCE
	OtherLink  bool // neither, like EFA
	Down       bool
	NeedsGRH   bool
	LID        uint16 // a distinct one on InfiniBand, 0 on RoCE
	MTU        int    // 4096
	Speed      int    // Mbit/s: 100000
	MaxMessage uint32 // 1 GiB, or the provider's
	// GIDs is the start of a table of 32. By default index 0 is link-local, and on
	// RoCE index 1 is 10.<Network>.<i>.<port>; both are v2.
	GIDs []GID
	// ForeignGIDs is how many of them, from 0 on, are the host's as DOCA-OFED shows them in
	// a macvlan pod: verbs lists them, sysfs answers EINVAL for their type, and RTR gives ENODEV.
	ForeignGIDs int
	// EffectiveSpeed is the Mbit/s that ibv_query_port_speed reports, or 0 if the driver lacks it.
	EffectiveSpeed int
	// Network is the rail. Only ports on the same one reach each other.
	Network int
	// Routed drops what is sent from a RoCE v1 or link-local GID.
	Routed bool
	// NoRouter lets only those addresses resolve that are in the source GID's subnet, a /24 or /64.
	// It needs [Config.ResolveTimeout].
	NoRouter bool
}

// GID is an entry of a port's table. The zero GID is a hole.
type GID struct {
	IP      netip.Addr
	Version int // of RoCE
}

// V1 returns a RoCE v1 entry.
func V1(ip string) GID { return GID{netip.MustParseAddr(ip), 1} }

// V2 returns a RoCE v2 entry, which also serves on InfiniBand.
func V2(ip string) GID { return GID{netip.MustParseAddr(ip), 2} }

// Default returns two RoCE devices, sim0 and sim1, that reach each other.
func Default() Config { return Config{Devices: make([]Device, 2)} }

// Unordered returns c with every device [Device.Unordered].
func (c Config) Unordered() Config {
	return c.eachDevice(func(d *Device) { d.Unordered = true })
}

func (c Config) eachDevice(change func(*Device)) Config {
	c.Devices = slices.Clone(c.Devices)
	for i := range c.Devices {
		change(&c.Devices[i])
	}
	return c
}

// Rails returns n RoCE devices, each of which reaches only itself.
func Rails(n int) Config {
	c := Config{Devices: make([]Device, n)}
	for i := range c.Devices {
		c.Devices[i].Ports = []Port{{Network: i}}
	}
	return c
}

// Configure replaces the hardware and resets the faults, totals and violations.
// Devices that are still open go on working among themselves, but can no longer
// be named, and their objects are not counted.
func (n *NIC) Configure(c Config) error {
	topology, devices, ports, err := c.layOut()
	if err != nil {
		return err
	}
	n.sysfs = C.GoString(&topology.sysfs[0])
	if errno := C.call_configure(n.lib, &topology, unsafe.SliceData(devices), unsafe.SliceData(ports)); errno != 0 {
		return fmt.Errorf("configuring the simulated NIC: %w", unix.Errno(errno))
	}
	n.SetMode(c.Seed, c.MaxDelay)
	n.SetRetryDelay(cmp.Or(c.RetryDelay, 50*time.Millisecond))
	n.DelayCalls("", c.ControlDelay)
	n.LimitPinned(c.MaxPinned)
	n.Reset()
	return nil
}

// layOut makes up the sysfs tree, and returns the arguments of simnic_configure.
func (c Config) layOut() (topology C.struct_simnic_topology, devices []C.struct_simnic_device, ports []C.struct_simnic_port, err error) {
	c.Devices = slices.Clone(c.Devices)
	for i := range c.Devices {
		d := &c.Devices[i]
		d.setDefaults(i)
		devices = append(devices, d.toC())
		for _, p := range d.Ports {
			port, err := p.toC()
			if err != nil {
				return topology, nil, nil, fmt.Errorf("%s: %w", d.Name, err)
			}
			ports = append(ports, port)
		}
	}
	topology = C.struct_simnic_topology{devices: C.int(len(devices)), peermem: C.bool(c.Peermem), max_registered: C.uint64_t(c.MaxRegistered)}
	topology.resolve_ns = C.uint64_t(c.ResolveTimeout)
	setText(topology.sysfs[:], cmp.Or(c.Sysfs, "/nonexistent"))
	return topology, devices, ports, c.writeSysfs()
}

// Save makes up the sysfs tree, and writes the hardware to a file for a program in
// another language. The file holds the three arguments of simnic_configure, back to back.
func (c Config) Save(path string) error {
	topology, devices, ports, err := c.layOut()
	if err != nil {
		return err
	}
	return os.WriteFile(path, slices.Concat(bytesOf([]C.struct_simnic_topology{topology}), bytesOf(devices), bytesOf(ports)), 0o644)
}

func bytesOf[T any](structs []T) []byte {
	var one T
	return unsafe.Slice((*byte)(unsafe.Pointer(unsafe.SliceData(structs))), len(structs)*int(unsafe.Sizeof(one)))
}

// SetMode with seed 0 selects fast mode, in which work is done inside the call
// that posts it. Any other seed delays each request and its acknowledgement by
// up to maxDelay (100 µs if 0), so that queue pairs overtake each other while
// each keeps its order. The seed fixes the delays, not the timing of threads.
//
// A seed also tears every other write: some pieces land, and the rest after half of maxDelay.
// A piece is an aligned line of 128 bytes, or an aligned word where the write covers no
// whole line. In strictly ordered memory the early pieces are the first ones, unless the
// device is [Device.Unordered]. In memory with relaxed ordering they are any.
func (n *NIC) SetMode(seed uint64, maxDelay time.Duration) {
	C.call_set_mode(n.lib, C.uint64_t(seed), C.uint64_t(cmp.Or(maxDelay, 100*time.Microsecond)))
}

// SetRetryDelay sets how long a request that gets no answer is retried before it
// fails with IBV_WC_RETRY_EXC_ERR. It goes through if its path returns sooner.
// A peer that is not yet ready to receive gets the queue pair's own timeout.
func (n *NIC) SetRetryDelay(d time.Duration) { C.call_set_retry_delay(n.lib, C.uint64_t(d)) }

func (d *Device) setDefaults(i int) {
	d.Name = cmp.Or(d.Name, fmt.Sprintf("sim%d", i))
	d.GUID = cmp.Or(d.GUID, 0x0200_5100_0000_0001+uint64(i))
	d.PCI = cmp.Or(d.PCI, fmt.Sprintf("pci0000:00/0000:00:%02x.%d/0000:%02x:00.0", i/8+1, i%8, i+1))
	if d.Ports = slices.Clone(d.Ports); len(d.Ports) == 0 {
		d.Ports = []Port{{}}
	}
	for j := range d.Ports {
		p := &d.Ports[j]
		p.MaxMessage = cmp.Or(p.MaxMessage, d.Provider.maxMessage())
		if p.InfiniBand {
			p.LID = cmp.Or(p.LID, uint16(i<<7+j+1))
		}
		if p.GIDs != nil {
			continue
		}
		p.GIDs = []GID{V2(fmt.Sprintf("fe80::51:%x:%x", i, j+1))}
		if !p.InfiniBand {
			p.GIDs = append(p.GIDs, GID{netip.AddrFrom4([4]byte{10, byte(p.Network), byte(i), byte(j + 1)}), 2})
		}
	}
}

func (d *Device) toC() C.struct_simnic_device {
	device := C.struct_simnic_device{
		guid: C.uint64_t(d.GUID), ports: C.int(len(d.Ports)), open_errno: C.int(d.OpenError),
		max_qps: C.int(cmp.Or(d.MaxQPs, 1<<18)), max_wrs: C.int(cmp.Or(d.MaxWRs, 32768)), max_cqes: C.int(cmp.Or(d.MaxCQEs, 1<<22-1)),
		max_reads: C.int(cmp.Or(d.MaxReads, 16)), max_inline: C.int(max(cmp.Or(d.MaxInline, 512), 0)),
		atomics: C.bool(!d.NoAtomics), dmabuf: C.bool(d.DMABuf), unordered: C.bool(d.Unordered), ece_options: C.uint32_t(d.ECE),
		truncates: C.bool(d.Truncates), barred_from_gpu: C.bool(d.BarredFromGPU),
	}
	d.Provider.apply(&device)
	setText(device.name[:], d.Name)
	return device
}

// links gives the codes of width and lane speed for each speed in Mbit/s.
var links = map[int]struct{ width, lane int }{
	2500: {1, 1}, 10000: {1, 4}, 25000: {1, 32}, 40000: {2, 4}, 50000: {1, 64}, 56000: {2, 16},
	100000: {2, 32}, 200000: {2, 64}, 400000: {2, 128}, 800000: {2, 256},
}

func (p Port) toC() (C.struct_simnic_port, error) {
	link, ok := links[cmp.Or(p.Speed, 100000)]
	if !ok || len(p.GIDs) > C.SIMNIC_GIDS {
		return C.struct_simnic_port{}, fmt.Errorf("no port has %d Mbit/s and %d GIDs", p.Speed, len(p.GIDs))
	}
	port := C.struct_simnic_port{
		infiniband: C.bool(p.InfiniBand), other_link: C.bool(p.OtherLink), down: C.bool(p.Down), needs_grh: C.bool(p.NeedsGRH), routed: C.bool(p.Routed), no_router: C.bool(p.NoRouter),
		lid: C.uint16_t(p.LID), width: C.uint8_t(link.width), speed: C.uint32_t(link.lane), network: C.int(p.Network),
		mtu: C.uint32_t(cmp.Or(p.MTU, 4096)), max_message: C.uint32_t(p.MaxMessage),
		foreign_gids: C.uint8_t(p.ForeignGIDs), effective_speed: C.uint16_t(p.EffectiveSpeed / 100),
	}
	for i, g := range p.GIDs {
		port.gids[i] = g.toC()
	}
	return port, nil
}

func (g GID) toC() C.struct_simnic_gid {
	gid := C.struct_simnic_gid{version: C.uint8_t(g.Version)}
	for i, b := range g.IP.As16() {
		gid.raw[i] = C.uint8_t(b)
	}
	return gid
}
