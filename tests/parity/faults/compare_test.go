//go:build parity

package faults

import (
	"errors"
	"sync"
	"testing"
)

// attempts bounds how often a run is repeated when it proves nothing.
const attempts = 3

// comparison is how both transports fared under a schedule.
type comparison struct {
	schedule      schedule
	builtIn, keel result
}

// lost reports whether Keel did worse than it promises.
func (c comparison) lost() bool {
	return c.keel.outcome > failed || c.keel.outcome == failed && c.builtIn.outcome == survived
}

// fired reports whether a fault met either job. One that strikes only Keel's own connections cannot meet the built-in.
func (c comparison) fired(i int) bool { return c.keel.fired[i] || c.builtIn.fired[i] }

// executeOnTime repeats a run in which the job may have failed only because a fault lasted too long.
func executeOnTime(s schedule, t transport) (res result, err error) {
	for range attempts {
		res, err = execute(s, t)
		if err != nil || res.outcome != failed || !res.overran {
			break
		}
	}
	return res, err
}

func compare(s schedule) (comparison, error) {
	c := comparison{schedule: s}
	var both sync.WaitGroup
	var builtInErr, keelErr error
	both.Go(func() { c.builtIn, builtInErr = executeOnTime(s, builtIn) })
	c.keel, keelErr = executeOnTime(s, keel)
	both.Wait()
	if err := errors.Join(builtInErr, keelErr); err != nil || c.keel.outcome != failed || c.builtIn.outcome != survived {
		return c, err
	}
	// The built-in comes through some schedules by luck, as when a reset falls between two rounds.
	// So it must do so once more, while Keel gets no second chance.
	var err error
	c.builtIn, err = executeOnTime(s, builtIn)
	return c, err
}

// judge fails the test if Keel loses under the schedule. The arguments repeat the case.
func judge(t *testing.T, s schedule, arguments string) comparison {
	t.Helper()
	c, err := compare(s)
	t.Log(s)
	repeat := "make test-parity PARITY='./tests/parity/faults -v " + arguments + "'"
	if err != nil {
		t.Fatalf("%v\nrepeat with: %s", err, repeat)
	}
	t.Logf("the built-in %s, Keel %s; faults fired: %v and %v", c.builtIn.outcome, c.keel.outcome, c.builtIn.fired, c.keel.fired)
	if c.lost() {
		t.Errorf("lost; repeat with: %s\n%s", repeat, c.keel.log)
	}
	if *debugLog {
		t.Logf("the built-in:\n%sKeel:\n%s", c.builtIn.log, c.keel.log)
	}
	return c
}
