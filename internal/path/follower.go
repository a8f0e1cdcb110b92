package path

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"slices"
	"time"

	"keel/internal/clock"
	"keel/internal/datapath"
	"keel/internal/fabric"
)

// Follower is the end that builds what the leader offers, and reports what it sees of the path.
type Follower struct {
	end
	class   fabric.Class
	stripes Stripes
	balance balance
	sampler sampler

	// stopped is when the path was found broken or was fenced, or 0. cause is what this end has found.
	stopped clock.Instant
	cause   error
	// unheard says that the leader has not yet taken the last report of a stall. It may be paused.
	unheard bool
}

// NewFollower returns the follower of a connection that it has opened with request.
func NewFollower(c Config, request Request, stripes Stripes) *Follower {
	f := &Follower{class: request.Class, stripes: stripes}
	f.init(c)
	return f
}

// Connect returns once there is a first path.
func (f *Follower) Connect(ctx context.Context) error {
	err := f.open(ctx)
	for err == nil && f.path == nil {
		err = f.serve(ctx, forever)
	}
	return err
}

// Run follows the leader until no path is left or ctx ends.
func (f *Follower) Run(ctx context.Context) error {
	defer f.in.Fabric.Patrol.Add(f.takeSample)()
	for {
		f.rebalance()
		if err := f.report(ctx); err != nil {
			return err
		}
		patience, silent := forever, false
		if f.stopped != 0 {
			// The leader keeps the time, and says what it has tried. This is for when it cannot be heard.
			patience, silent = f.awaitPeer(f.stopped)
		}
		if silent {
			return f.noPath(cmp.Or(f.cause, errFenced), errSilent)
		}
		if err := f.serve(ctx, patience); err != nil {
			return err
		}
	}
}

var errFenced = errors.New("the peer had the path stopped")

// report tells the leader what is wrong with the path.
func (f *Follower) report(ctx context.Context) error {
	if f.portChanged && f.recovers() {
		f.channel.Send(&message{Kind: kindPortChanged, Number: f.pathNumber})
		f.channel.Hurry()
	}
	f.portChanged = false
	if f.isStalled() {
		// If only the last packet was lost, the NIC repeats it as soon as another shows the gap.
		f.traffic.Probe(EmptyWrite)
		if !f.unheard {
			f.channel.Send(&message{Kind: kindStalled, Number: f.pathNumber})
		}
		f.unheard = true
	}
	fault := f.traffic.Fault()
	if fault.Err == nil || f.stopped != 0 {
		return nil
	}
	if !f.recovers() {
		return f.giveUp(ctx, fault.Err)
	}
	f.stopped = clock.Now()
	f.cause = fault.Err
	f.channel.Send(&message{Kind: kindBroken, Number: f.pathNumber, Failure: FailureOf(fault.Err), Blamed: fault.Pairs})
	return nil
}

// serve does what the leader asks next, if it asks within patience.
func (f *Follower) serve(ctx context.Context, patience time.Duration) error {
	m, err := f.receive(ctx, patience)
	if m == nil {
		return err
	}
	reply := &message{Kind: kindReply, Number: m.Number}
	switch m.Kind {
	case kindSurvey:
		reply.Ports = f.survey()
	case kindOffer:
		reply.Pairs, err = f.answer(ctx, m)
	case kindPrepare:
		next, _, ok := f.trial.at(m.Keep)
		if !ok {
			return errUnexpected
		}
		reply.Failure = FailureOf(f.prepare(ctx, next))
	case kindFence:
		f.stopped = cmp.Or(f.stopped, clock.Now())
		err = f.fence(ctx)
	case kindCommit:
		return f.commit(ctx, m)
	case kindHeard:
		f.unheard = false
		return nil
	case kindAbandon:
		f.dropTrial()
		return nil
	default:
		return errUnexpected
	}
	if err == nil {
		f.channel.Send(reply)
	}
	return err
}

// answer builds and connects the other part of each offered pair that it can.
func (f *Follower) answer(ctx context.Context, offer *message) ([]endpoints, error) {
	f.dropTrial()
	f.trialNumber = offer.Number
	answers := make([]endpoints, len(offer.Pairs))
	for i, theirs := range offer.Pairs {
		lanes := len(theirs.QPs)
		if int(theirs.FollowerNIC) >= len(f.in.Fabric.Ports) || lanes == 0 || lanes != len(offer.Pairs[0].QPs) {
			return nil, garbled(fmt.Errorf("it offers %d queue pairs to NIC %d", lanes, theirs.FollowerNIC))
		}
		p, err := f.build(ctx, theirs.FollowerNIC, lanes)
		if f.isFatal(ctx, err) {
			return nil, err
		}
		if err == nil {
			p.crossed = theirs.Crossed
		}
		f.trial = append(f.trial, p)
		answers[i].Failure = FailureOf(err)
	}
	for i, err := range f.connectTrial(ctx, offer.Pairs, f.class) {
		switch {
		case f.isFatal(ctx, err):
			return nil, err
		case err != nil:
			answers[i].Failure = FailureOf(err)
		case f.trial[i] != nil:
			answers[i] = f.trial[i].endpoints()
		}
	}
	return answers, nil
}

func (f *Follower) build(ctx context.Context, index uint8, lanes int) (*Pair, error) {
	nic := f.in.Fabric.Ports[index]
	address, err := nic.Address()
	if err != nil {
		return nil, err
	}
	return f.newPair(ctx, nic, address, index, lanes)
}

func (f *Follower) commit(ctx context.Context, m *message) error {
	lanes := 0
	if i := slices.IndexFunc(f.trial, func(p *Pair) bool { return p != nil }); i >= 0 {
		lanes = len(m.Keep) * len(f.trial[i].Lanes)
	}
	if m.Number != f.trialNumber || f.path != nil && !f.fenced || lanes > datapath.MaxLanes {
		return errUnexpected
	}
	why := move{cause: f.cause, since: f.stopped, away: m.Away, left: m.Left}
	if why.cause == nil && m.Failure.Kind != NoFailure {
		why.cause = fmt.Errorf("the peer found that %w", m.Failure)
	}
	f.stopped = 0
	f.cause = nil
	f.balance = balance{}
	return f.adopt(ctx, m.Keep, m.Checkpoint, why, func([]byte) {})
}
