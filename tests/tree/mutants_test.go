package tree

import (
	"os/exec"
	"testing"
)

// The mutants run only for a release, and would go stale between two.
func TestEveryMutantStillApplies(t *testing.T) {
	if out, err := exec.CommandContext(t.Context(), "../faults/mutate.sh", "--check").CombinedOutput(); err != nil {
		t.Errorf("%v: %s", err, out)
	}
}
