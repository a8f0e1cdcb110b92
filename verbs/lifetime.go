package verbs

import (
	"sync"
	"sync/atomic"

	"golang.org/x/sys/unix"

	"keel/internal/errs"
)

// lifetime keeps calls away from an object that libibverbs has freed.
type lifetime struct {
	// mu is held for reading by each call on the object, and guards closed.
	mu     sync.RWMutex
	closed bool
	// dependants counts the open objects that need this one. needs is those that this one does.
	// A slice there would take == from the exported types.
	dependants atomic.Int32
	needs      [2]*lifetime
	// postponed destroys an object that was closed before its dependants.
	postponed atomic.Pointer[func() error]
}

var errClosed = errs.Usage.Errorf("the verbs object has been closed")

// enter keeps the object open until leave, unless it returns an error.
func (l *lifetime) enter() error {
	l.mu.RLock()
	if l.closed {
		l.leave()
		return errClosed
	}
	return nil
}

func (l *lifetime) leave() { l.mu.RUnlock() }

// need is for a constructor, which has entered the others.
func (l *lifetime) need(others ...*lifetime) {
	copy(l.needs[:], others)
	for _, other := range others {
		other.dependants.Add(1)
	}
}

// end runs destroy once no call is using the object. Ending it again does nothing.
func (l *lifetime) end(destroy func() error) error {
	l.mu.Lock()
	defer l.mu.Unlock()
	if l.closed {
		return nil
	}
	if n := l.dependants.Load(); n > 0 {
		return errs.Usage.Errorf("the verbs object stays open, since %d others still use it; close those first: %w", n, unix.EBUSY)
	}
	l.closed = true
	err := destroy()
	for _, other := range l.needs {
		if other != nil {
			other.dependants.Add(-1)
			err = errs.Join(err, other.destroyIfUnused())
		}
	}
	return err
}

// endAfterDependants refuses further calls at once, and runs destroy when the last dependant has ended.
func (l *lifetime) endAfterDependants(destroy func() error) error {
	l.mu.Lock()
	defer l.mu.Unlock()
	if l.closed {
		return nil
	}
	l.closed = true
	l.postponed.Store(&destroy)
	return l.destroyIfUnused()
}

func (l *lifetime) destroyIfUnused() error {
	// In this order: once it is postponed, no dependant is added.
	if destroy := l.postponed.Load(); destroy != nil && l.dependants.Load() == 0 && l.postponed.CompareAndSwap(destroy, nil) {
		return (*destroy)()
	}
	return nil
}
