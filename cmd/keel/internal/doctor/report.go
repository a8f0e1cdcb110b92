package doctor

import "slices"

type report struct {
	OK       bool     `json:"ok"`
	Hosts    []*host  `json:"hosts"`
	Paths    []path   `json:"paths,omitempty"`
	Findings findings `json:"findings"`
}

// newReport takes over the hosts' findings, and lists once those that several share.
func newReport(hosts []*host, paths []path) *report {
	r := &report{Hosts: hosts, Paths: paths, Findings: findings{}}
	for _, h := range hosts {
		for _, f := range h.Findings {
			i := slices.IndexFunc(r.Findings, func(other finding) bool { return other.Problem == f.Problem && other.Fix == f.Fix })
			if i < 0 {
				i, r.Findings = len(r.Findings), append(r.Findings, f)
			}
			r.Findings[i].Ranks = append(r.Findings[i].Ranks, h.Rank)
		}
		h.Findings = nil
	}
	r.compareHosts()
	r.judgePaths()
	order := []level{fault, warning, note}
	slices.SortStableFunc(r.Findings, func(a, b finding) int { return slices.Index(order, a.Level) - slices.Index(order, b.Level) })
	return r
}

func (r *report) count(l level) (n int) {
	for _, f := range r.Findings {
		if f.Level == l {
			n++
		}
	}
	return n
}
