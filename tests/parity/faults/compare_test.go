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
	return c.keel.outcome > failed || c.behind()
}

// fired reports whether a fault met either job. One that strikes only Keel's own connections cannot meet the built-in.
func (c comparison) fired(i int) bool { return c.keel.fired[i] || c.builtIn.fired[i] }

// behind reports whether only the built-in came through.
func (c comparison) behind() bool { return c.keel.outcome == failed && c.builtIn.outcome == survived }

func compare(t *testing.T, s schedule) (comparison, error) {
	c := comparison{schedule: s}
	var both sync.WaitGroup
	var builtInErr, err error
	both.Go(func() { c.builtIn, builtInErr = execute(s, builtIn) })
	c.keel, err = execute(s, keel)
	both.Wait()
	err = errors.Join(err, builtInErr)
	for attempt := 1; attempt < attempts && err == nil && c.behind() && c.keel.overran; attempt++ {
		t.Logf("running Keel again, since the machine was too busy to heal a fault before Keel's deadline:\n%s", c.keel.log)
		c.keel, err = execute(s, keel)
	}
	if err == nil && c.behind() {
		// It comes through some schedules by luck, as when a reset falls between two rounds.
		t.Logf("running the built-in again, since Keel failed:\n%s", c.keel.log)
		c.builtIn, err = execute(s, builtIn)
	}
	return c, err
}

// judge fails the test if Keel loses under the schedule. The arguments repeat the case.
func judge(t *testing.T, s schedule, arguments string) comparison {
	t.Helper()
	c, err := compare(t, s)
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
