// Package settings runs generated settings and hosts on NCCL's built-in transports and on
// Keel. A case fails where only the built-in comes through, or where Keel acts differently.
//
// NCCL reads a variable once, so each side of each case has a process of its own, in its own
// network and mount namespaces. The tests need the build tag parity, root and NCCL_LIB.
// -scale=N runs N times the cases, and RAPID_SEED repeats a run.
package settings
