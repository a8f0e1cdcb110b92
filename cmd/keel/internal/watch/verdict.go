package watch

import (
	"cmp"
	"fmt"
	"slices"
	"strings"
	"time"
)

// longWait is the age from which a request is worth pointing at.
const longWait = time.Second

// verdict is something that a stuck job may be stuck on.
type verdict struct {
	// Kind is "silent", "idle", "waiting" or the state of a link.
	Kind string `json:"kind"`
	PID  int    `json:"pid"`
	Rank int    `json:"rank"`
	Text string `json:"text"`
}

// judge puts causes before their likely effects: silent processes, troubled links,
// processes that only others wait for, and then each process's longest wait.
func (v *view) judge() []verdict {
	var silent, troubled, idle, waiting []verdict
	awaited := map[*process]bool{}
	for _, p := range v.Processes {
		for _, l := range p.Links {
			awaited[l.local] = awaited[l.local] || l.age() >= longWait
		}
	}
	for _, p := range v.Processes {
		add := func(to *[]verdict, kind, text string) {
			*to = append(*to, verdict{kind, p.PID, p.Rank, p.String() + text})
		}
		longest, pending := &link{}, false
		for _, l := range p.Links {
			if !slices.Contains([]string{"ok", "closed", "connecting"}, l.State) {
				add(&troubled, l.State, strings.TrimSuffix(fmt.Sprintf(", %s: %s", l.describe(), l.Error), ": "))
			}
			if pending = pending || l.Pending > 0; l.OldestSeconds > longest.OldestSeconds {
				longest = l
			}
		}
		switch {
		case p.Error != "":
			add(&silent, "silent", ": "+p.Error)
		case longest.age() >= longWait:
			add(&waiting, "waiting", fmt.Sprintf(", for %s, %s", longest.age(), longest.describe()))
		case awaited[p] && !pending:
			add(&idle, "idle", " is waited for, and has asked nothing of the network; see what its program is doing")
		}
	}
	return append([]verdict{}, slices.Concat(silent, troubled, idle, waiting)...)
}

func (l *link) describe() string {
	verb := cmp.Or(map[string]string{"send": "sending to", "receive": "receiving from"}[l.Kind], l.Kind+" to")
	return fmt.Sprintf("%s %s (%s here, %s there)", verb, l.peer(), l.NIC, l.PeerNIC)
}
