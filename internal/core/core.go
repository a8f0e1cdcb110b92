// Package core is one instance of Keel: the settings, devices and control channel
// that its connections and groups share. Instances know nothing of each other.
package core

import (
	"fmt"
	"slices"
	"strings"
	"sync"

	"keel/internal/errs"
	"keel/internal/fabric"
	"keel/internal/journal"
	"keel/internal/ledger"
	"keel/internal/logging"
	"keel/internal/mem"
	"keel/internal/peer"
	"keel/internal/settings"
	"keel/internal/sock"
	"keel/internal/stat"
	"keel/internal/stream"
	"keel/internal/undo"
	"keel/internal/version"
)

// Instance is what [Open] returns.
type Instance struct {
	Settings *settings.Settings
	Ledger   *ledger.Ledger
	Log      logging.Func
	// Transport is Verbs or TCP.
	Transport settings.Transport
	// Inventory is for [Reopen].
	Inventory Inventory
	// Fabric is nil on TCP.
	Fabric  *fabric.Fabric
	Memory  *mem.Registry
	Node    *peer.Node
	Monitor *stat.Monitor
	Journal *journal.Journal
	// Streams is nil on verbs.
	Streams *stream.Hub

	undo undo.Stack

	mu       sync.Mutex
	holds    int // calls of Close that are due before the last
	devices  []*Device
	physical int
	retired  bool // the fused devices are not listed
}

// Open reads the settings and chooses the transport and its devices.
func Open(env settings.Env, l *ledger.Ledger, log logging.Func) (*Instance, error) {
	return Reopen(Inventory{}, env, l, log)
}

// Reopen is [Open] with the devices of an earlier instance, as far as the settings that choose them are the same.
func Reopen(earlier Inventory, env settings.Env, l *ledger.Ledger, log logging.Func) (_ *Instance, err error) {
	s, warnings, err := settings.Load(env)
	logEach(log.Warnf, warnings)
	if err != nil {
		return nil, err
	}
	all, err := earlier.listInterfaces(s, log)
	if err != nil {
		return nil, err
	}
	events := journal.New(s.DumpDir, log)
	log = events.Log()
	in := &Instance{Settings: s, Ledger: l, Log: log, Journal: events, Transport: settings.TCP}
	in.Memory = mem.NewRegistry(l, s.IB.RelaxedOrdering != 0)
	defer in.undo.OnError(&err)
	if s.AllowsVerbs() {
		f := fabric.Open(s, l, log, earlier.portsFor(s))
		in.Inventory.keepPorts(s, f.Inventory)
		logEach(log.Warnf, f.Surprises)
		logEach(log.Infof, f.Remarks)
		if err := in.consider(f); err != nil {
			return nil, err
		}
	}
	in.Inventory.keepInterfaces(s, all)
	interfaces := sock.Chosen(all)
	if in.Fabric != nil {
		s.OutlastRetries(env)
		in.devices = nicDevices(in.Fabric.Numbered)
	} else {
		in.devices = interfaceDevices(interfaces, s.Sysfs)
	}
	in.physical = len(in.devices)
	in.Node = peer.NewNode(s, l, log, interfaces)
	in.undo.Push(in.Node.Close)
	in.Monitor = stat.Start(s, in.Transport, l, log, in.Node, events)
	in.undo.Push(in.Monitor.Close)
	in.undo.Do(events.Close)
	if in.Fabric == nil {
		var speeds []int
		for _, d := range in.devices {
			speeds = append(speeds, d.Speed)
		}
		in.Streams = stream.NewHub(s, l, log, in.Node, in.Monitor, all, speeds)
		in.undo.Push(in.Streams.Close)
	}
	log.Infof("%s", in.summary(interfaces))
	return in, nil
}

func logEach(logf func(string, ...any), lines []string) {
	for _, line := range lines {
		logf("%s", line)
	}
}

