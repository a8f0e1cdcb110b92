package faults

import (
	"errors"
	"fmt"
	"slices"
	"strings"
	"sync"
	"testing"
	"time"

	"keel/ncclnet"
	"keel/tests/harness"
	"keel/tests/stopwatch"
)

// part is a rank of a life.
type part struct {
	name string
	life
	rank int
	// fewest is about half of the points that it has on TCP. A sweep with fewer has lost its
	// hold on the victim. On RDMA, where transfers make no system call, half as many again will do.
	fewest int
}

// checkReach fails a sweep that has implausibly few points.
func (p part) checkReach(t *testing.T, s site, points int) {
	t.Helper()
	t.Logf("%d points", points)
	fewest := p.fewest
	if s.env["NCCL_KEEL_TRANSPORT"] == "verbs" {
		fewest /= 2
	}
	if points < fewest && !t.Failed() {
		t.Errorf("the sweep has %d points, want at least %d", points, fewest)
	}
}

var parts = []part{{"sender", connection, 0, 12}, {"receiver", connection, 1, 10}, {"member", group, 1, 40}}

// batch is some jobs, whose victims have frozen in one child.
type batch struct {
	t       *testing.T
	child   *harness.Process
	jobs    []*job
	points  []int
	calls   []string
	running sync.WaitGroup
}

// stage runs a job for each point. The other ranks are in this process.
func stage(t *testing.T, child *harness.Process, here, there site, p part, points []int) *batch {
	t.Helper()
	b := &batch{t: t, child: child, points: points}
	victims, next := enlist{Env: there.env, Life: p.life.name, Rank: p.rank, Points: points}, proceed{}
	must(t, child.Do(&victims))
	for i, n := range points {
		j := newJob(here, p.ranks)
		j.ranks, j.handles[p.rank] = slices.Delete(j.ranks, p.rank, p.rank+1), victims.Handles[i]
		j.bystanders, j.patience = true, 6*patience
		b.running.Go(func() { j.run(fmt.Sprint(t.Name(), ": point ", n), p.life) })
		for _, r := range j.ranks {
			<-r.listened
		}
		b.jobs, next.Handles = append(b.jobs, j), append(next.Handles, j.handles)
	}
	for _, j := range b.jobs {
		j.listening.Done()
	}
	must(t, child.Do(&next))
	b.calls = next.Calls
	if points[0] == 1 && b.reached() < 4 {
		t.Errorf("only %d victims have frozen at the first points", b.reached())
	}
	return b
}

// orphan tells the ranks that have had no contact with their victim that it will not come.
func (b *batch) orphan() {
	for _, j := range b.jobs {
		j.fail(errLauncher)
	}
}

// expect waits for the ranks here. Each must return before the watch shows the bound, with
// no error or one of those given, and must then close promptly and hold nothing.
func (b *batch) expect(watch stopwatch.Watch, bound time.Duration, allowed ...error) {
	b.t.Helper()
	b.running.Wait()
	exceeds := func(wall, bound time.Duration) bool { return wall > bound && watch.Discount(wall) > bound }
	for i, j := range b.jobs {
		for _, r := range j.ranks {
			complain := func(format string, args ...any) {
				b.t.Errorf("point %d (%s): rank %d %s; its error: %v", b.points[i], b.calls[i], r.id, fmt.Sprintf(format, args...), r.err)
			}
			switch held := r.ledger.Held(); {
			case r.err != nil && !slices.ContainsFunc(allowed, func(e error) bool { return errors.Is(r.err, e) }):
				complain("was to return nil or %v", allowed)
			case r.err != nil && strings.Contains(r.err.Error(), "; then: "):
				complain("could not clean up")
			case errors.Is(r.err, ncclnet.ErrRemote) && j.aborted.Err() == nil && !actionable(r.err.Error()):
				complain("does not say on one line who failed and what to check")
			case exceeds(r.returned.Sub(watch.Started), bound):
				complain("returned after %v, want at most %v", r.returned.Sub(watch.Started), bound)
			case exceeds(r.closed.Sub(r.returned), grace):
				complain("took %v to close", r.closed.Sub(r.returned))
			case r.bystanderErr != nil:
				complain("lost another connection: %v", r.bystanderErr)
			case len(held) > 0:
				complain("holds %v", held)
			}
		}
	}
}

