package guest

import (
	"testing"

	"keel/tests/host"
)

// Go aborts the process if it cannot start a thread, and it starts them at any time.
func TestThreadsStartWhenAddressSpaceIsShort(t *testing.T) {
	if sanitized {
		t.Skip("AddressSanitizer needs more room for each thread than the scenario leaves")
	}
	const tries = 10
	for range tries {
		if figure(t, run(t, "cramped", host.OverTCP), "threads_added") > 0 {
			return
		}
	}
	t.Error("the runtime never started a thread under the limit: this test is blind")
}
