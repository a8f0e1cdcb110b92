//go:build parity

package faults

import (
	"cmp"
	"math/rand/v2"
	"slices"
	"time"
)

// generate returns the schedule of a seed. Consecutive seeds take the kinds of fault in turn, so
// that even a small sample has them all.
func generate(seed uint64) schedule {
	random := rand.New(rand.NewPCG(seed, 0))
	first := kinds[seed%uint64(len(kinds))]
	paired := random.IntN(3) > 0
	for {
		if s := draw(random, first, paired); s.valid() {
			return s
		}
	}
}

// generateForNCCL returns a schedule with real NCCL on top. It has no shortages, since the
// stand-in for CUDA needs descriptors and addresses of its own, and tests/nogpu flaps its ports.
func generateForNCCL(seed uint64) schedule {
	random := rand.New(rand.NewPCG(seed, 1))
	for {
		s := draw(random, pick(random, kinds...), true)
		s.realNCCL, s.oneSided, s.heavy, s.links = true, false, false, 1
		// NCCL has connections of its own, and waits for ever on one that a middlebox has forgotten.
		forgets := s.involves(forgetAll) || s.involves(forgetQuiet)
		if s.valid() && s.limits == nil && !s.has(starves|needsNIC) && !forgets {
			return s
		}
	}
}

func (s schedule) valid() bool {
	return s.possible() && s.withinDeadlines() && s.evenHanded() && s.eventful()
}

func pick[T any](random *rand.Rand, choices ...T) T { return choices[random.IntN(len(choices))] }

func between(random *rand.Rand, least, most time.Duration) time.Duration {
	return (least + time.Duration(random.Int64N(int64(most-least)))).Round(10 * time.Millisecond)
}

func draw(random *rand.Rand, first *kind, paired bool) schedule {
	s := schedule{
		wire:     pick(random, tcp, tcp, nic),
		family:   pick(random, ipv4, ipv4, ipv4, ipv6),
		oneSided: random.IntN(4) == 0,
		heavy:    random.IntN(3) == 0,
		ranks:    pick(random, 2, 2, 3),
		rails:    pick(random, 1, 2),
		links:    pick(random, 1, 2),
		stage:    pick(random, setUp, setUp, growth, traffic, traffic, traffic, idle, idle, leaving),
	}
	for _, l := range limits {
		if random.IntN(6) == 0 {
			s.limits = append(s.limits, l)
		}
	}
	if s.under(shortBacklog) {
		s.ranks = crowd
	}
	chosen := []*kind{first}
	switch {
	case !paired:
	case first.is(needsNIC) && random.IntN(2) == 0:
		// A move is what makes a transport acquire more.
		chosen = append(chosen, pick(random, portFlap, blackHole, noLockedMemory, noDescriptors, noMemory))
	default:
		// A broken connection is what makes a transport ask whether its peer lives.
		chosen = append(chosen, pick(random, pick(random, kinds...), pick(random, resetQuiet, forgetQuiet, rejectQuiet, pause)))
	}
	for _, k := range chosen {
		s.faults = append(s.faults, fault{
			kind: k,
			rank: random.IntN(s.ranks),
			at:   pick(random, 0, 0, between(random, 100*time.Millisecond, 2*time.Second)),
			lasts: pick(random,
				between(random, 200*time.Millisecond, time.Second),
				between(random, time.Second, 5*time.Second),
				between(random, 6400*time.Millisecond, longestSilence),
				outlasting),
		})
	}
	// Of two faults that start together, the one that breaks connections finds the other in place.
	slices.SortStableFunc(s.faults, func(a, b fault) int {
		return cmp.Or(cmp.Compare(a.at, b.at), cmp.Compare(a.kind.traits&breaks, b.kind.traits&breaks))
	})
	return s
}

// possible reports whether the rig can stage the schedule.
func (s schedule) possible() bool {
	switch {
	case s.wire == nic && (s.has(needsHosts) || s.heavy), s.wire == tcp && s.has(needsNIC):
		return false
	case s.has(needsRails) && s.rails == 1, s.oneSided && s.links > 1:
		return false
	case len(s.faults) == 2 && s.faults[0].kind == s.faults[1].kind:
		return false
	case s.heavy && s.ranks == crowd, s.involves(linkDown) && s.involves(lostAddress):
		return false
	}
	return !slices.ContainsFunc(s.faults, func(f fault) bool { return f.kind == proxy && f.at > 0 })
}

// withinDeadlines reports whether the schedule stays clear of the timeouts at which Keel gives up on purpose.
func (s schedule) withinDeadlines() bool {
	for _, f := range s.faults {
		if f.kind.is(silences) && f.end() > longestSilence && !s.showsLife(f) {
			return false
		}
		// Another fault could fill the gaps between outages.
		if f.kind == flapping && f.end() > longestSilence && s.has(silences) {
			return false
		}
		if s.setupTimeout() == shortSetupTimeout && !f.kind.is(stopsAll) && f.end() > shortSetupTimeout/5 {
			return false
		}
	}
	// Once a rank is known, its full backlog is the same as silence.
	return !s.under(shortBacklog) || s.stage == setUp && s.wire == tcp && !s.has(breaks)
}

// showsLife reports whether the ranks can tell throughout a fault that their peers live, so that it may go on for any time.
func (s schedule) showsLife(f fault) bool {
	if s.wire == nic {
		return (s.stage == traffic || s.stage == idle) && !s.has(needsNIC)
	}
	others := slices.ContainsFunc(s.faults, func(other fault) bool { return other != f && !other.kind.is(sparesBusy) })
	return s.stage == traffic && f.kind.is(hitsDials) && !others
}

// evenHanded reports whether the faults meet both transports in the same state, whichever is faster.
func (s schedule) evenHanded() bool {
	for _, f := range s.faults {
		// These end any transport that they catch at the wrong moment of its set-up.
		untimely := f.kind.is(starves) || f.kind.is(breaks) && s.wire == tcp
		if untimely && (f.at > 0 || f.kind.is(flaps)) && (s.stage.connects() || s.stage == leaving) {
			return false
		}
	}
	// Each transport needs some memory for a new connection, and which needs less is no matter of faults.
	if (s.involves(noMemory) || s.involves(noLockedMemory)) && s.stage.connects() {
		return false
	}
	// On one host the proxy would use up the job's ports.
	return s.wire == tcp || !s.has(relays) || !s.under(fewPorts)
}

// eventful reports whether each fault has something to strike.
func (s schedule) eventful() bool {
	first, last := s.faults[0], s.faults[len(s.faults)-1]
	if first.at > 0 && s.stage != idle && s.stage != traffic || last.at > first.end() {
		return false
	}
	if s.stage == setUp && slices.ContainsFunc(s.faults, func(f fault) bool { return f.kind.is(breaks) && f.at == 0 }) {
		return false
	}
	if len(s.faults) == 2 && first.kind.is(breaks) && last.kind.is(breaks) && first.at == last.at {
		return false
	}
	if s.stage == idle && s.involves(stall) {
		return false
	}
	// Nobody dials after set-up, unless a connection has broken.
	dials := s.stage.connects() && first.kind.is(hitsDials) || last.kind.is(breaks)
	return dials || !s.has(hitsDials)
}
