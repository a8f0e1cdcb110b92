// Package doctor is "keel doctor": what Keel would make of a host, and whether data
// gets through each port and between hosts.
package doctor

import (
	"context"
	"errors"
	"fmt"
	"maps"
	"os"
	"time"

	"keel/cmd/keel/internal/conf"
	"keel/cmd/keel/internal/confer"
	"keel/cmd/keel/internal/ui"
	"keel/internal/launcher"
	"keel/internal/logging"
	"keel/internal/meet"
	"keel/internal/settings"
	"keel/internal/task"
)

const (
	defaultWait = 5 * time.Minute
	defaultLull = 30 * time.Second
	// margin is how long a message between hosts may take, beyond the work that it waits for.
	margin = 10 * time.Second

	cannotConfer = "Start keel doctor on every host, and see that each reaches the rendezvous by TCP; KEEL_RENDEZVOUS moves it. --wait waits longer, and --local checks this host alone."
)

// Command is the command line.
type Command struct {
	Local   bool           `help:"Check only this host, even under a launcher."`
	Strict  bool           `help:"Fail on warnings too."`
	Verbose bool           `short:"v" help:"Describe every host, and not only the first."`
	Timeout time.Duration  `default:"10s" help:"How long a transfer between two ports may take."`
	Wait    *time.Duration `placeholder:"5m" help:"How long to wait for the other hosts, at the start and for their results. Without it, once most have come they go on after 30 s in which no other has."`
	Peers   int            `default:"64" help:"How many other hosts each one tries, at most."`
}

func (c *Command) wait() time.Duration {
	if c.Wait == nil {
		return defaultWait
	}
	return *c.Wait
}

// lull returns how long the hosts wait for a missing one once most have come, or 0 for all of --wait.
func (c *Command) lull() time.Duration {
	if c.Wait == nil {
		return defaultLull
	}
	return 0
}

// waitContext bounds a wait for other hosts, who have some work to do first.
func (c *Command) waitContext(ctx context.Context, work time.Duration) (context.Context, context.CancelFunc) {
	return task.Timeout(ctx, c.wait()+work, c.expired())
}

func (c *Command) expired() error { return fmt.Errorf("--wait (%s) ran out", c.wait()) }

// Help is the long description.
func (*Command) Help() string {
	return `Run it with the job's environment and limits. For several hosts, start one on each:

    srun --ntasks-per-node 1 keel doctor
    mpirun -N 1 -x KEEL_RENDEZVOUS=node0:29600 keel doctor         # Open MPI
    mpirun -ppn 1 -hosts node0,node1 keel doctor                   # MPICH, Intel MPI
    RANK=0 WORLD_SIZE=2 KEEL_RENDEZVOUS=node0:29600 keel doctor    # and RANK=1 on the other`
}

// Validate is called by the parser.
func (c *Command) Validate() error {
	if min(c.Timeout, c.wait()) <= 0 || max(c.Timeout, c.wait()) > time.Hour {
		return errors.New("--timeout and --wait must be positive, and at most 1h")
	}
	if c.Peers < 1 {
		return errors.New("--peers must be positive")
	}
	return nil
}

// Run examines, and prints on rank 0. All ranks reach the same verdict.
func (c *Command) Run(ctx context.Context, out *ui.Output) error {
	out.Progressf("examining this host")
	h, env := examine(ctx, conf.Load())
	rails := openRails(h, env, c.Timeout)
	defer rails.close()
	out.Progressf("moving data through each port")
	rails.tryLocally(ctx, h)
	if err := ctx.Err(); err != nil {
		return err
	}

	job, err := launcher.Find(os.Getenv)
	if c.Local || errors.Is(err, launcher.ErrNone) || err == nil && job.Size == 1 {
		return c.conclude(out, localReport(h))
	}
	if err != nil {
		h.Findings.adopt(fault, "cluster", err.Error(), "Correct the launcher's variables, or give --local to check this host alone.")
		return c.conclude(out, localReport(h))
	}
	h.Rank = job.Rank
	var ok bool
	m, err := c.locate(ctx, &job, env, out)
	switch {
	case err != nil:
	case job.Rank != 0:
		ok, err = c.follow(ctx, m, rails, h)
	default:
		var leader *confer.Leader[request, reply]
		if leader, err = confer.Lead[request, reply](ctx, m, c.lull()); err == nil {
			defer leader.Close()
			return c.lead(ctx, leader, job.Size, rails, h, out)
		}
	}
	switch {
	case ctx.Err() != nil:
		return ctx.Err()
	case err != nil:
		return c.concludeAlone(out, h, err)
	case !ok:
		return ui.ErrReported
	}
	return nil
}

// locate returns the meeting at which the hosts confer.
func (c *Command) locate(ctx context.Context, job *launcher.Job, env settings.Env, out *ui.Output) (*meet.Meeting, error) {
	m := &meet.Meeting{Job: job.ID, Purpose: confer.Purpose, Rank: job.Rank, Size: job.Size, Limit: c.wait(), Expired: c.expired()}
	m.Log = func(level logging.Level, line string) {
		if level == logging.Warn {
			out.Warnf("%s", line)
		}
	}
	s, _ := settings.Parse(env) // its problems are among the findings
	ctx, cancel := c.waitContext(ctx, 0)
	defer cancel()
	return m, job.Locate(ctx, m, &s.Socket)
}

// concludeAlone prints what a host has found that could not confer with the others.
func (c *Command) concludeAlone(out *ui.Output, h *host, why error) error {
	h.Findings.addf(fault, "cluster", cannotConfer, "the hosts could not confer: %v", why)
	return c.conclude(out, localReport(h))
}

func (c *Command) conclude(out *ui.Output, r *report) error {
	r.OK = r.count(fault) == 0 && (!c.Strict || r.count(warning) == 0)
	if err := out.Result(r, func() { r.print(out, c.Verbose) }); err != nil {
		return err
	}
	if !r.OK {
		return ui.ErrReported
	}
	return nil
}

// with returns a copy of env with further names and values.
func with(env settings.Env, pairs ...string) settings.Env {
	env = maps.Clone(env)
	for i := 0; i < len(pairs); i += 2 {
		env[pairs[i]] = pairs[i+1]
	}
	return env
}
