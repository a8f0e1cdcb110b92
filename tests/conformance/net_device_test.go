package conformance

import (
	"errors"
	"fmt"
	"slices"
	"strings"
	"testing"

	"keel/tests/harness"
	"keel/tests/simnic"
)

func (s suite) devices(p *harness.Plugin) (all []harness.Properties) {
	s.T.Helper()
	for dev := range must(p.Devices())(s) {
		all = append(all, must(p.Properties(dev))(s))
	}
	return all
}

func (s suite) deviceNames(p *harness.Plugin) (names []string) {
	s.T.Helper()
	for _, d := range s.devices(p) {
		names = append(names, d.Name)
	}
	return names
}

func (s suite) maxRecvs(p *harness.Plugin) int {
	s.T.Helper()
	return must(p.Properties(0))(s).MaxRecvs
}

// hardware adjusts the simulated NIC, and adds settings.
func hardware(change func(*simnic.Config), env ...string) func(harness.Rig) harness.Rig {
	return func(r harness.Rig) harness.Rig { return r.WithNIC(change).With(env...) }
}

func named(names ...string) func(*simnic.Config) {
	return func(c *simnic.Config) {
		c.Devices = nil
		for _, name := range names {
			c.Devices = append(c.Devices, simnic.Device{Name: name})
		}
	}
}

func TestNetProperties(t *testing.T) {
	on{contract: true}.net(t, func(s suite) {
		p, v := s.open(0), s.table.Version
		all := s.devices(p)
		s.assert(len(all) > 0, "no devices")
		for dev, d := range all {
			s.assert(d.Name != "" && slices.IndexFunc(all, func(o harness.Properties) bool { return o.Name == d.Name }) == dev, "name %q is empty or repeated", d.Name)
			s.assert(must(p.Process.StringAt(d.NameAt))(s) == d.Name, "the name of device %d did not outlast later calls", dev)
			s.assert(d.PCIPath == "" || strings.HasPrefix(d.PCIPath, "/"), "pciPath is %q", d.PCIPath)
			s.assert(d.Memory&harness.Host != 0 && d.Memory < 2*harness.DMABuf, "ptrSupport is %d", d.Memory)
			s.assert(d.Speed > 0 && d.Port >= 0 && d.Latency >= 0 && d.MaxComms > 0, "bad link: %+v", d)
			s.assert(d.MaxRecvs == map[bool]int{false: 1, true: 8}[s.Rig.Verbs], "maxRecvs is %d", d.MaxRecvs)
			s.assert(d.DeviceType == 0 && d.DeviceVersion == 0, "offload is %d, version %d", d.DeviceType, d.DeviceVersion)
			s.assert(d.RegIsGlobal>>1 == 0 && d.ForceFlush>>1 == 0, "bad flags: %+v", d)
			s.assert(v < 9 || d.MaxP2P >= 1<<30 && d.MaxP2P <= 1<<40, "maxP2pBytes is %d", d.MaxP2P)
			s.assert(v < 12 || d.Rail == -1 && d.Plane == -1, "rail %d and plane %d are not unknown", d.Rail, d.Plane)
			if s.keel() {
				s.assert(v < 9 || slices.Equal(d.Members, []int{dev}), "device %d has members %v", dev, d.Members)
				s.assert(v < 9 || d.MaxColl > 0 && d.MaxColl <= 1<<40, "maxCollBytes is %d", d.MaxColl)
				s.assert(v < 11 || d.MaxMultiRequest >= 1, "maxMultiRequestSize is %d", d.MaxMultiRequest)
			}
		}
		s.Must(p.HintPeers(2))
	})
}

func TestStartUpLine(t *testing.T) {
	test := func(s suite) {
		p := s.open(0)
		s.open(0)
		s.assert(must(p.Name())(s) == "Keel", "the table is not named Keel")
		want := []string{"Keel", "(?i)tcp", `\blo\b`, "GPUDirect"}
		if s.Rig.Verbs {
			want = append([]string{"Keel", "verbs", "GID", "MTU", "GPUDirect"}, s.deviceNames(p)...)
		}
		s.assert(len(logged(p.Process, want...)) == 1, "want one line that matches %q", want)
	}
	on{}.net(t, test)
	on{}.oneSided(t, test)
}

func TestWrongDevice(t *testing.T) {
	test := func(s suite) {
		p := s.open(0)
		l := must(p.Listen(0))(s)
		for _, dev := range []int{-1, must(p.Devices())(s), 1 << 30} {
			number := fmt.Sprint(dev)
			s.fails(errorOf(p.Properties(dev)), harness.InvalidArgument)
			s.warnedOnce("device", number)
			s.fails(errorOf(p.Listen(dev)), harness.InvalidArgument)
			s.warnedOnce("device", number)
			if s.table.Family == harness.Net {
				s.fails(errorOf(must(p.Dial(dev, l.Handle))(s).Connect()), harness.InvalidArgument)
				s.warnedOnce("device", number)
			}
		}
	}
	on{}.net(t, test)
	on{}.oneSided(t, test)
}

