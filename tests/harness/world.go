// Package harness drives any version of the net, GIN and RMA tables through their C ABI,
// as NCCL does, in this process or in children.
//
// A test makes a [World] on a [Rig], takes a [Process] for each rank and opens a [Table] in it.
// Methods that stand for one plugin call return its [Result] as an error. Those of World
// combine calls, and fail the test. When the test ends, the world closes what is open, newest
// first, and checks in every process the guard bytes, the ledger, goroutines, descriptors,
// unread warnings, and the simulated NIC's objects and violations.
//
// The plugin and the environment belong to the process, so one world exists at a time and
// tests cannot be parallel. A package's TestMain must call [Main].
package harness

import (
	"errors"
	"fmt"
	"os"
	"regexp"
	"runtime"
	"runtime/pprof"
	"slices"
	"strings"
	"sync"
	"testing"
	"time"

	"go.uber.org/atomic"

	"keel/tests/simnic"
	"keel/tests/stopwatch"
)

// World is the processes of one test.
type World struct {
	T   testing.TB
	Rig Rig
	// Patience is how long a wait may take before it counts as a hang, by a [stopwatch.Watch].
	Patience time.Duration

	ranks, processes []*Process
	warningsAllowed  bool

	mu        sync.Mutex
	resources []*resource
}

// New starts a world that ends with the test.
func New(t testing.TB, rig Rig) *World {
	t.Helper()
	w := &World{T: t, Rig: rig, Patience: 20 * time.Second}
	// Clean-ups run last first, and the directories must outlive the processes.
	t.TempDir()
	t.Cleanup(w.finish)
	if rig.Builtin != nil {
		w.ranks = append(w.ranks, w.Spawn(Options{}))
		return w
	}
	log, err := ownLog()
	w.Must(err)
	w.ranks = append(w.ranks, w.adopt(&Process{rig: rig, log: log}))
	return w
}

// Process returns where a rank lives. On Keel's rigs that of rank 0 is this process.
func (w *World) Process(rank int) *Process {
	w.T.Helper()
	if !w.Rig.Separate {
		return w.ranks[0]
	}
	for len(w.ranks) <= rank {
		w.ranks = append(w.ranks, w.Spawn(Options{}))
	}
	return w.ranks[rank]
}

// Spawn returns a child. If its rig has simulated hardware, the child has its own.
func (w *World) Spawn(opts Options) *Process {
	w.T.Helper()
	p := &Process{rig: w.Rig}
	if opts.Rig != nil {
		p.rig = *opts.Rig
	}
	p.rig = p.rig.With(opts.Env...)
	p.reusable = p.rig.Builtin == nil && p.rig.NIC == nil && !opts.Isolated && opts.Wrapper == nil
	if last := len(idle) - 1; p.reusable && last >= 0 {
		p.child, idle = idle[last], idle[:last]
	} else {
		var env []string
		if p.rig.NIC != nil {
			// NCCL asks for libibverbs.so, which a library that is already loaded does not answer to.
			dir, err := simnic.Build()
			w.Must(err)
			env = append(env, "LD_LIBRARY_PATH="+dir)
		}
		var err error
		p.child, err = startChild(opts, env)
		w.Must(err)
	}
	p.log = p.child.log
	return w.adopt(p)
}

func (w *World) adopt(p *Process) *Process {
	w.T.Helper()
	p.world = w
	start := begin{Env: append([]string{"NCCL_SOCKET_IFNAME=lo"}, p.rig.Env...)}
	if p.rig.NIC != nil {
		start.NIC = p.rig.WithNIC(func(c *simnic.Config) {
			if c.Sysfs == "" {
				c.Sysfs = w.T.TempDir()
			}
		}).NIC
	}
	if err := errors.Join(p.log.clear(), p.Do(&start)); err != nil {
		if p.child != nil {
			p.child.stop()
		}
		w.T.Fatal(err)
	}
	w.processes = append(w.processes, p)
	return p
}

// NIC returns the controls of the simulated NIC in this process.
func (w *World) NIC() *simnic.NIC { return current.nic }

// AllowWarnings lets the test end with WARN lines that it has not read.
func (w *World) AllowWarnings() { w.warningsAllowed = true }

// Warnings returns the unread WARN lines of all processes.
func (w *World) Warnings() (texts []string) {
	for _, p := range w.processes {
		texts = append(texts, p.Warnings()...)
	}
	return texts
}

// AwaitWarning waits for a new warning that matches every pattern, and allows any others.
// Some, such as that of a move, come after the traffic has gone on.
func (w *World) AwaitWarning(patterns ...string) {
	w.T.Helper()
	w.AllowWarnings()
	var lines []string
	err := w.Poll(func() (bool, error) {
		lines = append(lines, w.Warnings()...)
		return len(Matching(lines, patterns...)) > 0, nil
	})
	if err != nil {
		w.T.Fatalf("want a warning that matches %q, got %q", patterns, lines)
	}
}

// Matching returns the lines that match every pattern.
func Matching(lines []string, patterns ...string) []string {
	return slices.DeleteFunc(slices.Clone(lines), func(line string) bool {
		return slices.ContainsFunc(patterns, func(p string) bool { return !regexp.MustCompile(p).MatchString(line) })
	})
}

// Must ends the test on an error.
func (w *World) Must(err error) {
	if err != nil {
		w.T.Helper()
		w.T.Fatal(err)
	}
}

// resource is something that a plugin gave and is to take back, once.
type resource struct {
	process *Process
	owner   *resource
	release func() error
	gone    atomic.Bool
}

