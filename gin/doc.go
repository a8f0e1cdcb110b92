// Package gin is one-sided communication between the ranks of a job, over
// InfiniBand, RoCE or TCP. It is the engine behind Keel's GIN and RMA tables.
//
// Ranks [Join] a [Group], and make memory reachable as a [Window]. A [Context]
// then puts, gets and signals without the target taking part, and runs an [Alltoall].
//
// # Order
//
// A signal becomes visible after its own put and all earlier puts on that context
// to that rank. Nothing else is ordered. An operation has finished once its data is
// in place; until then its local memory must be left alone.
//
// # Memory
//
// Operations name windows, never slices, and a window keeps its slice alive and in
// place. So the garbage collector cannot take memory from under a transfer, and
// after [Window.Close] nothing touches it.
//
// # Goroutines
//
// A context, with its requests and exchanges, serves one goroutine at a time; give
// each goroutine its own. Any goroutine may close anything at any time: calls that are
// using it then return an error. What is dropped without Close is leaked.
//
// # Errors
//
// Errors match [ncclnet.ErrArgument], [ncclnet.ErrUsage] or [ncclnet.ErrRemote] under
// errors.Is, or else are failures of this host. A [RankError] names the rank concerned.
package gin
