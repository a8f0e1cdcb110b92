package watch

import (
	"context"
	"encoding/json"
	"fmt"
	"io"
	"slices"
	"strings"
	"sync"
	"testing"
	"testing/synctest"
	"time"

	"keel/internal/gather"
	"keel/internal/identity"
	"keel/internal/journal"
	"keel/internal/stat"
	"keel/internal/task"
)

// simulated is a process of a job. Its relay is real, and its sessions and report are made up.
type simulated struct {
	summary    stat.Summary
	relay      *gather.Relay
	neighbours []gather.Neighbour
	inbox      chan letter
	// A mute process takes messages and acts on none. The kernel of one that is cut off does not answer either.
	mute, cutOff bool
	// A late one passes the query on, and gives no report in time.
	late bool
}

type letter struct {
	due     time.Time
	from    gather.Neighbour
	message []byte
}

const sessionLatency = 500 * time.Microsecond

// session is one direction.
type session struct{ from, to *simulated }

func (s session) Identity() identity.Process { return s.to.summary.Self }
func (s session) Backlogged() bool           { return false }
func (s session) Reachable() bool            { return !s.to.cutOff }
func (s session) Gone() bool                 { return false }

func (s session) Send(message []byte) {
	if !s.to.mute {
		s.to.inbox <- letter{time.Now().Add(sessionLatency), session{s.to, s.from}, message}
	}
}

// simulatedJob is by rank, with eight ranks on each host.
type simulatedJob []*simulated

// newRing returns a balanced job, in which each rank sends to the next.
func newRing(ranks int) simulatedJob {
	job := make(simulatedJob, ranks)
	for rank := range job {
		self := identity.Process{ID: identity.ID(fmt.Sprint("id", rank)), Host: fmt.Sprint("node", rank/8), PID: 100 + rank%8, Rank: rank}
		job[rank] = &simulated{inbox: make(chan letter, 256)}
		job[rank].summary = stat.Summary{Self: self, Incarnation: string(self.ID), Transport: "verbs", Activity: stat.Activity{Samples: 40, Waiting: 0.5}}
	}
	for rank := range job {
		job.connect(rank, (rank+1)%ranks)
	}
	return job
}

// withTree adds the connections of a binary tree, as NCCL does.
func (job simulatedJob) withTree() simulatedJob {
	for rank := 2; rank < len(job); rank++ {
		job.connect(rank, (rank-1)/2)
	}
	return job
}

func (job simulatedJob) connect(from, to int) {
	for kind, s := range map[string]session{stat.Send: {job[from], job[to]}, stat.Receive: {job[to], job[from]}} {
		if !slices.Contains(s.from.neighbours, gather.Neighbour(s)) {
			s.from.neighbours = append(s.from.neighbours, s)
		}
		l := stat.Link{
			Peer: nameOf(s.Identity()), Process: s.Identity(), Kind: kind, NIC: fmt.Sprint("mlx5_", s.from.summary.Self.Rank%8), PeerNIC: fmt.Sprint("mlx5_", s.Identity().Rank%8),
			State: "ok", Flows: 1, BytesPerSecond: 1e9, RequestsPerSecond: 1e3, Waited: 0.5,
		}
		if kind == stat.Send {
			l.InTransit = 0.1
		}
		s.from.summary.Links = append(s.from.summary.Links, l)
	}
}

func (job simulatedJob) eachLink(change func(rank int, l *stat.Link)) {
	for rank, p := range job {
		for i := range p.summary.Links {
			change(rank, &p.summary.Links[i])
		}
	}
}

// waitFor has all ranks but one spend their time waiting, in waits of some seconds.
func (job simulatedJob) waitFor(culprit int, seconds float64) {
	job.eachLink(func(rank int, l *stat.Link) {
		if s := &job[rank].summary; rank == culprit {
			s.Waiting, l.Waited = 0.05, 0.05
		} else {
			s.Waiting, s.Pending = 0.95, 1
			l.Waited, l.Pending, l.OldestSeconds = 0.95, 1, seconds
		}
	})
}

