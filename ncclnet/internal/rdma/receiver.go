package rdma

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"slices"
	"time"

	"keel/internal/clock"
	"keel/internal/datapath"
	"keel/internal/errs"
	"keel/internal/fabric"
	"keel/internal/settings"
	"keel/ncclnet/internal/comm"
)

var (
	// A NIC repeats a lost packet after 4.3 s by default, so connecting ends with a
	// pass that is long enough for that.
	connectPasses = [...]patience{{grace: 2 * time.Second, total: 2 * time.Second}, {grace: 2 * time.Second, total: 10 * time.Second}}
	// A connection that is moved while it works can afford to wait for its own ports.
	movePatience = patience{grace: time.Second, total: time.Second}
)

const (
	repairGrace              = 20 * time.Millisecond
	firstProof, longestProof = 250 * time.Millisecond, 4 * time.Second
	firstPause, longestPause = 10 * time.Millisecond, 500 * time.Millisecond
)

// Receiver is the end that leads: it chooses, proves and replaces paths.
type Receiver struct {
	link
	request *Request
	class   fabric.Class
	qps     int // for each pair

	// These belong to the goroutine in Run.
	asked, offer uint32        // epochs: the latest, and the trial's
	homes        int           // how many pairs a whole path has
	review       clock.Instant // when to look for a better path, or zero
	history      history
}

// NewReceiver returns the transport of a connection that a sender opened with request.
func NewReceiver(c *comm.Comm, request *Request) *Receiver {
	ib := &c.Settings.IB
	r := &Receiver{link: link{Comm: c, split: request.Split || ib.SplitData}, request: request, class: request.Class}
	c.Data.Anchor().OnFault = r.onFault
	r.history.settings = c.Settings
	r.homes = max(len(c.Device.NICs), len(request.Ports))
	r.qps = min(max(ib.QPs, int(request.QPs)), datapath.MaxLanes/r.homes)
	// All that this end sends is credits.
	if ib.CreditTC != settings.Unset {
		r.class.TC = uint8(ib.CreditTC)
	}
	return r
}

// Run implements [comm.Transport].
func (r *Receiver) Run(ctx context.Context) error {
	if err := r.prepare(); err != nil {
		return err
	}
	err := r.establish(ctx)
	for err == nil {
		switch cause := r.broken(); {
		case cause != nil && r.Settings.RecoveryTimeout == 0:
			err = r.giveUp(ctx, cause)
		case cause != nil:
			err = r.repair(ctx, cause)
		case r.Settings.RecoveryTimeout > 0 && (r.portChanged || r.review != 0 && clock.Now() > r.review):
			err = r.improve(ctx)
		case r.Settings.RecoveryTimeout > 0 && r.review != 0:
			_, err = r.hear(r.next(ctx, max(r.review.Sub(clock.Now()), 1)))
		default:
			_, err = r.hear(r.next(ctx, 0))
		}
	}
	return err
}

// hear takes in a report of trouble, and passes on any other message.
func (r *Receiver) hear(m *message, err error) (*message, error) {
	switch {
	case m == nil || m.Kind != kindTrouble:
		return m, err
	case m.Epoch != r.epoch || r.path == nil:
	case m.Fence:
		r.Locked(func() {
			r.blamed |= m.Blamed
			r.troubled(errs.Remote.Errorf("at the peer, %s", m.Text))
		})
	default:
		r.portChanged = true
	}
	return nil, nil
}

// listen takes in what has happened, without sleeping.
func (r *Receiver) listen() error {
	r.heed()
	_, err := r.hear(r.peek())
	return err
}

// ask sends m under a new epoch, and waits for the reply.
func (r *Receiver) ask(ctx context.Context, m *message, want kind) (*message, error) {
	r.asked++
	m.Epoch = r.asked
	r.Channel.Send(m)
	for start := clock.Now(); ; {
		var patience time.Duration
		if waited := clock.Since(start); r.path != nil {
			if patience = max(overdue, waited/8); waited >= overdue {
				r.Channel.Hurry()
			}
			// A sender that is merely paused is waited for.
			if min(waited, r.Channel.Quiet()) >= r.Settings.RecoveryTimeout && r.broken() != nil {
				return nil, r.noPath(r.broken(), errSilent)
			}
		}
		reply, err := r.hear(r.next(ctx, patience))
		if err != nil || reply != nil && reply.Kind == want && reply.Epoch == m.Epoch {
			return reply, err
		}
	}
}

// couples asks the sender for its ports. With fence, it first stops its path.
func (r *Receiver) couples(ctx context.Context, fence bool) (home, others []couple, err error) {
	reply, err := r.ask(ctx, &message{Kind: kindSurvey, Fence: fence}, kindPorts)
	if err != nil {
		return nil, nil, err
	}
	home, others = couples(r.survey(), reply.Ports)
	if len(home) != r.homes {
		err = comm.Garbled(fmt.Errorf("it names members for %d pairs of NICs, and before for %d", len(home), r.homes))
	}
	return home, others, err
}

// establish makes the first path. Other NICs are touched only if the devices' own fail.
func (r *Receiver) establish(ctx context.Context) error {
	ctx, cancel := r.SetupContext(ctx)
	defer cancel()
	var failed failures
	home, _ := couples(describePorts(r.Device.NICs, true), r.request.Ports)
	keep, err := r.search(ctx, home, nil, connectPasses[0], &failed)
	for pass := 0; pass < len(connectPasses) && keep == nil && err == nil; pass++ {
		var others []couple
		if home, others, err = r.couples(ctx, false); pass == 0 {
			home = nil
		}
		if err == nil {
			keep, err = r.search(ctx, home, others, connectPasses[pass], &failed)
		}
	}
	switch {
	case err != nil && ctx.Err() != nil:
		return errs.Join(failed.err(), err)
	case err != nil:
		return err
	case keep == nil:
		return cmp.Or(failed.err(), comm.Garbled(errors.New("it names no port")))
	}
	return r.commit(keep, failed.err(), clock.Now())
}