func TestBadSetting(t *testing.T) {
	test := func(s suite) {
		s.fails(errorOf(s.Process(0).Init(s.table, harness.NoTrafficClass)), harness.InvalidUsage)
		s.warnedOnce("NCCL_KEEL_STAT", "8%s%n", "0 or 1")
		s.Process(0).Setenv("NCCL_KEEL_STAT=1")
		s.open(0)
	}
	where := on{rig: settings("NCCL_KEEL_STAT=8%s%n")}
	where.net(t, test)
	where.oneSided(t, test)
}

func TestUnsupportedSetting(t *testing.T) {
	on{newest: true, rig: settings("NCCL_IB_DATA_DIRECT=1")}.net(t, func(s suite) {
		s.open(0)
		s.open(0)
		s.warnedOnce("NCCL_IB_DATA_DIRECT")
	})
}

func TestTransportChoice(t *testing.T) {
	down := func(c *simnic.Config) { c.Devices = []simnic.Device{{Ports: []simnic.Port{{Down: true}}}} }
	for name, c := range map[string]struct {
		hardware func(*simnic.Config)
		env      []string
		device   string // or none, if init is to fail
		warning  []string
	}{
		"AutoTakesVerbs":      {named("sim0"), nil, "sim0", nil},
		"AutoWithoutHardware": {named(), nil, "lo", nil},
		"AutoWithPortDown":    {down, nil, "lo", []string{"sim0", "(?i)down", "TCP"}},
		"IBDisabled":          {named("sim0"), []string{"NCCL_IB_DISABLE=1"}, "lo", nil},
		"TCPForced":           {named("sim0"), []string{"NCCL_KEEL_TRANSPORT=tcp"}, "lo", nil},
		"VerbsRequired":       {down, []string{"NCCL_KEEL_TRANSPORT=verbs"}, "", []string{"sim0", "(?i)down"}},
	} {
		t.Run(name, func(t *testing.T) {
			rig := hardware(c.hardware, append([]string{"NCCL_KEEL_TRANSPORT="}, c.env...)...)
			on{newest: true, simulated: true, rig: rig}.net(t, func(s suite) {
				p, err := s.Process(0).Init(s.table, harness.NoTrafficClass)
				if c.warning != nil {
					s.warnedOnce(c.warning...)
				}
				if s.assert((err != nil) == (c.device == ""), "init gave %v", err); err == nil {
					s.assert(slices.Equal(s.deviceNames(p), []string{c.device}), "the devices are %q", s.deviceNames(p))
					s.Connect(p, 0, p, 0).Prove(100)
				}
			})
		})
	}
}

func TestHCAFilter(t *testing.T) {
	for filter, want := range map[string]string{
		"mlx5_1":            "mlx5_1 mlx5_10",
		"=mlx5_1":           "mlx5_1",
		"^mlx5_1":           "mlx5_0 mlx5_2",
		"^=mlx5_1,mlx5_2":   "mlx5_0 mlx5_10",
		"mlx5_0:1,mlx5_2:2": "mlx5_0",
	} {
		t.Run(filter, func(t *testing.T) {
			rig := hardware(named("mlx5_0", "mlx5_1", "mlx5_2", "mlx5_10"), "NCCL_IB_HCA="+filter)
			on{contract: true, newest: true, simulated: true, rig: rig}.net(t, func(s suite) {
				s.AllowWarnings()
				got := strings.Join(slices.Sorted(slices.Values(s.deviceNames(s.open(0)))), " ")
				s.assert(got == want, "got %q, want %q", got, want)
			})
		})
	}
}

func TestRailAndPlane(t *testing.T) {
	rig := hardware(named("a", "b"), "NCCL_IB_HCA=a:1:0:3,b::2")
	on{since: 12, simulated: true, rig: rig}.net(t, func(s suite) {
		d := s.devices(s.open(0))
		s.assert(len(d) == 2 && d[0].Rail == 0 && d[0].Plane == 3 && d[1].Rail == 2 && d[1].Plane == -1, "got %+v", d)
	})
}

var fourNICs = named("sim0", "sim1", "sim2", "sim3")

func TestFusedDevice(t *testing.T) {
	on{contract: true, since: 9, verbs: true}.net(t, func(s suite) {
		from, to := s.open(0), s.open(1)
		physical := s.devices(from)
		dev := must(from.Fuse(0, 1))(s)
		s.assert(dev == len(physical) && must(from.Devices())(s) == dev+1, "the fused device is number %d after %d", dev, len(physical))
		d, a, b := must(from.Properties(dev))(s), physical[0], physical[1]
		s.assert(d.Name == a.Name+"+"+b.Name && d.Speed == a.Speed+b.Speed && slices.Equal(d.Members, []int{0, 1}), "got %+v", d)
		s.allSizes(s.Connect(from, dev, to, must(to.Fuse(0, 1))(s)), harness.Host)
	})
}

