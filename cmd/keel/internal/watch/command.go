// Package watch is "keel stat": running instances of the plugin, seen from outside.
package watch

import (
	"context"
	"errors"
	"fmt"
	"sync"
	"time"

	"keel/cmd/keel/internal/ui"
	"keel/internal/gather"
	"keel/internal/stat"
	"keel/internal/task"
)

// ErrNoProcess says that there is nothing to show.
var ErrNoProcess = errors.New("no process is using Keel")

// Command is the command line.
type Command struct {
	Job           bool           `help:"Show the whole job: every process that those on this host can reach through their connections."`
	PID           []int          `short:"p" name:"pid" help:"Read only these processes, or with --job start from them. By default: yours, or as root everyone's."`
	AllNamespaces bool           `help:"As root, also read the processes in other network namespaces, such as those of containers."`
	Strict        bool           `help:"Exit with status 1 if anything needs attention. --watch then ends at the first finding."`
	Interval      *time.Duration `short:"i" placeholder:"1s" help:"The time between the two samples that give rates and waits. With --job the default is 2s."`
	Timeout       time.Duration  `default:"3s" help:"How long a process may take to answer."`
	Watch         bool           `short:"w" xor:"mode" help:"Repeat until interrupted."`
	Count         int            `short:"n" xor:"mode" placeholder:"N" help:"Repeat this often."`
	Prometheus    bool           `xor:"mode" help:"Print the counters in Prometheus' text format."`
	Listen        string         `xor:"mode" placeholder:"HOST:PORT" help:"Serve the counters at /metrics, to anyone who can reach that address."`

	out *ui.Output
	// warned has the texts of the warnings so far.
	warned sync.Map
}

func (c *Command) interval() time.Duration {
	switch {
	case c.Interval != nil:
		return *c.Interval
	case c.Job:
		return 2 * time.Second
	}
	return time.Second
}

// Validate is called by the parser.
func (c *Command) Validate() error {
	switch {
	case c.interval() <= 0 || c.Timeout <= 0 || c.Count < 0:
		return errors.New("--interval, --timeout and --count must be positive")
	case c.Job && max(c.interval(), c.Timeout) > gather.Longest:
		return fmt.Errorf("with --job, --interval and --timeout are at most %s", gather.Longest)
	case (c.Job || c.Strict) && (c.Prometheus || c.Listen != ""):
		return errors.New("--job and --strict do not go with Prometheus' format, which has this host's counters and no findings")
	}
	return nil
}

// Run shows the instances.
func (c *Command) Run(ctx context.Context, out *ui.Output) error {
	c.out = out
	switch {
	case out.JSON && (c.Prometheus || c.Listen != ""):
		return ui.UsageError("choose one of --json and Prometheus' format")
	case c.Listen != "":
		return c.serve(ctx, out)
	case c.Prometheus:
		return c.writeMetrics(ctx, out)
	case c.Job:
		return c.show(out, func() (*view, error) { return c.gatherJob(ctx) })
	}
	request := stat.Request{Watch: c.interval()}
	before, err := c.sample(ctx, request)
	if err != nil {
		return err
	}
	if len(before) == 0 && !c.Watch {
		return c.nothingSeen()
	}
	return c.show(out, func() (*view, error) {
		if err := task.Sleep(ctx, c.interval()); err != nil {
			return nil, err
		}
		now, err := c.sample(ctx, request)
		if err == nil && len(now) == 0 && !c.Watch {
			err = errEnded
		}
		v := compare(before, now)
		before = now
		return v, err
	})
}

var errEnded = fmt.Errorf("%w any more", ErrNoProcess)

// show prints as many views as were asked for. Each takes the interval to make.
func (c *Command) show(out *ui.Output, next func() (*view, error)) error {
	var found bool
	for shown := 0; c.Watch && (!found || !c.Strict) || shown < max(c.Count, 1); shown++ {
		v, err := next()
		switch {
		case err != nil:
			return err
		case len(v.Processes) > 0 || c.Watch:
		case shown == 0:
			return c.nothingSeen()
		default:
			return errEnded
		}
		if c.Watch {
			out.NewPage()
		}
		if err := out.Result(v, func() { v.print(out) }); err != nil {
			return err
		}
		found = found || len(v.Verdicts) > 0
	}
	if found && c.Strict {
		return ui.ErrReported
	}
	return nil
}

func (c *Command) nothingSeen() error {
	among := "those that this user may read in this network namespace"
	if len(c.PID) > 0 {
		among = "those given with --pid"
	} else if c.AllNamespaces {
		among = "those that this user may read"
	}
	return fmt.Errorf("%w, of %s; run keel stat as the job's user and in its container, or as root with --all-namespaces, and see that the job has NCCL_NET_PLUGIN=keel and not NCCL_KEEL_STAT=0", ErrNoProcess, among)
}
