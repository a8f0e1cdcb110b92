//go:build parity

package settings

// What a transport does on the simulated NIC.

import (
	"fmt"
	"regexp"
	"slices"
	"strings"

	"keel/tests/harness"
	"keel/tests/simnic"
	"keel/verbs"
)

type inspectNIC struct {
	QPs []simnic.QP
	MRs []simnic.MR
}

func (i *inspectNIC) Run() error {
	nic, err := simnic.Load()
	if err == nil {
		i.QPs, i.MRs = nic.QPs(), nic.MRs()
	}
	return err
}

func (s *side) nic(p *harness.Process) (state inspectNIC) {
	s.Must(p.Do(&state))
	return state
}

// worked returns the queue pairs on which work was posted during run, with its counts.
func (s *side) worked(p *harness.Process, run func()) (used []simnic.QP) {
	before := map[uint32]simnic.QP{}
	for _, qp := range s.nic(p).QPs {
		before[qp.Number] = qp
	}
	run()
	for _, qp := range s.nic(p).QPs {
		qp.SendWRs -= before[qp.Number].SendWRs
		qp.Bytes -= before[qp.Number].Bytes
		if qp.Bytes > 0 {
			used = append(used, qp)
		}
	}
	return used
}

// Keel adds the port to the name of a device's later ones.
var portSuffix = regexp.MustCompile(`_p\d+$`)

func describeDevices(devices []harness.Properties) string {
	var lines []string
	for _, d := range devices {
		// NCCL only compares GUIDs, and its own are in another byte order.
		card := slices.IndexFunc(devices, func(other harness.Properties) bool { return other.GUID == d.GUID })
		lines = append(lines, fmt.Sprintf("{%s at %q, card %d, port %d, %d Mbit/s, rail %d, plane %d}",
			portSuffix.ReplaceAllString(d.Name, ""), d.PCIPath, card, d.Port, d.Speed, d.Rail, d.Plane))
	}
	return strings.Join(lines, " ")
}

// describeQPs lists the distinct attributes. A packet without a global header has no GID and no traffic class.
func describeQPs(qps []simnic.QP) string {
	var lines []string
	for _, qp := range qps {
		line := fmt.Sprintf("{%s:%d pkey %d, sl %d, timeout %d, retries %d, ece %#x", qp.Device, qp.Port, qp.PKey, qp.SL, qp.Timeout, qp.Retries, qp.ECE)
		if qp.Global {
			line += fmt.Sprintf(", gid %d to %s, tc %d", qp.GIDIndex, qp.GID, qp.TrafficClass)
		}
		lines = append(lines, line+"}")
	}
	slices.Sort(lines)
	return strings.Join(slices.Compact(lines), " ")
}

const (
	viaTCP = "NCCL goes on to TCP"
	// message is above the default threshold of adaptive routing.
	message = 64 << 10
)

// openVerbs returns the net table and its devices, or no devices if the job would run on TCP.
// The table is nil if the built-in's init fails.
func (s *side) openVerbs(p *harness.Process) (*harness.Plugin, []harness.Properties) {
	plugin, err := p.Init(s.table(builtinIB), harness.NoTrafficClass)
	if err != nil && s.isBuiltin() {
		return nil, nil
	}
	s.Must(err)
	devices := s.devices(plugin)
	if len(devices) > 0 && devices[0].RegIsGlobal == 0 {
		return plugin, nil
	}
	return plugin, devices
}

// watchVerbs lists the devices, and has visit try them. A list on which the built-in can
// do nothing is not asked of Keel, which may do better on TCP.
func (s *side) watchVerbs(p *harness.Process, visit func(*harness.Plugin, []harness.Properties) (worked bool)) {
	var plugin *harness.Plugin
	var devices []harness.Properties
	s.step("start", func() string {
		plugin, devices = s.openVerbs(p)
		return "starts"
	})
	// The built-in gives up RDMA altogether over some values, and Keel need not.
	if s.isBuiltin() && plugin == nil && s.env(p)["NCCL_IB_DISABLE"] == "" {
		return
	}
	s.step("devices", func() string {
		if devices == nil {
			return viaTCP
		}
		return describeDevices(devices)
	})
	if devices != nil && !visit(plugin, devices) && s.isBuiltin() {
		delete(s.facts, "devices")
	}
}

// watchSettings connects the first two devices of each link layer.
func (s *side) watchSettings(p *harness.Process, withInline bool) {
	s.watchVerbs(p, func(plugin *harness.Plugin, devices []harness.Properties) (worked bool) {
		for _, layer := range []string{"mlx5", "ibp"} {
			var ends []int
			for i, d := range devices {
				if strings.HasPrefix(d.Name, layer) {
					ends = append(ends, i)
				}
			}
			if len(ends) > 0 {
				worked = s.watchLink(layer, plugin, ends[0], ends[min(1, len(ends)-1)], withInline) || worked
			}
		}
		if worked && len(devices) > 1 {
			s.step("fusing", func() string {
				_, err := plugin.Fuse(0, 1)
				return fmt.Sprint(err == nil)
			})
		}
		return worked
	})
}

func (s *side) watchLink(layer string, plugin *harness.Plugin, from, to int, withInline bool) bool {
	p := plugin.Process
	var link *harness.Link
	var used []simnic.QP
	if !s.step(layer+" queue pairs", func() string {
		link = s.Connect(plugin, from, plugin, to)
		used = s.worked(p, func() { link.Prove(message) })
		return describeQPs(used)
	}) {
		return false
	}
	carries := func(qp simnic.QP) bool { return qp.Bytes > 100 }
	s.step(layer+" message", func() string {
		var shares []string
		for _, qp := range used {
			if carries(qp) {
				shares = append(shares, fmt.Sprintf("%d bytes in %d requests", qp.Bytes, qp.SendWRs))
			}
		}
		slices.Sort(shares)
		return strings.Join(shares, ", ")
	})
	s.step(layer+" turns", func() string {
		const messages = 8
		used := s.worked(p, func() {
			for range messages {
				link.Prove(1024)
			}
		})
		return fmt.Sprint(len(slices.DeleteFunc(used, func(qp simnic.QP) bool { return qp.Bytes < 1024 })), " queue pairs")
	})
	if withInline {
		s.step(layer+" inline", func() string { return fmt.Sprint(used[0].MaxInline > 0) })
	}
	s.step(layer+" GPU memory", func() string {
		region := link.Recv.Memory(message, harness.CUDA)
		relaxed := slices.ContainsFunc(s.nic(p).MRs, func(mr simnic.MR) bool { return mr.GPU && verbs.Access(mr.Access)&verbs.RelaxedOrdering != 0 })
		flush, err := link.Recv.Iflush(region.Span)
		s.Must(err)
		s.Wait(flush)
		return fmt.Sprintf("relaxed %t, flushed %t", relaxed, flush != nil)
	})
	return true
}

// watchPut sends a one-sided put between two ranks on the first device.
func (s *side) watchPut(p *harness.Process) {
	s.step("put", func() string {
		table := s.table(builtinRMA)
		group := s.Meet([]*harness.Plugin{p.Open(table), p.Open(table)}, 0).Connect(harness.Contexts(1))
		contexts, windows := group.Contexts(harness.Contexts(1)), group.Windows(message, harness.Host, 0)
		used := s.worked(p, func() {
			put, err := contexts[0].Put(harness.Op{Rank: 1, Local: windows[0].Span, Remote: windows[0].Span})
			s.Must(err)
			s.Wait(put)
		})
		return describeQPs(slices.DeleteFunc(used, func(qp simnic.QP) bool { return qp.Bytes < message }))
	})
}
