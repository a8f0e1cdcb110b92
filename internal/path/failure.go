package path

import (
	"cmp"
	"errors"
	"fmt"
	"math"
	"slices"
	"time"

	"keel/internal/errs"
	"keel/internal/fabric"
	"keel/internal/settings"
	"keel/internal/wire"
)

// FailureKind says what a failure means for trying again.
type FailureKind uint8

// The kinds.
const (
	NoFailure FailureKind = iota
	// Conclusive is a refusal, or a NIC that has run out of retries.
	Conclusive
	// PortDown may be a flap.
	PortDown
	// Unanswered is a proof that the NIC was still repeating.
	Unanswered
	// Unresolved is an address that has not answered ARP.
	Unresolved
	// Rejected is a proof that a NIC has refused to carry out. That stops the queue pair, so the other end's proof fails too.
	Rejected
)

// Failure is why a port or a pair does not work, as it crosses the wire. The zero Failure is none.
type Failure struct {
	Kind FailureKind
	Text string
}

// FailureOf describes err, which may be nil.
func FailureOf(err error) Failure {
	if err == nil {
		return Failure{}
	}
	return Failure{Kind: kindOf(err), Text: err.Error()}
}

func kindOf(err error) FailureKind {
	var f Failure
	switch {
	case err == nil:
		return NoFailure
	case errors.As(err, &f):
		return f.Kind
	case fabric.IsDown(err):
		return PortDown
	case fabric.IsUnresolved(err):
		return Unresolved
	}
	return Conclusive
}

// Code implements [wire.Message].
func (f *Failure) Code(c *wire.Coder) {
	wire.Int(c, &f.Kind)
	c.Text(&f.Text)
}

func (f Failure) Error() string { return f.Text }

// AtPeer returns the error for a failure that the peer has reported, or nil for none.
func (f Failure) AtPeer() error {
	if f.Kind == NoFailure {
		return nil
	}
	return errs.Remote.Errorf("at the peer, %w", f)
}

// failures collects why candidates did not work, the latest reason for each.
type failures struct {
	order   []candidateID
	reasons map[candidateID]error
}

func (f *failures) add(c Candidate, err error) {
	if f.reasons == nil {
		f.reasons = map[candidateID]error{}
	}
	if f.reasons[c.id()] == nil {
		f.order = append(f.order, c.id())
	}
	f.reasons[c.id()] = err
}

func (f *failures) kind(c Candidate) FailureKind { return kindOf(f.reasons[c.id()]) }

func (f *failures) has(kind FailureKind) bool {
	return slices.ContainsFunc(f.order, func(id candidateID) bool { return kindOf(f.reasons[id]) == kind })
}

// usable drops the candidates that have an obstacle. It notes that only for those at home, since
// most hosts have spares that could never work.
func (f *failures) usable(all []Candidate) (usable []Candidate) {
	for _, c := range all {
		switch err := c.obstacle(); {
		case err == nil:
			usable = append(usable, c)
		case c.home:
			f.add(c, err)
		}
	}
	return usable
}

// err returns the first reason in full and counts the rest, or returns nil.
func (f *failures) err() error {
	if len(f.order) == 0 {
		return nil
	}
	first := f.reasons[f.order[0]]
	rest := ""
	if len(f.order) > 1 {
		rest = fmt.Sprintf(" (and %d other pairs of NICs failed too)", len(f.order)-1)
	}
	return errs.ClassOf(first).Errorf("%w%s", first, rest)
}

// leastPatience outlasts a flap, however short the NIC's retries and the recovery timeout have been set.
const leastPatience = 10 * time.Second

// mayPass reports whether connecting is to go on after so many rounds, which have taken so long.
// It goes on for as long as NCCL's own transport could still have come through.
func (f *failures) mayPass(s *settings.Settings, rounds int, waited time.Duration) bool {
	retries := max(cmp.Or(s.IB.RetryTime(), math.MaxInt64), leastPatience)
	switch {
	case f.has(PortDown) && waited < max(retries, s.RecoveryTimeout):
		return true
	case f.has(Unanswered) && waited < retries:
		return true
	}
	return f.has(Unresolved) && rounds <= s.IB.ModifyRetries && waited.Seconds() < resolvingSeconds(&s.IB)
}

// resolvingSeconds is how long NCCL tries to connect one queue pair: a second for each try, and growing pauses.
func resolvingSeconds(ib *settings.IB) float64 {
	tries := float64(ib.ModifyRetries + 1)
	return tries + tries*(tries-1)/2*float64(ib.ModifyPauseMillis)/1000
}

const firstPause, longestPause = 10 * time.Millisecond, 500 * time.Millisecond

// doubled returns first, doubled so many times but no further than limit.
func doubled(first time.Duration, times int, limit time.Duration) time.Duration {
	for ; times > 0 && first < limit; times-- {
		first *= 2
	}
	return min(first, limit)
}
