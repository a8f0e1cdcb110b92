//go:build rxe

package faults

// The other tests that can run on Soft-RoCE take minutes under emulation; -run selects them.
func init() { only = "TestKilledPeerReachesAnIdleReceiver|TestKillSweep/rxe/(sender|receiver)" }
