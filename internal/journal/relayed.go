package journal

import "keel/internal/identity"

// Relayed is another process's failure, with which this one ends a connection in order to pass it on.
type Relayed struct {
	Culprit identity.Process
	Err     error
}

func (r *Relayed) Error() string { return r.Err.Error() }
func (r *Relayed) Unwrap() error { return r.Err }
