package watch

import (
	"fmt"
	"maps"
	"slices"
	"strings"
	"time"

	"github.com/dustin/go-humanize"

	"keel/cmd/keel/internal/ui"
)

func (v *view) print(out *ui.Output) {
	out.Linef("%s, processes using Keel: %d", v.Time.Format(time.TimeOnly), len(v.Processes))
	for _, p := range v.Processes {
		if p.Error == "" {
			p.print(out)
		}
	}
	var rows [][]string
	for _, verdict := range v.Verdicts {
		rows = append(rows, []string{verdict.Kind, verdict.Text})
	}
	if rows != nil {
		out.Headingf("Needs attention")
		out.Table(rows)
	} else if len(v.Processes) > 0 {
		out.Headingf("Every open link is sound, and no request has waited for %s", longWait)
	}
}

func (p *process) print(out *ui.Output) {
	out.Headingf("%s on %s: Keel %s over %s, errors %d, recoveries %d", p, p.Host, p.Release, p.Transport, p.Errors, p.Recoveries)
	rows := [][]string{{"PEER", "KIND", "NIC", "PEER'S NIC", "FLOWS", "BYTES", "BYTES/S", "REQUESTS/S", "PENDING", "OLDEST", "RECOVERIES", "STATE"}}
	for _, l := range p.Links {
		oldest := "-"
		if l.Pending > 0 {
			oldest = l.age().String()
		}
		rows = append(rows, []string{l.peer(), l.Kind, l.NIC, l.PeerNIC, fmt.Sprint(l.Flows), humanize.Bytes(l.Bytes), humanize.Bytes(uint64(l.BytesPerSecond)),
			fmt.Sprintf("%.0f", l.RequestsPerSecond), fmt.Sprint(l.Pending), oldest, fmt.Sprint(l.Recoveries), l.State})
	}
	if len(p.Links) > 0 {
		out.Table(rows)
	}
	var held []string
	for _, kind := range slices.Sorted(maps.Keys(p.Ledger)) {
		held = append(held, fmt.Sprint(kind, " ", p.Ledger[kind]))
	}
	out.Linef("  Ledger: %s", strings.Join(held, ", "))
}
