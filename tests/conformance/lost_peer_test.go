package conformance

import (
	"errors"
	"net/netip"
	"testing"
	"time"

	"keel/tests/harness"
)

// forAges is a delay that no test waits out.
const forAges = "NCCL_KEEL_ERROR_DELAY=3600"

// losses are the ways in which the sender of a link, which has a process of its own, can go.
var losses = map[string]func(suite, *harness.Link){
	"Dies":   func(_ suite, l *harness.Link) { l.Send.Plugin.Process.Kill() },
	"Leaves": func(s suite, l *harness.Link) { s.Must(errors.Join(l.Send.Close(), l.Send.Plugin.Close())) },
	"Aborts": func(s suite, l *harness.Link) {
		region := l.Send.Memory(24<<20, harness.Host)
		must(l.Recv.Expect(l.Recv.Memory(24<<20, harness.Host).Span))(s)
		must(l.Send.Post(region.Span))(s)
		s.Must(errors.Join(region.Close(), l.Send.Close()))
	},
}

// awaitWithheld repeats a call, which is never to fail, until the loss has been logged, and a while longer.
func (s suite) awaitWithheld(p *harness.Process, call func() error) {
	s.T.Helper()
	s.promptly("logging the loss", func() {
		s.Must(s.Poll(func() (bool, error) { return len(logged(p, "NCCL_KEEL_ERROR_DELAY")) > 0, call() }))
	})
	s.briefly(func() { s.Must(call()) })
	s.assert(len(logged(p, "NCCL_KEEL_ERROR_DELAY")) == 1, "the loss was logged more than once")
	s.AllowWarnings()
}

func TestErrorDelayWithholdsALostSender(t *testing.T) {
	for name, lose := range losses {
		t.Run(name, func(t *testing.T) {
			on{newest: true, apart: name == "Dies", rig: settings(forAges)}.net(t, func(s suite) {
				link := s.Connect(s.open(1), 0, s.open(0), 0)
				to := link.Recv.Memory(8, harness.Host)
				lose(s, link)
				// More than a connection takes, so that some are told to retry.
				var first *harness.Request
				s.awaitWithheld(s.Process(0), func() (err error) {
					r, err := link.Recv.Irecv(to.Span)
					if first == nil {
						first = r
					}
					if first != nil && err == nil {
						var done bool
						done, err = first.Test()
						s.assert(!done, "a receive finished without a send")
					}
					return err
				})
				s.promptly("closing", func() { s.Must(errors.Join(to.Close(), link.Recv.Close(), link.Recv.Plugin.Close())) })
			})
		})
	}
}

func TestErrorDelayLogsADeathWithoutACall(t *testing.T) {
	on{newest: true, apart: true, rig: settings(forAges)}.net(t, func(s suite) {
		link := s.Link(s.table)
		from := link.Send.Memory(8, harness.Host)
		s.Process(1).Kill()
		s.awaitWithheld(s.Process(0), func() error { return nil })
		s.warnedOnce("has died")
		s.briefly(func() { s.assert(must(link.Send.Isend(from.Span))(s) == nil, "a send to the dead was taken") })
	})
}

func TestErrorDelayEnds(t *testing.T) {
	const delay = 300 * time.Millisecond
	on{rig: settings("NCCL_KEEL_ERROR_DELAY=0.3")}.net(t, func(s suite) {
		link := s.Link(s.table)
		receive := must(link.Recv.Expect(link.Recv.Memory(8, harness.Host).Span))(s)
		start := time.Now()
		s.Must(link.Send.Close())
		s.fails(s.Finish(receive), harness.RemoteError)
		s.assert(time.Since(start) >= delay, "the error came after %v", time.Since(start))
		s.warnedOnce("pid", "NCCL_KEEL_ERROR_DELAY")
	})
}

func TestErrorDelayWithholdsAFailedConnect(t *testing.T) {
	on{newest: true, rig: settings(forAges)}.net(t, func(s suite) {
		from, l := s.open(0), must(s.open(1).Listen(0))(s)
		s.Must(l.Close())
		dial := must(from.Dial(0, l.Handle))(s)
		s.awaitWithheld(s.Process(0), func() error { return errorOf(dial.Connect()) })
		s.promptly("finalize", func() { s.Must(from.Close()) })
	})
}

func TestErrorDelayWithholdsAFailedAccept(t *testing.T) {
	on{newest: true, rig: settings(forAges, "NCCL_KEEL_SETUP_TIMEOUT=0.05")}.net(t, func(s suite) {
		l := must(s.open(0).Listen(0))(s)
		s.awaitWithheld(s.Process(0), func() error { return errorOf(l.Accept()) })
	})
}

func TestErrorDelayLeavesOtherErrorsAlone(t *testing.T) {
	on{newest: true, rig: settings(forAges)}.net(t, func(s suite) {
		s.AllowWarnings()
		link := s.Link(s.table)
		s.fails(errorOf(link.Transfer(link.Send.Memory(16, harness.Host).Span, link.Recv.Memory(8, harness.Host).Span)), harness.InvalidUsage)
	})
}

func TestErrorDelayIsSilentWhenRanksFinishApart(t *testing.T) {
	on{newest: true, rig: settings(forAges)}.net(t, func(s suite) {
		early, late := s.open(1), s.open(0)
		out, in := s.Connect(early, 0, late, 0), s.Connect(late, 0, early, 0)
		out.Prove(100)
		in.Prove(100)
		s.Must(errors.Join(out.Send.Close(), in.Recv.Close(), early.Close()))
		s.briefly(func() {})
		s.assert(len(s.Warnings()) == 0, "a rank that finished was warned about")
	})
}

