package path

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"time"

	"keel/internal/clock"
	"keel/internal/datapath"
	"keel/internal/errs"
	"keel/internal/fabric"
	"keel/internal/settings"
)

// Leader is the end that chooses, proves and replaces paths. Its traffic is to send little, so that
// its probes are answered soon, and is fenced after the follower's.
type Leader struct {
	end
	request Request
	class   fabric.Class
	// widest is the most pairs that a path may have, and lanes the queue pairs of each.
	widest, lanes int

	state   State
	attempt attempt       // what the states other than Carrying work on
	asked   uint32        // the number of the latest question
	review  clock.Instant // when to look for a better path, or zero
	silence silence
	history history
}

// attempt is one search for a path, which may take several rounds.
type attempt struct {
	purpose  purpose
	cause    error // why the present path is to be left, unless this is a return
	start    clock.Instant
	round    int
	failures failures
	fenced   bool
	warned   bool
	place    *fabric.Place // among those who search, if the attempt needs one

	// Surveying sets these for each round.

	batches [][]Candidate // yet to be offered
	home    []Candidate   // those of a path at home
	atHome  int           // how many of those the present path has
	isLast  bool

	// Offering sets these for each batch, by the positions in the trial.

	offered []offer
	due     clock.Instant // when proofs have had their time
	// keep is the positions that Proving has chosen.
	keep []byte
}

// NewLeader returns the leader of a connection that a follower has opened with request.
func NewLeader(c Config, request Request) *Leader {
	l := &Leader{request: request, class: request.Class}
	l.init(c)
	ib := &l.settings.IB
	l.history.settings = l.settings
	l.widest = max(len(c.Device.NICs), len(request.Ports))
	l.lanes = min(max(ib.QPs, int(request.Lanes)), datapath.MaxLanes/l.widest)
	// All that this end sends is credits.
	if ib.CreditTC != settings.Unset {
		l.class.TC = uint8(ib.CreditTC)
	}
	return l
}

// Connect makes the first path. Other NICs are touched only if the devices' own fail.
func (l *Leader) Connect(ctx context.Context) error {
	err := l.open(ctx)
	l.state = l.begin(connect, nil)
	for err == nil && l.path == nil {
		err = l.step(ctx)
	}
	if err != nil && ctx.Err() != nil {
		return errs.Join(l.attempt.failures.err(), err)
	}
	return err
}

// Run keeps the connection on a working path, until none is left or ctx ends.
func (l *Leader) Run(ctx context.Context) error {
	defer l.finish()
	for {
		if err := l.step(ctx); err != nil {
			return err
		}
	}
}

// step does the work of one state, and goes to the next.
func (l *Leader) step(ctx context.Context) (err error) {
	switch l.state {
	case Carrying:
		l.finish()
		l.state, err = l.carry(ctx)
	case Surveying:
		l.state, err = l.surveyBoth(ctx)
	case Offering:
		l.state, err = l.offer(ctx)
	case Proving:
		l.state, err = l.prove(ctx)
	case Preparing:
		l.state, err = l.prepareBoth(ctx)
	case Fencing:
		l.state, err = l.fenceBoth(ctx)
	case Committing:
		l.state, err = l.commit(ctx)
	case Resting:
		l.state, err = l.rest(ctx)
	}
	return err
}

// begin starts an attempt, and returns its first state.
func (l *Leader) begin(p purpose, cause error) State {
	l.attempt = attempt{purpose: p, cause: cause, start: clock.Now()}
	if p == repair {
		return Fencing
	}
	return Surveying
}

// finish ends the attempt, if there is one.
func (l *Leader) finish() {
	if l.attempt.place != nil {
		l.attempt.place.Leave()
	}
	if l.attempt.purpose == leaveSilence {
		l.silence.searches++
		l.postponeSearch()
	}
	l.attempt = attempt{}
}

// carry is [Carrying]. It returns after each thing that happens.
func (l *Leader) carry(ctx context.Context) (State, error) {
	fault := l.traffic.Fault()
	switch {
	case fault.Err != nil && !l.recovers():
		return Carrying, l.giveUp(ctx, fault.Err)
	case fault.Err != nil:
		return l.beginRepair(fault)
	case !l.recovers():
		return Carrying, l.pause(ctx, forever)
	case l.portChanged || l.review != 0 && until(l.review) == 0:
		l.portChanged = false
		l.review = 0
		// The survey shows whether a port is down.
		return l.begin(returnHome, nil), nil
	}
	if silent := l.watchSilence(); silent != 0 {
		return l.begin(leaveSilence, l.silenceOf(silent)), nil
	}
	next := l.review
	if l.silence.since != 0 && (next == 0 || l.silence.due < next) {
		next = l.silence.due
	}
	if next == 0 {
		return Carrying, l.pause(ctx, forever)
	}
	return Carrying, l.pause(ctx, until(next))
}

