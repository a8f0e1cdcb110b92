package conformance

import (
	"fmt"
	"slices"
	"testing"

	"keel/tests/harness"
	"keel/tests/simnic"
)

// relaxedOrdering is IBV_ACCESS_RELAXED_ORDERING.
const relaxedOrdering = 1 << 20

// ports gives each port a device of its own.
func ports(all ...simnic.Port) func(*simnic.Config) {
	return func(c *simnic.Config) {
		c.Devices = nil
		for _, port := range all {
			c.Devices = append(c.Devices, simnic.Device{Ports: []simnic.Port{port}})
		}
	}
}

// gpuDirect lets the NIC reach the given kinds of GPU memory.
func gpuDirect(kinds harness.MemoryType) func(*simnic.Config) {
	return func(c *simnic.Config) {
		c.Peermem = kinds&harness.CUDA != 0
		for i := range c.Devices {
			c.Devices[i].DMABuf = kinds&harness.DMABuf != 0
		}
	}
}

var gpuMemory = map[string]harness.MemoryType{"Peermem": harness.CUDA, "DMABuf": harness.DMABuf}

// across connects the first device to the second, so that the two ends' queue pairs can be told apart.
func (s suite) across() *harness.Link {
	s.T.Helper()
	return s.Connect(s.open(0), 0, s.open(1), 1)
}

// connected returns the queue pairs that lead to another, on one device or on all.
func (s suite) connected(device string) []simnic.QP {
	s.T.Helper()
	qps := slices.DeleteFunc(s.NIC().QPs(), func(qp simnic.QP) bool {
		return qp.State != "RTS" || qp.Peer == qp.Number || device != "" && qp.Device != device
	})
	s.assert(len(qps) > 0, "no queue pair is connected")
	return qps
}

// registrations returns those that hold the first byte of a span.
func (s suite) registrations(span harness.Span) []simnic.MR {
	return slices.DeleteFunc(s.NIC().MRs(), func(mr simnic.MR) bool { return span.Address()-mr.Addr >= mr.Size })
}

func TestQueuePairsPerConnection(t *testing.T) {
	for split, used := range []int{1, 4} {
		t.Run(fmt.Sprint("Split", split), func(t *testing.T) {
			rig := settings("NCCL_IB_QPS_PER_CONNECTION=4", fmt.Sprint("NCCL_IB_SPLIT_DATA_ON_QPS=", split))
			on{contract: true, newest: true, verbs: true, rig: rig}.net(t, func(s suite) {
				link := s.Link(s.table)
				s.allSizes(link, harness.Host)
				s.stream(link, s.scaled(600), 20000)
			})
			on{newest: true, simulated: true, rig: rig}.net(t, func(s suite) {
				link := s.across()
				carrying := func() (n, whole int) {
					for _, qp := range s.connected("sim0") {
						if qp.Bytes >= 1<<16 {
							n++
						}
					}
					return n, len(s.connected("sim0"))
				}
				link.Prove(1 << 20)
				n, whole := carrying()
				s.assert(n == used && whole == 4, "one message took %d of %d queue pairs, want %d of 4", n, whole, used)
				for range 3 {
					link.Prove(1 << 20)
				}
				n, _ = carrying()
				s.assert(n == 4, "four messages took %d queue pairs", n)
			})
		})
	}
}

func TestEndsDisagreeOnQueuePairs(t *testing.T) {
	on{newest: true, verbs: true, apart: true}.net(t, func(s suite) {
		here := s.open(0)
		there := s.Spawn(harness.Options{Env: []string{"NCCL_IB_QPS_PER_CONNECTION=3", "NCCL_IB_SPLIT_DATA_ON_QPS=1"}}).Open(s.table)
		s.allSizes(s.Connect(here, 0, there, 0), harness.Host)
		s.allSizes(s.Connect(there, 0, here, 0), harness.Host)
	})
}

