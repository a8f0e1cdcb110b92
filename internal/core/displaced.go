package core

import (
	"fmt"
	"slices"
	"strings"

	"keel/internal/fabric"
	"keel/internal/settings"
)

// Displacement is something that NCCL would have used, and does not once Keel is its network.
type Displacement struct{ Loss, Advice string }

func (d Displacement) String() string { return d.Loss + "; " + d.Advice }

// Displaced returns what every job on these NICs loses to Keel.
func Displaced(s *settings.Settings, nics []*fabric.NIC) (all []Displacement) {
	// The user's request is all that can be known: Keel has taken the place, in
	// NCCL_NET_PLUGIN, of the library that would have served it.
	if s.CollNet {
		all = append(all, Displacement{
			"NCCL_COLLNET_ENABLE asks for SHARP, but NCCL takes CollNet only from its network plugin, and Keel has none",
			"to reduce in the switches, name the SHARP plugin in NCCL_NET_PLUGIN instead of Keel, or else unset NCCL_COLLNET_ENABLE",
		})
	}
	var direct []string
	for _, n := range nics {
		if s.IB.DataDirect && n.DMABuf && n.Device.HasDataDirect() {
			direct = append(direct, n.Name)
		}
	}
	if direct != nil {
		all = append(all, Displacement{
			fmt.Sprintf("NCCL's own transport would reach GPU memory through Data Direct on %s, and Keel takes the ordinary PCI path, which may be slower", strings.Join(direct, ", ")),
			"to keep Data Direct set NCCL_NET_PLUGIN=none, or accept its loss with NCCL_IB_DATA_DIRECT=0",
		})
	}
	return all
}

// How NCCL's releases, as ncclGetVersion codes them, take a plugin's GIN table.
const (
	FirstWithGIN = 22807
	// FirstWithHostRMA has ncclPutSignal, which it serves only if its own verbs transport is the network.
	FirstWithHostRMA = 22902
	// FirstWithSeparateGIN chooses GIN apart from the network. A plugin's table, if it accepts, still costs
	// the job ncclPutSignal and the GPU-driven backend. So Keel declines, unless NCCL_GIN_TYPE is [GINByProxy].
	FirstWithSeparateGIN = 22907
	// FirstWithRMATable keeps both, and puts its own proxy on top of the RMA table.
	FirstWithRMATable = 23007
)

// GINByProxy is the value of NCCL_GIN_TYPE that asks for a backend like Keel.
const GINByProxy = 2

// GPUDrivenGIN reports whether NCCL, left to itself, would have the GPU drive GIN on these NICs.
func GPUDrivenGIN(s *settings.Settings, nics []*fabric.NIC) bool {
	const gpuDriven = 3
	return (s.GINType == settings.Unset || s.GINType == gpuDriven) &&
		slices.ContainsFunc(nics, func(n *fabric.NIC) bool { return (n.PeerMemory || n.DMABuf) && n.Device.IsMlx5() })
}

// DisplacedGIN is what a job loses when [GPUDrivenGIN] holds on a release before [FirstWithSeparateGIN].
var DisplacedGIN = Displacement{
	"NCCL 2.28.7 to 2.29.3 send GIN through Keel's CPU proxy, in place of their own GPU-driven backend (GDAKI)",
	"to keep that, use NCCL 2.29.7 or later, or accept the proxy with NCCL_GIN_TYPE=2",
}

// NICs returns the ports that carry traffic, of which there are none on TCP.
func (in *Instance) NICs() []*fabric.NIC {
	if in.Fabric == nil {
		return nil
	}
	return in.Fabric.NICs
}
