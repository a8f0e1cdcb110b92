package reports

import (
	"reflect"
	"slices"
	"testing"

	"keel/tests/harness"
	"keel/tests/simnic"
)

// NCCL lists its ports once in a process, so a flap while a later communicator starts costs it nothing.
func TestLaterLifeKeepsItsPorts(t *testing.T) {
	port := func(host string) simnic.Port {
		return simnic.Port{Routed: true, GIDs: []simnic.GID{simnic.V2("fe80::" + host), simnic.V2("10.0.0." + host)}}
	}
	down := func(n *simnic.NIC) { n.PortDown("sim0", 1) }
	up := func(n *simnic.NIC) { n.PortUp("sim0", 1) }
	for name, c := range map[string]struct {
		ports       []simnic.Port
		fault, mend func(*simnic.NIC)
	}{
		"OnlyPort":   {[]simnic.Port{port("1")}, down, up},
		"FirstOfTwo": {[]simnic.Port{port("1"), port("2")}, down, up},
		"AddressComesLate": {
			[]simnic.Port{port("1")},
			func(n *simnic.NIC) { n.SetGID("sim0", 1, 1, simnic.GID{}) },
			func(n *simnic.NIC) { n.SetGID("sim0", 1, 1, simnic.V2("10.0.0.1")) },
		},
	} {
		t.Run(name, func(t *testing.T) {
			s := simulate(t, withPorts(c.ports...), "NCCL_KEEL_TRANSPORT=auto")
			s.AllowWarnings()
			first := s.devices(s.open())
			s.Must(s.Process(0).Audit())
			c.fault(s.NIC())
			p := s.open()
			c.mend(s.NIC())
			later := s.devices(p)
			s.assert(reflect.DeepEqual(first, later), "the devices were %+v, and are %+v", first, later)
			s.Connect(p, 0, p, 0).Prove(1000)
			s.Meet(s.Open(harness.NewestRMA, 2), 0).Connect(harness.Contexts(1)).Contexts(harness.Contexts(1))
			s.eachQP(func(qp simnic.QP) bool { return qp.Device == "sim0" && qp.GIDIndex == 1 })
		})
	}
}

func TestPortThatComesUpGetsANumberOnlyWithNewSettings(t *testing.T) {
	s := simulate(t, withPorts(simnic.Port{Down: true}, simnic.Port{}))
	life := func(want ...string) {
		t.Helper()
		got := s.names(s.open())
		s.assert(slices.Equal(got, want), "the devices are %q, want %q", got, want)
		s.Must(s.Process(0).Audit())
	}
	t.Setenv("NCCL_IB_HCA", "")
	life("sim1")
	s.NIC().PortUp("sim0", 1)
	life("sim1")
	life("sim1")
	t.Setenv("NCCL_IB_HCA", "sim")
	life("sim0", "sim1")
}
