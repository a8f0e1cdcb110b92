// Package doctor is "keel doctor": what Keel would make of a host, and whether data
// gets through each port and between hosts.
package doctor

import (
	"context"
	"errors"
	"maps"
	"strconv"
	"strings"
	"time"

	"keel/cmd/keel/internal/conf"
	"keel/cmd/keel/internal/job"
	"keel/cmd/keel/internal/ui"
	"keel/gin"
	"keel/internal/errs"
	"keel/internal/settings"
)

const setupTimeout = "NCCL_KEEL_SETUP_TIMEOUT"

// Command is the command line.
type Command struct {
	Local   bool          `help:"Check only this host, even under a launcher."`
	Strict  bool          `help:"Fail on warnings too."`
	Verbose bool          `short:"v" help:"Describe every host, and not only the first."`
	Timeout time.Duration `default:"10s" help:"How long a transfer between two ports may take."`
	Wait    time.Duration `default:"5m" help:"How long to wait for the other hosts, at the start and for their results."`
}

// Help is the long description.
func (*Command) Help() string {
	return `Run it with the job's environment and limits. For several hosts, start one on each:

    srun --ntasks-per-node 1 keel doctor
    mpirun -N 1 -x KEEL_RENDEZVOUS=node0:29600 keel doctor
    RANK=0 WORLD_SIZE=2 KEEL_RENDEZVOUS=node0:29600 keel doctor    # and RANK=1 on the other`
}

// Validate is called by the parser.
func (c *Command) Validate() error {
	if min(c.Timeout, c.Wait) <= 0 || max(c.Timeout, c.Wait) > time.Hour {
		return errors.New("--timeout and --wait must be positive, and at most 1h")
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

	config, err := gin.ConfigFromEnv()
	if c.Local || errors.Is(err, gin.ErrNoLauncher) || err == nil && config.Size == 1 {
		return c.conclude(out, []*host{h}, nil, true)
	}
	if err != nil {
		h.Findings.adopt(fault, "cluster", err.Error(), "Correct the launcher's variables, or give --local to check this host alone.")
		return c.conclude(out, []*host{h}, nil, true)
	}
	h.Rank = config.Rank
	out.Progressf("waiting for %s", ui.Count(config.Size-1, "other host"))
	// The hosts confer over TCP, since RDMA is what is in doubt.
	config.Net.Env = with(env, "NCCL_KEEL_TRANSPORT", "tcp", setupTimeout, seconds(c.Wait))
	var concluded bool
	err = job.Launched(ctx, config, out, min(job.Patience, c.Wait/2), func(ctx context.Context, g *gin.Group) error {
		hosts, paths, err := rails.tryCluster(ctx, g, h, out)
		if err != nil {
			return err
		}
		concluded = true
		// A launcher kills the job at the first failed rank, so none leaves before all is printed.
		return errs.Join(c.conclude(out, hosts, paths, g.Rank() == 0), g.Barrier(ctx))
	})
	if concluded || ctx.Err() != nil {
		return err
	}
	h.Findings.addf(fault, "cluster", "Start keel doctor on every host, and see that they reach each other by TCP on the first interface that each has chosen; NCCL_SOCKET_IFNAME names it. --local checks this host alone.",
		"the hosts could not confer: %s", strings.ReplaceAll(err.Error(), setupTimeout, "--wait"))
	return c.conclude(out, []*host{h}, nil, true)
}

func (c *Command) conclude(out *ui.Output, hosts []*host, paths []path, speak bool) error {
	r := newReport(hosts, paths)
	r.OK = r.count(fault) == 0 && (!c.Strict || r.count(warning) == 0)
	if speak {
		if err := out.Result(r, func() { r.print(out, c.Verbose) }); err != nil {
			return err
		}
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

func seconds(d time.Duration) string { return strconv.FormatFloat(d.Seconds(), 'f', -1, 64) }
