//go:build parity

package faults

import (
	"context"
	"errors"
	"fmt"
	"sync"
	"sync/atomic"
	"time"

	"golang.org/x/sys/unix"
)

const (
	// pace is the time between two rounds of light traffic.
	pace = 200 * time.Millisecond
	// settling lets the last acknowledgements pass before a job counts as idle.
	settling = 500 * time.Millisecond

	// These tell a hang from a slow machine, and count from the end of the faults. Too little
	// patience with the built-in costs one comparison, but with Keel it would fail the suite.
	builtInPatience = 25 * time.Second
	keelPatience    = setupTimeout + peerTimeout + time.Minute
)

var (
	longAgo     = time.Unix(1, 0)
	errFinished = errors.New("the job has finished")
	errHung     = errors.New("the job hangs")
)

// outcome is how a job ended, from the best to the worst.
type outcome int

const (
	survived outcome = iota
	failed           // with an error from a call
	hung
	crashed
	corrupted
)

func (o outcome) String() string {
	return [...]string{"survived", "failed", "hung", "crashed", "delivered wrong data"}[o]
}

// result is what came of one run.
type result struct {
	outcome outcome
	fired   []bool // by fault
	// overran says that the machine was too busy to heal a fault in time.
	overran bool
	log     string
}

// run is one schedule on one transport.
type run struct {
	schedule
	transport transport
	net       network
	job       job
	log       timeline
	tables    atomic.Int32 // numbers the nftables tables

	// ctx ends with the job. Its cause is errFinished, errRankEnded, errHung or a failure of the rig.
	ctx      context.Context
	end      context.CancelCauseFunc
	watchdog *time.Timer

	// injecting counts the faults that are not healed yet. Each writes its own element of fired.
	injecting sync.WaitGroup
	fired     []bool
	overran   atomic.Bool
}

// execute runs a schedule. An error means that the rig has failed, not the job.
func execute(s schedule, t transport) (result, error) {
	r := &run{schedule: s, transport: t, fired: make([]bool, len(s.faults))}
	r.log.start = time.Now()
	r.job.oneSided = s.oneSided && (t == keel || s.wire == nic)
	r.ctx, r.end = context.WithCancelCause(context.Background())
	r.watchdog = time.AfterFunc(keelPatience, func() { r.end(errHung) })
	defer r.watchdog.Stop()
	defer r.net.close()

	p, err := r.program()
	if err != nil {
		return result{}, err
	}
	if r.check(r.start(p)) {
		r.live()
	}
	r.end(errFinished)
	r.injecting.Wait()
	res := result{outcome: r.job.reap(&r.log), fired: r.fired, overran: r.overran.Load()}
	switch cause := context.Cause(r.ctx); {
	case errors.Is(cause, errHung):
		res.outcome = max(res.outcome, hung)
	case errors.Is(cause, errRankEnded):
		res.outcome = max(res.outcome, failed)
	case !errors.Is(cause, errFinished):
		err = cause
	}
	err = errors.Join(err, p.finish(res.outcome))
	res.log = r.log.String()
	if err != nil {
		return res, fmt.Errorf("the rig failed under %s: %w\n%s", t, err, res.log)
	}
	return res, nil
}

// check ends the run if the rig has failed, and reports whether all is well.
func (r *run) check(err error) bool {
	if err != nil {
		r.end(err)
	}
	return err == nil
}

// sleep ends early with ctx, and reports whether that is still going.
func sleep(ctx context.Context, d time.Duration) bool {
	select {
	case <-ctx.Done():
	case <-time.After(d):
	}
	return ctx.Err() == nil
}

func (r *run) start(p program) error {
	if err := r.net.build(r.schedule); err != nil {
		return err
	}
	for index, cmd := range p.commands {
		if err := r.startHost(index, cmd); err != nil {
			return err
		}
	}
	for _, k := range r.job.ranks {
		if _, err := k.ask("hello"); err != nil {
			return fmt.Errorf("a rank did not start: %w", err)
		}
	}
	for index, p := range r.job.processes {
		if err := r.impose(r.net.hosts[index], p); err != nil {
			return err
		}
	}
	return nil
}

// live takes the job through its life. Once the run has ended, each step returns at once.
func (r *run) live() {
	// A proxy takes only connections that are made after it has started.
	for i, f := range r.faults {
		if f.kind.is(relays) {
			r.healAtTheEnd(i, r.begin(f))
		}
	}
	r.listen()
	if r.stage != setUp {
		r.connect()
		r.order("round")
	}
	switch r.stage {
	case growth:
		r.listen()
	case idle:
		sleep(r.ctx, settling)
	}

	over := r.unleash()
	if r.stage.connects() {
		r.connect()
	}
	switch r.stage {
	case leaving:
	case idle:
		<-over.Done()
	default:
		r.work(over)
	}
	if r.stage != leaving {
		// What a fault has set off may end the job after the fault is gone.
		r.order("round")
		sleep(r.ctx, time.Second)
	}
	r.order("round", "close")
	if r.ctx.Err() == nil {
		for _, p := range r.job.processes {
			defer context.AfterFunc(r.ctx, func() { _ = p.cmd.Process.Kill() })()
			p.await(unix.WEXITED)
		}
	}
}

// work runs rounds until the faults are over.
func (r *run) work(over context.Context) {
	for over.Err() == nil {
		r.order("round")
		if !r.heavy {
			sleep(r.ctx, pace)
		}
	}
}

// unleash begins the faults at 0, and then starts the clock. Its result ends once all faults are over.
func (r *run) unleash() context.Context {
	r.watchdog.Reset(keelPatience)
	onset := time.Now()
	healers := make([]healer, len(r.faults))
	for i, f := range r.faults {
		if f.at == 0 && !f.kind.is(relays) && r.ctx.Err() == nil {
			healers[i] = r.begin(f)
		}
	}
	r.log.printf("%s begins", r.stage)
	var active sync.WaitGroup
	for i, f := range r.faults {
		active.Go(func() {
			if f.at > 0 && sleep(r.ctx, f.at) {
				healers[i] = r.begin(f)
			}
			if healers[i] != nil {
				r.endure(i, healers[i], onset)
			}
		})
	}
	over, finish := context.WithCancel(r.ctx)
	r.injecting.Go(func() {
		active.Wait()
		r.watchdog.Reset(map[transport]time.Duration{builtIn: builtInPatience, keel: keelPatience}[r.transport])
		finish()
	})
	return over
}

func (r *run) begin(f fault) healer {
	defer r.log.printf("began: %s", f.kind.name)
	return f.kind.inject(r, f)
}

// endure lets a fault that has begun run its course.
func (r *run) endure(i int, heal healer, onset time.Time) {
	f := r.faults[i]
	sleep(r.ctx, f.lasts)
	if f.kind.is(permanent) {
		r.healAtTheEnd(i, heal)
		return
	}
	r.fired[i] = heal()
	r.log.printf("over: %s", f.kind.name)
	if time.Since(onset) > r.latestHealing(f) {
		r.overran.Store(true)
	}
}

func (r *run) healAtTheEnd(i int, heal healer) {
	r.injecting.Go(func() {
		<-r.ctx.Done()
		r.fired[i] = heal()
	})
}
