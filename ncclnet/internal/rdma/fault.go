package rdma

// A fault either blames the path, and then the connection pauses until it has another, or it blames the
// request, and then the connection fails. All that is not exported here needs the owner word.

import (
	"fmt"

	"keel/internal/datapath"
	"keel/internal/errs"
	"keel/internal/path"
	"keel/verbs"
)

// onFault takes what the data path cannot deal with.
func (l *verbsLink) onFault(f datapath.Fault) {
	switch f.Kind {
	case datapath.BadCompletion:
		l.badCompletion(f.Completion, f.CQ)
	case datapath.BadPoll:
		l.breakPath(path.Fault{Err: fmt.Errorf("the CQ on %s cannot be polled; see dmesg", l.path[f.CQ].Address), Local: true})
	case datapath.BadPost:
		l.badPost(f)
	case datapath.StalledFlush:
		// Unless the connection has ended, the next path takes it.
		if l.halted {
			l.Halt(true)
		}
	}
}

func (l *verbsLink) badPost(f datapath.Fault) {
	p, qp := l.path.Find(f.QP)
	err := f.Refusal(p.Describe(qp.Number))
	if (path.Path{p}).Explains(err) {
		l.breakPath(path.Fault{Err: err, Local: true})
		return
	}
	l.comm.Fail(err)
	l.Halt(true)
}

func (l *verbsLink) badCompletion(wc verbs.Completion, position int) {
	if markers := l.data.Markers(); wc.ID == markers.ID() {
		markers.Add(-1)
		return
	}
	p := l.path[position]
	flush := p.IsLoopback(wc.QP)
	l.exhausted = l.exhausted || wc.Status == verbs.RetryExceeded && !flush
	switch {
	case l.data.Failed() || l.halted:
		if flush {
			l.Halt(true)
		}
	case wc.Status == verbs.Success:
		l.comm.Fail(errs.Remote.Errorf("the peer completed a receive that was never posted, on %s", p.Describe(wc.QP)))
	case !wc.Status.BlamesPath():
		l.comm.Fail(l.failure(wc, p))
		l.Halt(true)
	case !l.fenced && l.fault.Err == nil:
		l.breakPath(path.Fault{Err: l.failure(wc, p), Pairs: 1 << position, Local: flush})
	case flush:
		l.data.PauseFlushes()
	}
}

// failure describes a failed work request from this end's records.
func (l *verbsLink) failure(wc verbs.Completion, p *path.Pair) error {
	what, gpu := "a receive", false
	switch send := l.data.SendOf(wc.ID); {
	case p.IsLoopback(wc.QP):
		what = "a flush of GPU memory"
		gpu = true
	case l.data.IsProbe(wc.ID):
		what = "a probe"
	case wc.ID == l.data.CreditWrites().ID():
		what = "a write of credits"
	case send != nil:
		what = "a send of " + send.Memory().String()
		gpu = send.Memory().GPU
	}
	return p.NIC.Failure(wc, what, p.Describe(wc.QP), gpu)
}

// breakPath pauses the connection for its goroutine to find another path.
func (l *verbsLink) breakPath(f path.Fault) {
	if f.Local && l.halted {
		l.Halt(true)
		return
	}
	if f.Local {
		l.data.PauseFlushes()
	}
	l.fault.Pairs |= f.Pairs
	if l.fault.Err == nil && !l.fenced {
		l.fault.Err = f.Err
		l.broken.Store(true)
		l.data.Pause()
		l.comm.Channel.Wake.Raise()
	}
}

// Break implements [path.Traffic].
func (l *verbsLink) Break(f path.Fault) {
	l.comm.Locked(func() {
		// A completion may know better what went wrong.
		l.data.Poll()
		l.breakPath(f)
	})
}

// Fault implements [path.Traffic].
func (l *verbsLink) Fault() path.Fault {
	if !l.broken.Load() {
		return path.Fault{}
	}
	l.data.Lock()
	defer l.data.Unlock()
	return l.fault
}
