package clock

import "time"

// Unchanged measures for how long a value has stayed the same. The zero Unchanged has seen none.
type Unchanged[T comparable] struct {
	value T
	since Instant
}

// Observe returns the running time since the value was first seen, after another.
func (u *Unchanged[T]) Observe(value T) time.Duration {
	if u.since == 0 || u.value != value {
		u.value = value
		u.since = Now()
	}
	return Since(u.since)
}
