package conformance

import (
	"cmp"
	"errors"
	"slices"
	"testing"

	"keel/tests/harness"
	"keel/tests/simnic"
)

// queueFaults show only as an asynchronous event: no completion tells of them, and no call fails.
var queueFaults = map[string]struct {
	strike func(nic *simnic.NIC, qp uint32)
	event  string
}{
	"CQOverrun": {(*simnic.NIC).OverrunCQ, "CQ overflowed"},
	"QPFatal":   {(*simnic.NIC).KillQP, "QP failed"},
}

// heldQP waits for a queue pair that has requests waiting.
func (s suite) heldQP(requests ...*harness.Request) (held simnic.QP) {
	s.T.Helper()
	s.Must(s.Poll(func() (bool, error) {
		for _, held = range s.NIC().QPs() {
			if held.Waiting > 0 {
				return true, nil
			}
		}
		return false, errorOf(harness.Advance(requests...))
	}))
	return held
}

func TestFailedQueueEndsItsOperations(t *testing.T) {
	for name, fault := range queueFaults {
		t.Run(name, func(t *testing.T) {
			on{newest: true, simulated: true}.oneSided(t, func(s suite) {
				tm, bystander := s.team(2, 1, 4096), s.team(2, 1, 4096)
				x := tm.contexts[0]
				s.NIC().Hold("sim0", true)
				put := must(x.Put(tm.put(0, 1, 0, 4096)))(s)
				fault.strike(s.NIC(), s.heldQP(put).Number)
				s.NIC().Hold("sim0", false)
				s.promptly("noticing", func() { s.fails(s.Finish(put), harness.SystemError) })
				s.AwaitWarning("one-sided", "sim0", fault.event)
				s.assert(must(x.Failed())(s), "queryLastError is not set")
				later, err := x.Put(tm.put(0, 1, 0, 8))
				s.fails(cmp.Or(err, s.Finish(later)), harness.SystemError)
				s.allToAll(bystander, 100, 1)
			})
		})
	}
}

// A connection replaces its queues as it replaces a broken path.
func TestFailedQueueIsReplaced(t *testing.T) {
	for name, fault := range queueFaults {
		for end, pick := range map[string]func(simnic.QP) uint32{
			"Sender":   func(receiver simnic.QP) uint32 { return receiver.Peer },
			"Receiver": func(receiver simnic.QP) uint32 { return receiver.Number },
		} {
			t.Run(name+"/"+end, func(t *testing.T) {
				on{newest: true, simulated: true, plain: true}.net(t, func(s suite) {
					link := s.Link(s.table)
					from, to := link.Send.Memory(1000, harness.Host), link.Recv.Memory(1000, harness.Host)
					s.Must(from.Fill(1))
					s.NIC().Hold("sim0", true)
					receive := must(link.Recv.Expect(to.Span))(s)
					receiver := s.heldQP(receive)
					fault.strike(s.NIC(), pick(receiver))
					s.Must(s.Poll(func() (bool, error) {
						return !slices.ContainsFunc(s.NIC().QPs(), func(qp simnic.QP) bool { return qp.Number == receiver.Number && qp.State == "RTS" }), nil
					}))
					s.NIC().Hold("sim0", false)
					s.Wait(must(link.Send.Post(from.Span, receive))(s), receive)
					s.Must(to.Check(1))
					s.AwaitWarning("moved from", fault.event)
					link.Prove(100)
				})
			})
		}
	}
}

// A send may finish before the receiver hears that its completion was lost. Nothing can send that again.
func TestLostCompletionLeavesNoReceivePending(t *testing.T) {
	on{newest: true, simulated: true, plain: true}.net(t, func(s suite) {
		link := s.Link(s.table)
		from, to := link.Send.Memory(1000, harness.Host), link.Recv.Memory(1000, harness.Host)
		s.Must(from.Fill(1))
		receive := must(link.Recv.Expect(to.Span))(s)
		s.NIC().Hold("sim0", true)
		send := must(link.Send.Post(from.Span, receive))(s)
		s.NIC().OverrunCQ(s.heldQP(send).Peer)
		s.NIC().Hold("sim0", false)
		sendErr, receiveErr := s.Finish(send), s.Finish(receive)
		s.assert(!errors.Is(errors.Join(sendErr, receiveErr), harness.ErrHang), "the send gave %v, and the receive %v", sendErr, receiveErr)
		if receiveErr == nil {
			s.Must(to.Check(1))
		}
		s.AwaitWarning("CQ overflowed")
	})
}

// Nothing else can tell a connection that its flush will never complete.
func TestFailedFlushQueueIsReplaced(t *testing.T) {
	for name, fault := range queueFaults {
		t.Run(name, func(t *testing.T) {
			peermem := func(r harness.Rig) harness.Rig { return r.WithNIC(func(c *simnic.Config) { c.Peermem = true }) }
			on{newest: true, simulated: true, plain: true, rig: peermem}.net(t, func(s suite) {
				link := s.Link(s.table)
				from, to := link.Send.Memory(1000, harness.Host), link.Recv.Memory(1000, harness.CUDA)
				must(link.Transfer(from.Span, to.Span))(s)
				s.NIC().Hold("sim0", true)
				flush := must(link.Recv.Iflush(to.Span))(s)
				fault.strike(s.NIC(), s.heldQP(flush).Number)
				s.NIC().Hold("sim0", false)
				s.Wait(flush)
				link.Prove(100)
				s.AwaitWarning("moved from", fault.event)
			})
		})
	}
}

// The failure ends the flush, whose read has succeeded and is next in the same CQ.
func TestAFlushBehindAFatalCompletionEnds(t *testing.T) {
	const remoteAccessError = 10
	peermem := func(r harness.Rig) harness.Rig { return r.WithNIC(func(c *simnic.Config) { c.Peermem = true }) }
	on{newest: true, simulated: true, plain: true, rig: peermem}.net(t, func(s suite) {
		s.AllowWarnings()
		link := s.Link(s.table)
		from, to := link.Send.Memory(1000, harness.Host), link.Recv.Memory(1000, harness.CUDA)
		must(link.Transfer(from.Span, to.Span))(s)
		s.NIC().FailWR(1, remoteAccessError)
		must(link.Recv.Expect(to.Span))(s)
		err := s.Finish(must(link.Recv.Iflush(to.Span))(s))
		s.assert(err == nil || errors.Is(err, harness.RemoteError), "the flush gave %v", err)
	})
}
