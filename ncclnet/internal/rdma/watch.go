package rdma

import (
	"cmp"
	"context"
	"fmt"
	"slices"
	"time"

	"keel/internal/clock"
	"keel/internal/datapath"
	"keel/internal/errs"
	"keel/internal/fabric"
	"keel/internal/peer"
	"keel/verbs"
)

const (
	// overdue is when a missing reply starts a search for another control connection.
	overdue = 250 * time.Millisecond
	// noticeGrace is how long a broken path waits to hear that the peer has closed it.
	noticeGrace = 250 * time.Millisecond
)

// onFault takes what the data path cannot deal with. It has the owner word.
func (l *link) onFault(f datapath.Fault) {
	switch f.Kind {
	case datapath.BadCompletion:
		l.badCompletion(f.Completion, f.CQ)
	case datapath.BadPoll:
		l.lost(fmt.Errorf("the CQ on %s cannot be polled; see dmesg", l.path[f.CQ].address))
	case datapath.BadPost:
		for _, p := range l.path {
			for _, qp := range append([]*fabric.QP{p.flush}, p.qps...) {
				if qp != nil && qp.Raw() == f.QP {
					l.badPost(p, f.Refusal(p.describe(qp.Number)))
				}
			}
		}
	case datapath.StalledFlush:
		// Unless the connection has ended, the next path takes it.
		if l.halted {
			l.Halt(true)
		}
	}
}

func (l *link) badPost(p *pair, err error) {
	if (path{p}).explains(err) {
		l.lost(err)
		return
	}
	l.Fail(err)
	l.Halt(true)
}

func (l *link) badCompletion(wc verbs.Completion, position int) {
	if markers := l.Data.Markers(); wc.ID == markers.ID() {
		markers.Add(-1)
		return
	}
	p := l.path[position]
	flush := p.flush != nil && wc.QP == p.flush.Number
	switch {
	case l.Data.Failed() || l.halted:
		if flush {
			l.Halt(true)
		}
	case wc.Status == verbs.Success:
		l.Fail(errs.Remote.Errorf("the peer completed a receive that was never posted, on %s", p.describe(wc.QP)))
	case wc.Status.BlamesPath():
		if flush {
			l.Data.PauseFlushes()
		}
		if !l.fenced && l.trouble == nil {
			l.blamed |= 1 << position
			l.troubled(l.failure(wc, p, flush))
		}
	default:
		l.Fail(l.failure(wc, p, flush))
		l.Halt(true)
	}
}

// failure describes a failed work request from this end's records.
func (l *link) failure(wc verbs.Completion, p *pair, flush bool) error {
	what, gpu := "a receive", false
	switch send := l.Data.SendOf(wc.ID); {
	case flush:
		what, gpu = "a flush of GPU memory", true
	case wc.ID == l.Data.Probes().ID():
		what = "a probe"
	case wc.ID == l.Data.CreditWrites().ID():
		what = "a write of credits"
	case send != nil:
		what, gpu = "a send of "+send.Memory().String(), send.Memory().GPU
	}
	return l.Fabric.Failure(wc, what, p.describe(wc.QP), gpu)
}

// troubled pauses the connection for its goroutine to repair. It needs the owner word.
func (l *link) troubled(err error) {
	if l.trouble == nil && !l.fenced {
		l.trouble = err
		l.Data.Pause()
		l.Channel.Wake.Raise()
	}
}

// lost is troubled for a path that cannot serve flushes either.
func (l *link) lost(err error) {
	if l.halted {
		l.Halt(true)
		return
	}
	l.Data.PauseFlushes()
	l.troubled(err)
}

// broken returns the path's first fault, or nil.
func (l *link) broken() (err error) {
	l.Locked(func() { err = l.trouble })
	return err
}

// heed takes in the devices' events.
func (l *link) heed() {
	for _, e := range l.watch.Take() {
		for _, p := range l.path {
			ours := e.QP != 0 && slices.ContainsFunc(p.qps, func(qp *fabric.QP) bool { return qp.Number == e.QP })
			flushFailed := e.Fatal && p.flush != nil && p.flush.Number == e.QP
			switch {
			case p.nic != e.NIC:
			case e.Kind == verbs.CQFailed && e.CQ == p.cq.Raw(), flushFailed:
				l.Locked(func() {
					l.Data.Poll()
					l.lost(fmt.Errorf("%s reports: %s; see dmesg", p.describe(e.QP), e.Text))
				})
			case e.Kind == verbs.PortDown, e.Kind == verbs.AddressChanged:
				l.portChanged = l.portChanged || p.outdated()
			case e.Kind == verbs.DeviceFailed, e.Kind == verbs.QPFailed && ours:
				l.Locked(func() {
					// A completion may know better what went wrong.
					l.Data.Poll()
					if e.Kind == verbs.DeviceFailed && !l.halted {
						l.Data.PauseFlushes()
					}
					l.troubled(fmt.Errorf("%s reports: %s; see dmesg", p.describe(e.QP), e.Text))
				})
			}
		}
	}
}

// next returns the peer's next message. If there is none it sleeps until something
// happens, or for d unless that is 0, and returns nil.
func (l *link) next(ctx context.Context, d time.Duration) (*message, error) {
	if m, err := l.peek(); m != nil || err != nil {
		return m, err
	}
	err := l.Wait(ctx, d)
	l.heed()
	return nil, err
}

// peek is next without sleeping.
func (l *link) peek() (*message, error) {
	b, ending := l.Channel.Next()
	switch {
	case b != nil:
		return parse(b)
	case ending != nil:
		return nil, l.conclude(ending)
	}
	return nil, nil
}

// conclude finishes what the peer had satisfied before the channel ended.
func (l *link) conclude(e *peer.Ending) error {
	l.Locked(func() {
		// The receiver's last acknowledgement may have gone down with its queue pairs.
		if l.Data.Poll(); e.Notice != nil && l.Kind == datapath.Send {
			l.Data.Settle(e.Notice.Done)
		}
		l.Fail(e.Err)
	})
	return e.Err
}

// giveUp ends a connection whose path is broken when recovery is off.
func (l *link) giveUp(ctx context.Context, cause error) error {
	for start := clock.Now(); clock.Since(start) < noticeGrace; {
		if _, err := l.next(ctx, max(noticeGrace-clock.Since(start), 1)); err != nil {
			return err
		}
	}
	return errs.Remote.Errorf("%w; recovery is off (NCCL_KEEL_RECOVERY_TIMEOUT=0)", cause)
}

// noPath is the error for a recovery that ran out of time. tried may be nil.
func (l *link) noPath(cause, tried error) error {
	return errs.Remote.Errorf("%w; no path worked within NCCL_KEEL_RECOVERY_TIMEOUT (%s): %w", cause, l.Settings.RecoveryTimeout, cmp.Or(tried, errNoReply))
}

var (
	errNoReply = errs.Remote.Errorf("the peer named none")
	errSilent  = errs.Remote.Errorf("the control connection is silent")
)
