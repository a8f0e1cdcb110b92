//go:build python

package guest

import (
	"testing"

	"keel/tests/host"
)

func TestPython(t *testing.T) {
	for _, scenario := range []string{"settings", "threads", "fork", "signals", "stderr", "reload", "exit"} {
		t.Run(scenario, func(t *testing.T) {
			onEachWire(t, func(t *testing.T, wire ...string) {
				must(host.Run(limit, wire, "python3", "-B", "testdata/scenarios.py", scenario, build(t).Plugin()))(t)
			})
		})
	}
}
