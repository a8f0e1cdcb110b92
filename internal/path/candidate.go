package path

import (
	"cmp"
	"slices"

	"keel/internal/core"
	"keel/internal/datapath"
	"keel/internal/errs"
	"keel/internal/fabric"
	"keel/internal/settings"
	"keel/internal/wire"
)

// Port is the state of a NIC that may carry a connection. In a survey the device's members
// come first, in their order, and then the spares, the nearest first.
type Port struct {
	// NIC is its index in its own fabric.
	NIC    uint8
	Member bool
	// Settled says that it has been up for long enough to return to it.
	Settled bool
	// LastResort says that a lane which took it could not use GPU memory.
	LastResort bool
	// Address is the one that it had at the start, if Failure says why it cannot be used now.
	Address fabric.Address
	Failure Failure
}

// Code implements [wire.Message].
func (p *Port) Code(c *wire.Coder) {
	wire.Int(c, &p.NIC)
	c.Bool(&p.Member, &p.Settled, &p.LastResort)
	p.Address.Code(c)
	p.Failure.Code(c)
}

// Survey looks up the ports of some members and spares.
func Survey(members, spares []*fabric.NIC) (ports []Port) {
	for i, nic := range slices.Concat(members, spares) {
		address, err := nic.Address()
		if err != nil {
			address = nic.FirstAddress
			address.Name = nic.Name
		}
		ports = append(ports, Port{NIC: uint8(nic.Index), Member: i < len(members), Settled: nic.Settled(), Address: address, Failure: FailureOf(err)})
	}
	return ports
}

// Candidate is a port of each end, between which a pair could be built.
type Candidate struct {
	Local, Remote Port
	// home says that the two are paired when nothing is wrong.
	home bool
	// crossed says that they are on different rails, if the hosts are alike.
	crossed bool
}

type candidateID struct {
	local, remote uint8
	onStock       bool
}

func (c Candidate) id() candidateID {
	return candidateID{c.Local.NIC, c.Remote.NIC, c.Local.Address.OnStock}
}

// Is reports whether two candidates have the same NICs, and ask for the same GIDs.
func (c Candidate) Is(other Candidate) bool { return c.id() == other.id() }

// obstacle returns why the candidate need not be tried, or nil.
func (c Candidate) obstacle() error {
	switch {
	case c.Local.Failure.Kind != NoFailure:
		return c.Local.Failure
	case c.Remote.Failure.Kind != NoFailure:
		return errs.Remote.Errorf("the peer's %w", c.Remote.Failure)
	}
	return fabric.Compatible(c.Local.Address, c.Remote.Address)
}

func countMembers(ports []Port) (n int) {
	for n < len(ports) && ports[n].Member {
		n++
	}
	return min(n, datapath.MaxNICs)
}

// choice is the candidates of one survey. All that work at home are used together, and of the others only one.
type choice struct{ home, others []Candidate }

// choose pairs the members of two devices so that each is used, and then lists every other candidate.
func choose(local, remote []Port) choice {
	var home []Candidate
	here, there := countMembers(local), countMembers(remote)
	for i := 0; there > 0 && i < max(here, there); i++ {
		home = append(home, Candidate{Local: local[i%here], Remote: remote[i%there], home: true})
	}
	return choice{home, alternatives(home, local, remote)}
}

// alternatives returns the candidates that are not at home, those with the nearest NICs first.
// Before them come the same NICs with the GIDs that NCCL would use, if those are others.
func alternatives(home []Candidate, local, remote []Port) (others []Candidate) {
	for _, c := range home {
		if fabric.HaveSecondGIDs(c.Local.Address, c.Remote.Address) {
			c.Local.Address.OnStock = true
			others = append(others, Candidate{Local: c.Local, Remote: c.Remote})
		}
	}
	cost := map[candidateID]int{}
	localMembers, remoteMembers := countMembers(local), countMembers(remote)
	for i, l := range local {
		for j, r := range remote {
			c := Candidate{Local: l, Remote: r}
			if slices.ContainsFunc(home, c.Is) {
				continue
			}
			// Members have rank 0, and spares count from 1. Where rails are isolated and hosts alike,
			// only spares of equal rank reach each other, so those come before any with a farther NIC.
			here, there := max(i+1-localMembers, 0), max(j+1-remoteMembers, 0)
			c.crossed = here != there
			others = append(others, c)
			cost[c.id()] = max(here, there)*fabric.MaxPorts + min(here, there)
		}
	}
	slices.SortStableFunc(others, func(a, b Candidate) int { return cmp.Compare(cost[a.id()], cost[b.id()]) })
	return others
}