func (p *Process) own(owner *resource, release func() error) *resource {
	r := &resource{process: p, owner: owner, release: release}
	p.world.mu.Lock()
	defer p.world.mu.Unlock()
	p.world.resources = append(p.world.resources, r)
	return r
}

// Close makes the call that gives the object back, unless it has been made.
func (r *resource) Close() error {
	if r.gone.Swap(true) {
		return nil
	}
	return r.release()
}

// Abandon leaves the object, and all that it owns, for the closing of its owner to sweep up.
func (r *resource) Abandon() { r.gone.Store(true) }

// closeAll closes what is open in one process, or in all if only is nil.
func (w *World) closeAll(only *Process) (err error) {
	var open []*resource
	w.mu.Lock()
	w.resources = slices.DeleteFunc(w.resources, func(r *resource) bool {
		if only != nil && r.process != only {
			return false
		}
		for o := r; o != nil; o = o.owner {
			if o.gone.Load() || r.process.dead.Load() {
				return true
			}
		}
		open = append(open, r)
		return true
	})
	w.mu.Unlock()
	for _, r := range slices.Backward(open) {
		err = errors.Join(err, r.Close())
	}
	return err
}

func (w *World) finish() {
	for _, p := range w.processes {
		p.Resume()
	}
	// Nothing can be freed under a call that does not return, so a hang here ends the run.
	// A stopwatch would not do, since the audit would find its descriptors.
	watchdog := time.AfterFunc(stopwatch.MaxStretch*w.Patience, func() {
		_ = pprof.Lookup("goroutine").WriteTo(os.Stderr, 2)
		panic(w.T.Name() + ": closing hangs")
	})
	defer watchdog.Stop()
	if err := w.closeAll(nil); err != nil {
		w.T.Error("closing:", err)
	}
	for i, p := range w.processes {
		if !p.dead.Load() {
			if err := p.Audit(); err != nil {
				w.T.Errorf("process %d: %v", i, err)
			}
		}
		if warnings := p.Warnings(); len(warnings) > 0 && !w.warningsAllowed && p.rig.Builtin == nil {
			w.T.Errorf("process %d gave %d unexpected warnings, the first: %s", i, len(warnings), warnings[0])
		}
	}
	for i, p := range w.processes {
		if w.T.Failed() {
			w.showLog(i, p)
		}
		switch {
		case p.child == nil:
		case p.reusable && !p.dead.Load() && !w.T.Failed():
			idle = append(idle, p.child)
		default:
			p.child.stop()
		}
	}
}

func (w *World) showLog(i int, p *Process) {
	const most = 20
	lines := p.Log()
	var text strings.Builder
	for _, line := range lines[max(0, len(lines)-most):] {
		fmt.Fprintf(&text, "\n%s %s", map[bool]string{false: "INFO", true: "WARN"}[line.Warning], line.Text)
	}
	w.T.Logf("process %d logged %d lines, ending:%s", i, len(lines), &text)
}

// ErrHang is the error of a wait that outlasted the world's patience.
var ErrHang = errors.New("no result in time")

// Poll calls step until it is done or fails. It yields between calls, and sleeps once
// the wait is not short, since the plugin's goroutines may need this very core.
func (w *World) Poll(step func() (done bool, err error)) error {
	patience := stopwatch.Patience{Limit: w.Patience}
	for start := time.Now(); ; {
		if done, err := step(); done || err != nil {
			return err
		}
		switch waited := time.Since(start); {
		case patience.Exhausted(waited):
			return ErrHang
		case waited > 200*time.Microsecond:
			time.Sleep(min(waited/16, time.Millisecond))
		default:
			runtime.Gosched()
		}
	}
}

// Each runs f for ranks 0 to n-1 at once, as collective calls need, and returns their errors.
func (w *World) Each(n int, f func(rank int) error) []error {
	w.T.Helper()
	errs, returned := make([]error, n), make(chan struct{}, n)
	for rank := range n {
		go func() {
			defer func() { returned <- struct{}{} }()
			if err := f(rank); err != nil {
				errs[rank] = fmt.Errorf("rank %d: %w", rank, err)
			}
		}()
	}
	// A rank's own Poll is to give up first, and say for what it waited.
	patience, start := stopwatch.Patience{Limit: w.Patience + w.Patience/4}, time.Now()
	for done := 0; done < n; {
		select {
		case <-returned:
			done++
		case <-time.After(time.Second):
			if !patience.Exhausted(time.Since(start)) {
				continue
			}
			_ = pprof.Lookup("goroutine").WriteTo(os.Stderr, 1)
			w.T.Fatalf("%d of %d ranks are still in their call after %v", n-done, n, w.Patience)
		}
	}
	return errs
}

// All is Each for calls that are to succeed.
func (w *World) All(n int, f func(rank int) error) {
	w.T.Helper()
	w.Must(errors.Join(w.Each(n, f)...))
}

// Advance tests each request that NCCL would test now: any one-sided one, but only the
// oldest of a net comm. Requests of one comm must be given in the order of their posting.
func Advance(requests ...*Request) (done bool, err error) {
	done = true
	var busy []*Comm
	for _, r := range requests {
		if r == nil || r.queue != nil && slices.Contains(busy, r.queue) {
			continue
		}
		finished, err := r.Test()
		if err != nil {
			return false, err
		}
		if !finished {
			done, busy = false, append(busy, r.queue)
		}
	}
	return done, nil
}

// Finish advances requests until all are done, and returns the first error.
func (w *World) Finish(requests ...*Request) error {
	return w.Poll(func() (bool, error) { return Advance(requests...) })
}

// Wait is Finish for requests that are to succeed.
func (w *World) Wait(requests ...*Request) {
	w.T.Helper()
	w.Must(w.Finish(requests...))
}
