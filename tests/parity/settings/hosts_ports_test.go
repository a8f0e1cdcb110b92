//go:build parity

package settings

import (
	"fmt"
	"net/netip"
	"strings"
	"testing"
	"time"

	"golang.org/x/sys/unix"

	"keel/tests/harness"
	"keel/tests/simnic"
)

// port returns a port with a table of GIDs as hosts and containers have them.
func (d dice) port(host int) (p simnic.Port) {
	p = simnic.Port{Down: d.oneIn(8), OtherLink: d.oneIn(12), InfiniBand: d.oneIn(6), Speed: pick(d, 25000, 100000, 400000)}
	if p.InfiniBand {
		return p
	}
	add := func(format string) {
		address := fmt.Sprintf(format, host)
		p.GIDs = append(p.GIDs, pick(d,
			[]simnic.GID{simnic.V1(address), simnic.V2(address)}, []simnic.GID{simnic.V1(address), simnic.V2(address)},
			[]simnic.GID{simnic.V1(address), simnic.V2(address)}, []simnic.GID{simnic.V2(address)}, []simnic.GID{simnic.V1(address)},
		)...)
	}
	p.GIDs = []simnic.GID{}
	switch d.IntN(4) {
	case 0: // a macvlan pod, to which the host's entries are holes
		p.GIDs = make([]simnic.GID, 4)
	case 1: // or are listed
		add("fe80::ff:%d")
		add("10.255.0.%d")
		p.ForeignGIDs = len(p.GIDs)
	}
	if !d.oneIn(8) {
		add("fe80::%d")
	}
	formats := []string{"10.0.0.%d", "10.7.0.%d", "169.254.0.%d", "fd00::%d"}
	for _, i := range d.Perm(len(formats))[:d.IntN(len(formats))] {
		add(formats[i])
	}
	return p
}

// adapters returns a host's RDMA devices, listed in another order than that of their addresses.
func (d dice) adapters() (c simnic.Config) {
	for i, bus := range d.Perm(8)[:2+d.IntN(4)] {
		device := simnic.Device{
			Name:      pick(d, "mlx5_", "mlx5_bond_", "irdma", "mana_") + fmt.Sprint(i),
			PCI:       fmt.Sprintf("pci0000:00/0000:00:%02x.0/%04x:%02x:00.%d", d.IntN(32), d.IntN(2), 0x10*bus/(1+d.IntN(2)), i),
			Virtual:   d.oneIn(6),
			NoAtomics: d.oneIn(4),
		}
		if d.oneIn(10) {
			device.OpenError = unix.EACCES
		}
		for port := range pick(d, 1, 1, 1, 2) {
			device.Ports = append(device.Ports, d.port(1+2*i+port))
		}
		c.Devices = append(c.Devices, device)
	}
	return c
}

// fallenBack reports whether NCCL is on a GID only because it found none that it wanted.
// Keel then takes the next best, which also crosses routers.
func fallenBack(qp simnic.QP, env []string) bool {
	set := strings.Join(env, " ")
	if !qp.Global || strings.Contains(set, "GID_INDEX") {
		return false
	}
	return qp.GID.Is6() != strings.Contains(set, "AF_INET6") || qp.GID.Is6() && qp.GID.IsLinkLocalUnicast() ||
		strings.Contains(set, "RANGE") && !netip.MustParsePrefix("10.7.0.0/16").Contains(qp.GID)
}

func TestHostsWithRDMA(t *testing.T) {
	generate(t, 40, func(t *testing.T, d dice) {
		hardware := d.adapters()
		env := strings.Fields(pick(d, "", "", "", "NCCL_IB_GID_INDEX=3", "NCCL_IB_GID_INDEX=1", "NCCL_IB_ADDR_FAMILY=AF_INET6",
			"NCCL_IB_ADDR_RANGE=10.7.0.0/16", "NCCL_IB_ROCE_VERSION_NUM=1", "NCCL_IB_HCA=mlx5"))
		t.Logf("%q on %+v", env, hardware.Devices)
		compare(t, func(s *side) {
			p := s.onHardware(hardware, env)
			s.watchVerbs(p, func(plugin *harness.Plugin, devices []harness.Properties) (worked bool) {
				for dev := range devices {
					var used []simnic.QP
					send := func() string {
						link := s.Connect(plugin, dev, plugin, dev)
						used = s.worked(p, func() { link.Prove(message) })
						return "works"
					}
					if s.step(fmt.Sprint("device ", dev), send) {
						worked = true
						if !s.isBuiltin() || !fallenBack(used[0], env) {
							s.step(fmt.Sprint("queue pairs of device ", dev), func() string { return describeQPs(used) })
						}
					} else if !s.isBuiltin() && s.facts["devices"] != "" {
						// A port that the built-in cannot use has a stand-in.
						s.builtin[fmt.Sprint("device ", dev)] = "works"
						s.step(fmt.Sprint("device ", dev), send)
					}
				}
				return worked
			})
		})
	})
}

// Each of two devices stands for a host. A connection between them must not take one for the other's spare.
func TestTwoHostsWithRDMA(t *testing.T) {
	generate(t, 16, func(t *testing.T, d dice) {
		hardware := simnic.Config{ResolveTimeout: time.Millisecond}
		noRouter := d.oneIn(2)
		tables := map[string][]simnic.GID{}
		for host := 1; host <= 2; host++ {
			local := fmt.Sprint("fe80::", host)
			table := []simnic.GID{simnic.V1(local), simnic.V2(local)}[:1+d.IntN(2)]
			if format := pick(d, "", "10.0.0.%d", "10.7.0.%d", "fd00::%d"); format != "" {
				table = append(table, simnic.V1(fmt.Sprintf(format, host)), simnic.V2(fmt.Sprintf(format, host)))
			}
			tables[fmt.Sprint("sim", host-1)] = table
			hardware.Devices = append(hardware.Devices, simnic.Device{Ports: []simnic.Port{{GIDs: table, NoRouter: noRouter}}})
		}
		env := []string{"NCCL_IB_MQP_RETRY_CNT=0", "NCCL_IB_ADDR_FAMILY=" + pick(d, "AF_INET", "AF_INET6"), "NCCL_IB_ADDR_RANGE=" + pick(d, "", "192.0.2.0/24")}
		t.Logf("%q on %+v", env, hardware.Devices)
		compare(t, func(s *side) {
			p := s.onHardware(hardware, env)
			used, kinds := map[string]bool{}, map[string]bool{}
			s.step("connection", func() string {
				plugin, _ := s.openVerbs(p)
				link := s.Connect(plugin, 0, plugin, 1)
				for _, qp := range s.worked(p, func() { link.Prove(message) }) {
					own := tables[qp.Device][qp.GIDIndex]
					used[qp.Device] = true
					kinds[fmt.Sprint(own.Version, own.IP.Is4())] = true
				}
				return fmt.Sprint(used)
			})
			// The simulated NIC also joins ends that differ in version or family, which Keel refuses.
			if s.isBuiltin() && len(kinds) > 1 {
				delete(s.facts, "connection")
			}
		})
	})
}
