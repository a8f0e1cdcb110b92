package sock

import (
	"context"
	"net/netip"
	"testing"
)

// On a busy host a process may get no processor until its patience has run out.
func TestADialThatHasConnectedOutlivesItsDeadline(t *testing.T) {
	l, err := Listen(nil, netip.MustParseAddrPort("127.0.0.1:0"), 0, nil)
	if err != nil {
		t.Fatal(err)
	}
	defer l.Close()
	late, cancel := context.WithCancel(t.Context())
	cancel()
	// The kernel may put even a loopback handshake off, so one success shows the rule.
	for range 10 {
		var c *Conn
		if c, err = Dial(late, nil, l.Addr, 0, nil); err == nil {
			defer c.Close()
			if err := c.WriteAll([]byte("open")); err != nil {
				t.Error(err)
			}
			return
		}
	}
	t.Errorf("every dial gave %v", err)
}
