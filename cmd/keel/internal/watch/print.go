package watch

import (
	"cmp"
	"fmt"
	"maps"
	"slices"
	"strings"
	"time"

	"github.com/dustin/go-humanize"

	"keel/cmd/keel/internal/ui"
)

const (
	// mostRows and mostFindings keep the view of a large job on a screen. JSON has all.
	mostRows     = 32
	mostFindings = 32
)

func (v *view) print(out *ui.Output) {
	if v.job {
		v.printJob(out)
		return
	}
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
		v.printLongestElsewhere(out)
	}
}

// printLongestElsewhere points to a wait that may be a slow rank's doing. One host cannot tell that from a busy network.
func (v *view) printLongestElsewhere(out *ui.Output) {
	var most *link
	for _, p := range v.Processes {
		if l := p.mostWaited(); l != nil && l.to == nil && l.Waited > 0.5 && (most == nil || l.Waited > most.Waited) {
			most = l
		}
	}
	if most != nil {
		out.Linef("But %s waits for %s %s of the time. keel stat --job shows whether one rank or link is the cause.", most.from, most.peer(), percent(most.Waited))
	}
}

func (p *process) print(out *ui.Output) {
	out.Headingf("%s on %s: Keel %s over %s, errors %d, recoveries %d", p, p.Host, p.Release, p.Transport, p.Errors, p.Recoveries)
	rows := [][]string{{"PEER", "KIND", "NIC", "PEER'S NIC", "FLOWS", "BYTES", "BYTES/S", "REQUESTS/S", "PENDING", "OLDEST", "RECOVERIES", "STATE", "WAITED"}}
	for _, l := range p.Links {
		oldest := "-"
		if l.Pending > 0 {
			oldest = l.age().String()
		}
		rows = append(rows, []string{l.peer(), l.Kind, l.NIC, cmp.Or(l.PeerNIC, "-"), fmt.Sprint(l.Flows), humanize.Bytes(l.Bytes), humanize.Bytes(uint64(l.BytesPerSecond)),
			fmt.Sprintf("%.0f", l.RequestsPerSecond), fmt.Sprint(l.Pending), oldest, fmt.Sprint(l.Recoveries), l.State, percent(l.Waited)})
	}
	if len(p.Links) > 0 {
		out.Table(rows)
	}
	if left := p.leftNICs(); len(left) > 0 {
		out.Linef("  Left after a fault: %s", strings.Join(left, "; "))
	}
	var held []string
	for _, kind := range slices.Sorted(maps.Keys(p.Ledger)) {
		held = append(held, fmt.Sprint(kind, " ", p.Ledger[kind]))
	}
	out.Linef("  Ledger: %s", strings.Join(held, ", "))
}

func (v *view) printJob(out *ui.Output) {
	hosts := map[string]bool{}
	var answered int
	for _, p := range v.Processes {
		hosts[p.Host] = true
		if p.absence == present {
			answered++
		}
	}
	out.Linef("%s, processes of the job: %d on %s, of which %d answered", v.Time.Format(time.TimeOnly), len(v.Processes), ui.Count(len(hosts), "host"), answered)
	if len(v.Processes) == 0 {
		return
	}
	shown := v.Processes
	if len(shown) > mostRows {
		out.Headingf("The %d that wait least, which are those that others wait for", mostRows)
		shown = slices.SortedStableFunc(slices.Values(shown), func(a, b *process) int { return cmp.Compare(a.Waiting, b.Waiting) })[:mostRows]
	}
	rows := [][]string{{"RANK", "HOST", "PID", "SENT/S", "RECEIVED/S", "PENDING", "ERRORS", "RECOVERIES", "WAITS", "MOSTLY FOR"}}
	for _, p := range shown {
		rows = append(rows, p.row())
	}
	out.Table(rows)
	if v.Unheard > 0 {
		out.Headingf("Incomplete: %d of these were busy with other queries or out of reach. Ask again, or raise --timeout", v.Unheard)
	}
	if len(v.Verdicts) == 0 {
		out.Headingf("%s", v.allClear())
		return
	}
	if len(v.Verdicts) > mostFindings {
		out.Headingf("Needs attention: the first %d of %d findings", mostFindings, len(v.Verdicts))
	} else {
		out.Headingf("Needs attention")
	}
	for _, f := range v.Verdicts[:min(len(v.Verdicts), mostFindings)] {
		out.Findingf(f.Kind, "%s", f.Text)
	}
}

// allClear claims no more than the view can show.
func (v *view) allClear() string {
	switch {
	case v.Unheard > 0:
		return "Nothing needs attention among those that answered"
	case slices.ContainsFunc(v.Processes, func(p *process) bool { return p.known() && p.Samples < leastSamples }):
		return "Every open link is sound. To tell whether a rank or link is slow takes more samples: raise --interval"
	}
	return "Every open link is sound, and no rank or link holds the others up"
}

func (p *process) row() []string {
	row := []string{"-", p.Host, fmt.Sprint(p.PID)}
	if p.Rank >= 0 {
		row[0] = fmt.Sprint(p.Rank)
	}
	if !p.known() {
		return append(row, slices.Repeat([]string{"-"}, 7)...)
	}
	awaited := "-"
	if l := p.mostWaited(); l != nil {
		awaited = l.Peer
		if l.PeerRank >= 0 {
			awaited = fmt.Sprint("rank ", l.PeerRank)
		}
	}
	return append(row, humanize.Bytes(uint64(p.SendRate)), humanize.Bytes(uint64(p.ReceiveRate)),
		fmt.Sprint(p.Pending), fmt.Sprint(p.Errors), fmt.Sprint(p.Recoveries), percent(p.Waiting), awaited)
}
