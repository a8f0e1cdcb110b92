package faults

import (
	"errors"
	"fmt"
	"slices"
	"strings"
	"testing"

	"go.uber.org/goleak"

	"keel/internal/errs"
	"keel/tests/seed"
)

func TestFaultSweep(t *testing.T) {
	defer goleak.VerifyNone(t, goleak.IgnoreCurrent())
	total := 0
	onSites(t, func(t *testing.T, s site) {
		for _, c := range []struct {
			life
			site
			victims []int
			least   reaches
		}{
			{connection, s.with("NCCL_SOCKET_NTHREADS", "1").with("NCCL_NSOCKS_PERTHREAD", "2"), []int{0, 1}, reaches{10, 30, 4}},
			{group, s, []int{1}, reaches{35, 75, 18}},
			{library, s, []int{0}, reaches{30, 95, 28}},
		} {
			for _, f := range faultsOf(s, c.least, c.victims...) {
				t.Run(c.life.name+"/"+f.name, func(t *testing.T) {
					points := sweep(t, c.site, c.life, f)
					t.Logf("%d points", points)
					total += points
				})
			}
		}
	})
	t.Run("tables", func(t *testing.T) { total += sweepTables(t) })
	fmt.Printf("fault sweep: %d points\n", total)
}

// sweep fails the Nth call for every N, until a life ends before its Nth. With -short,
// only a sample of the points also fails from then on, or is followed by a new life.
func sweep(t *testing.T, s site, l life, f fault) (points int) {
	descriptors := count("/proc/self/fd")
	live := func(what string, j *job) {
		j.run(t.Name()+": "+what, l)
		if err := j.audit(descriptors); err != nil {
			t.Fatalf("%s: %v\n%v", what, err, j.err())
		}
	}
	// A fault of the NIC comes to every rank in turn, so a third would only repeat the points.
	ranks := l.ranks
	if f.victim == anyone {
		ranks = 2
	}
	firstSample, every := seed.Sample(6)
	first, step := 1, 1
	if f.onwards {
		first, step = firstSample, every
	}
	var hits []string
	for n := first; ; n += step {
		j := newJob(s, ranks)
		j.linger = !f.onwards
		end := f.arm(j, n)
		live(fmt.Sprint("point ", n), j)
		hit := end()
		if s.nic != nil {
			s.nic.Reset()
		}
		if hit == "" {
			must(t, j.err())
			must(t, f.reach.check(hits, step))
			return len(hits)
		}
		hits = append(hits, hit)
		if err := errors.Join(judgeOutcome(hit, f.onwards, j.err(), j.logged()), j.judge(f)); err != nil {
			t.Errorf("point %d (%s): %v\n%v", n, hit, err, j.err())
		}
		if (n-firstSample)%every != 0 {
			continue
		}
		next := newJob(s, 2)
		if live(fmt.Sprint("the life after point ", n), next); next.err() != nil {
			t.Fatalf("the life after point %d (%s) failed: %v", n, hit, next.err())
		}
	}
}

// judge checks the errors, if any, of a job that met a fault.
func (j *job) judge(f fault) error {
	named := false
	for _, r := range j.ranks {
		// The passive side of a one-sided operation has no call to fail.
		named = named || slices.ContainsFunc(r.warnings, func(line string) bool {
			return strings.Contains(line, "serving rank") && strings.Contains(line, f.mark)
		})
		if r.err == nil {
			continue
		}
		text := r.err.Error()
		first, later, _ := strings.Cut(text, "; then: ")
		names := strings.Contains(first, f.mark) || strings.Contains(first, laterErrno.Error()) && !strings.Contains(later, f.mark)
		// A victim that has finished has no call to fail either, and its last notice is lost.
		named = named || names || f.victim != anyone && j.ranks[f.victim].err == nil && strings.Contains(first, "has died")
		switch class := errs.ClassOf(r.err); {
		case strings.Contains(text, "\n"):
			return fmt.Errorf("the error of rank %d has several lines", r.id)
		case errors.Is(r.err, errCorrupt):
			return errCorrupt
		case errors.Is(r.err, errLauncher):
		case class != errs.System && class != errs.Remote:
			return fmt.Errorf("rank %d reports %w", r.id, class)
		case class == errs.System && !names:
			return fmt.Errorf("rank %d blames itself for something other than the first fault", r.id)
		case class == errs.System && f.victim != anyone && r.id != f.victim:
			return fmt.Errorf("rank %d blames itself for a fault of rank %d", r.id, f.victim)
		}
	}
	if j.err() != nil && !named {
		return errors.New("no rank reports the fault")
	}
	return nil
}
