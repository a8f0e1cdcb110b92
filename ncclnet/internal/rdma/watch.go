package rdma

import (
	"cmp"
	"context"
	"fmt"
	"slices"
	"time"

	"keel/internal/clock"
	"keel/internal/errs"
	"keel/internal/fabric"
	"keel/internal/gate"
	"keel/internal/peer"
	"keel/verbs"
)

const (
	// overdue is when a missing reply starts a search for another control connection.
	overdue = 250 * time.Millisecond
	// noticeGrace is how long a broken path waits to hear that the peer has closed it.
	noticeGrace = 250 * time.Millisecond
)

// exception handles the gate's events that say something went wrong.
func (l *link) exception(e gate.Event) {
	switch e {
	case gate.BadCompletion:
		l.badCompletion(l.Gate.Completion)
	case gate.BadPoll:
		l.lost(fmt.Errorf("the CQ on %s cannot be polled; see dmesg", l.path[l.Gate.FailedCQ()].address))
	case gate.BadPost:
		_, raw, err := l.Gate.FailedPost()
		for _, p := range l.path {
			for _, qp := range append([]*fabric.QP{p.flush}, p.qps...) {
				if qp != nil && qp.Raw() == raw {
					l.badPost("ibv_post_send", p, qp, err)
				}
			}
		}
	}
}

func (l *link) badPost(call string, p *pair, qp *fabric.QP, err error) {
	if err = fmt.Errorf("%s on %s: %w; see dmesg", call, p.describe(qp.Number), err); (path{p}).explains(err) {
		l.lost(err)
		return
	}
	l.Fail(err)
	l.Halt(true)
}

func (l *link) badCompletion(wc verbs.Completion) {
	if wc.ID == gate.CounterID(&l.counters.markers) {
		l.counters.markers.Store(l.counters.markers.Load() - 1)
		return
	}
	p := l.path[l.Gate.FailedCQ()]
	flush := p.flush != nil && wc.QP == p.flush.Number
	switch {
	case l.Gate.Failed() || l.halted:
		if flush {
			l.Halt(true)
		}
	case wc.Status == verbs.Success:
		l.Fail(errs.Remote.Errorf("the peer completed a receive that was never posted, on %s", p.describe(wc.QP)))
	case wc.Status.BlamesPath() && (l.fenced || l.trouble != nil):
		l.flushless = l.flushless || flush
	default:
		what, gpu := l.recall(wc.ID, flush)
		err := l.Fabric.Failure(wc, what, p.describe(wc.QP), gpu)
		if wc.Status.BlamesPath() {
			l.flushless = l.flushless || flush
			l.blamed |= 1 << l.Gate.FailedCQ()
			l.troubled(err)
			return
		}
		l.Fail(err)
		l.Halt(true)
	}
}

// recall describes a work request from this end's records.
func (l *link) recall(id uint64, flush bool) (what string, gpu bool) {
	g := l.Gate.GroupOf(id)
	switch {
	case flush:
		return "a flush of GPU memory", true
	case id == gate.CounterID(&l.counters.probes):
		return "a probe", false
	case id == gate.CounterID(&l.counters.credits):
		return "a write of credits", false
	case g == nil:
		return "a receive", false
	}
	m := g.First
	memory := verbs.Memory{Addr: m.Addr, Size: uint64(m.Size), GPU: m.Region != nil && m.Region.GPU != 0}
	return "a send of " + memory.String(), memory.GPU
}

// troubled pauses the connection for its goroutine to repair. It needs the gate's lock.
func (l *link) troubled(err error) {
	if l.trouble == nil && !l.fenced {
		l.trouble, l.Gate.Paused = err, 1
		l.Channel.Wake.Raise()
	}
}

// lost is troubled for a path that cannot serve flushes either.
func (l *link) lost(err error) {
	if l.halted {
		l.Halt(true)
		return
	}
	l.flushless = true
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
					l.Gate.Poll()
					l.lost(fmt.Errorf("%s reports: %s; see dmesg", p.describe(e.QP), e.Text))
				})
			case e.Kind == verbs.PortDown, e.Kind == verbs.AddressChanged:
				l.portChanged = l.portChanged || p.outdated()
			case e.Kind == verbs.DeviceFailed, e.Kind == verbs.QPFailed && ours:
				l.Locked(func() {
					// A completion may know better what went wrong.
					l.Gate.Poll()
					l.flushless = l.flushless || e.Kind == verbs.DeviceFailed && !l.halted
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
		if l.Gate.Poll(); e.Notice != nil && l.Kind == gate.Send {
			l.Gate.Settle(e.Notice.Done)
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
