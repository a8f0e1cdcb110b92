// Package ledger counts everything that an instance has acquired and not yet released.
package ledger

import "go.uber.org/atomic"

// Kind is a kind of resource.
type Kind int

// The kinds that are counted.
const (
	Device Kind = iota
	PD
	CQ
	QP
	MR
	Socket
	File
	Memory
	Request
	Goroutine
	kinds
)

var names = [kinds]string{"device", "pd", "cq", "qp", "mr", "socket", "file", "memory", "request", "goroutine"}

func (k Kind) String() string { return names[k] }

// Ledger holds the counts. The nil Ledger counts nothing.
type Ledger struct {
	// Veto, if set before first use, is asked before each socket call and C
	// allocation. An error from it stands in for the call's own.
	Veto func(call string) error

	counts [kinds]atomic.Int64
}

// Try returns the error with which the named call is to fail, if any.
func (l *Ledger) Try(call string) error {
	if l == nil || l.Veto == nil {
		return nil
	}
	return l.Veto(call)
}

// Add records that n resources were acquired, or released if n is negative.
func (l *Ledger) Add(k Kind, n int) {
	if l != nil {
		l.counts[k].Add(int64(n))
	}
}

// Held returns the counts that are not zero, by the name of their kind.
func (l *Ledger) Held() map[string]int64 {
	held := map[string]int64{}
	for k := range kinds {
		if n := l.counts[k].Load(); n != 0 {
			held[k.String()] = n
		}
	}
	return held
}
