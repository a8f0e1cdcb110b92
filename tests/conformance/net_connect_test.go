package conformance

import (
	"testing"

	"keel/tests/harness"
)

// The layout with which every wire version begins a handle.
const (
	handleVersionAt   = 4
	handleTransportAt = 6
	handleStateAt     = len(harness.Handle{}) - 8
)

// connectOnly calls connect for a while, and accept not at all.
func (s suite) connectOnly(h *harness.Handshake) {
	s.briefly(func() {
		if h.Send == nil {
			h.Send = must(h.Dial.Connect())(s)
		}
	})
}

func TestNeitherEndBlocks(t *testing.T) {
	on{contract: true}.net(t, func(s suite) {
		h := must(s.Handshake(s.open(0), 0, s.open(1), 0))(s)
		s.stays(func() (bool, error) {
			comm, err := h.Listener.Accept()
			return comm != nil, err
		}, "accept gave a comm before anyone connected")
		s.connectOnly(h)
		s.Must(s.Poll(h.Step))
		h.Prove(100)
	})
}

func TestConnectToItself(t *testing.T) {
	on{contract: true}.net(t, func(s suite) {
		p := s.open(0)
		for dev := range must(p.Devices())(s) {
			s.Connect(p, dev, p, dev).Prove(100)
		}
	})
}

// Each connection must reach its own listener, however the handshakes overlap.
func TestOverlappingHandshakes(t *testing.T) {
	on{contract: true, newest: true}.net(t, func(s suite) {
		ends := s.Open(s.table, 2)
		handshakes := make([]*harness.Handshake, s.scaled(64))
		for i := range handshakes {
			handshakes[len(handshakes)-1-i] = must(s.Handshake(ends[i%2], 0, ends[1-i%2], 0))(s)
		}
		s.Must(s.Poll(func() (bool, error) {
			all := true
			for _, h := range handshakes {
				done, err := h.Step()
				if err != nil {
					return false, err
				}
				all = all && done
			}
			return all, nil
		}))
		for i, h := range handshakes {
			h.Prove(1 + i)
		}
	})
}

func TestSurplusListenerCloses(t *testing.T) {
	on{contract: true}.net(t, func(s suite) {
		from, to := s.open(0), s.open(1)
		surplus := must(to.Listen(0))(s)
		link := s.Connect(from, 0, to, 0)
		s.Must(surplus.Close())
		link.Prove(100)
	})
}

func TestOptionalArgumentsAreNull(t *testing.T) {
	on{contract: true}.net(t, func(s suite) {
		from, to := s.open(0), s.open(1)
		from.Bare, to.Bare = true, true
		s.Connect(from, 0, to, 0).Prove(1000)
	})
}

func TestDescriptorsGrowWithPeersNotConnections(t *testing.T) {
	on{newest: true, verbs: true}.net(t, func(s suite) {
		from, to := s.open(0), s.open(1)
		s.Connect(from, 0, to, 0)
		s.Connect(to, 0, from, 0)
		before := from.Process.Held()["socket"]
		for range 8 {
			s.Connect(from, 0, to, 0)
		}
		after := from.Process.Held()["socket"]
		s.assert(after == before, "8 more connections took the sockets from %d to %d", before, after)
	})
}

// connectError calls connect until it fails.
func (s suite) connectError(p *harness.Plugin, handle harness.Handle) error {
	s.T.Helper()
	dial := must(p.Dial(0, handle))(s)
	return s.Poll(func() (bool, error) {
		comm, err := dial.Connect()
		return comm != nil, err
	})
}

func TestDamagedHandle(t *testing.T) {
	on{}.net(t, func(s suite) {
		from := s.open(0)
		h := must(s.Handshake(from, 0, s.open(1), 0))(s)
		s.fails(s.connectError(from, harness.Handle{}), harness.InvalidArgument)
		s.warnedOnce("handle")
		for at := range handleStateAt {
			if at == handleVersionAt || at == handleVersionAt+1 || s.table != harness.NewestNet && at != handleTransportAt {
				continue
			}
			damaged := h.Listener.Handle
			damaged[at] ^= 1 << (at % 8)
			s.fails(s.connectError(from, damaged), harness.InvalidArgument)
			s.warnedOnce("handle")
		}
		damaged := h.Listener.Handle
		copy(damaged[handleStateAt:], "not ours")
		s.fails(s.connectError(from, damaged), harness.InvalidArgument)
		s.warnedOnce("handle")

		s.Must(s.Poll(h.Step))
		h.Prove(100)
	})
}

func TestOtherWireVersion(t *testing.T) {
	on{}.net(t, func(s suite) {
		handle := must(s.open(1).Listen(0))(s).Handle
		handle[handleVersionAt], handle[handleVersionAt+1] = 0x39, 0x30
		s.fails(s.connectError(s.open(0), handle), harness.InvalidUsage)
		s.warnedOnce("wire version", "12345")
	})
}

func TestOtherTransport(t *testing.T) {
	on{newest: true, verbs: true}.net(t, func(s suite) {
		ends := []*harness.Plugin{s.open(0), s.Spawn(harness.Options{Rig: &harness.TCP}).Open(s.table)}
		for i, from := range ends {
			s.fails(s.connectError(from, must(ends[1-i].Listen(0))(s).Handle), harness.InvalidUsage)
			s.warnedOnce("verbs", "(?i)tcp")
		}
	})
}

func TestHandleOfClosedListener(t *testing.T) {
	on{newest: true}.net(t, func(s suite) {
		from, l := s.open(0), must(s.open(1).Listen(0))(s)
		s.Must(l.Close())
		s.fails(s.connectError(from, l.Handle), harness.RemoteError)
		s.warnedOnce()
	})
}