func TestErrorDelayWithholdsALostTarget(t *testing.T) {
	on{apart: true, rig: settings(forAges)}.oneSided(t, func(s suite) {
		tm := s.team(2, 1, 100)
		x := tm.contexts[0]
		s.Wait(must(x.Put(tm.put(0, 1, 0, 100)))(s))
		s.Process(1).Kill()
		s.awaitWithheld(s.Process(0), func() error {
			put, err := x.Put(tm.put(0, 1, 0, 100))
			s.assert(put != nil, "a put gave no request: %v", err)
			s.assert(!must(put.Test())(s), "a put to the dead finished")
			s.assert(!must(s.failed(x))(s), "queryLastError told of it")
			return x.Progress()
		})
		s.promptly("closing", func() { s.Must(s.Process(0).Audit()) })
	})
}

func TestErrorDelayEndsForALostTarget(t *testing.T) {
	on{newest: true, apart: true, rig: settings("NCCL_KEEL_ERROR_DELAY=0.3")}.oneSided(t, func(s suite) {
		tm := s.team(2, 1, 100)
		start := time.Now()
		s.Process(1).Kill()
		s.fails(s.Finish(must(tm.contexts[0].Put(tm.put(0, 1, 0, 100)))(s)), harness.RemoteError)
		s.assert(time.Since(start) >= 300*time.Millisecond, "the error came after %v", time.Since(start))
		s.assert(must(s.failed(tm.contexts[0]))(s), "queryLastError does not tell of it")
		s.AwaitWarning("NCCL_KEEL_ERROR_DELAY")
	})
}

// Whatever waits for a rank that has gone fails, and names it.
func TestEveryWaitForALostRankEnds(t *testing.T) {
	waits := map[string]func(s suite, here, there *harness.Plugin) func() error{
		"Receive": func(s suite, here, there *harness.Plugin) func() error {
			link := s.Connect(there, 0, here, 0)
			receive := must(link.Recv.Expect(link.Recv.Memory(8, harness.Host).Span))(s)
			return func() error { return s.Finish(receive) }
		},
		"Send": func(s suite, here, there *harness.Plugin) func() error {
			link := s.Connect(here, 0, there, 0)
			from := link.Send.Memory(s.scaled(16<<20), harness.Host)
			return func() error {
				return s.Poll(func() (bool, error) {
					send, err := link.Send.Post(from.Span)
					return false, errors.Join(err, s.Finish(send))
				})
			}
		},
		"Connect": func(s suite, here, there *harness.Plugin) func() error {
			s.Connect(there, 0, here, 0)
			handle := must(there.Listen(0))(s).Handle
			return func() error { return s.connectError(here, handle) }
		},
	}
	for name, begin := range waits {
		for _, killed := range []bool{false, true} {
			t.Run(name+map[bool]string{false: "/Leaves", true: "/Dies"}[killed], func(t *testing.T) {
				on{newest: true, apart: killed}.net(t, func(s suite) {
					there := s.open(1)
					wait := begin(s, s.open(0), there)
					if killed {
						there.Process.Kill()
					} else {
						s.Must(there.Close())
					}
					s.promptly("the wait", func() { s.fails(wait(), harness.RemoteError) })
					s.warnedOnce(`pid \d+.*(pid \d+|127\.0\.0\.1|::1)`, "NCCL_KEEL_ERROR_DELAY")
				})
			})
		}
	}
}

// builtinHandle begins as those of NCCL's own transports do, with a socket address.
func builtinHandle(at netip.AddrPort) (h harness.Handle) {
	const inet, inet6 = 2, 10
	h[len(h)-1] = 0xa5 // they leave the rest as it was
	h[2], h[3] = byte(at.Port()>>8), byte(at.Port())
	if at.Addr().Is4() {
		h[0] = inet
		copy(h[4:], at.Addr().AsSlice())
	} else {
		h[0] = inet6
		copy(h[8:], at.Addr().AsSlice())
	}
	return h
}

func TestPeerWithoutKeelIsNamed(t *testing.T) {
	for name, address := range map[string]string{"IPv4": "127.0.0.9:4321", "IPv6": "[::1]:4321"} {
		t.Run(name, func(t *testing.T) {
			on{newest: true, apart: true}.net(t, func(s suite) {
				clues := []string{"receiving end", "(127.0.0.9|::1]):4321", "without Keel", "keel doctor"}
				witness, third := s.open(1), s.open(0)
				link := s.Connect(witness, 0, third, 0)
				s.fails(s.connectError(witness, builtinHandle(netip.MustParseAddrPort(address))), harness.InvalidArgument)
				s.warnedOnce(clues...)

				// The rank that met it exits. A third must not take that one for the culprit.
				receive := must(link.Recv.Expect(link.Recv.Memory(8, harness.Host).Span))(s)
				witness.Process.Kill()
				s.fails(s.Finish(receive), harness.RemoteError)
				s.warnedOnce(clues...)
				s.assert(len(logged(third.Process, "has died|out-of-memory")) == 0, "a healthy host is blamed")
			})
		})
	}
}

// A sender without Keel never makes contact, so only the deadline can speak of it.
func TestSenderWithoutKeelIsSuspected(t *testing.T) {
	on{newest: true, rig: settings("NCCL_KEEL_SETUP_TIMEOUT=0.05")}.net(t, func(s suite) {
		l := must(s.open(0).Listen(0))(s)
		s.fails(s.Poll(func() (bool, error) { return false, errorOf(l.Accept()) }), harness.RemoteError)
		s.warnedOnce("sending end", "without Keel", "keel doctor")
	})
}