func partition(all []Candidate, test func(Candidate) bool) (yes, no []Candidate) {
	for _, c := range all {
		if test(c) {
			yes = append(yes, c)
		} else {
			no = append(no, c)
		}
	}
	return yes, no
}

// split divides a choice by a test.
func (ch choice) split(test func(Candidate) bool) (yes, no choice) {
	yes.home, no.home = partition(ch.home, test)
	yes.others, no.others = partition(ch.others, test)
	return yes, no
}

func (ch choice) all() []Candidate { return slices.Concat(ch.home, ch.others) }

// onOneSubnet returns a test for candidates that need no router.
func onOneSubnet(ib *settings.IB) func(Candidate) bool {
	return func(c Candidate) bool { return fabric.SameSubnet(c.Local.Address, c.Remote.Address, ib.SubnetBits) }
}

func isUnresolvable(in *core.Instance) func(Candidate) bool {
	return func(c Candidate) bool { return in.Fabric.Ports[c.Local.NIC].Unresolvable(c.remoteAddress()) }
}

// remoteAddress returns the one that a queue pair would be connected to.
func (c Candidate) remoteAddress() fabric.Address {
	_, remote := fabric.Agree(c.Local.Address, c.Remote.Address)
	return remote
}

// bySubnet applies NCCL_IB_SUBNET_AWARE_ROUTING: if any candidates are on one subnet, home is among those.
func (ch choice) bySubnet(ib *settings.IB) choice {
	if !ib.SubnetAware {
		return ch
	}
	direct, routed := ch.split(onOneSubnet(ib))
	if len(direct.all()) == 0 {
		return ch
	}
	if len(direct.home) == 0 {
		direct.home, direct.others = direct.others[:1], direct.others[1:]
		direct.home[0].home = true
	}
	for i := range routed.home {
		routed.home[i].home = false
	}
	return choice{direct.home, slices.Concat(direct.others, routed.all())}
}

var errUnresolvable = errs.Remote.Errorf("%w", Failure{Unresolved, "the devices' own ports have not resolved each other's addresses of late; check that they are on one network"})

// forConnecting orders the usable candidates of a first path, in tiers. An address that does not
// resolve costs a second each time, as where hosts are cabled to each other with a subnet for each
// cable. So once home has done that, or from the start with NCCL_IB_SUBNET_AWARE_ROUTING, candidates
// on one subnet come first. Those that are known for it come last.
func (ch choice) forConnecting(in *core.Instance, failed *failures) []choice {
	ch = choice{failed.usable(ch.home), failed.usable(ch.others)}
	unresolvable, rest := ch.split(isUnresolvable(in))
	for _, c := range unresolvable.home {
		if failed.kind(c) == NoFailure {
			failed.add(c, errUnresolvable)
		}
	}
	// NCCL's own GIDs are link-local where they differ from Keel's.
	direct := func(c Candidate) bool { return c.Local.Address.OnStock || onOneSubnet(&in.Settings.IB)(c) }
	promising := func(c Candidate) bool { return failed.kind(c) != Unresolved || direct(c) }
	isHomeInDoubt := failed.has(Unresolved) && !slices.ContainsFunc(rest.home, promising)
	if !isHomeInDoubt && !in.Settings.IB.SubnetAware {
		return []choice{rest, unresolvable}
	}
	near, routed := rest.split(direct)
	return []choice{near, routed, unresolvable}
}

// firstSpares is how many other candidates are tried alongside those at home.
const firstSpares = 3

// batches divides tiers of candidates into those that are tried together.
func batches(tiers ...choice) (all [][]Candidate) {
	for _, tier := range tiers {
		left := tier.all()
		for size := len(tier.home) + firstSpares; len(left) > 0; size = datapath.MaxNICs {
			size = min(size, datapath.MaxNICs, len(left))
			all = append(all, left[:size])
			left = left[size:]
		}
	}
	return all
}