// repair replaces a broken path.
func (r *Receiver) repair(ctx context.Context, cause error) error {
	start, limit := clock.Now(), r.Settings.RecoveryTimeout
	if err := r.fence(ctx); err != nil {
		return err
	}
	if r.history.broke(start, r.culprits(), r.Data.Done()); r.history.hopeless(start) {
		return r.noPath(cause, errors.New("each one passed its trial and then failed; check MTU and flow control on the switches"))
	}
	var failed failures
	for proof, pause := firstProof, firstPause; ; proof, pause = min(2*proof, longestProof), min(2*pause, longestPause) {
		last := clock.Since(start) >= limit
		home, others, err := r.couples(ctx, true)
		if err != nil {
			return err
		}
		keep, err := r.searchWarily(ctx, home, others, patience{repairGrace, proof, start.Add(limit)}, &failed)
		switch {
		case err != nil:
			return err
		case keep != nil:
			return r.commit(keep, cause, start)
		case last:
			return r.noPath(cause, failed.err())
		}
		r.abandon()
		if _, err := r.hear(r.next(ctx, max(min(pause, limit-clock.Since(start)), 1))); err != nil {
			return err
		}
	}
}

// culprits returns the couples of the path on which either end saw a transfer fail.
func (r *Receiver) culprits() (ids []coupleID) {
	r.Locked(func() {
		for i, p := range r.path {
			if r.blamed&(1<<i) != 0 {
				ids = append(ids, p.couple())
			}
		}
	})
	return ids
}

// improve looks for a better path than one that is away from home or has a port
// down. The present one carries on until another has been proven.
func (r *Receiver) improve(ctx context.Context) error {
	start := clock.Now()
	r.portChanged, r.review = false, 0
	home, others, err := r.couples(ctx, false)
	if err != nil {
		return err
	}
	atHome, cause := r.inspect(slices.Concat(home, others))
	wait := patience{grace: repairGrace, total: movePatience.total}
	if cause == nil {
		others, wait = nil, movePatience
		home = slices.DeleteFunc(home, func(c couple) bool {
			return c.obstacle() != nil || r.pairOf(c) == nil && (!c.local.Settled || !c.remote.Settled)
		})
		if len(home) <= atHome {
			r.schedule(r.away)
			return nil
		}
	}
	keep, err := r.search(ctx, home, others, wait, new(failures))
	if err != nil {
		return err
	}
	if keep == nil || cause == nil && len(keep) <= atHome {
		if cause == nil {
			r.history.hesitate()
		}
		r.schedule(true)
		r.abandon()
		return nil
	}
	// The sender stops first, so that nothing of its own fails against a fenced QP.
	if _, _, err := r.couples(ctx, true); err != nil {
		return err
	}
	if err := r.fence(ctx); err != nil {
		return err
	}
	return r.commit(keep, cause, start)
}

// pairOf returns the path's pair on a couple, or nil.
func (r *Receiver) pairOf(c couple) *pair {
	for _, p := range r.path {
		if p.couple() == c.id() {
			return p
		}
	}
	return nil
}

// inspect returns how many of the path's pairs are at home, and what is wrong with its ports.
func (r *Receiver) inspect(all []couple) (atHome int, fault error) {
	for _, c := range all {
		p := r.pairOf(c)
		if p == nil {
			continue
		}
		fault = cmp.Or(fault, c.obstacle(), changed(p.address, c.local.Address), changed(p.peer.Address, c.remote.Address))
		if c.home {
			atHome++
		}
	}
	return atHome, fault
}

func changed(before, now fabric.Address) error {
	if before == now {
		return nil
	}
	return fmt.Errorf("%s MTU %d has become %s MTU %d", before, before.MTU, now, now.MTU)
}

// schedule sets when to look for a better path, if there may be one.
func (r *Receiver) schedule(wanted bool) {
	r.review = 0
	if wanted {
		r.review = clock.Now().Add(r.history.delay())
	}
}

// abandon drops the trial at both ends.
func (r *Receiver) abandon() {
	if r.trial != nil {
		r.Channel.Send(&message{Kind: kindCommit, Epoch: r.offer})
	}
	r.drop()
}

// commit moves both ends to some pairs of the trial, and reissues every open credit.
func (r *Receiver) commit(keep []byte, cause error, since clock.Instant) error {
	m := &message{Kind: kindCommit, Epoch: r.offer, Keep: keep, Away: len(keep) < r.homes || !r.trial[keep[0]].home}
	if cause != nil {
		m.Text = cause.Error()
	}
	first := r.path == nil
	err := r.adopt(keep, r.offer, func() error {
		// A sender must not resume without all its credits. If this path has broken
		// already, it stays fenced until the next.
		if r.trouble != nil {
			return nil
		}
		m.Delivered = r.Data.Done()
		m.Credits = r.Data.Reissue()
		if err := r.Data.Anchor().Cause(); err != nil || r.trouble != nil {
			return err
		}
		r.Channel.Send(m)
		return nil
	})
	if err != nil {
		return err
	}
	if !first {
		r.history.move(clock.Now())
	}
	r.schedule(m.Away)
	r.arrive(m.Away, cause, since)
	return nil
}
