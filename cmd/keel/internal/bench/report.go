package bench

import (
	"fmt"
	"strconv"

	"keel/cmd/keel/internal/ui"
)

type report struct {
	Release    string   `json:"release"`
	Operation  string   `json:"operation"`
	Transport  string   `json:"transport"`
	Ranks      []member `json:"ranks"`
	Iterations int      `json:"iterations"`
	Checks     int      `json:"checks"`
	Rows       []row    `json:"rows"`
	Wrong      int      `json:"wrong"`
}

type member struct {
	Host   string `json:"host"`
	PID    int    `json:"pid"`
	Device string `json:"device"`
}

type row struct {
	Bytes      int      `json:"bytes"`
	Count      int      `json:"count"`
	OutOfPlace *figures `json:"out_of_place"`
	InPlace    *figures `json:"in_place,omitempty"`
}

type figures struct {
	Micros float64 `json:"time_us"`
	AlgBW  float64 `json:"algbw_gb_per_s"`
	BusBW  float64 `json:"busbw_gb_per_s"`
	Wrong  int     `json:"wrong"`
}

func (r *report) add(next row) {
	r.Rows = append(r.Rows, next)
	r.Wrong += next.OutOfPlace.Wrong
	if next.InPlace != nil {
		r.Wrong += next.InPlace.Wrong
	}
}

func (r *report) title() string {
	return fmt.Sprintf("Keel %s: %s, %s over %s", r.Release, r.Operation, ui.Count(len(r.Ranks), "rank"), r.Transport)
}

// The columns and the footer are those of nccl-tests, so that what reads its output reads this.
const (
	sizeColumns   = "%1s%11v %12v %6s %6s %5s"
	figureColumns = " %10s %7s %7s %6s"
	absent        = "N/A"
)

func (r *report) printHeader(out *ui.Output) {
	out.Linef("# %s, host memory, %s at each size", r.title(), ui.Count(r.Iterations, "iteration"))
	for rank, m := range r.Ranks {
		out.Linef("#  rank %d: %s pid %d, %s", rank, m.Host, m.PID, m.Device)
	}
	out.Linef("#%69s%32s", "out-of-place", "in-place")
	names, units := fmt.Sprintf(figureColumns, "time", "algbw", "busbw", "#wrong"), fmt.Sprintf(figureColumns, "(us)", "(GB/s)", "(GB/s)", "")
	out.Linef(sizeColumns+"%s%s", "#", "size", "count", "type", "redop", "root", names, names)
	out.Linef(sizeColumns+"%s%s", "#", "(B)", "(elements)", "", "", "", units, units)
}

func (r *report) printRow(out *ui.Output, next row) {
	cells := func(f *figures) string {
		if f == nil {
			return fmt.Sprintf(figureColumns, absent, absent, absent, absent)
		}
		wrong := absent
		if r.Checks > 0 {
			wrong = strconv.Itoa(f.Wrong)
		}
		fixed := func(v float64) string { return strconv.FormatFloat(v, 'f', 2, 64) }
		return fmt.Sprintf(figureColumns, fixed(f.Micros), fixed(f.AlgBW), fixed(f.BusBW), wrong)
	}
	reduction := "none"
	if next.InPlace != nil {
		reduction = "sum"
	}
	out.Linef(sizeColumns+"%s%s", "", next.Bytes, next.Count, "float", reduction, "-1", cells(next.OutOfPlace), cells(next.InPlace))
}

func (r *report) printFooter(out *ui.Output) {
	var sum, n float64
	for _, next := range r.Rows {
		sum += next.OutOfPlace.BusBW
		n++
		if next.InPlace != nil {
			sum += next.InPlace.BusBW
			n++
		}
	}
	verdict := "0 OK"
	if r.Wrong > 0 {
		verdict = fmt.Sprint(r.Wrong, " FAILED")
	} else if r.Checks == 0 {
		verdict = "not checked"
	}
	out.Linef("# Out of bounds values : %s", verdict)
	out.Linef("# Avg bus bandwidth    : %.6g", sum/n)
}
