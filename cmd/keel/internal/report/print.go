package report

import (
	"fmt"
	"slices"

	"keel/cmd/keel/internal/ui"
	"keel/internal/identity"
	"keel/internal/journal"
)

const (
	// The timeline has so many events before the first failure, and so many in all.
	mostBefore = 10
	mostEvents = 50
	timeLayout = "2006-01-02 15:04:05.000"
)

func (r *report) print(out *ui.Output, all bool) {
	out.Linef("%s with %s. Times are UTC, by each host's own clock.", ui.Count(len(r.Processes), "dump"), ui.Count(len(r.Timeline), "event"))
	shown := r.Timeline
	if !all {
		shown = r.essentials()
	}
	if len(shown) < len(r.Timeline) {
		out.Headingf("Timeline, without %s that --all shows", ui.Count(len(r.Timeline)-len(shown), "event"))
	} else {
		out.Headingf("Timeline")
	}
	var rows [][]string
	for _, e := range shown {
		text := e.Text
		if e.Kind == journal.Waiting {
			text = fmt.Sprintf("%s, for %.1f s or more", text, e.Seconds)
		}
		rows = append(rows, []string{e.Time.UTC().Format(timeLayout), e.Process.String(), string(e.Kind), text})
	}
	out.Table(rows)

	c := r.FirstCause
	if c == nil {
		out.Headingf("No dump has an error or an abort")
		return
	}
	text := c.Text
	if !c.Dumped {
		text += ". It left no dump"
	}
	out.Headingf("First cause: %s", text)
}

// essentials leaves out what goes on in every job, what a process's further connections to
// a peer repeat, and all but the start of the failure's spread.
func (r *report) essentials() []*entry {
	type gist struct {
		process, peer identity.ID
		kind          journal.Kind
		cause         journal.Cause
		warning       string
		resumptions   int
	}
	seen := map[gist]bool{}
	resumptions := map[identity.ID]int{}
	var events []*entry
	for _, e := range r.Timeline {
		if e.Kind == journal.Resumed {
			resumptions[e.Process.ID]++
		}
		g := gist{process: e.Process.ID, peer: e.Peer.ID, kind: e.Kind, cause: e.Cause, resumptions: resumptions[e.Process.ID]}
		if e.Kind == journal.Warning {
			g.warning = e.Text
		}
		if !seen[g] && e.Kind != journal.Info && e.Kind != journal.Connected && e.Kind != journal.Closed {
			events = append(events, e)
		}
		seen[g] = true
	}
	first := slices.IndexFunc(events, func(e *entry) bool { return e.Kind.Failure() })
	// Failures that were outlived are not to crowd the cause out.
	if c := r.FirstCause; c != nil {
		if at := slices.IndexFunc(events, func(e *entry) bool { return !e.Time.Before(c.Evidence.Time) }); at >= first+mostEvents-mostBefore {
			first = at
		}
	}
	events = events[max(first-mostBefore, 0):]
	return events[:min(len(events), mostEvents)]
}
