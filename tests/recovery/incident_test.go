package recovery

import "testing"

// The port's own host has the event, and the other host sees only its connections move.
func TestOnePortEventIsOneWarningOnEachHost(t *testing.T) {
	const connections = 12
	for _, port := range []string{"a0", "b0"} {
		for name, members := range map[string][2]int{"Single": {}, "Fused": {2, 2}} {
			t.Run(port+"/"+name, func(t *testing.T) {
				s := newSite(t, layout{rails: true, members: members})
				var streams []*stream
				for range connections {
					streams = append(streams, s.connect())
				}
				s.nic.PortDown(port, 0)
				for _, st := range streams {
					st.prove()
				}
				for _, h := range []*host{s.a, s.b} {
					s.await("the warning", func() bool { return len(h.logged("^WARN")) > 0 })
					warnings, moves := h.logged("^WARN"), h.logged("moved from")
					s.assert(len(warnings) == 1 && len(moves) >= connections, "%d moves, and the warnings %q", len(moves), warnings)
				}
			})
		}
	}
}