// ask returns what keel stat --job makes of the job on its first host, and how long the answer took.
func (job simulatedJob) ask(t testing.TB) (*view, time.Duration) {
	var tasks task.Group
	var postmen, readers sync.WaitGroup
	for _, p := range job {
		p.relay = gather.New(gather.Config{Self: p.summary.Self.ID, Neighbours: func() []gather.Neighbour { return p.neighbours }, Report: p.report, Tasks: &tasks})
	}
	ctx, cancel := context.WithCancel(t.Context())
	for _, p := range job {
		postmen.Go(func() { p.receive(ctx) })
	}
	start := time.Now()
	query := gather.Query{ID: 1, Window: (&Command{Job: true}).interval(), Patience: 3 * time.Second}
	var starts []*instance
	for _, p := range job[:min(len(job), 8)] {
		in := &instance{report: stat.Report{Self: p.summary.Self}}
		starts = append(starts, in)
		from, to := io.Pipe()
		readers.Go(func() { in.err = in.readRecords(from) })
		readers.Go(func() { to.CloseWithError(p.relay.Ask(query, func(lines []byte) { _, _ = to.Write(lines) })) })
	}
	readers.Wait()
	v := assemble(starts)
	elapsed := time.Since(start)
	for _, p := range job {
		p.relay.Close()
	}
	tasks.Wait()
	cancel()
	postmen.Wait()
	return v, elapsed
}

func (p *simulated) receive(ctx context.Context) {
	for {
		select {
		case l := <-p.inbox:
			time.Sleep(time.Until(l.due))
			p.relay.Receive(l.from, l.message)
		case <-ctx.Done():
			return
		}
	}
}

func (p *simulated) report(ctx context.Context, window time.Duration) json.RawMessage {
	if p.late {
		window = time.Hour
	}
	if task.Sleep(ctx, window) != nil {
		return nil
	}
	text, _ := json.Marshal(p.summary)
	return text
}

// expect asks on a simulated clock. want is the word and the rank of each finding.
func (job simulatedJob) expect(t *testing.T, want ...string) {
	v, elapsed := job.ask(t)
	var got []string
	for _, f := range v.Verdicts {
		got = append(got, fmt.Sprint(f.Kind, " ", f.Rank))
		if name := job[f.Rank].summary.Self.String(); !strings.HasPrefix(f.Text, name) {
			t.Errorf("%q does not start with %s", f.Text, name)
		}
	}
	if !slices.Equal(got, want) {
		t.Errorf("want %q, got %+v", want, v.Verdicts[:min(len(got), 5)])
	}
	if len(v.Processes) != len(job) || elapsed > 5*time.Second {
		t.Errorf("%d of %d processes are known after %s", len(v.Processes), len(job), elapsed)
	}
}

func TestEachFaultIsBlamedOnItsRankAlone(t *testing.T) {
	const culprit = 37
	touches := func(rank int, l *stat.Link) bool { return rank == culprit || l.Process.Rank == culprit }
	for name, c := range map[string]struct {
		fault func(simulatedJob)
		word  string
	}{
		"Slow": {func(job simulatedJob) { job.waitFor(culprit, 0.4) }, "slow"},
		"Hung": {func(job simulatedJob) { job.waitFor(culprit, 30) }, "idle"},
		"Stopped": {func(job simulatedJob) {
			job.waitFor(culprit, 30)
			job[culprit].mute = true
		}, "silent"},
		"CutOff": {func(job simulatedJob) {
			job.waitFor(culprit, 30)
			job[culprit].mute, job[culprit].cutOff = true, true
		}, "suspect"},
		"Killed": {func(job simulatedJob) {
			job[culprit].mute = true
			job.eachLink(func(rank int, l *stat.Link) {
				l.State, l.Error, l.Cause = "failed", "an error", journal.Reported
				if touches(rank, l) {
					l.Cause = journal.Died
				}
			})
		}, "failed"},
		"FailedByItself": {func(job simulatedJob) {
			job.eachLink(func(rank int, l *stat.Link) {
				l.State, l.Error, l.Cause = "failed", "an error", journal.Reported
				if rank == culprit {
					l.Cause = journal.Local
				}
			})
		}, "failed"},
		"SlowLink": {func(job simulatedJob) {
			job.waitFor(-1, 0.4)
			job.eachLink(func(rank int, l *stat.Link) {
				if touches(rank, l) && l.Kind == stat.Send {
					l.InTransit = 0.9
				}
			})
		}, "slow"},
		"Rerouted": {func(job simulatedJob) {
			job.eachLink(func(rank int, l *stat.Link) {
				l.Device = l.NIC
				if touches(rank, l) {
					l.State = "rerouted"
				}
				if rank == culprit {
					l.NIC = "spare"
				}
			})
		}, "rerouted"},
	} {
		t.Run(name, func(t *testing.T) {
			synctest.Test(t, func(t *testing.T) {
				job := newRing(64).withTree()
				c.fault(job)
				job.expect(t, fmt.Sprint(c.word, " ", culprit))
			})
		})
	}
}

