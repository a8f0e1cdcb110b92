package reports

import (
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"

	"golang.org/x/sys/unix"

	"keel/ncclnet"
	"keel/tests/harness"
	"keel/tests/simnic"
)

// NVIDIA/nccl#426
func TestRoutableGIDIsPreferred(t *testing.T) {
	port := func(i int) simnic.Port {
		local, routable := fmt.Sprint("fe80::", i), fmt.Sprint("10.0.0.", i)
		return simnic.Port{Routed: true, GIDs: []simnic.GID{simnic.V1(local), simnic.V2(local), simnic.V1(routable), simnic.V2(routable)}}
	}
	s := simulate(t, withPorts(port(1), port(2)))
	s.across().Prove(10000)
	s.eachQP(func(qp simnic.QP) bool { return qp.GIDIndex == 3 })
}

// NVIDIA/nccl#426
func TestPathThatStoppedIsToldFromOneThatNeverWorked(t *testing.T) {
	s := simulate(t, withPorts(simnic.Port{}), "NCCL_KEEL_RECOVERY_TIMEOUT=0")
	p := s.open()
	link := s.Connect(p, 0, p, 0)
	s.NIC().Blackhole("", 0, true)
	_, err := link.Transfer(link.Send.Memory(8, harness.Host).Span, link.Recv.Memory(8, harness.Host).Span)
	s.fails(err, harness.RemoteError)
	s.warned(1, "had worked")
	h, err := s.Handshake(p, 0, p, 0)
	s.Must(err)
	s.fails(s.Poll(h.Step), harness.RemoteError)
	s.warned(1, "never worked", "GID 1")
}

// NVIDIA/nccl#1573
func TestGIDIsChosenPerPortAmongHoles(t *testing.T) {
	from := func(first, host int) simnic.Port {
		local, routable := fmt.Sprint("fe80::", host), fmt.Sprint("10.0.0.", host)
		return simnic.Port{Routed: true, GIDs: append(make([]simnic.GID, first), simnic.V1(local), simnic.V2(local), simnic.V1(routable), simnic.V2(routable))}
	}
	hardware := withPorts(from(4, 1), from(8, 2))
	t.Run("Chosen", func(t *testing.T) {
		s := simulate(t, hardware)
		s.across().Prove(10000)
		s.eachQP(func(qp simnic.QP) bool { return qp.GIDIndex == map[string]int{"sim0": 7, "sim1": 11}[qp.Device] })
	})
	t.Run("ForcedOnAll", func(t *testing.T) {
		s := simulate(t, hardware, "NCCL_IB_GID_INDEX=3")
		_, err := s.Process(0).Init(harness.NewestNet, harness.NoTrafficClass)
		s.assert(err != nil, "init took an empty GID")
		s.warned(1, "index 3 is empty", `7 \(10.0.0.1, v2\)`, `11 \(10.0.0.2, v2\)`)
	})
	t.Run("ForcedOnOne", func(t *testing.T) {
		s := simulate(t, hardware, "NCCL_IB_GID_INDEX=7")
		s.across().Prove(10000)
		s.eachQP(func(qp simnic.QP) bool { return qp.Device == "sim0" })
		s.warned(1, "sim1", "index 7 is empty", `11 \(10.0.0.2, v2\)`)
	})
}

// NVIDIA/nccl#2157
func TestEventsAndGIDsGoByPort(t *testing.T) {
	s := simulate(t, simnic.Config{Devices: []simnic.Device{{Ports: make([]simnic.Port, 2)}}})
	p := s.open()
	first := s.Connect(p, 0, p, 0)
	s.NIC().PortDown("sim0", 2)
	s.Must(s.Poll(func() (bool, error) { return s.logged("went down"), nil }))
	first.Prove(1000)
	s.warned(1, "sim0_p2")

	s.NIC().SetGID("sim0", 2, 1, simnic.V2("10.9.9.9"))
	s.NIC().SetGID("sim0", 2, 4, simnic.V2("10.0.0.2"))
	s.NIC().PortUp("sim0", 2)
	s.Connect(p, 1, p, 1).Prove(1000)
	s.eachQP(func(qp simnic.QP) bool { return qp.GIDIndex == map[int]int{1: 1, 2: 4}[qp.Port] })
}