func TestFusedDevicesOfUnequalSize(t *testing.T) {
	for _, counts := range [][2]int{{1, 2}, {2, 1}, {2, 3}, {4, 3}} {
		t.Run(fmt.Sprintf("%dTo%d", counts[0], counts[1]), func(t *testing.T) {
			on{newest: true, simulated: true, rig: hardware(fourNICs)}.net(t, func(s suite) {
				p := s.open(0)
				var devs [2]int
				for end, n := range counts {
					if n > 1 {
						devs[end] = must(p.Fuse([]int{3, 2, 1, 0}[:n]...))(s)
					}
				}
				link := s.Connect(p, devs[0], p, devs[1])
				s.allSizes(link, harness.Host)
				s.stream(link, 8, 70000)
				carriers := map[string]bool{}
				for _, qp := range s.NIC().QPs() {
					if qp.Bytes > 1<<18 {
						carriers[qp.Device] = true
					}
				}
				s.assert(len(carriers) == counts[0], "the data left through %v, want %d NICs", carriers, counts[0])
			})
		})
	}
}

func TestFusedDevicesAfterReload(t *testing.T) {
	on{since: 9, simulated: true, rig: hardware(fourNICs)}.net(t, func(s suite) {
		for _, pairs := range [][2][]int{{{0, 1}, {2, 3}}, {{3, 2}, {1, 0}}} {
			p := s.open(0)
			s.assert(must(p.Devices())(s) == 4, "a fused device outlived the last finalize")
			for i, members := range pairs {
				s.assert(must(p.Fuse(members...))(s) == 4+i, "fused devices are not numbered in turn")
			}
			// Before v11 there is no finalize, and a second init means a reload. From v11 it
			// means a second communicator, which finds the devices of the first.
			second := p
			if s.table.Version >= 11 {
				second = s.open(0)
			}
			link := s.Connect(p, 4, second, 5)
			link.Prove(100000)
			s.Must(errors.Join(link.Send.Close(), link.Recv.Close(), second.Close(), p.Close()))
		}
	})
}

// NCCL remembers the fused devices of a library that it never unloads.
func TestFusedDevicesOfAPinnedLibrary(t *testing.T) {
	on{since: 11, simulated: true, rig: settings("NCCL_NET_PLUGIN_REF_COUNT=1")}.net(t, func(s suite) {
		p := s.Spawn(harness.Options{})
		first := p.Open(s.table)
		dev := must(first.Fuse(1, 0))(s)
		s.Must(first.Close())
		second := p.Open(s.table)
		s.assert(must(second.Properties(dev))(s).Name == "sim1+sim0", "the devices are %q", s.deviceNames(second))
		s.Connect(second, dev, second, dev).Prove(100000)
	})
}

// These releases remember the fused devices across a reload, and do not make them again.
func TestQuirkFusedIndicesOfEarlyNCCL(t *testing.T) {
	on{since: 9, until: 10, simulated: true}.net(t, func(s suite) {
		host := s.Spawn(harness.Options{})
		dev := must(host.Open(s.table).Fuse(0))(s)
		p := host.Open(s.table)
		s.Connect(p, dev, p, dev).Prove(1000)
	})
}

// NCCL 2.24 to 2.26 fail or spin if makeVDevice refuses a single device.
func TestQuirkFusingIsOfferedOnlyWhereItWorks(t *testing.T) {
	on{contract: true, since: 9, plain: true}.net(t, func(s suite) {
		_, err := s.open(0).Fuse(0)
		s.assert(err == nil || s.Rig.Builtin != nil && errors.Is(err, harness.Absent), "got %v", err)
	})
}

func TestFuseRefusals(t *testing.T) {
	on{since: 9, verbs: true}.net(t, func(s suite) {
		s.AllowWarnings()
		p := s.open(0)
		count := must(p.Devices())(s)
		for _, members := range [][]int{{0, count}, {-1, 0}, {1, 1}} {
			s.fails(errorOf(p.Fuse(members...)), harness.InvalidArgument)
		}
		s.fails(errorOf(p.Fuse()), harness.InvalidUsage)
		s.assert(must(p.Devices())(s) == count, "a refusal added a device")
	})
	t.Run("MergingOff", func(t *testing.T) {
		on{contract: true, newest: true, verbs: true, rig: settings("NCCL_IB_MERGE_NICS=0")}.net(t, func(s suite) {
			s.AllowWarnings()
			s.assert(errorOf(s.open(0).Fuse(0, 1)) != nil, "NCCL_IB_MERGE_NICS=0 did not stop makeVDevice")
		})
	})
}
