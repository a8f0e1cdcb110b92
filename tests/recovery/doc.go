// Package recovery tests that connections outlive failing links and NICs.
//
// Two instances share the simulated NIC: the sender's host owns the devices a0, a1, ...
// and the receiver's b0, b1, .... A checked stream runs between them while links are cut.
// The tag netns adds the loss of the control connection's link. The same on Soft-RoCE,
// between processes, is in tests/rxe.
package recovery
