package harness

import (
	"slices"
	"time"

	"keel/tests/simnic"
)

// Rig is a wire, and the tables that run on it.
type Rig struct {
	Name string
	// Env holds NAME=value settings. Later ones win.
	Env []string
	// Verbs says that the wire is RDMA, real or simulated.
	Verbs bool
	// NIC is the simulated hardware, if any. Its ranks share one process.
	NIC *simnic.Config
	// Separate puts each rank in a process of its own.
	Separate bool
	// Slow marks a rig on which tests should move less data.
	Slow bool
	// Builtin lists the tables of libnccl that take the place of Keel's.
	Builtin []Table
}

var (
	// TCP is loopback TCP over IPv4.
	TCP = Rig{Name: "tcp4", Env: []string{"NCCL_KEEL_TRANSPORT=tcp", "NCCL_SOCKET_FAMILY=AF_INET"}}
	// TCP6 is loopback TCP over IPv6.
	TCP6 = Rig{Name: "tcp6", Env: []string{"NCCL_KEEL_TRANSPORT=tcp", "NCCL_SOCKET_FAMILY=AF_INET6"}}
	// Sim is the simulated NIC, which does its work inside the call that posts it.
	Sim = Rig{Name: "sim", Env: []string{"NCCL_KEEL_TRANSPORT=verbs"}, Verbs: true, NIC: new(simnic.Default())}
	// Reordering is the simulated NIC with seeded delays, under which queue pairs overtake each
	// other, and the pieces of a write land in any order.
	Reordering = Sim.WithNIC(func(c *simnic.Config) {
		*c = c.Unordered()
		c.Seed, c.MaxDelay = 1, 100*time.Microsecond
	}).named("reorder")
)

// tagged holds the rigs of the build tags, which need more than any machine has.
var tagged []Rig

// Rigs returns the rigs of the build tags rxe and nccl, or without one those that run anywhere.
// Tests on a rig whose needs are not met fail.
func Rigs() []Rig {
	if tagged != nil {
		return tagged
	}
	return []Rig{TCP, TCP6, Sim, Reordering}
}

func (r Rig) named(name string) Rig {
	r.Name = name
	return r
}

// With returns the rig with further settings.
func (r Rig) With(env ...string) Rig {
	r.Env = slices.Concat(r.Env, env)
	return r
}

// WithNIC returns the rig with other simulated hardware.
func (r Rig) WithNIC(change func(*simnic.Config)) Rig {
	config := *r.NIC
	config.Devices = slices.Clone(config.Devices)
	for i := range config.Devices {
		config.Devices[i].Ports = slices.Clone(config.Devices[i].Ports)
	}
	change(&config)
	r.NIC = &config
	return r
}

// Apart returns the rig with a process for each rank, if its wire joins processes.
func (r Rig) Apart() Rig {
	r.Separate = r.NIC == nil
	return r
}

// NetTables returns the two-sided tables, oldest first.
func (r Rig) NetTables() []Table {
	return slices.DeleteFunc(r.tables(), func(t Table) bool { return t.Family != Net })
}

// OneSidedTables returns the GIN and RMA tables, oldest first.
func (r Rig) OneSidedTables() []Table {
	return slices.DeleteFunc(r.tables(), func(t Table) bool { return t.Family == Net })
}

func (r Rig) tables() []Table {
	if r.Builtin != nil {
		return slices.Clone(r.Builtin)
	}
	return slices.Concat(versions(Net, 6, NewestNet.Version), versions(GIN, 11, 13), versions(RMA, 14, NewestRMA.Version))
}
