package presence

// A rank that refuses to be dialled has exited, or is behind a firewall. Its neighbours can tell
// which, since they have channels to it. So refusals count only against a rank whose departure no
// chain of neighbours would report.
//
// That misses no departure. Of the ranks along a chain, the first to have left is reported by
// the one before it. The chain is then known to be broken, and another or none is found.

// reach returns, by rank, whether the news of its departure would arrive. It needs t.mu.
func (t *Tracker) reach() []bool {
	if t.reached != nil {
		return t.reached
	}
	t.reached = make([]bool, t.size)
	var pending []int
	visit := func(rank int) {
		if !t.reached[rank] && t.goneAt[rank].Load() == 0 {
			t.reached[rank] = true
			pending = append(pending, rank)
		}
	}
	visit(t.rank)
	for c := range t.contacts {
		if !c.unanswered() {
			visit(c.rank)
		}
	}
	for len(pending) > 0 {
		rank := pending[0]
		pending = pending[1:]
		for _, step := range t.steps {
			visit((rank + step) % t.size)
			visit((rank - step + t.size) % t.size)
		}
	}
	return t.reached
}

// suspect lets refusals count against the ranks that are out of reach. It needs t.mu.
func (t *Tracker) suspect() {
	for _, c := range t.dialled {
		if c.unanswered() {
			c.channel.Suspect(!t.reach()[c.rank])
		}
	}
}
