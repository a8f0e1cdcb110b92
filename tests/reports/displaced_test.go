package reports

import (
	"os/exec"
	"path/filepath"
	"strings"
	"testing"

	"keel/tests/harness"
	"keel/tests/simnic"
	"keel/tests/tree"
)

func TestWhatKeelDisplacesIsPointedOut(t *testing.T) {
	tree.Watch()
	library := filepath.Join(t.TempDir(), "libmlx5.so.1")
	build := exec.Command("cc", "-Wall", "-Wextra", "-Werror", "-shared", "-fPIC", "-I../../build/deps/include", "-Wl,-soname,libmlx5.so.1", "-o", library, "testdata/mlx5.c")
	if output, err := build.CombinedOutput(); err != nil {
		t.Fatalf("%v: %s", err, output)
	}
	oldGIN := harness.Table{Family: harness.GIN, Version: 11}
	for name, c := range map[string]struct {
		device  simnic.Device
		env     string
		table   harness.Table
		warning string
	}{
		"Nothing":                 {simnic.Device{Name: "mlx5_0", DMABuf: true}, "", harness.NewestRMA, ""},
		"SHARP":                   {simnic.Device{}, "NCCL_COLLNET_ENABLE=1", harness.NewestRMA, "SHARP"},
		"DataDirect":              {simnic.Device{Name: "mlx5_8", DMABuf: true}, "", harness.NewestRMA, "Data Direct on mlx5_8"},
		"DataDirectGivenUp":       {simnic.Device{Name: "mlx5_8", DMABuf: true}, "NCCL_IB_DATA_DIRECT=0", harness.NewestRMA, ""},
		"DataDirectWithoutDMABuf": {simnic.Device{Name: "mlx5_8"}, "", harness.NewestRMA, ""},
		"GPUDrivenGIN":            {simnic.Device{Name: "mlx5_0", DMABuf: true}, "", oldGIN, "GDAKI"},
		"ProxyAskedFor":           {simnic.Device{Name: "mlx5_0", DMABuf: true}, "NCCL_GIN_TYPE=2", oldGIN, ""},
		"OtherVendor":             {simnic.Device{Name: "irdma8", DMABuf: true}, "", oldGIN, ""},
	} {
		t.Run(name, func(t *testing.T) {
			s := simulate(t, simnic.Config{Devices: []simnic.Device{c.device}}, strings.Fields(c.env)...)
			p := s.Spawn(harness.Options{Wrapper: []string{"env", "LD_PRELOAD=" + library}})
			s.Meet([]*harness.Plugin{p.Open(c.table), p.Open(c.table)}, 0).Connect(harness.Contexts(1))
			s.warned(min(len(c.warning), 1), c.warning)
		})
	}
}

// MANA and most of irdma have no atomics, and often serve as the front end beside other NICs.
func TestPortWithoutAtomicsCostsOnlyItself(t *testing.T) {
	frontEnd := simnic.Device{Name: "mana_0", NoAtomics: true}
	for _, table := range harness.Sim.OneSidedTables() {
		t.Run(table.String(), func(t *testing.T) {
			s := simulate(t, simnic.Config{Devices: []simnic.Device{frontEnd, {}}})
			s.Meet(s.Open(table, 2), 1).Connect(harness.Contexts(1)).Contexts(harness.Contexts(1))
			s.eachQP(func(qp simnic.QP) bool { return qp.Device == "sim1" })
		})
	}
	t.Run("Alone", func(t *testing.T) {
		s := simulate(t, simnic.Config{Devices: []simnic.Device{frontEnd}})
		s.AllowWarnings()
		_, err := s.Process(0).Init(harness.NewestRMA, harness.NoTrafficClass)
		s.assert(err != nil && s.logged("mana_0 has no RDMA atomics"), "init gave %v", err)
	})
}

// NCCL fuses the ports of one card, whether they have addresses or not.
func TestPortWithoutAnAddressHasAStandIn(t *testing.T) {
	s := simulate(t, withPorts(simnic.Port{GIDs: []simnic.GID{simnic.V2("fe80::1")}}, simnic.Port{}), "NCCL_IB_GID_INDEX=1")
	p := s.open()
	fused, err := p.Fuse(0, 1)
	s.Must(err)
	for _, dev := range []int{0, fused} {
		s.Connect(p, dev, p, dev).Prove(100000)
		s.Meet(s.Open(harness.NewestRMA, 2), dev).Connect(harness.Contexts(2)).Contexts(harness.Contexts(2))
	}
	s.eachQP(func(qp simnic.QP) bool { return qp.Device == "sim1" })
	s.warned(1, "sim0", "index 1 is empty")
}

func TestGIDsOfAnotherNamespaceArePassedOver(t *testing.T) {
	s := simulate(t, withPorts(simnic.Port{ForeignGIDs: 4, GIDs: []simnic.GID{
		simnic.V1("fe80::1"), simnic.V2("fe80::1"), simnic.V1("10.0.0.1"), simnic.V2("10.0.0.1"), simnic.V1("10.9.0.1"), simnic.V2("10.9.0.1"),
	}}))
	s.Link(harness.NewestNet).Prove(1000)
	s.eachQP(func(qp simnic.QP) bool { return qp.GIDIndex == 5 })
}
