// Package faults shows that no failure leaks, hangs or crashes.
//
// The fault sweep runs whole lives and fails each of their fallible calls in turn;
// mutate.sh shows that it notices a missing release. The kill sweep kills, pauses
// or cuts off a peer at each step. Tests that need network namespaces have the build
// tag netns, and those that need Soft-RoCE the tag rxe.
package faults
