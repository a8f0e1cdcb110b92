// Package holdback withholds a remote error from NCCL for NCCL_KEEL_ERROR_DELAY.
//
// An error from the network sticks in NCCL's proxy, and then fails ncclCommShrink too.
// NCCL's own verbs transport takes long to notice a lost peer, and programs that shrink
// rely on that. While an error is withheld, a call just makes no progress.
package holdback

import (
	"sync"
	"time"

	"keel/internal/clock"
	"keel/internal/errs"
	"keel/internal/logging"
)

// Delay belongs to one connection, context or listener. The nil Delay is for callers other
// than NCCL, and changes nothing.
type Delay struct {
	length time.Duration
	log    logging.Func

	mu     sync.Mutex
	logged clock.Instant
}

// New returns a delay that begins with the first error.
func New(length time.Duration, log logging.Func) *Delay { return &Delay{length: length, log: log} }

// Applies reports whether err is one to be withheld. If so, [Delay.Withholds] logs it.
func (d *Delay) Applies(err error) bool {
	return d != nil && d.length > 0 && errs.ClassOf(err) == errs.Remote
}

// Withholds reports whether NCCL is not to have err yet. The first call logs it.
func (d *Delay) Withholds(err error) bool {
	if !d.Applies(err) {
		return false
	}
	d.mu.Lock()
	defer d.mu.Unlock()
	if d.logged == 0 {
		d.logged = clock.Now()
		d.log.Warnf("%v; NCCL gets this error in %s (NCCL_KEEL_ERROR_DELAY)", err, d.length)
	}
	return clock.Since(d.logged) < d.length
}

// Mention adds the setting to the text of an error that it would have withheld.
func (d *Delay) Mention(err error) error {
	if d == nil || errs.ClassOf(err) != errs.Remote {
		return err
	}
	return errs.Remote.Errorf("%w; if ncclCommShrink is to outlive such errors, set NCCL_KEEL_ERROR_DELAY", err)
}
