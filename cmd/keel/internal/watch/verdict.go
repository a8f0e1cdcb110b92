package watch

import (
	"cmp"
	"fmt"
	"slices"
	"strings"

	"keel/internal/stat"
)

// verdict is something that a stuck or slow job may be held up by.
type verdict struct {
	// Kind is "silent", "idle", "slow", "waiting" or the state of a link.
	Kind string `json:"kind"`
	PID  int    `json:"pid"`
	Rank int    `json:"rank"`
	Host string `json:"host"`
	Text string `json:"text"`

	about *process
}

// verdict returns one whose text goes on from the process's name.
func (v *view) verdict(kind string, p *process, text string) verdict {
	name := p.String()
	if v.job {
		name = p.fullName()
	}
	return verdict{kind, p.PID, p.Rank, p.Host, name + text, p}
}

// judge is for one host, which may see only the effects of a fault. It puts causes before their likely effects:
// silent processes, troubled links, processes that only others wait for, and then each process's longest wait.
func (v *view) judge() []verdict {
	var silent, troubled, idle, slow, waiting []verdict
	demands := v.demands()
	for _, p := range v.Processes {
		for _, l := range p.Links {
			if l.Troubled() {
				troubled = append(troubled, v.verdict(l.State, p, strings.TrimSuffix(fmt.Sprintf(", %s: %s", l.describe(), cmp.Or(l.Error, l.detour())), ": ")))
			}
		}
		switch longest, d := p.longestWait(), demands[p]; {
		case p.Error != "":
			silent = append(silent, v.verdict("silent", p, ": "+p.Error))
		case longest != nil:
			waiting = append(waiting, v.verdict("waiting", p, fmt.Sprintf(", for %s, %s", longest.age(), longest.describe())))
		case p.idle(d):
			idle = append(idle, v.verdict("idle", p, isIdle))
		case p.slow(d, len(v.Processes)):
			slow = append(slow, v.verdict("slow", p, p.isSlow(d)))
		}
	}
	return append([]verdict{}, slices.Concat(silent, troubled, idle, v.slowMembers(), v.slowLinks(), slow, waiting)...)
}

func (l *link) describe() string { return l.describeWith(l.peer()) }

func (l *link) describeWith(peer string) string {
	if l.Kind == stat.Signal {
		return "in a wait for a signal"
	}
	verb := cmp.Or(map[string]string{stat.Send: "sending to", stat.Receive: "receiving from"}[l.Kind], l.Kind+" to")
	return fmt.Sprintf("%s %s (%s here, %s there)", verb, peer, l.NIC, l.PeerNIC)
}

// leftPorts returns the ports of a flow's own device that a spare stands in for.
func leftPorts(state, device, nic string) []string {
	if state != "rerouted" || device == "" {
		return nil
	}
	inUse := strings.Split(nic, "+")
	return slices.DeleteFunc(strings.Split(device, "+"), func(port string) bool { return slices.Contains(inUse, port) })
}

// detour names those ports, or is empty if it is the peer that has moved.
func (l *link) detour() string {
	left := leftPorts(l.State, l.Device, l.NIC)
	if len(left) == 0 {
		return ""
	}
	return fmt.Sprintf("%s is out of use, and %s carries its traffic", strings.Join(left, "+"), l.NIC)
}
