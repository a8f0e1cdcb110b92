package doctor

import (
	"cmp"
	"fmt"
	"slices"
	"strings"

	"github.com/dustin/go-humanize"

	"keel/cmd/keel/internal/ui"
)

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
				having = append(having, r.byRank[rank].String())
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
	h.printSpares(out)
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

func (h *host) printSpares(out *ui.Output) {
	if !h.rdma() {
		return
	}
	list := func(names []string) string { return cmp.Or(strings.Join(names, ", "), "none") }
	rows := [][]string{{"PORT", "FOR HOST MEMORY", "FOR GPU MEMORY"}}
	for _, p := range h.rails() {
		forGPU := "-"
		if p.PeerMemory || p.DMABuf {
			forGPU = list(p.GPUSpares)
		}
		rows = append(rows, []string{p.Name, list(p.Spares), forGPU})
	}
	out.Headingf("Spares, the nearest first")
	out.Table(rows)
}

func printRates(out *ui.Output, rates []rate) {
	if len(rates) > 0 {
		slices.Sort(rates)
		out.Linef("  Rates of %s: lowest %s, median %s, highest %s", ui.Count(len(rates), "path"), rates[0], rates[len(rates)/2], rates[len(rates)-1])
	}
}

// printMatrix shows who reaches whom. Of many hosts it keeps those with the most failures.
func (r *report) printMatrix(out *ui.Output, rail int) {
	const mostHosts = 16
	cells := map[[2]int]string{}
	failures := map[int]int{}
	record := func(from, to int, worked bool) {
		cell := "ok"
		if !worked {
			cell = "FAIL"
			failures[from]++
			failures[to]++
		}
		cells[[2]int{from, to}] = cell
	}
	var rates []rate
	for _, p := range r.Paths {
		if p.Rail != rail {
			continue
		}
		record(p.From, p.To, p.Error == "")
		if p.Rate > 0 {
			rates = append(rates, p.Rate)
		}
	}
	for _, h := range r.Hosts {
		if p := h.port(rail); p != nil {
			record(h.Rank, h.Rank, p.Test == "ok")
		}
	}
	defer printRates(out, rates)
	shown, title := r.Hosts, fmt.Sprintf("Rail %d, from each row to each column", rail)
	if len(shown) > mostHosts {
		if len(failures) == 0 {
			out.Headingf("Rail %d: all %d paths work", rail, len(cells))
			return
		}
		shown = slices.SortedStableFunc(slices.Values(shown), func(a, b *host) int { return failures[b.Rank] - failures[a.Rank] })[:mostHosts]
		title += fmt.Sprintf(": the %d of %d hosts with the most failures", mostHosts, len(r.Hosts))
	}
	rows := [][]string{{"RANK", "HOST", "PORT", "ADDRESS", "MTU"}}
	for _, h := range shown {
		rows[0] = append(rows[0], fmt.Sprint(h.Rank))
		row := []string{fmt.Sprint(h.Rank), h.Name, "-", "-", "-"}
		if p := h.port(rail); p != nil {
			row = append(row[:2], p.Name, p.Address, fmt.Sprint(p.MTU))
		}
		for _, to := range shown {
			row = append(row, cmp.Or(cells[[2]int{h.Rank, to.Rank}], "-"))
		}
		rows = append(rows, row)
	}
	out.Headingf("%s", title)
	out.Table(rows)
}