// consider takes the fabric if it has a port, and otherwise closes it.
func (in *Instance) consider(f *fabric.Fabric) error {
	if len(f.NICs) > 0 {
		in.Transport, in.Fabric = settings.Verbs, f
		in.undo.Push(f.Close)
		for _, r := range f.Rejected {
			if r.Faulty {
				in.Log.Warnf("%s", r)
			} else if !r.Asked {
				in.Log.Infof("%s", r)
			}
		}
		for index, n := range f.Numbered {
			if n.Carrier != n {
				in.Log.Infof("%s stays device %d, as it is for NCCL, and %s carries its traffic", n.Name, index, n.Carrier.Name)
			}
		}
		return nil
	}
	if in.Settings.Transport == settings.Verbs {
		return errs.Join(fmt.Errorf("NCCL_KEEL_TRANSPORT=verbs, but no RDMA port is usable: %s", f.WhyNone()), f.Close())
	}
	if f.Declined() {
		in.Log.Infof("using TCP although this host has RDMA hardware: %s", f.WhyNone())
	} else if len(f.Rejected) > 0 {
		in.Log.Warnf("using TCP although this host has RDMA hardware: %s. NCCL_KEEL_TRANSPORT=verbs makes this an error, and =tcp silences it", f.WhyNone())
	}
	return f.Close()
}

// summary is the start-up line.
func (in *Instance) summary(interfaces []sock.Interface) string {
	var links, nics []string
	for _, i := range interfaces {
		links = append(links, fmt.Sprintf("%s %s MTU %d", i.Name, i.Addr.Addr(), i.MTU))
	}
	start := fmt.Sprintf("Keel %s, transport %s: ", version.Release, in.Transport)
	if in.Fabric == nil {
		return start + strings.Join(links, ", ") + "; GPUDirect off"
	}
	var retries []string
	for _, n := range in.Fabric.NICs {
		if !slices.Contains(retries, n.RetryText()) {
			retries = append(retries, n.RetryText())
		}
		a := n.FirstAddress
		nics = append(nics, fmt.Sprintf("%s %s MTU %d %d Gb/s GPUDirect %s", a, a.Link, a.MTU, n.Port.Speed/1000, gpuDirect(n)))
	}
	return fmt.Sprintf("%s%s; NICs retry for %s; control on %s", start, strings.Join(nics, ", "), strings.Join(retries, " or for "), strings.Join(links, ", "))
}

func gpuDirect(n *fabric.NIC) string {
	switch {
	case n.PeerMemory && n.DMABuf:
		return "peermem+dma-buf"
	case n.PeerMemory:
		return "peermem"
	case n.DMABuf:
		return "dma-buf"
	}
	return "off"
}

// Devices returns the physical devices, and then the fused ones.
func (in *Instance) Devices() []*Device {
	in.mu.Lock()
	defer in.mu.Unlock()
	if in.retired {
		return slices.Clone(in.devices[:in.physical])
	}
	return slices.Clone(in.devices)
}

// Device returns the device with an index.
func (in *Instance) Device(index int) (*Device, error) {
	in.mu.Lock()
	defer in.mu.Unlock()
	if index < 0 || index >= len(in.devices) {
		return nil, errs.Argument.Errorf("there is no device %d; this host has devices 0 to %d", index, len(in.devices)-1)
	}
	return in.devices[index], nil
}

// ErrClosed is the error of calls on an instance that has been closed.
var ErrClosed = errs.Usage.Errorf("the network has been closed")

// Hold keeps the instance and its NICs open until one more call of Close.
func (in *Instance) Hold() error {
	in.mu.Lock()
	defer in.mu.Unlock()
	if in.holds < 0 {
		return ErrClosed
	}
	in.holds++
	return nil
}

// Close gives up the hold of [Open] or of [Instance.Hold]. The last releases the instance.
func (in *Instance) Close() error {
	in.mu.Lock()
	last := in.holds == 0
	in.holds--
	in.mu.Unlock()
	if !last {
		return nil
	}
	return in.undo.Run()
}
