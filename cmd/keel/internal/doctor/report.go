package doctor

import (
	"cmp"
	"fmt"
	"slices"
	"strings"

	"github.com/dustin/go-humanize"

	"keel/cmd/keel/internal/ui"
)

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

// differences returns such as "1024 on a; 4096 on b, c", or "" if all have the same value. Empty values are unknown.
func differences[T any](all []T, name, value func(T) string) string {
	var values, groups []string
	names := map[string][]string{}
	for _, x := range all {
		if v := value(x); v != "" {
			if names[v] = append(names[v], name(x)); len(names[v]) == 1 {
				values = append(values, v)
			}
		}
	}
	if len(values) < 2 {
		return ""
	}
	for _, v := range values {
		groups = append(groups, v+" on "+some(names[v]))
	}
	return strings.Join(groups, "; ")
}

func some(names []string) string {
	const most = 4
	if len(names) > most {
		return fmt.Sprintf("%s and %d more", strings.Join(names[:most], ", "), len(names)-most)
	}
	return strings.Join(names, ", ")
}

func (r *report) print(out *ui.Output, verbose bool) {
	var names []string
	for _, h := range r.Hosts {
		names = append(names, h.String())
	}
	out.Linef("Keel %s on %s", r.Hosts[0].Release, some(names))
	for i, h := range r.Hosts {
		if i == 0 || verbose {
			h.print(out)
		}
	}
	for rail := range r.railCount() {
		if len(r.Hosts) > 1 {
			r.printMatrix(out, rail)
		}
	}
	var rows [][]string
	for _, f := range r.Findings {
		if len(r.Hosts) > 1 && len(f.Ranks) == len(r.Hosts) {
			f.Problem = "every host: " + f.Problem
		} else if len(r.Hosts) > 1 && len(f.Ranks) > 0 {
			var having []string
			for _, rank := range f.Ranks {
				having = append(having, names[rank])
			}
			f.Problem = some(having) + ": " + f.Problem
		}
		rows = append(rows, []string{string(f.Level), f.Problem}, []string{"", "Fix: " + f.Fix})
	}
	if rows != nil {
		out.Headingf("Findings")
		out.Table(rows)
	}
	out.Headingf("%s, %s", ui.Count(r.count(fault), "error"), ui.Count(r.count(warning), "warning"))
}

func memoryLimit(bytes int64) string {
	if bytes < 0 {
		return "unlimited"
	}
	return humanize.IBytes(uint64(bytes))
}

func (h *host) print(out *ui.Output) {
	plugin := "NCCL would not load it"
	if h.Plugin.Path != "" {
		plugin = strings.TrimSuffix(h.Plugin.Path+", release "+h.Plugin.Release, ", release ")
	}
	out.Headingf("Host %s", h)
	out.Table([][]string{
		{"transport", h.Transport}, {"plugin", plugin}, {"GPUDirect", h.GPUDirect},
		{"locked memory", memoryLimit(h.MemoryLock)}, {"open files", fmt.Sprint(h.OpenFiles)},
	})
	h.printPorts(out, "RDMA ports", h.Ports)
	h.printPorts(out, "Interfaces", h.Interfaces)
	if len(h.Settings) > 0 {
		var rows [][]string
		for _, s := range h.Settings {
			rows = append(rows, []string{s.Source, s.Name + "=" + s.Value})
		}
		out.Headingf("Settings")
		out.Table(rows)
	}
}

func (h *host) printPorts(out *ui.Output, title string, ports []*port) {
	if len(ports) == 0 {
		out.Headingf("%s: none", title)
		return
	}
	rails := h.rails()
	rows := [][]string{{"RAIL", "NAME", "USE", "ADDRESS", "MTU", "RATE", "TEST", "REMARK"}}
	for _, p := range ports {
		rail, use, remark, mtu := "-", "chosen", p.Link, "-"
		if p.PeerMemory {
			remark += ", peermem"
		}
		if p.DMABuf {
			remark += ", dma-buf"
		}
		if i := slices.Index(rails, p); i >= 0 {
			rail = fmt.Sprint(i)
		} else if p.Rejected != "" {
			use, remark = "rejected", p.Rejected
		} else {
			remark = "for the control channel"
		}
		if p.MTU > 0 {
			mtu = fmt.Sprint(p.MTU)
		}
		rows = append(rows, []string{rail, p.Name, use, cmp.Or(p.Address, "-"), mtu, p.rate(), cmp.Or(p.Test, "-"), remark})
	}
	out.Headingf("%s", title)
	out.Table(rows)
}

// printMatrix shows who reaches whom. Among many hosts it keeps only the columns with a failure.
func (r *report) printMatrix(out *ui.Output, rail int) {
	const mostColumns = 16
	cells := map[[2]int]string{}
	failing := map[int]bool{}
	record := func(from, to int, worked bool) {
		if cells[[2]int{from, to}] = "ok"; !worked {
			cells[[2]int{from, to}], failing[to] = "FAIL", true
		}
	}
	for _, p := range r.Paths {
		if p.Rail == rail {
			record(p.From, p.To, p.Error == "")
		}
	}
	rows := [][]string{{"RANK", "HOST", "PORT", "ADDRESS", "MTU"}}
	for rank, h := range r.Hosts {
		row := []string{fmt.Sprint(rank), h.Name, "-", "-", "-"}
		if rails := h.rails(); rail < len(rails) {
			p := rails[rail]
			row = append(row[:2], p.Name, p.Address, fmt.Sprint(p.MTU))
			record(rank, rank, p.Test == "ok")
		}
		rows = append(rows, row)
	}
	if len(r.Hosts) > mostColumns && len(failing) == 0 {
		out.Headingf("Rail %d: all %d paths work", rail, len(cells))
		return
	}
	for to := range r.Hosts {
		if len(r.Hosts) <= mostColumns || failing[to] {
			rows[0] = append(rows[0], fmt.Sprint(to))
			for from := range r.Hosts {
				rows[from+1] = append(rows[from+1], cmp.Or(cells[[2]int{from, to}], "-"))
			}
		}
	}
	out.Headingf("Rail %d, from each row to each column", rail)
	out.Table(rows)
}
