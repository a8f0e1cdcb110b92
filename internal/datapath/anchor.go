package datapath

// #include "head.h"
import "C"

import (
	"cmp"
	"runtime"
	"sync"
	"sync/atomic"
	"unsafe"

	"keel/internal/errs"
	"keel/internal/holdback"
	"keel/internal/logging"
)

// Anchor is the part of a connection or context that lies in Go. It holds the errors.
type Anchor struct {
	// Before the first call, TCP sets Handler and verbs sets OnFault. Both are called
	// with the owner word, and must not wait.
	Handler Handler
	OnFault func(Fault)
	// Name starts each error message.
	Name func() string
	// OnFail, if set, is called once, after the sticky error is set. It must not block.
	OnFail func()
	// Record, if set, is told of the sticky error before any call can meet it. With met, it is told
	// of the error to report before a call first returns it. It may wait briefly, at an instance's first failure.
	Record func(err error, met bool)

	// Quiet leaves the logging of the sticky error to the user.
	Quiet atomic.Bool
	// Delay is set where NCCL is the caller.
	Delay atomic.Pointer[holdback.Delay]

	head *Head
	log  logging.Func
	pin  runtime.Pinner
	grow func() error

	mu sync.Mutex
	// first is the error to report, and sticky the one that ended everything.
	first, sticky, rejected error
	// harmless says that first is only what the caller brought on itself, and gives way to any other.
	harmless bool
}

func (h *Head) init(log logging.Func, software bool) {
	a := &Anchor{head: h, log: log, Name: func() string { return "" }}
	a.pin.Pin(a)
	h.anchor = unsafe.Pointer(a)
	h.software = C.bool(software)
	h.biased = C.keel_may_bias && !h.software
}

func (h *Head) release() { h.Anchor().pin.Unpin() }

// note offers an error as the one to report. It needs a.mu.
func (a *Anchor) note(err error, harmless bool) {
	if a.first != nil && (harmless || !a.harmless) {
		return
	}
	a.first = err
	a.harmless = harmless
	store32(&a.head.reported, 0)
}

// Fail sets the sticky error, unless there is one. It needs no owner word. The error is
// logged when a call first meets it, so that one which harms nobody stays quiet.
func (a *Anchor) Fail(err error) {
	if a.Record != nil && a.Cause() == nil {
		a.Record(err, false)
	}
	a.mu.Lock()
	fresh := a.sticky == nil
	if fresh {
		a.sticky = err
		a.note(err, false)
		store32(&a.head.status, uint32(errs.ClassOf(err)))
	}
	a.mu.Unlock()
	if fresh && a.OnFail != nil {
		a.OnFail()
	}
}

// Cause returns the sticky error, or nil.
func (a *Anchor) Cause() error {
	a.mu.Lock()
	defer a.mu.Unlock()
	return a.sticky
}

// Named puts the name before err, which may be nil.
func (a *Anchor) Named(err error) error {
	if err == nil {
		return nil
	}
	return errs.ClassOf(err).Errorf("%s: %w", a.Name(), err)
}

// explain returns the error behind the result of a call.
func (a *Anchor) explain(result C.int) error {
	if result == 0 {
		return nil
	}
	a.mu.Lock()
	err := cmp.Or(a.rejected, a.sticky, a.first, error(errs.Class(result)))
	a.rejected = nil
	a.mu.Unlock()
	return a.Named(err)
}

// reject logs an error that ends only the present call, and returns its class.
func (a *Anchor) reject(err error) errs.Class {
	a.mu.Lock()
	a.rejected = err
	a.mu.Unlock()
	a.log.Warnf("%v", a.Named(err))
	return errs.ClassOf(err)
}

func (a *Anchor) firstError() error {
	a.mu.Lock()
	defer a.mu.Unlock()
	return a.first
}

// Announce logs the error now if it is to be withheld, without waiting for a call to meet it.
func (a *Anchor) Announce() {
	if delay := a.Delay.Load(); delay != nil {
		delay.Withholds(a.Named(a.firstError()))
	}
}

// report logs the error once, and returns its class, or none while it is withheld from NCCL.
func (a *Anchor) report() errs.Class {
	first := a.firstError()
	delay, err := a.Delay.Load(), a.Named(first)
	quiet := a.Quiet.Load()
	if !quiet && delay.Withholds(err) {
		return errs.None
	}
	a.mu.Lock()
	// Two threads may be asking, and a graver error may have come meanwhile.
	due := a.first == first && load32(&a.head.reported) == 0 //nolint:errorlint // the very same error
	if due {
		store32(&a.head.reported, 1)
	}
	a.mu.Unlock()
	if due && !quiet && a.Record != nil {
		a.Record(first, true)
	}
	if due && !quiet && !delay.Applies(err) {
		a.log.Warnf("%v", delay.Mention(err))
	}
	return errs.ClassOf(err)
}
