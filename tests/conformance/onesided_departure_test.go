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
