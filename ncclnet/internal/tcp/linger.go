package tcp

// A sender may leave once its kernel has taken the data, so the receives still get what it wrote. The
// streams' end follows that, and fails the rest. If the network has gone too, that end never comes. After an
// outage the sender's kernel may wait longer than the peer timeout to repeat its data, so it is asked.

import (
	"time"

	"keel/internal/clock"
	"keel/internal/datapath"
	"keel/internal/peer"
)

const (
	// lingerLooks is how often in a peer timeout the receiver looks whether anything still arrives.
	// At the last two it sends keepalives, and then gives them answerTime.
	lingerLooks = 8
	answerTime  = 250 * time.Millisecond
)

// lingering is the state of a receiver whose sender has gone. It belongs to Run.
type lingering struct {
	// timer is nil until then, and due when it fires.
	timer *clock.Timer
	due   clock.Instant
	// idle counts the looks in a row at which a receive was waiting in vain.
	idle int
}

// conclude follows the channel's ending. It returns its error once nothing more can be received.
func (r *Receiver) conclude(ending *peer.Ending) error {
	l, period := &r.lingering, r.comm.Instance.Settings.PeerTimeout/lingerLooks
	switch {
	case l.timer == nil:
		r.Stop()
		if !r.mayHaveMore(ending) {
			return ending.Err
		}
		r.comm.Locked(r.abandon)
	case clock.Now() < l.due:
		return nil
	default:
		r.comm.Locked(func() { r.look(ending, period) })
		if l.idle > lingerLooks {
			return ending.Err
		}
		if l.idle == lingerLooks {
			period = min(period, answerTime)
		}
		l.timer.Stop()
	}
	l.due = clock.Now().Add(period)
	l.timer = clock.AfterFunc(period, r.comm.Attend)
	return nil
}

// mayHaveMore reports whether data may still be on its way. It needs a receiver that has been stopped.
func (r *Receiver) mayHaveMore(ending *peer.Ending) bool {
	if !r.started {
		return false
	}
	if ending.Verdict == peer.Silent {
		status, _ := r.main.Status()
		return !status.Open
	}
	return ending.Orderly || ending.Verdict == peer.Died
}

// abandon lets each stream end with its socket. It needs the owner word.
func (r *Receiver) abandon() {
	for _, s := range r.streams {
		s.Abandon()
	}
}

// look needs the owner word.
func (r *Receiver) look(ending *peer.Ending, period time.Duration) {
	r.Handle(datapath.Poll)
	l := &r.lingering
	l.idle++
	if r.halted || !r.waiting() || !r.quiet(time.Duration(min(l.idle, lingerLooks))*period) {
		l.idle = 0
	}
	if l.idle >= lingerLooks-1 && r.mayBeOwed(ending) {
		for _, s := range r.streams {
			s.Ask()
		}
	}
}

// mayBeOwed is false if the sender has counted its finished sends, and all have been received.
func (r *Receiver) mayBeOwed(ending *peer.Ending) bool {
	return ending.Notice == nil || int32(ending.Notice.Done-r.comm.Data.Done()) > 0
}

// quiet reports whether no stream has brought anything for d. It needs the owner word.
func (r *Receiver) quiet(d time.Duration) bool {
	for _, s := range r.streams {
		if status, _ := s.Status(); status.Open && status.Quiet < d {
			return false
		}
	}
	return true
}