// NVIDIA/nccl#236
func TestSurprisingHCAFilterIsPointedOut(t *testing.T) {
	for filter, c := range map[string]struct{ devices, warning string }{
		"mlx5_1":                 {"mlx5_1 mlx5_10 mlx5_11", "also matches mlx5_10, mlx5_11"},
		"=mlx5_1":                {"mlx5_1", ""},
		"^=mlx5_1":               {"mlx5_10 mlx5_11", ""},
		"^mlx5_10":               {"mlx5_1 mlx5_11", ""},
		"mlx5_1,mlx5_10":         {"mlx5_1 mlx5_10 mlx5_11", "also matches mlx5_11;"},
		"mlx5_1,mlx5_10,mlx5_11": {"mlx5_1 mlx5_10 mlx5_11", ""},
		"mlx5,irdma":             {"mlx5_1 mlx5_10 mlx5_11", ""},
		"mlx5_10,mxl5_11":        {"mlx5_10", `"mxl5_11" matches nothing`},
		"=mlx5_1:2,mlx5_10:1":    {"mlx5_10", `"mlx5_1:2" matches nothing`},
	} {
		t.Run(filter, func(t *testing.T) {
			s := simulate(t, simnic.Config{Devices: []simnic.Device{{Name: "mlx5_1"}, {Name: "mlx5_10"}, {Name: "mlx5_11"}}}, "NCCL_IB_HCA="+filter)
			got := strings.Join(s.names(s.open()), " ")
			s.assert(got == c.devices, "got %q", got)
			s.warned(min(len(c.warning), 1), c.warning)
		})
	}
}

func TestPortsLeftOutOnPurposeDrawNoWarning(t *testing.T) {
	for filter, warnings := range map[string]int{"^sim": 0, "^=sim0,sim1": 0, "smi": 2} {
		t.Run(filter, func(t *testing.T) {
			s := simulate(t, withPorts(simnic.Port{}, simnic.Port{}), "NCCL_KEEL_TRANSPORT=auto", "NCCL_IB_HCA="+filter)
			s.open()
			s.assert(s.logged("using TCP although"), "the choice of TCP is not logged")
			s.warned(warnings, "NCCL_IB_HCA")
		})
	}
}

// NVIDIA/nccl#2282
func TestMorePortsThanNCCLTakes(t *testing.T) {
	var c simnic.Config
	var want []string
	for i := range 32 {
		c.Devices = append(c.Devices, simnic.Device{Ports: make([]simnic.Port, 1+i%2*2)})
		if want = append(want, fmt.Sprint("sim", i)); i%2 == 1 {
			want = append(want, fmt.Sprint("sim", i, "_p2"), fmt.Sprint("sim", i, "_p3"))
		}
	}
	s := simulate(t, c)
	p := s.open()
	s.assert(slices.Equal(s.names(p), want[:32]), "got %q", s.names(p))
	s.warned(1, "sim16", "32 ports", "NCCL_IB_HCA")
	s.assert(s.logged("sim31 port 3"), "the last port left out is not named")
	s.Connect(p, 31, p, 0).Prove(1000)
}

// NVIDIA/nccl#622
func TestLinkLayerDecidesAndNotTheLID(t *testing.T) {
	s := simulate(t, withPorts(simnic.Port{LID: 1}, simnic.Port{LID: 1}))
	s.across().Prove(1000)
	s.eachQP(func(qp simnic.QP) bool { return qp.Global })
}

// NVIDIA/nccl#622
func TestInfiniBandToRoCEIsRefusedByName(t *testing.T) {
	s := simulate(t, withPorts(simnic.Port{InfiniBand: true}, simnic.Port{}), "NCCL_IB_HCA=sim0")
	peer, err := ncclnet.Open(ncclnet.Options{Env: map[string]string{"NCCL_SOCKET_IFNAME": "lo", "NCCL_IB_HCA": "sim1"}})
	s.Must(err)
	defer peer.Close()
	l, err := peer.Listen(0)
	s.Must(err)
	var handle harness.Handle
	issued := l.Handle()
	copy(handle[:], issued[:])
	dial, err := s.open().Dial(0, handle)
	s.Must(err)
	s.fails(s.Poll(func() (bool, error) {
		comm, err := dial.Connect()
		return comm != nil, err
	}), harness.InvalidUsage)
	s.warned(1, "sim1 .* is RoCE", "sim0 .* is InfiniBand")
}

