package recovery

import (
	"errors"
	"testing"

	"keel/tests/harness"
)

func TestNCCLSeesAPauseAndThenARemoteError(t *testing.T) {
	rig := harness.Sim.With("NCCL_KEEL_RECOVERY_TIMEOUT=0.1")
	for _, table := range rig.NetTables() {
		t.Run(table.String(), func(t *testing.T) {
			w := harness.New(t, rig)
			w.AllowWarnings()
			link := w.Link(table)
			from, to := link.Send.Memory(100, harness.Host), link.Recv.Memory(100, harness.Host)
			w.NIC().KillDevice("sim0")
			link.Prove(100000)
			w.NIC().PortDown("sim1", 0)
			if _, err := link.Transfer(from.Span, to.Span); !errors.Is(err, harness.RemoteError) {
				t.Errorf("got %v", err)
			}
		})
	}
}
