package doctor

import (
	"fmt"
	"net/netip"
	"slices"
	"strings"
)

// NCCL numbers a host's working ports, and pairs equal numbers. So a host that has lost its first
// port calls its second 0. Probing by those numbers would blame cables that are sound, and so the
// ports of such a host are matched to those of a complete one.

// port returns the host's port on a rail, or nil.
func (h *host) port(rail int) *port {
	if number, ok := h.onRail[rail]; ok {
		return h.rails()[number]
	}
	return nil
}

// numberRails puts each port on the rail with its own number.
func (h *host) numberRails() {
	h.onRail = map[int]int{}
	for number := range h.rails() {
		h.onRail[number] = number
	}
}

// alignRails gives each host's ports their rails, and names the ports that some hosts lack.
func alignRails(hosts []*host) {
	// The model for a transport is its first host with the most ports.
	models := map[string]*host{}
	for _, h := range hosts {
		h.numberRails()
		if model := models[h.Transport]; model == nil || len(h.rails()) > len(model.rails()) {
			models[h.Transport] = h
		}
	}
	for _, h := range hosts {
		model := models[h.Transport]
		if len(h.rails()) < len(model.rails()) {
			h.matchRails(model)
		}
	}
	for transport, model := range models {
		alike := slices.DeleteFunc(slices.Clone(hosts), func(h *host) bool { return h.Transport != transport })
		for rail := range model.rails() {
			explainRail(alike, model, rail)
		}
	}
}

// explainRail names the hosts that lack a rail, or if those are the most, the hosts that have it.
func explainRail(hosts []*host, model *host, rail int) {
	const sameEverywhere = "choose the same ones everywhere with NCCL_IB_HCA or NCCL_SOCKET_IFNAME."
	having := slices.DeleteFunc(slices.Clone(hosts), func(h *host) bool { return h.port(rail) == nil })
	extra := 2*len(having) < len(hosts)
	for _, h := range hosts {
		var problem, fix string
		switch p := h.port(rail); {
		case p != nil && extra:
			problem, fix = fmt.Sprintf("%s is on rail %d, where most hosts have no port", p.Name, rail), "Leave that port out: "+sameEverywhere
		case p == nil && !extra:
			problem, fix = h.whyNoPort(model, rail), "Bring that port up, or "+sameEverywhere
		default:
			continue
		}
		l := warning
		if next := h.port(rail + 1); next != nil {
			l = fault
			problem += fmt.Sprintf("; NCCL numbers the ports that are in use, and would pair %s with another rail", next.Name)
		}
		h.Findings.addf(l, "cluster", fix, "%s", problem)
	}
}

// matchRails keeps the order of the ports, and skips the rails of the model that none of them resembles.
func (h *host) matchRails(model *host) {
	own, theirs := h.rails(), model.rails()
	h.onRail = map[int]int{}
	next := 0
	for number, p := range own {
		best := next
		// The later ports need rails too.
		for rail := next + 1; rail <= len(theirs)-len(own)+number; rail++ {
			if p.likeness(theirs[rail]) > p.likeness(theirs[best]) {
				best = rail
			}
		}
		h.onRail[best] = number
		next = best + 1
	}
}

// likeness says how likely two hosts' ports are to be on one rail. A subnet says more than a name.
func (p *port) likeness(other *port) (score int) {
	mine, err := netip.ParsePrefix(p.Address)
	theirs, _ := netip.ParsePrefix(other.Address)
	if err == nil && mine.Masked() == theirs.Masked() {
		score += 2
	}
	if p.Name == other.Name {
		score++
	}
	return score
}

func (h *host) whyNoPort(model *host, rail int) string {
	theirs := model.rails()[rail]
	for _, p := range slices.Concat(h.Ports, h.Interfaces) {
		// A rejected RDMA port has its number after its name.
		if p.Rejected != "" && (p.Name == theirs.Name || strings.HasPrefix(p.Name, theirs.Name+" port ")) {
			return fmt.Sprintf("%s, its port on rail %d, is not in use: %s", p.Name, rail, p.Rejected)
		}
	}
	return fmt.Sprintf("no port is on rail %d, where %s has %s", rail, model, theirs.Name)
}