func (l *Leader) beginRepair(fault Fault) (State, error) {
	now := clock.Now()
	l.publish(Recovering)
	l.history.broke(now, l.candidatesOf(fault.Pairs), l.traffic.Progress().Done)
	if l.history.hopeless(now) {
		return Carrying, l.noPath(fault.Err, errors.New("each one passed its trial and then failed; check MTU and flow control on the switches"))
	}
	return l.begin(repair, fault.Err), nil
}

func (l *Leader) candidatesOf(pairs PairSet) (ids []candidateID) {
	for i, p := range l.path {
		if pairs.Has(i) {
			ids = append(ids, p.candidate())
		}
	}
	return ids
}

func (l *Leader) silenceOf(pairs PairSet) error {
	position := 0
	for !pairs.Has(position) {
		position++
	}
	return fmt.Errorf("%s had no answer for %s; check both links and the switches between them", l.path[position].Describe(0), l.silentFor())
}

// fenceBoth is [Fencing].
//
// The follower goes first. Once it has stopped, all that it takes for delivered is in this end's
// CQ, and can be polled before some NICs would turn it into flushes. Nor does anything of the
// follower's then fail against a fenced queue pair.
func (l *Leader) fenceBoth(ctx context.Context) (State, error) {
	if _, err := l.ask(ctx, &message{Kind: kindFence}); err != nil {
		return Fencing, err
	}
	l.attempt.fenced = true
	if l.attempt.purpose == repair {
		return Surveying, l.fence(ctx)
	}
	return Committing, l.fence(ctx)
}

// prepareBoth is [Preparing]. A spare that cannot be had, as under a limit on locked memory, costs only itself.
func (l *Leader) prepareBoth(ctx context.Context) (State, error) {
	a := &l.attempt
	next, _, _ := l.trial.at(a.keep)
	number := l.put(&message{Kind: kindPrepare, Keep: a.keep})
	refusal := l.prepare(ctx, next)
	reply, err := l.await(ctx, number)
	if err != nil {
		return Preparing, err
	}
	refusal = cmp.Or(refusal, reply.Failure.AtPeer())
	switch {
	case refusal != nil:
		l.in.Log.Infof("%s: cannot move to %s: %v", l.traffic, next[0].Describe(0), refusal)
		l.reject(refusal)
		return Proving, nil
	case a.fenced:
		return Committing, nil
	case a.purpose != leaveSilence:
		return Fencing, nil
	}
	// Where everything was held up together, the old path has answered by now too.
	silent := l.silentPairs()
	if silent == 0 {
		return Resting, nil
	}
	l.history.wentSilent(a.start, l.candidatesOf(silent))
	return Fencing, nil
}

// reject fails the kept pairs. If only some are new to the path, the others get another chance without them.
func (l *Leader) reject(err error) {
	a := &l.attempt
	var fresh []byte
	for _, position := range a.keep {
		if l.pairOf(a.offered[position].Candidate) == nil {
			fresh = append(fresh, position)
		}
	}
	if fresh == nil {
		fresh = a.keep
	}
	for _, position := range fresh {
		l.fail(&a.offered[position], err)
	}
}

// commit is [Committing].
func (l *Leader) commit(ctx context.Context) (State, error) {
	a := &l.attempt
	m := move{cause: a.cause, since: a.start, away: len(a.keep) < len(a.home) || !a.offered[a.keep[0]].home}
	if a.purpose == connect {
		m.cause = a.failures.err()
	}
	m.left = l.leftFor(m)
	err := l.adopt(ctx, a.keep, nil, m, func(checkpoint []byte) {
		// The follower must not go on without the checkpoint. If the new path has broken already,
		// it stays fenced until the next.
		if checkpoint != nil {
			l.channel.Send(&message{Kind: kindCommit, Number: l.trialNumber, Keep: a.keep, Away: m.away, Left: m.left.atPeer(), Checkpoint: checkpoint, Failure: FailureOf(m.cause)})
		}
	})
	if a.purpose != connect {
		l.history.move(clock.Now())
	}
	l.silence.since = 0
	l.silence.reported = false
	l.stall.vouched.Store(0)
	l.scheduleReview(m.away)
	return Carrying, err
}

