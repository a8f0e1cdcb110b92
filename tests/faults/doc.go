// Package faults shows that no failure leaks, hangs or crashes.
//
// The fault sweep runs whole lives and fails each of their fallible calls in turn;
// mutate.sh shows that it notices a missing release. Other sweeps kill, pause or cut
// off a peer at each step, or panic there.
//
// The build tag netns selects the tests that need network namespaces, and rxe runs
// some on Soft-RoCE. With the flag -full, silence and pauses last a real minute.
package faults
