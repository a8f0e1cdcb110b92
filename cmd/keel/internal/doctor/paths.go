package doctor

import (
	"fmt"
	"slices"
)

// judgePaths makes one finding of the failures on each rail.
func (r *report) judgePaths() {
	for rail := range r.railCount() {
		tried := slices.DeleteFunc(slices.Clone(r.Paths), func(p *path) bool { return p.Rail != rail })
		r.judgeDetours(rail, tried)
		failed := slices.DeleteFunc(slices.Clone(tried), func(p *path) bool { return p.Error == "" })
		if len(failed) == 0 {
			continue
		}
		first := failed[0]
		from, to := r.byRank[first.From], r.byRank[first.To]
		var fix string
		switch {
		case len(first.Reaches) > 0:
			fix = fmt.Sprintf("%s reaches %s instead: cable the hosts alike, and see that none has lost a port.", from.end(rail), to.end(first.Reaches[0]))
		case from.Transport != to.Transport:
			fix = "Give the hosts one transport first."
		case from.rdma():
			fix = "Check that both ports are on one network or routed, that one MTU holds on every switch between them, and on RoCE that UDP port 4791 passes."
		case first.Connected:
			fix = "Small packets pass, so look for a switch port or router between them whose MTU is below the interfaces'."
		default:
			fix = "Check the cables, routes, rp_filter and firewalls between the two addresses: Keel listens on a TCP port that the kernel picks."
		}
		// Failures between just two hosts accuse neither.
		common := slices.DeleteFunc([]*host{from, to}, func(h *host) bool {
			return slices.ContainsFunc(failed, func(p *path) bool { return p.From != h.Rank && p.To != h.Rank })
		})
		var suspect string
		if len(common) == 1 {
			suspect = ", all to or from " + common[0].String()
		}
		r.Findings.addf(fault, "cluster", fix, "rail %d fails on %d of %d paths%s. From %s, %s, to %s, %s: %s", rail, len(failed), len(tried), suspect,
			from.end(rail), from.port(rail).Address, to.end(rail), to.port(rail).Address, first.Error)
	}
}
