package watch

// In a whole job, one fault shows on every rank: as a wait, and then as errors. So the findings come in tiers,
// and a tier is heard only for a part of the job in which the tiers before it have found nothing.

import (
	"cmp"
	"fmt"
	"slices"

	"keel/internal/journal"
)

// findCauses returns the job's findings, root cause first.
func (v *view) findCauses() []verdict {
	tiers := [][]verdict{
		slices.Concat(v.absentAs(dead, "failed"), v.failedBy(journal.Local), v.absentAs(stopped, "silent"), v.cutOff(), v.troubledLinks()),
		v.blamedByGroups(),
		slices.Concat(v.absentAs(gone, "failed"), v.failedBy(journal.Reported), v.failedBy(journal.Left)),
		v.idleRanks(),
		slices.Concat(v.slowLinks(), v.slowRanks()),
		v.endlessWaits(),
	}
	found := []verdict{}
	part := v.parts()
	explained := map[*process]bool{}
	for _, tier := range tiers {
		tier = slices.DeleteFunc(tier, func(f verdict) bool { return explained[part[f.about]] })
		for _, f := range tier {
			explained[part[f.about]] = true
		}
		found = append(found, tier...)
	}
	// These hold nobody up, and so explain nothing.
	return slices.Concat(found, v.detours(), v.slowMembers())
}

// parts gives the processes that are connected, however indirectly, the same one of them. A host may run several jobs.
func (v *view) parts() map[*process]*process {
	neighbours := map[*process][]*process{}
	for _, p := range v.Processes {
		for _, other := range slices.Concat(p.peers(), p.asked, v.culpritsOf(p)) {
			neighbours[p] = append(neighbours[p], other)
			neighbours[other] = append(neighbours[other], p)
		}
	}
	part := map[*process]*process{}
	for _, first := range v.Processes {
		for queue := []*process{first}; len(queue) > 0; queue = queue[1:] {
			if p := queue[0]; part[p] == nil {
				part[p] = first
				queue = append(queue, neighbours[p]...)
			}
		}
	}
	return part
}

func (p *process) peers() (peers []*process) {
	for _, l := range p.Links {
		if l.to != nil && l.to != p {
			peers = append(peers, l.to)
		}
	}
	return peers
}

// links yields every link whose two ends are shown.
func (v *view) links(yield func(*link) bool) {
	for _, p := range v.Processes {
		for _, l := range p.Links {
			if l.to != nil && !yield(l) {
				return
			}
		}
	}
}

func (v *view) absentAs(why absence, kind string) (found []verdict) {
	// What a peer has reported is its last word.
	said := map[*process]string{}
	for l := range v.links {
		if l.Cause == journal.Reported {
			said[l.to] = ": " + l.Error
		}
	}
	for _, p := range v.Processes {
		if p.absence == why {
			found = append(found, v.verdict(kind, p, ": "+p.Error+said[p]))
		}
	}
	return found
}

// culpritsOf returns the processes whose failures one has passed on to its group.
func (v *view) culpritsOf(p *process) (culprits []*process) {
	for _, l := range p.Links {
		if culprit := v.byID[l.Culprit.ID]; culprit != nil {
			culprits = append(culprits, culprit)
		}
	}
	return culprits
}

// blamedByGroups names each process for which a group has failed, once.
func (v *view) blamedByGroups() (found []verdict) {
	seen := map[*process]bool{}
	for l := range v.links {
		if culprit := v.byID[l.Culprit.ID]; culprit != nil && !seen[culprit] {
			seen[culprit] = true
			found = append(found, v.verdict("failed", culprit, ": "+l.Error))
		}
	}
	return found
}

// failedBy names the processes that still answer, and whose own doing has failed a link.
func (v *view) failedBy(cause journal.Cause) (found []verdict) {
	// One that was told of a failure has only passed it on.
	seen := map[*process]bool{}
	for l := range v.links {
		seen[l.from] = seen[l.from] || cause != journal.Local && l.Cause == journal.Reported && l.to != l.from
	}
	for _, p := range v.Processes {
		for _, l := range p.Links {
			culprit := l.to
			if cause == journal.Local {
				culprit = p
			}
			if l.Cause == cause && culprit != nil && culprit.absence == present && !seen[culprit] {
				seen[culprit] = true
				found = append(found, v.verdict("failed", culprit, ": "+l.Error))
			}
		}
	}
	return found
}

// cutOff names the processes whose hosts do not answer. Seen from the host that has lost its link, that is all others.
func (v *view) cutOff() (found []verdict) {
	excused := map[*process]bool{}
	for _, p := range v.Processes {
		if lost := p.isolatedFrom(); lost != nil {
			found = append(found, v.verdict("suspect", p, fmt.Sprintf(": it reaches none of its %d peers on other hosts, so its own link is probably cut", len(lost))))
			for other := range lost {
				excused[other] = true
			}
		}
	}
	others := slices.DeleteFunc(v.absentAs(unreachable, "suspect"), func(f verdict) bool { return excused[f.about] })
	return append(found, others...)
}