func TestAdaptiveRouting(t *testing.T) {
	ib := simnic.Port{InfiniBand: true}
	for name, c := range map[string]struct {
		port    simnic.Port
		setting string
		extra   int // work requests for a message above the threshold
	}{
		"InfiniBand":    {ib, "", 1},
		"InfiniBandOff": {ib, "0", 0},
		"RoCE":          {simnic.Port{}, "", 0},
		"RoCEOn":        {simnic.Port{}, "1", 1},
	} {
		t.Run(name, func(t *testing.T) {
			rig := hardware(ports(c.port, c.port), "NCCL_IB_ADAPTIVE_ROUTING="+c.setting, "NCCL_IB_AR_THRESHOLD=5000")
			on{newest: true, simulated: true, rig: rig}.net(t, func(s suite) {
				link := s.across()
				cost := func(size int) int {
					before := s.connected("sim0")[0].SendWRs
					link.Prove(size)
					return s.connected("sim0")[0].SendWRs - before
				}
				at, above := cost(5000), cost(5001)
				s.assert(at == 1 && above == 1+c.extra, "%d work requests at the threshold and %d above it", at, above)
				s.allSizes(link, harness.Host)
			})
		})
	}
	on{contract: true, newest: true, verbs: true, rig: settings("NCCL_IB_ADAPTIVE_ROUTING=1")}.net(t, func(s suite) {
		s.stream(s.Link(s.table), 40, 100000)
	})
}

func TestGPUMemory(t *testing.T) {
	for name, memory := range gpuMemory {
		t.Run(name, func(t *testing.T) {
			on{simulated: true, rig: hardware(gpuDirect(memory))}.net(t, func(s suite) {
				link := s.Link(s.table)
				got := must(link.Recv.Plugin.Properties(0))(s).Memory
				s.assert(got == harness.Host|memory, "ptrSupport is %d, want %d", got, harness.Host|memory)
				s.allSizes(link, memory)
			})
		})
	}
}

func TestGPUMemoryIsNotAdvertisedInVain(t *testing.T) {
	on{newest: true}.net(t, func(s suite) {
		got := must(s.open(0).Properties(0))(s).Memory
		s.assert(got == harness.Host, "ptrSupport is %d", got)
	})
}

func TestFlushReadsThroughTheNIC(t *testing.T) {
	for disabled := range 2 {
		t.Run(fmt.Sprint("Disabled", disabled), func(t *testing.T) {
			rig := hardware(gpuDirect(harness.CUDA), fmt.Sprint("NCCL_GDR_FLUSH_DISABLE=", disabled))
			on{simulated: true, rig: rig}.net(t, func(s suite) {
				link := s.Link(s.table)
				target := link.Recv.Memory(4096, harness.CUDA)
				s.NIC().Hold("sim0", true)
				// NCCL may have a flush behind each of its receives, some of whose buffers stayed empty.
				var flushes []*harness.Request
				for range harness.MaxRequests {
					r := must(link.Recv.Iflush(target.Slice(0, 100), target.Slice(2048, 0)))(s)
					s.assert((r == nil) == (disabled == 1), "iflush gave the request %v", r)
					flushes = append(flushes, r)
				}
				if disabled == 0 {
					s.stays(flushes[0].Test, "a flush finished while the NIC was held")
				}
				s.NIC().Hold("sim0", false)
				s.Wait(flushes...)
				s.Must(target.Check(harness.Blank))
			})
		})
	}
}

func TestRegistrationsAreShared(t *testing.T) {
	on{newest: true, simulated: true}.net(t, func(s suite) {
		first, second := s.Link(s.table), s.Link(s.table)
		whole := first.Recv.Memory(1<<16, harness.Host)
		part := must(second.Recv.Register(whole.From(100)))(s)
		s.assert(len(s.registrations(part.Span)) == 1, "the same pages were registered twice")
		s.Must(whole.Close())
		must(second.Transfer(second.Send.Memory(100, harness.Host).Span, part.Span))(s)
		s.Must(part.Close())
		s.assert(len(s.registrations(part.Span)) == 0, "the registration outlived its last user")
	})
}

func TestOnlyPayloadIsRelaxed(t *testing.T) {
	for setting, want := range map[string]int{"0": 0, "2": 1} {
		t.Run(setting, func(t *testing.T) {
			on{newest: true, simulated: true, rig: settings("NCCL_IB_PCI_RELAXED_ORDERING=" + setting)}.net(t, func(s suite) {
				payload := s.Link(s.table).Recv.Memory(4096, harness.Host)
				relaxed := slices.DeleteFunc(s.NIC().MRs(), func(mr simnic.MR) bool { return mr.Access&relaxedOrdering == 0 })
				s.assert(len(relaxed) == want && (want == 0 || relaxed[0].Addr == payload.Address()), "relaxed: %+v", relaxed)
			})
		})
	}
}

