//go:build rxe

package gin_test

import "testing"

func init() {
	// The simulated NIC cannot share a process with the real library.
	only = "Model|Cancelled|CountsThatDisagree|BadBuffers|Signal"
	rigs = map[string]func(testing.TB) rig{"rxe": func(testing.TB) rig {
		return rig{env: map[string]string{"NCCL_KEEL_TRANSPORT": "verbs"}, cases: 3}
	}}
}