// isolatedFrom returns the peers of a process that reaches no other host, if they are too many to have failed together.
func (p *process) isolatedFrom() map[*process]bool {
	lost := map[*process]bool{}
	hosts := map[string]bool{}
	var answered bool
	for _, other := range slices.Concat(p.peers(), p.asked) {
		switch {
		case other.absence == unreachable:
			lost[other] = true
			hosts[other.Host] = true
		case other.Host != p.Host:
			return nil
		default:
			answered = true
		}
	}
	// Where hosts share a name, as containers may, each process counts as one.
	if len(hosts) > 1 || hosts[p.Host] && len(lost) > 1 && !answered {
		return lost
	}
	return nil
}

// troubledLinks is for the links that do not work between processes that both answer.
func (v *view) troubledLinks() (found []verdict) {
	var troubled []*link
	for l := range v.links {
		broken := l.State == "suspect" || l.State == "recovering" || l.Cause == journal.Unreachable || l.Cause == journal.Died
		// The query can find a cut before the liveness checks do.
		cut := l.age() >= longWait && slices.Contains(l.from.unreached, l.to)
		if l.to.absence == present && (broken || cut) {
			troubled = append(troubled, l)
		}
	}
	gravity := func(l *link) int { return slices.Index([]string{"suspect", "recovering", "failed"}, l.State) }
	for _, f := range byCommonEnd(troubled) {
		worst := slices.MaxFunc(f.links, func(a, b *link) int { return cmp.Compare(gravity(a), gravity(b)) })
		p, where := f.subject(worst)
		switch worst.State {
		case "failed":
			found = append(found, v.verdict("failed", p, where+" has failed: "+worst.Error))
		case "recovering":
			found = append(found, v.verdict("recovering", p, where+" does not work, and another path is being sought"))
		default:
			found = append(found, v.verdict("suspect", p, where+" carries nothing, although both ends are running"))
		}
	}
	return found
}

func (v *view) idleRanks() (found []verdict) {
	demands := v.demands()
	for _, p := range v.Processes {
		if p.idle(demands[p]) {
			found = append(found, v.verdict("idle", p, isIdle))
		}
	}
	slices.SortStableFunc(found, func(a, b verdict) int { return cmp.Compare(demands[b.about].longest, demands[a.about].longest) })
	return found
}

func (v *view) slowRanks() (found []verdict) {
	demands := v.demands()
	for _, p := range v.Processes {
		if p.slow(demands[p], len(v.Processes)) {
			found = append(found, v.verdict("slow", p, p.isSlow(demands[p])))
		}
	}
	slices.SortStableFunc(found, func(a, b verdict) int { return cmp.Compare(a.about.Waiting, b.about.Waiting) })
	return found
}

// endlessWaits follows each long wait to where it ends: in a circle, or at a process of which nothing is known.
func (v *view) endlessWaits() (found []verdict) {
	// A process that moves data is not stuck, however long its messages take.
	stuck := func(p *process) bool {
		moving := slices.ContainsFunc(p.Links, func(l *link) bool { return l.twoSided() && l.InTransit > 0.5 })
		return p.longestWait() != nil && p.SendRate+p.ReceiveRate == 0 && !moving
	}
	reachedFrom := map[*process]*process{}
	for _, start := range v.Processes {
		for p := start; reachedFrom[p] == nil && stuck(p); {
			reachedFrom[p] = start
			l := p.longestWait()
			text := fmt.Sprintf(", for %s, %s", l.age(), l.describe())
			if l.to != nil {
				text = fmt.Sprintf(", for %s, %s", l.age(), l.describeWith(l.to.fullName()))
			}
			if !l.to.known() {
				found = append(found, v.verdict("waiting", p, text))
				break
			}
			if reachedFrom[l.to] == start {
				found = append(found, v.verdict("waiting", p, text+"; the waits form a circle, so see that all ranks make the same calls, and that their GPUs are running"))
			}
			p = l.to
		}
	}
	return found
}

// detours names each port that a spare stands in for, once.
func (v *view) detours() (found []verdict) {
	named := map[*process]bool{}
	var unexplained []*link
	for _, p := range v.Processes {
		var texts []string
		for _, l := range p.Links {
			if text := l.detour(); text != "" && !slices.Contains(texts, text) {
				texts = append(texts, text)
				named[p] = true
				found = append(found, v.verdict("rerouted", p, ": "+text))
			}
		}
	}
	for l := range v.links {
		if l.State == "rerouted" && !named[l.from] && !named[l.to] {
			unexplained = append(unexplained, l)
		}
	}
	for _, f := range byCommonEnd(unexplained) {
		p, where := f.subject(f.links[0])
		found = append(found, v.verdict("rerouted", p, where+" runs on a spare path"))
	}
	return found
}
