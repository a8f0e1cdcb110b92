package conformance

import (
	"errors"
	"strconv"
	"testing"

	"keel/tests/harness"
)

func TestContextsAreIndependent(t *testing.T) {
	on{contract: true, since: 11}.net(t, func(s suite) {
		first := s.Open(s.table, 2)
		link := s.Link(s.table)
		for _, p := range first {
			s.Must(p.Close())
		}
		link.Prove(100)
	})
}

func TestReloadReadsSettingsAgain(t *testing.T) {
	on{}.net(t, func(s suite) {
		s.Link(s.table).Prove(100)
		s.Must(s.Process(1).Audit())
		s.Must(s.Process(0).Audit())
		s.Process(0).Setenv("NCCL_IB_DATA_DIRECT=1")
		p := s.open(0)
		s.warnedOnce("NCCL_IB_DATA_DIRECT")
		s.Connect(p, 0, p, 0).Prove(100)
	})
}

func TestCloseAfterSendFailsNoReceive(t *testing.T) {
	on{contract: true}.net(t, func(s suite) {
		link := s.Link(s.table)
		source, target := link.Send.Memory(4096, harness.Host), link.Recv.Memory(4096, harness.Host)
		s.Must(source.Fill(1))
		var receives, sends []*harness.Request
		for i := range 4 {
			receives = append(receives, must(link.Recv.Expect(target.Slot(i, 1024)))(s))
		}
		s.announce(receives...)
		for i := range 4 {
			sends = append(sends, must(link.Send.Post(source.Slot(i, 1024)))(s))
		}
		s.Wait(sends...)
		s.Must(errors.Join(source.Close(), link.Send.Close(), link.Send.Plugin.Close()))
		s.briefly(func() {})
		s.Wait(receives...)
		s.Must(target.Check(1))
	})
}

func TestCloseAfterReceiveFailsNoSend(t *testing.T) {
	for _, size := range []int{100, 1 << 18} {
		t.Run(strconv.Itoa(size), func(t *testing.T) {
			on{newest: true, rig: settings("NCCL_SOCKET_NTHREADS=2")}.net(t, func(s suite) {
				link := s.Link(s.table)
				from, to := link.Send.Memory(size, harness.Host), link.Recv.Memory(size, harness.Host)
				receive := must(link.Recv.Expect(to.Span))(s)
				send := must(link.Send.Post(from.Span))(s)
				s.Wait(receive)
				s.Must(errors.Join(to.Close(), link.Recv.Close(), link.Recv.Plugin.Close()))
				s.Wait(send)
			})
		})
	}
}

func TestPeerLeavesAWaitingReceive(t *testing.T) {
	for name, c := range map[string]struct {
		apart bool
		leave func(*harness.Comm) error
	}{
		"Closes": {false, func(c *harness.Comm) error { return c.Close() }},
		"Killed": {true, func(c *harness.Comm) error { c.Plugin.Process.Kill(); return nil }},
	} {
		t.Run(name, func(t *testing.T) {
			on{newest: true, apart: c.apart}.net(t, func(s suite) {
				to := s.open(0)
				link, bystander := s.Connect(s.open(1), 0, to, 0), s.Connect(to, 0, to, 0)
				receive := must(link.Recv.Expect(link.Recv.Memory(8, harness.Host).Span))(s)
				s.stays(receive.Test, "a receive finished without a send")
				s.Must(c.leave(link.Send))
				s.promptly("noticing", func() { s.fails(s.Finish(receive), harness.RemoteError) })
				s.fails(s.Finish(receive), harness.RemoteError)
				s.warnedOnce()
				bystander.Prove(100)
			})
		})
	}
}

// On abort NCCL drops its requests, deregisters, frees the buffers and only then closes.
func TestAbortOrder(t *testing.T) {
	for _, end := range []string{"Receiver", "Sender"} {
		t.Run(end, func(t *testing.T) {
			on{}.net(t, func(s suite) {
				s.AllowWarnings()
				size := s.scaled(1 << 20)
				link := s.Link(s.table)
				source, target := link.Send.Memory(8*size, harness.Host), link.Recv.Memory(8*size, harness.Host)
				var receives, sends []*harness.Request
				for i := range 8 {
					receives = append(receives, must(link.Recv.Expect(target.Slot(i, size)))(s))
				}
				s.announce(receives...)
				for i := range 4 {
					sends = append(sends, must(link.Send.Post(source.Slot(i, size)))(s))
				}
				quitter, region, goOn := link.Send, source, func() { _, _ = harness.Advance(receives...) }
				if end == "Receiver" {
					quitter, region, goOn = link.Recv, target, func() {
						if r, _ := link.Send.Isend(source.Slot(0, size)); r != nil {
							sends = append(sends, r)
						}
						_, _ = harness.Advance(sends...)
					}
				}
				s.promptly("deregMr", func() { s.Must(region.Close()) })
				s.Must(region.Unmap())
				// The other end may fail or not. What counts is that nothing touches the buffer.
				s.briefly(goOn)
				s.promptly("closing", func() { s.Must(errors.Join(quitter.Close(), quitter.Plugin.Close())) })
			})
		})
	}
}

// NCCL never closes a connection that it was still making, nor its listener.
func TestFinalizeSweepsHalfMadeConnections(t *testing.T) {
	on{}.net(t, func(s suite) {
		s.AllowWarnings()
		from, to := s.open(0), s.open(1)
		for steps := range 4 {
			h := must(s.Handshake(from, 0, to, 0))(s)
			for range steps {
				must(h.Step())(s)
			}
			h.Listener.Abandon()
		}
		// One that only the sender has worked on.
		h := must(s.Handshake(from, 0, to, 0))(s)
		s.connectOnly(h)
		h.Listener.Abandon()
	})
}

func TestCloseNeedsNoPeer(t *testing.T) {
	on{newest: true, apart: true}.net(t, func(s suite) {
		s.AllowWarnings()
		here, there := s.open(0), s.open(1)
		out, in := s.Connect(here, 0, there, 0), s.Connect(there, 0, here, 0)
		size := s.scaled(16 << 20)
		must(out.Recv.Expect(out.Recv.Memory(size, harness.Host).Span))(s)
		must(in.Recv.Expect(in.Recv.Memory(8, harness.Host).Span))(s)
		there.Process.Pause()
		must(out.Send.Post(out.Send.Memory(size, harness.Host).Span))(s)
		s.promptly("closing", func() { s.Must(here.Process.Audit()) })
	})
}
