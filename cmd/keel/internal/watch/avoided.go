package watch

// This file is the NICs that connections have left or found slow.

import (
	"fmt"
	"slices"
	"strings"

	"keel/internal/stat"
)

// avoidedNIC is one name in a [stat.Avoided].
type avoidedNIC struct{ name, end, reason string }

func avoidedNICs(a stat.Avoided) (all []avoidedNIC) {
	for _, joined := range []avoidedNIC{
		{a.LeftNIC, "local", "left"}, {a.LeftPeerNIC, "peer", "left"},
		{a.SlowNIC, "local", "slow"}, {a.SlowPeerNIC, "peer", "slow"},
	} {
		for name := range strings.SplitSeq(joined.name, "+") {
			if name != "" {
				all = append(all, avoidedNIC{name, joined.end, joined.reason})
			}
		}
	}
	return all
}

// leftNICs names those that a process's connections have left in their last moves, each once.
func (p *process) leftNICs() (left []string) {
	for _, l := range p.Links {
		if l.LeftNIC != "" {
			left = append(left, l.LeftNIC+" here")
		}
		if l.LeftPeerNIC != "" {
			left = append(left, l.LeftPeerNIC+" at "+l.peer())
		}
	}
	slices.Sort(left)
	return slices.Compact(left)
}

// slowMembers has a verdict for each slow member of a fused device. Where both ends are shown, the sender speaks for them.
func (v *view) slowMembers() (found []verdict) {
	for _, p := range v.Processes {
		named := map[string]bool{}
		for _, l := range p.Links {
			if l.SlowNIC == "" || l.Kind == stat.Receive && l.to.known() {
				continue
			}
			text := fmt.Sprintf(": the link between its %s and %s of %s is slow, and gets a smaller share", l.SlowNIC, l.SlowPeerNIC, l.peer())
			if !named[text] {
				named[text] = true
				found = append(found, v.verdict("slow", p, text))
			}
		}
	}
	return found
}
