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
					s.await("a warning, and a line for each move", func() bool {
						return len(h.logged("^WARN")) > 0 && len(h.logged("moved from")) >= connections
					})
					s.assert(len(h.logged("^WARN")) == 1, "the warnings are %q", h.logged("^WARN"))
				}
			})
		}
	}
}
