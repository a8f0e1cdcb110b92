// Package worker bounds the threads that blocking verbs calls occupy.
//
// A call that creates, connects, registers or destroys goes through the kernel and the NIC's
// firmware, and takes from a millisecond to seconds. Go gives each goroutine that is in such a call
// a thread, and keeps that thread for good. A thousand connections that met one flap would so cost
// a thousand threads, and Go aborts the process when it cannot have one.
//
// So each kind of call has a pool of a few workers. A worker is a turn and not a goroutine: the job
// runs on its caller's goroutine, which holds no thread while it waits for that turn. That spares
// each call two switches between threads. The pools belong to the process, as its threads do.
package worker

import (
	"context"
)

// Pool is the workers for one kind of call. Jobs start in the order in which they came.
//
// A job makes one verbs object, or takes one step with it. It does not sleep, and does not wait for
// a lock or for another job.
type Pool chan struct{}

// The kinds have separate pools, so that a slow kind holds up no other.
var (
	// Create makes queues and the memory for rings.
	Create = make(Pool, 2)
	// Connect takes queue pairs to RTR, which waits a second for an address that does not answer.
	Connect = make(Pool, 4)
	// Register pins memory, which can take seconds.
	Register = make(Pool, 2)
	// Release fences, deregisters and destroys.
	Release = make(Pool, 2)
)

// Do runs job once a worker is free, and returns its error.
func (p Pool) Do(job func() error) error {
	p <- struct{}{}
	defer p.leave()
	return job()
}

// Try is [Pool.Do], but gives up with the cause of ctx if that ends while it waits for a worker.
func (p Pool) Try(ctx context.Context, job func() error) error {
	select {
	case p <- struct{}{}:
	default:
		select {
		case p <- struct{}{}:
		case <-ctx.Done():
			return context.Cause(ctx)
		}
	}
	defer p.leave()
	return job()
}

// Later returns a function that runs job through the pool, as for an undo stack.
func (p Pool) Later(job func() error) func() error {
	return func() error { return p.Do(job) }
}

func (p Pool) leave() { <-p }