// NVIDIA/nccl#1755
func TestPortsHaveDistinctIdentities(t *testing.T) {
	const card = "pci0000:00/0000:00:09.0/0000:09:00."
	s := simulate(t, simnic.Config{Devices: []simnic.Device{{Ports: make([]simnic.Port, 2)}, {}, {GUID: 7, PCI: card + "0"}, {GUID: 7, PCI: card + "1"}}})
	seen := map[[2]uint64]bool{}
	for _, d := range s.devices(s.open()) {
		seen[[2]uint64{d.GUID, uint64(d.Port)}] = true
	}
	s.assert(len(seen) == 5, "5 ports have the identities %v", seen)
}

func TestFabricWithoutReliableConnectionsIsLeftToTCP(t *testing.T) {
	s := simulate(t, withPorts(simnic.Port{OtherLink: true}), "NCCL_KEEL_TRANSPORT=auto")
	s.Link(harness.NewestNet).Prove(1000)
	s.warned(1, "using TCP", "neither InfiniBand nor RoCE")
}

// NVIDIA/nccl#1524
func TestUnequalMTUsCostOneWarning(t *testing.T) {
	s := simulate(t, withPorts(simnic.Port{MTU: 1024}, simnic.Port{MTU: 4096}))
	p := s.open()
	s.Connect(p, 0, p, 1).Prove(65536)
	s.Connect(p, 1, p, 0).Prove(65536)

	m := s.Meet(s.Open(harness.NewestRMA, 2), 0)
	l, err := m.Plugins[1].Listen(1)
	s.Must(errors.Join(err, m.Listeners[1].Close()))
	m.Listeners[1], m.Handles[1] = l, l.Handle
	g := m.Connect(harness.Contexts(1))
	contexts, windows := g.Contexts(harness.Contexts(1)), g.Windows(2<<16, harness.Host, 0)
	for rank, w := range windows {
		s.Must(w.Slot(0, 1<<16).Fill(harness.Seed(1 + rank)))
		put, err := contexts[rank].Put(harness.Op{Rank: 1 - rank, Local: w.Slot(0, 1<<16), Remote: w.Slot(1, 1<<16)})
		s.Must(err)
		s.Wait(put)
		s.Must(windows[1-rank].Slot(1, 1<<16).Check(harness.Seed(1 + rank)))
	}
	s.warned(1, "1024", "4096")

	// The larger port is none the worse.
	before := s.NIC().QPs()
	s.Connect(p, 1, p, 1).Prove(65536)
	s.eachQP(func(qp simnic.QP) bool {
		return qp.MTU == 4096 || slices.ContainsFunc(before, func(old simnic.QP) bool { return old.Number == qp.Number })
	})
}

// vllm-project/vllm#42075
func TestUnusedHardwareIsNotPassedOverInSilence(t *testing.T) {
	locked := simnic.Config{Devices: []simnic.Device{{OpenError: unix.EACCES}}}
	t.Run("Warning", func(t *testing.T) {
		s := simulate(t, locked, "NCCL_KEEL_TRANSPORT=")
		s.assert(slices.Equal(s.names(s.open()), []string{"lo"}), "it did not take TCP")
		s.warned(1, "using TCP", "sim0", "permission denied", "/dev/infiniband")
	})
	t.Run("Required", func(t *testing.T) {
		s := simulate(t, locked)
		_, err := s.Process(0).Init(harness.NewestNet, harness.NoTrafficClass)
		s.assert(err != nil, "it started without RDMA")
		s.warned(1, "sim0", "permission denied")
	})
	t.Run("NoDeviceNode", func(t *testing.T) {
		sysfs := t.TempDir()
		if err := os.MkdirAll(filepath.Join(sysfs, "class/infiniband/mlx5_0"), 0o755); err != nil {
			t.Fatal(err)
		}
		s := simulate(t, simnic.Config{Sysfs: sysfs}, "NCCL_KEEL_TRANSPORT=")
		s.open()
		s.warned(1, "using TCP", "mlx5_0", "/dev/infiniband")
	})
}
