package path

// This file is the states in which a leader finds pairs that work: Surveying, Offering and Proving.

import (
	"cmp"
	"context"
	"fmt"
	"slices"
	"time"

	"keel/internal/clock"
	"keel/internal/fabric"
	"keel/internal/task"
)

const (
	// A proof gets firstProof in a move's first round, and twice as long in each next.
	firstProof, longestProof = 250 * time.Millisecond, 4 * time.Second
	// With no traffic waiting, there is time for a fabric that is busy with a job's start.
	connectProof, reviewProof = 2 * time.Second, time.Second
	// moveGrace is how long stopped traffic waits for a better pair than one that has answered.
	moveGrace = 20 * time.Millisecond
)

// surveyBoth is [Surveying].
func (l *Leader) surveyBoth(ctx context.Context) (State, error) {
	a := &l.attempt
	if a.purpose == connect && a.round == 0 {
		l.planFirstRound()
		return Offering, nil
	}
	a.isLast = clock.Since(a.start) >= l.settings.RecoveryTimeout
	reply, err := l.ask(ctx, &message{Kind: kindSurvey})
	if err != nil {
		return Surveying, err
	}
	ch := choose(l.survey(), reply.Ports)
	if len(ch.home) != l.widest {
		return Surveying, garbled(fmt.Errorf("it names members for %d pairs of NICs, and before for %d", len(ch.home), l.widest))
	}
	ch = ch.bySubnet(&l.settings.IB)
	a.home = slices.Clone(ch.home)
	switch a.purpose {
	case connect:
		l.planConnecting(ch)
	case returnHome:
		if l.planReview(ch) == Carrying {
			return Carrying, nil
		}
	default:
		sound, suspect := l.history.sift(choice{a.failures.usable(ch.home), a.failures.usable(ch.others)})
		a.batches = l.batchesOfMove(sound, suspect)
	}
	if a.purpose == leaveSilence || a.purpose == leaveDownPort {
		return l.awaitPlace(ctx)
	}
	return Offering, nil
}

// batchesOfMove puts off the spares that are known not to resolve.
func (l *Leader) batchesOfMove(sound, suspect choice) [][]Candidate {
	var unresolvable choice
	unresolvable.others, sound.others = partition(sound.others, isUnresolvable(l.in))
	return batches(sound, suspect, unresolvable)
}

// awaitPlace waits until the patrol lets one more connection search. That comes after the survey, so
// that a peer which does not answer keeps nobody from searching. The NIC goes on retrying meanwhile.
func (l *Leader) awaitPlace(ctx context.Context) (State, error) {
	a := &l.attempt
	a.place = l.in.Fabric.Patrol.Queue(l.channel.Peer().Host, l.channel.Wake)
	for !a.place.Granted() {
		if err := l.pause(ctx, forever); err != nil || l.traffic.Fault().Err != nil {
			return Carrying, err
		}
	}
	return Offering, nil
}

// planFirstRound tries only home, which the follower's request has described.
func (l *Leader) planFirstRound() {
	a, ib := &l.attempt, &l.settings.IB
	home := choice{home: choose(Survey(l.device.NICs, nil), l.request.Ports).home}
	a.home = home.home
	// A whole survey may show ports on one subnet.
	_, routed := home.split(onOneSubnet(ib))
	if !ib.SubnetAware || len(routed.home) == 0 {
		a.batches = batches(home.forConnecting(l.in, &a.failures)[0])
	}
}

func (l *Leader) planConnecting(ch choice) {
	a := &l.attempt
	if a.round == 1 {
		// Home has just had its turn, and would hold the others up unless its fault may have passed.
		ch.home = slices.DeleteFunc(ch.home, func(c Candidate) bool {
			return slices.Contains([]FailureKind{Conclusive, Rejected, Unanswered}, a.failures.kind(c))
		})
	}
	a.batches = batches(ch.forConnecting(l.in, &a.failures)...)
}

// planReview looks at a path that has not failed. It is to be left if one of its ports has changed,
// or if more of home has settled than it uses.
func (l *Leader) planReview(ch choice) State {
	a := &l.attempt
	for _, c := range ch.all() {
		p := l.pairOf(c)
		if p == nil {
			continue
		}
		a.cause = cmp.Or(a.cause, c.obstacle(), changed(p.Address, c.Local.Address), changed(p.PeerAddress, c.Remote.Address))
		if c.home {
			a.atHome++
		}
	}
	if a.cause != nil {
		a.purpose = leaveDownPort
		a.batches = l.batchesOfMove(choice{a.failures.usable(ch.home), a.failures.usable(ch.others)}, choice{})
		return Offering
	}
	settled, _ := partition(a.failures.usable(ch.home), func(c Candidate) bool {
		return l.pairOf(c) != nil || c.Local.Settled && c.Remote.Settled
	})
	if len(settled) <= a.atHome {
		l.scheduleReview(l.route.Condition == Rerouted)
		return Carrying
	}
	a.batches = batches(choice{home: settled})
	return Offering
}

// pairOf returns the present path's pair on a candidate, or nil.
func (l *Leader) pairOf(c Candidate) *Pair {
	for _, p := range l.path {
		if p.candidate() == c.id() {
			return p
		}
	}
	return nil
}

func changed(before, now fabric.Address) error {
	if before.Is(now) {
		return nil
	}
	return fmt.Errorf("%s MTU %d has become %s MTU %d", before, before.MTU, now, now.MTU)
}

// verdict is what is known of an offered pair.
type verdict uint8

const (
	undecided verdict = iota
	works
	fails
)

// offer is a candidate in a trial.
type offer struct {
	Candidate
	verdict verdict
	prover  Prover
	proofs  []*Proof
}

