// Package firewall stands before a listener on loopback, for tests that have no network namespace.
package firewall

import (
	"io"
	"net"
	"net/netip"
	"sync"
	"testing"
)

// Firewall passes connections on, or turns them away.
type Firewall struct {
	// Addr takes the place of the listener's.
	Addr netip.AddrPort

	mu       sync.Mutex
	refusing bool
	refused  int
	passed   []net.Conn
}

// New returns a firewall that passes connections on to an address, until the test ends.
func New(t testing.TB, to netip.AddrPort) *Firewall {
	l, err := net.Listen("tcp", "127.0.0.1:0")
	if err != nil {
		t.Fatal(err)
	}
	f := &Firewall{Addr: netip.MustParseAddrPort(l.Addr().String())}
	t.Cleanup(func() {
		_ = l.Close()
		f.Cut()
	})
	go func() {
		for near, err := l.Accept(); err == nil; near, err = l.Accept() {
			f.admit(near, to)
		}
	}()
	return f
}

func (f *Firewall) admit(near net.Conn, to netip.AddrPort) {
	f.mu.Lock()
	defer f.mu.Unlock()
	if !f.refusing {
		if far, err := net.Dial("tcp", to.String()); err == nil {
			f.passed = append(f.passed, near, far)
			go relay(near, far)
			go relay(far, near)
			return
		}
	}
	f.refused++
	_ = near.Close()
}

func relay(to, from net.Conn) {
	_, _ = io.Copy(to, from) // either end's failure closes the other
	_ = to.Close()
}

// Refuse has new connections closed at once, or passed on again.
func (f *Firewall) Refuse(on bool) {
	f.mu.Lock()
	defer f.mu.Unlock()
	f.refusing = on
}

// Refused counts the connections that were turned away, or found no listener.
func (f *Firewall) Refused() int {
	f.mu.Lock()
	defer f.mu.Unlock()
	return f.refused
}

// Cut closes the connections that it has passed on.
func (f *Firewall) Cut() {
	f.mu.Lock()
	defer f.mu.Unlock()
	for _, c := range f.passed {
		_ = c.Close()
	}
	f.passed = nil
}
