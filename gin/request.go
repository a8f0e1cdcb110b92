package gin

import (
	"context"

	"keel/gin/internal/engine"
	"keel/internal/errs"
	"keel/internal/ledger"
)

// Callback is run from [Context.Progress] when a request's operation has finished,
// with err nil or an [OpError]. It may release the request or post on it again. An
// error that it returns comes out of the call that was making progress.
type Callback func(r *Request, err error) error

// Request follows one operation at a time. Its operations are those of [Context],
// except that they never wait: one that meets a full queue is parked, and keeps its turn.
type Request struct {
	context *Context

	// The queue's lock guards the rest.
	callback Callback
	// busy lasts from a post until the caller has been told of its end.
	busy, released bool
	// These are of the latest operation.
	kind engine.Kind
	rank int
	err  error
	next *Request // among those that are due
}

var errReleased = errs.Usage.Errorf("the request has been released")

// NewRequest returns an idle request. The callback may be nil.
func (c *Context) NewRequest(callback Callback) *Request {
	c.queue.Locked(func() { c.countRequests(1) })
	return &Request{context: c, callback: callback}
}

// countRequests needs the queue's lock. Closing the context releases its requests all at once.
func (c *Context) countRequests(n int) {
	if !c.queue.Closed() {
		c.requests += n
		c.group.in.Ledger.Add(ledger.Request, n)
	}
}

// Put is [Context.Put].
func (r *Request) Put(rank int, to, from Span) error {
	return r.post(engine.Put(rank, to.span, from.span))
}

// PutSignal is [Context.PutSignal].
func (r *Request) PutSignal(rank int, to, from Span, signal Word, value uint64) error {
	return r.post(engine.PutSignal(rank, to.span, from.span, signal.word, value))
}

// Get is [Context.Get].
func (r *Request) Get(rank int, to, from Span) error {
	return r.post(engine.Get(rank, to.span, from.span))
}

// Accumulate is [Context.Accumulate].
func (r *Request) Accumulate(rank int, to Word, value uint64, more ...uint64) error {
	return r.post(engine.Accumulate(rank, to.word, value, more))
}

// post leaves the request idle if it returns an error.
func (r *Request) post(o engine.Operation) error {
	c := r.context
	if c == nil {
		return errReleased
	}
	c.queue.Lock()
	defer c.queue.Unlock()
	switch {
	case r.released:
		return errReleased
	case r.busy && !c.queue.Closed():
		return errs.Usage.Errorf("the request's %s has not finished", Kind(r.kind))
	}
	if err := c.post(&o, (*requestObserver)(r)); err != nil {
		return err
	}
	r.busy = true
	r.kind, r.rank, r.err = o.Kind, o.Rank, nil
	return nil
}

// requestObserver keeps the engine's method off the public type.
type requestObserver Request

// Finished implements [engine.Observer]. Any goroutine may get here, and
// only the context's caller may run a callback, so the request waits for that.
func (o *requestObserver) Finished(kind engine.Kind, rank int, err error) {
	r := (*Request)(o)
	r.context.failures.Finished(kind, rank, err)
	if !r.released {
		r.err = opError(kind, rank, err)
		r.context.due.push(r)
	}
}

// requestList is a queue of requests.
type requestList struct {
	first, last *Request
	length      int
}

func (l *requestList) push(r *Request) {
	if l.first == nil {
		l.first = r
	} else {
		l.last.next = r
	}
	l.last = r
	l.length++
}

func (l *requestList) pop() *Request {
	r := l.first
	l.first = r.next
	l.length--
	r.next = nil
	return r
}

// state returns how the request stands. err is that of its last operation, once it is idle.
func (r *Request) state() (idle, released bool, err error) {
	c := r.context
	if c == nil {
		return true, true, nil
	}
	c.queue.Lock()
	defer c.queue.Unlock()
	if r.busy {
		return false, false, nil
	}
	return true, r.released, r.err
}

// Test makes progress and reports whether the request is idle. If so, the error is
// that of its last operation.
func (r *Request) Test() (done bool, err error) {
	switch idle, released, err := r.state(); {
	case released:
		return false, errReleased
	case idle:
		return true, err
	}
	done, err = r.poll()
	if !done && err == nil {
		r.context.queue.Polled()
	}
	return done, err
}

// poll is Test for a request that had not been released when the call began. Its own callback may do that.
func (r *Request) poll() (done bool, err error) {
	if err := r.context.progress(); err != nil {
		return false, err
	}
	done, _, err = r.state()
	return done, err
}

// Wait makes progress until the request is idle or released, and returns the error of
// its last operation. If ctx ends first, the operation goes on.
func (r *Request) Wait(ctx context.Context) error {
	if _, released, _ := r.state(); released {
		return errReleased
	}
	return r.context.queue.Wait(ctx, r.poll)
}

// Release ends the request. An unfinished operation goes on, but has no callback;
// [Context.Flush] waits for it. Releasing again does nothing.
func (r *Request) Release() {
	c := r.context
	if c == nil {
		return
	}
	c.queue.Lock()
	defer c.queue.Unlock()
	if !r.released {
		c.countRequests(-1)
	}
	r.released, r.busy = true, false
	r.callback, r.err = nil, nil
}

// Progress advances the context's operations and exchanges, and runs the callbacks
// that are due. It returns the first callback's error, as an [OpError], and leaves
// the rest for the next call. Every call that waits on a context makes progress.
func (c *Context) Progress() error {
	err := c.progress()
	if err == nil {
		c.queue.Polled()
	}
	return err
}

func (c *Context) progress() error {
	due, err := c.advance()
	if err != nil {
		return err
	}
	// The count leaves what callbacks post to the next call, even if it has finished by then.
	for range due {
		r, was := c.takeDue()
		if was.callback == nil {
			continue
		}
		// This may release or reuse the request, or close the context.
		if err := was.callback(r, was.err); err != nil {
			return opError(was.kind, was.rank, err)
		}
	}
	if c.queue.Closed() {
		return engine.ErrContextClosed
	}
	return nil
}

// advance returns how many requests are due afterwards.
func (c *Context) advance() (due int, err error) {
	c.queue.Lock()
	defer c.queue.Unlock()
	err = c.queue.Advance()
	return c.due.length, err
}

// takeDue makes the oldest request that has finished idle, if one is left, and returns it with a copy.
func (c *Context) takeDue() (r *Request, was Request) {
	c.queue.Lock()
	defer c.queue.Unlock()
	if c.due.length == 0 {
		return nil, Request{}
	}
	r = c.due.pop()
	r.busy = false
	if r.callback != nil {
		c.queue.BeforeCallback()
	}
	return r, *r
}