func (l *Leader) fail(o *offer, err error) {
	o.verdict = fails
	l.attempt.failures.add(o.Candidate, err)
}

// offer is [Offering].
func (l *Leader) offer(ctx context.Context) (State, error) {
	a := &l.attempt
	if len(a.batches) == 0 || a.purpose == leaveSilence && l.silentPairs() == 0 {
		return Resting, nil
	}
	batch := a.batches[0]
	a.batches = a.batches[1:]
	question, err := l.buildTrial(ctx, batch)
	if err != nil || len(l.trial) == 0 {
		return Offering, err
	}
	reply, err := l.ask(ctx, question)
	if err != nil {
		return Offering, err
	}
	if len(reply.Pairs) != len(l.trial) {
		return Offering, errUnexpected
	}
	if err := l.takeAnswers(ctx, reply.Pairs); err != nil {
		return Offering, err
	}
	a.due = 0
	return Proving, nil
}

// buildTrial makes this end's part of each pair that it can, and returns the offer of those.
func (l *Leader) buildTrial(ctx context.Context, batch []Candidate) (*message, error) {
	a := &l.attempt
	l.abandonTrial()
	a.offered = nil
	l.trialNumber = l.asked + 1 // that of the offer
	question := &message{Kind: kindOffer}
	for _, c := range batch {
		p, err := l.newPair(ctx, l.in.Fabric.Ports[c.Local.NIC], c.Local.Address, c.Remote.NIC, l.lanes)
		if l.isFatal(ctx, err) {
			return nil, err
		}
		if err != nil {
			a.failures.add(c, err)
			continue
		}
		p.crossed = c.crossed && !onOneSubnet(&l.settings.IB)(c)
		l.trial = append(l.trial, p)
		a.offered = append(a.offered, offer{Candidate: c})
		question.Pairs = append(question.Pairs, p.endpoints())
	}
	return question, nil
}

// takeAnswers connects the pairs that the follower has built too, and readies their proofs.
func (l *Leader) takeAnswers(ctx context.Context, answers []endpoints) error {
	offered := l.attempt.offered
	for i, theirs := range answers {
		if theirs.Failure.Kind == NoFailure {
			continue
		}
		if theirs.Failure.Kind == Unresolved && l.path == nil {
			l.trial[i].NIC.NoteUnresolved(offered[i].Remote.Address)
		}
		l.fail(&offered[i], theirs.Failure.AtPeer())
		if err := l.discard(i); err != nil {
			l.warnOfRelease(err)
		}
	}
	for i, err := range l.connectTrial(ctx, answers, l.class) {
		switch o, p := &offered[i], l.trial[i]; {
		case l.isFatal(ctx, err):
			return err
		case err != nil:
			l.fail(o, err)
		case p != nil:
			o.prover.CQ = p.CQ
			for _, lane := range p.Lanes {
				o.proofs = append(o.proofs, o.prover.Add(lane))
			}
		}
	}
	return nil
}

// proofTime returns how long the proofs of a trial may take.
func (l *Leader) proofTime() time.Duration {
	switch a := &l.attempt; a.purpose {
	case connect:
		return ProofTime(a.round + 1 - connectRounds)
	case repair:
		// Many candidates that are silent must not stretch the recovery timeout.
		left := until(a.start.Add(l.settings.RecoveryTimeout))
		return min(doubled(firstProof, a.round, longestProof), max(left, firstProof))
	case leaveSilence:
		return doubled(firstProof, l.silence.searches, reviewProof)
	default:
		return reviewProof
	}
}

// prove is [Proving].
func (l *Leader) prove(ctx context.Context) (State, error) {
	a := &l.attempt
	err := task.Poll(ctx, func() (bool, error) {
		// Reading the clock first gives every proof a last look after its time.
		late := a.due != 0 && until(a.due) == 0
		for i := range a.offered {
			if err := l.judge(ctx, i, late); err != nil {
				return false, err
			}
		}
		var final bool
		a.keep, final = best(a.offered)
		// The time starts once all proofs have been posted, and is cut short when one pair works.
		if a.due == 0 {
			a.due = clock.Now().Add(l.proofTime())
		}
		if len(a.keep) > 0 && a.purpose != connect && a.purpose != returnHome {
			a.due = min(a.due, clock.Now().Add(moveGrace))
		}
		return final, l.pause(ctx, 0)
	})
	switch {
	case err != nil:
		return Proving, err
	case len(a.keep) == 0 || a.purpose == returnHome && len(a.keep) <= a.atHome:
		return Offering, nil
	case a.purpose == connect:
		return Committing, nil
	}
	return Preparing, nil
}

// judge advances the proofs of the pair at a position, and gives its verdict once that is clear.
func (l *Leader) judge(ctx context.Context, position int, late bool) error {
	o := &l.attempt.offered[position]
	if o.verdict != undecided {
		return nil
	}
	err := o.prover.Step()
	failed := slices.IndexFunc(o.proofs, func(p *Proof) bool { return !p.Passed() })
	switch {
	case l.isFatal(ctx, err):
		return err
	case err != nil:
		l.fail(o, err)
	case failed < 0:
		o.verdict = works
	case late || o.prover.Left() == 0:
		proof := o.proofs[failed]
		l.fail(o, proof.Err(l.trial[position].Describe(proof.lane.QP.Number), l.path == nil))
	}
	return nil
}

// best returns the pairs at home that work, or else the first other that does, and
// whether that is final. It is not while an undecided pair could change it.
func best(offered []offer) (keep []byte, final bool) {
	final = true
	for i, o := range offered {
		if !o.home && len(keep) > 0 {
			break
		}
		if o.verdict == works {
			keep = append(keep, byte(i))
		}
		final = final && o.verdict != undecided
	}
	return keep, final
}
