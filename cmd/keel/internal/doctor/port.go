package doctor

import (
	"fmt"
	"slices"
	"strings"

	"keel/internal/core"
	"keel/internal/fabric"
	verbspath "keel/internal/path"
	"keel/internal/settings"
	"keel/internal/sock"
	"keel/verbs"
)

// port is an RDMA port or a network interface.
type port struct {
	Name string `json:"name"`
	// Rejected says why it is not used, or is empty.
	Rejected string `json:"rejected,omitempty"`
	Link     string `json:"link,omitempty"`
	Address  string `json:"address,omitempty"`
	// Kind is what the two ends of a path must share: link layer, RoCE version and address family.
	Kind       string `json:"kind,omitempty"`
	MTU        int    `json:"mtu,omitempty"`
	Speed      int    `json:"mbit_per_s,omitempty"`
	PeerMemory bool   `json:"peermem,omitempty"`
	DMABuf     bool   `json:"dmabuf,omitempty"`
	// Spares are the ports that its connections may move to, the nearest first. GPUSpares are those for GPU memory.
	Spares    []string `json:"spares,omitempty"`
	GPUSpares []string `json:"gpu_spares,omitempty"`
	// Test is "ok" or "failed" once the port has sent data to itself.
	Test string `json:"test,omitempty"`

	// alone is the variable and value that leave an instance this port and no other.
	alone [2]string
}

// rails returns the ports that carry data, by NCCL's device number.
func (h *host) rails() []*port {
	all := h.Interfaces
	if h.rdma() {
		all = h.Ports
	}
	return slices.DeleteFunc(slices.Clone(all), func(p *port) bool { return p.Rejected != "" })
}

func (h *host) checkPorts(s *settings.Settings) {
	f := fabric.Open(s, nil, nil, nil)
	defer f.Close()
	var off string
	if s.IB.Disable {
		off = "is turned off by NCCL_IB_DISABLE=1"
	} else if s.Transport == settings.TCP {
		off = "is turned off by NCCL_KEEL_TRANSPORT=tcp"
	}
	for _, n := range f.Numbered {
		p := describeNIC(n.Carrier, off)
		if n.Carrier != n {
			p.Name = fmt.Sprintf("%s (carried by %s)", n.Name, p.Name)
		}
		if off == "" && s.RecoveryTimeout > 0 {
			p.listSpares(s, f, n.Carrier)
		}
		h.Ports = append(h.Ports, p)
	}
	inUse := f.NICs
	if off != "" {
		inUse = nil
	}
	for _, d := range core.Displaced(s, inUse) {
		h.Findings.adopt(warning, "plugin", d.String(), "")
	}
	h.gpuDrivenGIN = core.GPUDrivenGIN(s, inUse)
	for _, r := range f.Rejected {
		reason, _, _ := strings.Cut(r.Reason, "; ")
		h.Ports = append(h.Ports, &port{Name: strings.TrimSuffix(r.String(), " "+r.Reason), Rejected: reason})
	}
	if off != "" {
		if len(f.NICs) > 0 {
			h.Findings.addf(note, "rdma", "Unset that variable to use RDMA.", "RDMA %s", off)
		}
		return
	}
	// A port that is named and missing may have dropped off the bus.
	for _, line := range slices.Concat(f.Surprises, f.Remarks) {
		h.Findings.adopt(warning, "settings", line, "Correct NCCL_IB_HCA.")
	}
	for _, r := range f.Rejected {
		if !r.Asked {
			h.explainRejection(r)
		}
	}
	fix := "Mend the ports or NCCL_IB_HCA as the other findings say."
	if len(f.Rejected) == 0 {
		fix = "Load the NIC's driver, install libibverbs and its providers, and give a container /dev/infiniband."
	}
	fix += " If TCP is meant, set NCCL_KEEL_TRANSPORT=tcp."
	switch {
	case len(f.NICs) > 0:
		h.Transport = settings.Verbs.String()
		h.checkChosenNICs(f.NICs, s)
	case s.Transport == settings.Verbs:
		h.Findings.addf(fault, "rdma", fix, "NCCL_KEEL_TRANSPORT=verbs, but no RDMA port is usable: %s", f.WhyNone())
	case f.Declined():
		h.Findings.addf(note, "rdma", "Change NCCL_IB_HCA to use RDMA.", "a job would run on TCP: %s", f.WhyNone())
	case len(f.Rejected) > 0:
		h.Findings.addf(fault, "rdma", fix, "this host has RDMA hardware but no usable port, so a job would run on TCP")
	case s.IB.HCA.Text != "":
		h.Findings.addf(warning, "rdma", fix, "NCCL_IB_HCA is set, but a job would run on TCP: %s", f.WhyNone())
	default:
		h.Findings.addf(note, "rdma", fix, "a job would run on TCP: %s", f.WhyNone())
	}
}

