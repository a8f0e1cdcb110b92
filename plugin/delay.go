package plugin

import (
	"keel/internal/core"
	"keel/internal/holdback"
	"keel/ncclnet"
)

// NCCL_KEEL_ERROR_DELAY applies to every call that NCCL repeats. The collective calls of
// the one-sided tables block, and an abort could not end them, so they fail at once.

func newDelay(in *core.Instance) *holdback.Delay { return holdback.New(in.Settings.ErrorDelay, in.Log) }

// logged is an error that was logged when it began to be withheld.
type logged struct{ error }

func (l logged) Unwrap() error { return l.error }

// release returns the error that NCCL gets once the delay, if any, is over.
func release(d *holdback.Delay, err error) error {
	if d.Applies(err) {
		return logged{err}
	}
	return d.Mention(err)
}

// listening is a listenComm.
type listening struct {
	*ncclnet.Listener
	in *core.Instance
	// failure is the error that delay is withholding.
	failure error
	delay   *holdback.Delay
}

func (l *listening) accept() (*ncclnet.Receiver, error) {
	if l.failure == nil {
		r, err := l.Accept()
		if r != nil {
			r.Internals().Anchor().Delay.Store(newDelay(l.in))
		}
		if err == nil {
			return r, nil
		}
		l.failure, l.delay = err, newDelay(l.in)
	}
	if l.delay.Withholds(l.failure) {
		return nil, nil
	}
	err := release(l.delay, l.failure)
	l.failure = nil
	return nil, err
}
