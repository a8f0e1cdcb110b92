package gin

import (
	"context"

	"keel/internal/errs"
)

// Callback is run from [Context.Progress] when a request's operation has finished,
// with err nil or an [OpError]. It may release the request or post on it again. An
// error that it returns comes out of the call that was making progress.
type Callback func(r *Request, err error) error

// Request follows one operation at a time. Its operations are those of [Context],
// except that they never wait: one that meets a full queue is parked, and keeps its turn.
type Request struct {
	context  *Context // nil once released
	callback Callback
	transfer *transfer // nil when idle
	err      error
}

var errReleased = errs.Usage.Errorf("the request has been released")

// NewRequest returns an idle request. The callback may be nil.
func (c *Context) NewRequest(callback Callback) *Request {
	if !c.closed {
		c.locked(func() { c.count(1) })
	}
	return &Request{context: c, callback: callback}
}

// Put is [Context.Put].
func (r *Request) Put(rank int, to, from Span) error { return r.post(put(rank, to, from)) }

// PutSignal is [Context.PutSignal].
func (r *Request) PutSignal(rank int, to, from Span, signal Word, value uint64) error {
	return r.post(putSignal(rank, to, from, signal, value))
}

// Get is [Context.Get].
func (r *Request) Get(rank int, to, from Span) error { return r.post(get(rank, to, from)) }

// Accumulate is [Context.Accumulate].
func (r *Request) Accumulate(rank int, to Word, value uint64, more ...uint64) error {
	return r.post(accumulate(rank, to, value, more))
}

// post leaves the request idle if it returns an error.
func (r *Request) post(o operation) error {
	switch {
	case r.context == nil:
		return errReleased
	case r.transfer != nil && !r.context.closed:
		return errs.Usage.Errorf("the request's %s has not finished", r.transfer.kind)
	}
	r.context.mu.Lock()
	defer r.context.mu.Unlock()
	t, err := r.context.post(&o)
	if err == nil {
		r.transfer, r.err, t.request = t, nil, r
	}
	return err
}

// Test makes progress and reports whether the request is idle. If so, the error is
// that of its last operation.
func (r *Request) Test() (done bool, err error) {
	if r.context == nil {
		return false, errReleased
	}
	if r.transfer != nil {
		if err := r.context.Progress(); err != nil {
			return false, err
		}
	}
	return r.transfer == nil, r.err
}

// Wait makes progress until the request is idle or released, and returns the error of
// its last operation. If ctx ends first, the operation goes on.
func (r *Request) Wait(ctx context.Context) error {
	if r.context == nil {
		return errReleased
	}
	if err := r.context.until(ctx, func() bool { return r.transfer == nil }); err != nil {
		return err
	}
	return r.err
}

// Release ends the request. An unfinished operation goes on, but has no callback;
// [Context.Flush] waits for it. Releasing again does nothing.
func (r *Request) Release() {
	if c := r.context; c != nil && !c.closed {
		c.mu.Lock()
		defer c.mu.Unlock()
		if r.transfer != nil {
			r.transfer.request = nil
		}
		c.count(-1)
	}
	*r = Request{}
}
