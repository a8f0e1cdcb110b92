package peer

import (
	"context"
	"net"
	"net/netip"
	"testing"
	"time"

	"keel/internal/ledger"
	"keel/internal/settings"
	"keel/internal/sock"
)

// loopbackNode returns a node on 127.0.0.1, which the end of the test closes.
func loopbackNode(t *testing.T) *Node {
	defaults, _ := settings.Parse(nil)
	lo := sock.Interface{Name: "lo", Index: 1, Addr: netip.MustParsePrefix("127.0.0.1/8")}
	n := NewNode(defaults, new(ledger.Ledger), nil, []sock.Interface{lo})
	t.Cleanup(func() {
		if err := n.Close(); err != nil {
			t.Error(err)
		}
	})
	return n
}

// proxyToNowhere takes connections, and closes each after a while.
func proxyToNowhere(t *testing.T) netip.AddrPort {
	l, err := net.Listen("tcp", "127.0.0.1:0")
	if err != nil {
		t.Fatal(err)
	}
	t.Cleanup(func() { _ = l.Close() })
	go func() {
		for c, err := l.Accept(); err == nil; c, err = l.Accept() {
			time.AfterFunc(2*atOnce, func() { _ = c.Close() })
		}
	}()
	return netip.MustParseAddrPort(l.Addr().String())
}

// While one handshake is open no other is kept, so an address that always connects first could
// keep the one that works from ever being tried.
func TestAnAddressThatOnlySeemsToAnswerGivesWay(t *testing.T) {
	n := loopbackNode(t)
	h, err := n.Serve(Service{}, 0)
	if err != nil {
		t.Fatal(err)
	}
	proxy := proxyToNowhere(t)
	s := n.newSearch([]netip.AddrPort{proxy, h.Addrs[0]}, hello{Purpose: probeRoute, Target: h.Node}, 0)
	first := &attempt{addr: 0, began: now()}
	s.turns[0].dialling, s.turns[1].due = first, now()+time.Hour
	s.dial(t.Context(), first)
	s.record(first)
	if s.turns[1].due >= s.turns[0].due {
		t.Fatalf("the proxy's turn comes %v before the peer's", s.turns[1].due-s.turns[0].due)
	}

	s.review = func() error { return nil }
	ctx, cancel := context.WithTimeout(t.Context(), time.Minute)
	defer cancel()
	conn, _, err := s.run(ctx)
	if err != nil {
		t.Fatal(err)
	}
	_ = conn.Close()
}
