package rdma

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"time"

	"keel/internal/clock"
	"keel/internal/core"
	"keel/internal/errs"
	"keel/internal/fabric"
	"keel/ncclnet/internal/comm"
)

// Sender is the end that follows: it builds what the receiver offers.
type Sender struct {
	link
	class fabric.Class

	offer uint32 // the epoch of the trial
	// since is when the path was found broken or was fenced, and cause why.
	since clock.Instant
	cause error
}

// NewRequest returns what a sender on this device opens its channel with.
func NewRequest(in *core.Instance, d *core.Device, trafficClass int) *Request {
	ib := &in.Settings.IB
	return &Request{uint8(ib.QPs), ib.SplitData, d.NICs[0].ClassFor(ib.TC, trafficClass), describePorts(d.NICs, true)}
}

// NewSender returns the transport of a connection that was opened with r.
func NewSender(c *comm.Comm, r *Request) *Sender {
	s := &Sender{link: link{Comm: c}, class: r.Class}
	c.Data.Anchor().OnFault = s.onFault
	return s
}

// Run implements [comm.Transport].
func (s *Sender) Run(ctx context.Context) error {
	if err := s.prepare(); err != nil {
		return err
	}
	setup, cancel := s.SetupContext(ctx)
	defer cancel()
	for s.path == nil {
		if err := s.step(setup, 0); err != nil {
			return err
		}
	}
	cancel()
	for {
		patience, err := s.complain(ctx)
		if err == nil {
			err = s.step(ctx, patience)
		}
		if err != nil {
			return err
		}
	}
}

var errFenced = errors.New("the peer had the path stopped")

// complain tells the receiver what is wrong with the path, and returns how long to wait for it.
func (s *Sender) complain(ctx context.Context) (time.Duration, error) {
	limit := s.Settings.RecoveryTimeout
	if s.portChanged && limit > 0 {
		s.Channel.Send(&message{Kind: kindTrouble, Epoch: s.epoch})
		s.Channel.Hurry()
	}
	s.portChanged = false
	if cause := s.broken(); cause != nil && s.since == 0 {
		if limit == 0 {
			return 0, s.giveUp(ctx, cause)
		}
		s.since, s.cause = clock.Now(), cause
		report := &message{Kind: kindTrouble, Epoch: s.epoch, Fence: true, Text: cause.Error()}
		s.Locked(func() { report.Blamed = s.blamed })
		s.Channel.Send(report)
	}
	if s.since == 0 {
		return 0, nil
	}
	waited := clock.Since(s.since)
	if waited >= overdue {
		s.Channel.Hurry()
	}
	// The receiver keeps the time, and says what it tried. One that is merely paused
	// is waited for, so this deadline applies only if it cannot be heard.
	if min(waited, s.Channel.Quiet()) >= limit {
		return 0, s.noPath(cmp.Or(s.cause, errFenced), errSilent)
	}
	return max(overdue, waited/8), nil
}

func (s *Sender) step(ctx context.Context, patience time.Duration) error {
	m, err := s.next(ctx, patience)
	if m == nil {
		return err
	}
	switch m.Kind {
	case kindSurvey:
		if m.Fence && s.path != nil {
			if s.since == 0 {
				s.since = clock.Now()
			}
			if err := s.fence(ctx); err != nil {
				return err
			}
		}
		s.Channel.Send(&message{Kind: kindPorts, Epoch: m.Epoch, Ports: s.survey()})
		return nil
	case kindOffer:
		return s.answer(ctx, m)
	case kindCommit:
		return s.commit(m)
	}
	return comm.Garbled(comm.ErrUnexpected)
}

// answer builds the other half of each pair that it can.
func (s *Sender) answer(ctx context.Context, offer *message) error {
	s.drop()
	s.offer = offer.Epoch
	reply := &message{Kind: kindAnswer, Epoch: offer.Epoch}
	for _, theirs := range offer.Halves {
		if int(theirs.NIC) >= len(s.Fabric.NICs) || len(theirs.Lanes) == 0 || len(theirs.Lanes) != len(offer.Halves[0].Lanes) {
			return comm.Garbled(fmt.Errorf("it offers %d queue pairs to NIC %d", len(theirs.Lanes), theirs.NIC))
		}
		p, err := s.newPair(s.Fabric.NICs[theirs.NIC], theirs.NIC, len(theirs.Lanes))
		if err == nil {
			if err = s.connect(ctx, p, theirs, s.class, offer.Patient); err != nil {
				err, p = errs.Join(err, p.undo.Run()), nil
			}
		}
		s.trial = append(s.trial, p)
		switch {
		case err == nil:
			reply.Halves = append(reply.Halves, s.half(p))
		case s.path == nil && !fabric.Unreachable(err):
			return err
		default:
			reply.Halves = append(reply.Halves, half{NIC: theirs.NIC, Why: err.Error()})
		}
	}
	s.Channel.Send(reply)
	return nil
}

func (s *Sender) commit(m *message) error {
	if len(m.Keep) == 0 {
		s.drop()
		return nil
	}
	if m.Epoch != s.offer || s.trial == nil || s.path != nil && s.since == 0 {
		return comm.Garbled(comm.ErrUnexpected)
	}
	err := s.adopt(m.Keep, m.Epoch, func() error {
		if !s.Data.Settle(m.Delivered) {
			return errs.Remote.Errorf("the peer has lost messages that its NIC acknowledged (it is at %d, this end at %d); see its dmesg", m.Delivered, s.Data.Done())
		}
		s.Data.Resend(m.Credits)
		return nil
	})
	if err != nil {
		return err
	}
	if s.cause == nil && m.Text != "" {
		s.cause = errors.New("the peer found that " + m.Text)
	}
	s.arrive(m.Away, s.cause, s.since)
	s.since, s.cause = 0, nil
	return nil
}
