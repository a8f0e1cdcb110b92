package path

import (
	"cmp"
	"slices"
	"time"

	"keel/internal/clock"
	"keel/internal/core"
	"keel/verbs"
)

// Search chooses the NICs of one lane that can never move, a candidate at a time. It takes them in
// the order that a leader does. But since the choice is for good, it gives home time to end a flap.
type Search struct {
	in    *core.Instance
	start clock.Instant

	failures failures
	tried    []candidateID // in this round
	round    int
	rested   clock.Instant // when the next round may start
}

// NewSearch returns a search that starts now.
func NewSearch(in *core.Instance) *Search { return &Search{in: in, start: clock.Now()} }

var errRouted = Failure{Unresolved, "the devices' own ports are not on one subnet (NCCL_IB_SUBNET_AWARE_ROUTING)"}

// Obstacle returns why two ports at home are not worth connecting before a search, or nil.
func Obstacle(in *core.Instance, home Candidate) error {
	ib := &in.Settings.IB
	switch err := home.obstacle(); {
	case err != nil:
		return err
	case ib.SubnetAware && home.Local.Address.Link == verbs.Ethernet && !onOneSubnet(ib)(home):
		return errRouted
	case in.Fabric.Ports[home.Local.NIC].Unresolvable(home.Remote.Address):
		return errUnresolvable
	}
	return nil
}

// Failed records why a candidate did not work. An address that has not resolved keeps its turn, since ARP loses requests.
func (s *Search) Failed(c Candidate, err error) {
	s.failures.add(c, err)
	if kindOf(err) != Unresolved && !slices.Contains(s.tried, c.id()) {
		s.tried = append(s.tried, c.id())
	}
}

// Next returns the candidate to try, given home and both ends' surveys. If it finds none, it is to be
// asked again after a pause. An error says that the search is over.
func (s *Search) Next(home Candidate, local, remote []Port) (next Candidate, found bool, err error) {
	if until(s.rested) > 0 {
		return Candidate{}, false, nil
	}
	home = Candidate{Local: latest(home.Local, local), Remote: latest(home.Remote, remote), home: true}
	ch := choice{home: []Candidate{home}}
	ch.others = alternatives(ch.home, local, remote)
	ch = ch.bySubnet(&s.in.Settings.IB)
	tiers := ch.forConnecting(s.in, &s.failures)
	waited := clock.Since(s.start)
	kind := s.failures.kind(ch.home[0])
	awaitsHome := (kind == PortDown || kind == Unanswered) && waited < leastPatience
	withholds := false
	for _, c := range slices.Concat(batches(tiers...)...) {
		switch {
		case slices.Contains(s.tried, c.id()):
		case !c.home && (awaitsHome || (c.Local.LastResort || c.Remote.LastResort) && s.mayYetWork(ch.home[0], waited)):
			withholds = true
		default:
			s.tried = append(s.tried, c.id())
			return c, true, nil
		}
	}
	s.round++
	s.tried = nil
	// Each candidate gets a second try, as it does from a leader.
	if s.round > 1 && !awaitsHome && !withholds && !s.failures.mayPass(s.in.Settings, s.round, waited) {
		return Candidate{}, false, cmp.Or(s.failures.err(), errNoPorts)
	}
	s.rested = clock.Now().Add(connectPause(s.in.Settings, &s.failures, s.round-1))
	return Candidate{}, false, nil
}

// mayYetWork reports whether NCCL's own transport could still come through at home. An address
// on another subnet that keeps timing out is taken for a cable that leads elsewhere.
func (s *Search) mayYetWork(home Candidate, waited time.Duration) bool {
	const hopeless = 4
	if !onOneSubnet(&s.in.Settings.IB)(home) && s.in.Fabric.Ports[home.Local.NIC].Timeouts(home.remoteAddress()) >= hopeless {
		return false
	}
	var alone failures
	alone.add(home, s.failures.reasons[home.id()])
	return alone.mayPass(s.in.Settings, s.round, waited)
}

// latest returns what a survey says of a port. One that it leaves out has been given up.
func latest(p Port, survey []Port) Port {
	if i := slices.IndexFunc(survey, func(other Port) bool { return other.NIC == p.NIC }); i >= 0 {
		return survey[i]
	}
	p.Failure = Failure{Conclusive, p.Address.Name + " has failed"}
	return p
}

// ProofTime is how long the proofs of new lanes may go without any of them ending, after so many earlier tries.
func ProofTime(tries int) time.Duration { return doubled(connectProof, tries, longestProof) }
