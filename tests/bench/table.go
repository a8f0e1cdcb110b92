package main

import (
	"fmt"
	"io"
	"math"
	"os"
	"regexp"
	"runtime"
	"strconv"
	"strings"
)

func writeHeading(w io.Writer, rounds int) {
	model := runtime.GOARCH
	info, _ := os.ReadFile("/proc/cpuinfo") // the architecture will do in its place
	if m := regexp.MustCompile(`model name\s*: (.*)`).FindSubmatch(info); m != nil {
		model = string(m[1])
	}
	fmt.Fprintf(w, "%d cores of %s, %s, up to %d rounds. Each cell is a median, with the quartiles in brackets\n", runtime.NumCPU(), model, runtime.Version(), rounds)
	fmt.Fprintln(w, "where they differ. A ratio is Keel over the baseline within a round. The baseline is NCCL's built-in")
	fmt.Fprintln(w, "transport unless the row says otherwise. Verbs rows use the simulated NIC, and so show only the host's cost.")
	fmt.Fprintln(w, "Their ranks are threads of one process. The built-in spins in set-up, which slows it if they outnumber the cores.")
}

func writeTables(w io.Writer, results []result) {
	for i, r := range results {
		if i == 0 || r.section != results[i-1].section {
			fmt.Fprintf(w, "\n### %s\n\n| Work | Unit | Keel | Baseline | Ratio | Target | |\n|---|---|--:|--:|--:|---|---|\n", r.section)
		}
		name := r.name
		if len(r.base) > 1 {
			name += " (`" + r.best.settings + "`)"
		}
		cells := []string{name, r.unit, r.ours.String(), r.theirs.String(), r.ratio.String(), r.target.text, r.verdict()}
		fmt.Fprintf(w, "| %s |\n", strings.Join(cells, " | "))
	}
}

func (r result) verdict() string {
	switch {
	case r.failed:
		return "**failed**"
	case r.target.met == nil:
		return ""
	case r.target.met(r):
		return "met"
	default:
		return "**missed**"
	}
}

func (s summary) String() string {
	switch low, high := number(s.low), number(s.high); {
	case s.count == 0:
		return ""
	case low == high:
		return low
	default:
		return fmt.Sprintf("%s (%s–%s)", number(s.median), low, high)
	}
}

// number keeps three significant digits, and never an exponent.
func number(v float64) string {
	if math.Abs(v) >= 100 {
		return strconv.FormatFloat(v, 'f', 0, 64)
	}
	rounded, _ := strconv.ParseFloat(strconv.FormatFloat(v, 'g', 3, 64), 64)
	return strconv.FormatFloat(rounded, 'f', -1, 64)
}

// curves returns the results that belong to each curve, in the order of the table.
func curves(results []result) map[string][]result {
	found := map[string][]result{}
	for _, r := range results {
		if r.curve != "" && !r.failed {
			found[r.curve] = append(found[r.curve], r)
		}
	}
	return found
}

// writeProjections extends the line through the two largest groups. What a rank holds
// per peer is constant, and its logarithmic part can only make the line an overestimate.
func writeProjections(w io.Writer, results []result) {
	const ranks = 4096
	heading := fmt.Sprintf("\n### Projected to N ranks × 1 context\n\n| Figure | Unit | Formula | N = %d |\n|---|---|---|--:|\n", ranks)
	for _, curve := range []string{qpCurve, memoryCurve, residentCurve} {
		points := curves(results)[curve]
		if len(points) < 2 {
			continue
		}
		a, b := points[len(points)-2], points[len(points)-1]
		slope := (b.ours.median - a.ours.median) / (b.x - a.x)
		start := b.ours.median - slope*b.x
		_, name, _ := strings.Cut(b.name, ": ")
		fmt.Fprintf(w, "%s| %s | %s | %s + %s N | %s |\n", heading, name, b.unit, number(start), number(slope), number(start+slope*ranks))
		heading = ""
	}
}