func TestABalancedJobHasNoFinding(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		newRing(64).expect(t)
		// One that is as fast as its network waits all the time, and for everybody alike.
		job := newRing(64)
		job.waitFor(-1, 0.1)
		job.eachLink(func(_ int, l *stat.Link) { l.InTransit = 0.95 })
		job.expect(t)
	})
}

func TestAProcessOfWhichNothingIsHeardIsNotCalledStopped(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		job := newRing(64)
		job.waitFor(37, 30)
		job[20].late = true
		if v, _ := job.ask(t); v.Unheard != 1 || len(v.Verdicts) != 1 || v.Verdicts[0].Rank != 37 {
			t.Errorf("got %d unheard, and %+v", v.Unheard, v.Verdicts)
		}
	})
}

func TestTwoJobsAreNotComparedWithEachOther(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		job := newRing(8)
		for _, p := range job {
			p.neighbours, p.summary.Links = nil, nil
		}
		for rank := range job {
			job.connect(rank, (rank+2)%len(job))
		}
		job.eachLink(func(rank int, l *stat.Link) { l.InTransit = []float64{0.05, 0.95}[rank%2] })
		job.expect(t)
	})
}

func TestASignalAccusesOnlyASoleSuspect(t *testing.T) {
	// Every rank puts to every other, and some wait for a signal.
	withWaiters := func(waiters int) simulatedJob {
		job := newRing(4)
		for rank, p := range job {
			p.summary.Links, p.summary.Waiting = nil, 0
			for _, other := range slices.Delete(slices.Clone(job), rank, rank+1) {
				p.summary.Links = append(p.summary.Links, stat.Link{Kind: stat.OneSided, State: "ok", Peer: nameOf(other.summary.Self), Process: other.summary.Self})
			}
			if rank < waiters {
				p.summary.Waiting, p.summary.Pending = 1, 1
				p.summary.Links = append(p.summary.Links, stat.Link{Kind: stat.Signal, State: "ok", Pending: 1, OldestSeconds: 30, Waited: 1})
			}
		}
		return job
	}
	synctest.Test(t, func(t *testing.T) {
		withWaiters(3).expect(t, "idle 3")
		withWaiters(1).expect(t, "waiting 0")
	})
}

func largeJob() simulatedJob {
	job := newRing(4096).withTree()
	job.waitFor(-1, 30)
	for _, rank := range []int{9, 2000, 4095} {
		job[rank].mute = true
	}
	return job
}

func TestALargeJobAnswersInTimeWithoutItsStoppedRanks(t *testing.T) {
	synctest.Test(t, func(t *testing.T) { largeJob().expect(t, "silent 9", "silent 2000", "silent 4095") })
}

// On the real clock, one machine does the work of all processes, and of the command.
func BenchmarkLargeJob(b *testing.B) {
	for b.Loop() {
		v, elapsed := largeJob().ask(b)
		b.ReportMetric(elapsed.Seconds(), "s/answer")
		b.ReportMetric(float64(len(v.Processes)), "processes")
	}
}