// scheduleReview sets when to look for a better path, if there may be one.
func (l *Leader) scheduleReview(wanted bool) {
	l.review = 0
	if wanted {
		l.review = clock.Now().Add(l.history.delay())
	}
}

// rest is [Resting].
func (l *Leader) rest(ctx context.Context) (State, error) {
	a := &l.attempt
	l.abandonTrial()
	a.round++
	switch a.purpose {
	case connect:
		return Surveying, l.restFromConnecting(ctx)
	case repair:
		if a.isLast {
			return Resting, l.noPath(a.cause, a.failures.err())
		}
		left := until(a.start.Add(l.settings.RecoveryTimeout))
		return Surveying, l.pause(ctx, min(doubled(firstPause, a.round-1, longestPause), left))
	case returnHome:
		l.history.hesitate()
		l.scheduleReview(true)
	case leaveDownPort:
		l.scheduleReview(true)
	case leaveSilence:
	}
	return Carrying, nil
}

// connectRounds is how many every first path gets: the devices' own NICs, the others, and all once more.
const connectRounds = 3

func (l *Leader) restFromConnecting(ctx context.Context) error {
	a := &l.attempt
	waited := clock.Since(a.start)
	if a.round < connectRounds {
		return nil
	}
	err := cmp.Or(a.failures.err(), garbled(errNoPorts))
	if !a.failures.mayPass(l.settings, a.round, waited) {
		return err
	}
	if waited > leastPatience && !a.warned {
		a.warned = true
		l.logOfLeaving(l.device.NICs, Names{})("%s: still connecting: %v", l.traffic, err)
	}
	return l.pause(ctx, connectPause(l.settings, &a.failures, a.round-connectRounds))
}

// connectPause is the rest between rounds of connecting, after so many earlier rests.
func connectPause(s *settings.Settings, failed *failures, rests int) time.Duration {
	if failed.has(Unresolved) && !failed.has(PortDown) {
		return time.Duration((rests+1)*s.IB.ModifyPauseMillis) * time.Millisecond
	}
	return doubled(firstPause, rests, longestPause)
}

// abandonTrial drops the trial at both ends.
func (l *Leader) abandonTrial() {
	if l.trial != nil {
		l.channel.Send(&message{Kind: kindAbandon})
	}
	l.dropTrial()
}

// ask puts a question, and waits for the reply.
func (l *Leader) ask(ctx context.Context, m *message) (*message, error) {
	return l.await(ctx, l.put(m))
}

// put sends a question, and returns its number.
func (l *Leader) put(m *message) uint32 {
	l.asked++
	m.Number = l.asked
	l.channel.Send(m)
	return m.Number
}

func (l *Leader) await(ctx context.Context, number uint32) (*message, error) {
	for start := clock.Now(); ; {
		patience, silent := forever, false
		if l.path != nil {
			patience, silent = l.awaitPeer(start)
		}
		if silent {
			if fault := l.traffic.Fault(); fault.Err != nil {
				return nil, l.noPath(fault.Err, errSilent)
			}
		}
		m, err := l.receive(ctx, patience)
		if err != nil || m != nil && m.Kind == kindReply && m.Number == number {
			return m, err
		}
		l.takeReport(m)
	}
}

// pause waits until something happens, or for patience at most.
func (l *Leader) pause(ctx context.Context, patience time.Duration) error {
	m, err := l.receive(ctx, patience)
	l.takeReport(m)
	return err
}

// takeReport acts on what the follower says of the present path. m may be any message, or nil.
func (l *Leader) takeReport(m *message) {
	if m != nil && m.Kind == kindStalled {
		l.channel.Send(&message{Kind: kindHeard})
	}
	if m == nil || m.Number != l.pathNumber || l.path == nil {
		return
	}
	switch m.Kind {
	case kindBroken:
		l.traffic.Break(Fault{Err: errs.Remote.Errorf("at the peer, %w", m.Failure), Pairs: m.Blamed})
	case kindPortChanged:
		l.portChanged = true
	case kindStalled:
		l.silence.reported = true
	case kindRates:
		if len(m.Percents) == len(l.path) {
			l.announceRates(m.Percents)
		}
	default:
	}
}
