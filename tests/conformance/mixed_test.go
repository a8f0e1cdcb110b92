//go:build nccl

package conformance

import (
	"testing"

	"keel/tests/harness"
)

// One rank has Keel, and the other NCCL's own transport.
func TestRankWithoutKeel(t *testing.T) {
	for _, builtin := range []harness.Rig{harness.BuiltinSocket, harness.BuiltinIB} {
		t.Run(builtin.Name, func(t *testing.T) {
			s := suite{World: harness.New(t, harness.TCP)}
			keel := s.Process(0).Open(harness.NewestNet)
			other := s.Spawn(harness.Options{Rig: &builtin}).Open(builtin.Builtin[0])
			s.fails(s.connectError(keel, must(other.Listen(0))(s).Handle), harness.InvalidArgument)
			s.warnedOnce("receiving end", `127\.0\.0\.1:\d+`, "without Keel", "keel doctor")

			// The handle's random bytes must never pass for a connection that is under way.
			for range 20 {
				s.fails(s.connectError(other, must(keel.Listen(0))(s).Handle), harness.InternalError)
			}
			other.Process.Kill() // it keeps what its failed attempts acquired
		})
	}
}