func TestPaths(t *testing.T) {
	var hole simnic.GID
	routed := func(gids ...simnic.GID) simnic.Port { return simnic.Port{Routed: true, GIDs: gids} }
	for name, c := range map[string]struct {
		a, b simnic.Port
		env  []string
		want func(simnic.QP) bool
	}{
		"InfiniBand":    {simnic.Port{InfiniBand: true}, simnic.Port{InfiniBand: true}, nil, func(qp simnic.QP) bool { return qp.LID != 0 && !qp.Global }},
		"InfiniBandGRH": {simnic.Port{InfiniBand: true, NeedsGRH: true}, simnic.Port{InfiniBand: true, NeedsGRH: true}, nil, func(qp simnic.QP) bool { return qp.Global }},
		"SmallerMTU":    {simnic.Port{MTU: 4096}, simnic.Port{MTU: 1024}, nil, func(qp simnic.QP) bool { return qp.MTU == 1024 }},
		"GIDsWithHoles": {
			routed(hole, hole, simnic.V1("fe80::1"), simnic.V2("fe80::1"), simnic.V1("10.0.0.1"), simnic.V2("10.0.0.1")),
			routed(simnic.V2("fe80::2"), hole, simnic.V2("10.0.0.2")), nil,
			func(qp simnic.QP) bool { return qp.GIDIndex == map[string]int{"sim0": 5, "sim1": 2}[qp.Device] },
		},
		"RoCEv1": {
			simnic.Port{GIDs: []simnic.GID{simnic.V2("10.0.0.1"), simnic.V1("10.0.0.1")}},
			simnic.Port{GIDs: []simnic.GID{simnic.V2("10.0.0.2"), simnic.V1("10.0.0.2")}},
			[]string{"NCCL_IB_ROCE_VERSION_NUM=1"}, func(qp simnic.QP) bool { return qp.GIDIndex == 1 },
		},
		"Settings": {
			simnic.Port{}, simnic.Port{}, []string{"NCCL_IB_TIMEOUT=18", "NCCL_IB_RETRY_CNT=5", "NCCL_IB_SL=3", "NCCL_IB_TC=106", "NCCL_IB_GID_INDEX=0"},
			func(qp simnic.QP) bool {
				return qp.Timeout == 18 && qp.Retries == 5 && qp.SL == 3 && qp.TrafficClass == 106 && qp.GIDIndex == 0
			},
		},
	} {
		t.Run(name, func(t *testing.T) {
			on{newest: true, simulated: true, rig: hardware(ports(c.a, c.b), c.env...)}.net(t, func(s suite) {
				s.across().Prove(65536)
				if c.a.MTU != c.b.MTU {
					s.AwaitWarning("MTU", "1024", "4096")
				}
				for _, qp := range s.connected("") {
					s.assert(c.want(qp), "got %+v", qp)
				}
			})
		})
	}
}

func TestTrafficClassOfTheCommunicator(t *testing.T) {
	on{since: 10, simulated: true}.net(t, func(s suite) {
		s.Connect(must(s.Process(0).Init(s.table, 96))(s), 0, s.open(1), 1).Prove(100)
		for _, qp := range s.connected("") {
			s.assert(qp.TrafficClass == 96, "got %+v", qp)
		}
	})
}

func TestFatalDeviceEvent(t *testing.T) {
	on{newest: true, simulated: true, rig: settings("NCCL_KEEL_RECOVERY_TIMEOUT=0")}.net(t, func(s suite) {
		link := s.Link(s.table)
		bystander := s.Connect(link.Send.Plugin, 1, link.Recv.Plugin, 1)
		receive := must(link.Recv.Expect(link.Recv.Memory(8, harness.Host).Span))(s)
		s.NIC().KillDevice("sim0")
		s.promptly("noticing", func() { s.assert(s.Finish(receive) != nil, "a receive finished on a dead device") })
		s.AwaitWarning("sim0")
		bystander.Prove(100)
	})
}