// actionable reports whether an error is one line that names both ends and the next step.
func actionable(text string) bool {
	ends := strings.Count(text, " pid ") + strings.Count(text, "rank ") + strings.Count(text, "dialling ")
	return !strings.Contains(text, "\n") && ends >= 2 && (strings.Contains(text, "see ") || strings.Contains(text, "check "))
}

// reached counts the victims that froze.
func (b *batch) reached() int {
	return len(slices.DeleteFunc(slices.Clone(b.calls), func(call string) bool { return call == "" }))
}

// everyPoint calls strike with batches of points, until no victim reaches its point.
func everyPoint(t *testing.T, s site, p part, size int, strike func(points []int) (reached int)) {
	total := 0
	for first := 1; !t.Failed(); first += size {
		points := make([]int, size)
		for i := range points {
			points[i] = first + i
		}
		reached := strike(points)
		if total += reached; reached < size/2 {
			break
		}
	}
	p.checkReach(t, s, total)
}

func siteOf(rig harness.Rig) site {
	if rig.Verbs {
		return tcpSite().with("NCCL_KEEL_TRANSPORT", "verbs")
	}
	return tcpSite()
}

// onWires runs a test for each part, on the rigs that join processes.
func onWires(t *testing.T, test func(t *testing.T, w *harness.World, s site, p part, batchSize int)) {
	rig := harness.Rigs()[0]
	s, size := siteOf(rig), 12
	if rig.Slow {
		size = 4
	}
	for _, p := range parts {
		t.Run(rig.Name+"/"+p.name, func(t *testing.T) { test(t, harness.New(t, rig), s, p, size) })
	}
}

// Among the points is a sender that dies before each message, under a receiver that only waits.
func TestKillSweep(t *testing.T) {
	onWires(t, func(t *testing.T, w *harness.World, s site, p part, size int) {
		noticed := false
		everyPoint(t, s, p, size, func(points []int) int {
			b := stage(t, w.Spawn(harness.Options{}), s, s, p, points)
			b.child.Kill()
			b.orphan()
			b.expect(stopwatch.Start(), grace, ncclnet.ErrRemote, errLauncher)
			noticed = noticed || slices.ContainsFunc(b.jobs, func(j *job) bool { return errors.Is(j.err(), ncclnet.ErrRemote) })
			return b.reached()
		})
		if !noticed {
			t.Error("no rank has noticed a death")
		}
	})
}

func TestPauseSweep(t *testing.T) {
	onWires(t, func(t *testing.T, w *harness.World, s site, p part, size int) {
		child := w.Spawn(harness.Options{})
		everyPoint(t, s, p, size, func(points []int) int {
			b := stage(t, child, s, s, p, points)
			child.Pause()
			time.Sleep(20 * time.Millisecond)
			b.resume()
			return b.reached()
		})
	})
}

// resume checks that the jobs end well once their victims go on.
func (b *batch) resume() {
	b.t.Helper()
	watch := stopwatch.Start()
	b.child.Resume()
	must(b.t, b.child.Do(&thaw{}))
	b.expect(watch, patience)
}

// A paused peer answers nothing and closes nothing. The ranks here drop their requests,
// deregister, unmap and close, and only then does it go on.
func TestAbortSweep(t *testing.T) {
	onWires(t, func(t *testing.T, w *harness.World, s site, p part, size int) {
		child := w.Spawn(harness.Options{})
		everyPoint(t, s, p, size, func(points []int) int {
			b := stage(t, child, s, s, p, points)
			child.Pause()
			for _, j := range b.jobs {
				j.abort(errAborted)
			}
			b.expect(stopwatch.Start(), grace, errAborted, ncclnet.ErrRemote)
			child.Resume()
			must(t, child.Do(&thaw{Forsaken: true}))
			return b.reached()
		})
	})
}
