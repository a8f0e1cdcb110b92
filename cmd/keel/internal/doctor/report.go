package doctor

import "slices"

type report struct {
	OK       bool     `json:"ok"`
	Hosts    []*host  `json:"hosts"`
	Paths    []*path  `json:"paths,omitempty"`
	Findings findings `json:"findings"`

	// byRank lacks the hosts that did not come.
	byRank map[int]*host
}

// newReport takes over the hosts' findings, and lists once those that several share.
func newReport(hosts []*host, paths []*path, ofCluster findings) *report {
	r := &report{Hosts: hosts, Paths: paths, Findings: append(findings{}, ofCluster...), byRank: map[int]*host{}}
	positions := map[[2]string]int{}
	for _, h := range hosts {
		r.byRank[h.Rank] = h
		for _, f := range h.Findings {
			text := [2]string{f.Problem, f.Fix}
			if _, known := positions[text]; !known {
				positions[text] = len(r.Findings)
				r.Findings = append(r.Findings, f)
			}
			shared := &r.Findings[positions[text]]
			shared.Ranks = append(shared.Ranks, h.Rank)
		}
		h.Findings = nil
	}
	r.compareHosts()
	r.judgePaths()
	r.judgeRates()
	order := []level{fault, warning, note}
	slices.SortStableFunc(r.Findings, func(a, b finding) int { return slices.Index(order, a.Level) - slices.Index(order, b.Level) })
	return r
}

// localReport is that of a host on its own.
func localReport(h *host) *report {
	h.numberRails()
	return newReport([]*host{h}, nil, nil)
}

func (r *report) count(l level) (n int) {
	for _, f := range r.Findings {
		if f.Level == l {
			n++
		}
	}
	return n
}

func (r *report) railCount() (n int) {
	for _, h := range r.Hosts {
		n = max(n, len(h.rails()))
	}
	return n
}