func describeNIC(n *fabric.NIC, rejected string) *port {
	a := n.FirstAddress
	p := &port{
		Name: n.Name, Rejected: rejected, Link: a.Link.String(), Kind: a.Link.String(), Address: strings.TrimPrefix(a.String(), a.Name+" "),
		MTU: int(a.MTU), Speed: n.Port.Speed, PeerMemory: n.PeerMemory, DMABuf: n.DMABuf,
		alone: [2]string{"NCCL_IB_HCA", fmt.Sprintf("=%s:%d", n.Device.Name, n.Port.Number)},
	}
	if a.Link == verbs.Ethernet {
		family := "IPv6"
		if a.GID.IP().Is4() {
			family = "IPv4"
		}
		p.Kind = fmt.Sprintf("RoCE v%d on %s", a.GID.Version, family)
	}
	return p
}

func (p *port) listSpares(s *settings.Settings, f *fabric.Fabric, n *fabric.NIC) {
	device := &core.Device{NICs: []*fabric.NIC{n}, PeerMemory: n.PeerMemory, DMABuf: n.DMABuf}
	names := func(gpu bool) (names []string) {
		for _, spare := range verbspath.Spares(s, f, device, gpu) {
			names = append(names, spare.Name)
		}
		return names
	}
	p.Spares = names(false)
	if n.PeerMemory || n.DMABuf {
		p.GPUSpares = names(true)
	}
}

func (h *host) explainRejection(r fabric.Rejection) {
	var fix string
	switch {
	case strings.Contains(r.Reason, "link is down"):
		fix = "Check the cable, the switch port and ip link; InfiniBand also needs a subnet manager. If it is a spare, leave it out of NCCL_IB_HCA."
	case strings.Contains(r.Reason, "GID index"):
		fix = "Unset NCCL_IB_GID_INDEX: Keel then chooses a GID for each port."
	case strings.Contains(r.Reason, "GID table"):
		fix = "Give the port's interface an IP address, in this network namespace."
	default:
		h.Findings.adopt(warning, "rdma", r.String(), "See dmesg and ibv_devinfo, or leave it out of NCCL_IB_HCA.")
		return
	}
	h.Findings.addf(warning, "rdma", fix, "%s", r)
}

func (h *host) checkChosenNICs(nics []*fabric.NIC, s *settings.Settings) {
	fix := "Give the port's interface a routable IP address, and leave NCCL_IB_ROCE_VERSION_NUM at 2."
	if s.IB.GIDIndex >= 0 {
		fix = "Unset NCCL_IB_GID_INDEX: Keel then prefers a routable v2 GID."
	}
	for _, n := range nics {
		a := n.FirstAddress
		if a.Link == verbs.Ethernet && (a.GID.Version == 1 || a.GID.IP().IsLinkLocalUnicast()) {
			h.Findings.addf(warning, "rdma", fix, "%s uses a link-local or RoCE v1 GID, number %d, which no router forwards", n.Name, a.GID.Index)
		}
		if a.Link == verbs.Ethernet && a.MTU < 4096 {
			h.Findings.addf(note, "rdma", "For 4096, set the interface and every switch port to an MTU of 4200 or more.", "%s has a RoCE MTU of %d, which costs bandwidth", n.Name, a.MTU)
		}
	}
	name := func(p *port) string { return p.Name }
	if split := differences(h.rails(), name, func(p *port) string { return p.Link }); split != "" {
		h.Findings.addf(warning, "rdma", "Choose ports of one kind with NCCL_IB_HCA.", "the chosen ports cannot all reach each other: %s", split)
	}
	if split := differences(h.rails(), name, (*port).rate); split != "" {
		h.Findings.addf(warning, "rdma", "Check the slower links' cables, or leave them out of NCCL_IB_HCA.", "the chosen ports differ in rate: %s", split)
	}
}

func (p *port) rate() string {
	if p.Speed == 0 {
		return "-"
	}
	return fmt.Sprintf("%g Gb/s", float64(p.Speed)/1000)
}

func (h *host) checkInterfaces(s *settings.Settings) {
	list, err := sock.Interfaces(&s.Socket)
	for _, line := range list.Warnings {
		h.Findings.adopt(warning, "settings", line, "Correct NCCL_SOCKET_IFNAME.")
	}
	for _, line := range list.Remarks {
		h.Findings.adopt(note, "settings", line, "Correct NCCL_SOCKET_IFNAME.")
	}
	if err != nil {
		h.Findings.adopt(fault, "network", err.Error(), "Let this process list the network interfaces.")
	}
	for _, i := range list.All {
		p := &port{Name: i.Name, Rejected: i.Rejected, MTU: i.MTU, Speed: core.InterfaceSpeed(s.Sysfs, i.Name), alone: [2]string{"NCCL_SOCKET_IFNAME", "=" + i.Name}}
		if i.Addr.IsValid() {
			p.Address = i.Addr.String()
		}
		h.Interfaces = append(h.Interfaces, p)
	}
	if chosen := sock.Chosen(list.All); len(chosen) > 0 && chosen[0].Addr.Addr().IsLoopback() {
		h.Findings.addf(note, "network", "For a job on several hosts, name a routable interface in NCCL_SOCKET_IFNAME.", "%s leads to no other host", chosen[0].Name)
	}
}
