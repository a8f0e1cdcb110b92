package conformance

import (
	"cmp"
	"errors"
	"testing"
	"time"

	"keel/tests/harness"
)

// leaver is no neighbour of rank 0 in a team of 8.
const leaver = 3

// teamWithLeaver returns a team, one of whose ranks has done its part and closed. A NIC
// goes on retrying an operation on that rank, so it is for Keel to end it.
func (s suite) teamWithLeaver() *team {
	tm := s.team(8, 1, 100)
	if s.Rig.NIC != nil {
		s.NIC().SetRetryDelay(time.Minute)
	}
	s.Wait(must(tm.contexts[0].Put(tm.put(0, leaver, 0, 100)))(s))
	s.Must(errors.Join(tm.contexts[leaver].Close(), tm.signals[leaver].Close(), tm.source[leaver].Close(), tm.target[leaver].Close(),
		tm.Ranks[leaver].Close()))
	return tm
}

func TestOperationOnARankThatHasLeftFails(t *testing.T) {
	on{newest: true}.oneSided(t, func(s suite) {
		tm := s.teamWithLeaver()
		x := tm.contexts[0]
		s.promptly("noticing", func() {
			put, err := x.Put(tm.put(0, leaver, 0, 100))
			s.fails(cmp.Or(err, s.Finish(put)), harness.RemoteError)
		})
		s.warnedOnce(`rank 3\b`)
		s.Wait(must(x.Put(tm.put(0, 1, 0, 100)))(s))
	})
}

// Many programs never destroy their communicators. PyTorch ends a rank whose queryLastError
// tells of a failure, and NCCL's own transports tell of none when another rank exits.
func TestARankThatExitsWithoutClosingFailsOnlyTheWaitsForIt(t *testing.T) {
	on{newest: true, plain: true, apart: true}.oneSided(t, func(s suite) {
		tm := s.team(3, 1, 100)
		x := tm.contexts[0]
		s.Wait(must(x.Put(tm.put(0, 1, 0, 100)))(s))
		link := s.Connect(s.Process(1).Open(harness.NewestNet), 0, s.Process(0).Open(harness.NewestNet), 0)
		receive := must(link.Recv.Expect(link.Recv.Memory(8, harness.Host).Span))(s)

		s.Process(1).Exit(0)
		s.promptly("the wait", func() { s.fails(s.Finish(receive), harness.RemoteError) })
		s.warnedOnce(`pid \d+.*exited`)
		s.stays(func() (bool, error) { return s.failed(x) }, "queryLastError tells of a failure")
		s.Wait(must(x.Put(tm.put(0, 2, 0, 100)))(s))
		s.assert(len(s.Warnings()) == 0, "a rank that finished was warned about")
	})
}

func TestARankThatExitsWithAnErrorHasDied(t *testing.T) {
	on{newest: true, plain: true, apart: true}.oneSided(t, func(s suite) {
		tm := s.team(2, 1, 100)
		s.Process(1).Exit(1)
		s.promptly("noticing", func() { s.Must(s.Poll(tm.contexts[0].Failed)) })
		s.AwaitWarning("has died")
	})
}

func TestErrorDelayWithholdsARankThatHasLeft(t *testing.T) {
	on{newest: true, rig: settings(forAges)}.oneSided(t, func(s suite) {
		tm := s.teamWithLeaver()
		x := tm.contexts[0]
		put := must(x.Put(tm.put(0, leaver, 0, 100)))(s)
		s.awaitWithheld(s.Process(0), func() error {
			s.assert(!must(put.Test())(s), "a put to a rank that has left finished")
			s.assert(!must(s.failed(x))(s), "queryLastError told of it")
			return x.Progress()
		})
	})
}
