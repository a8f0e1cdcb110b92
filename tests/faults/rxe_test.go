//go:build rxe

package faults

// The processor is emulated, so the other sweeps take minutes; -run selects them.
func init() {
	only, grace = "TestKilledPeerReachesAnIdleReceiver|TestKillSweep/rxe/sender", 10*promise
}
