// Package watch is "keel stat": running instances of the plugin, seen from outside.
package watch

import (
	"context"
	"errors"
	"fmt"
	"time"

	"keel/cmd/keel/internal/ui"
	"keel/internal/task"
)

// ErrNoProcess says that there is nothing to show.
var ErrNoProcess = errors.New("no process is using Keel")

// Command is the command line.
type Command struct {
	PID        []int         `short:"p" name:"pid" help:"Read only these processes. By default: yours, or as root everyone's."`
	Interval   time.Duration `short:"i" default:"1s" help:"The time between the two samples that give rates."`
	Timeout    time.Duration `default:"3s" help:"How long a process may take to answer."`
	Watch      bool          `short:"w" xor:"mode" help:"Repeat until interrupted."`
	Count      int           `short:"n" xor:"mode" placeholder:"N" help:"Repeat this often."`
	Prometheus bool          `xor:"mode" help:"Print the counters in Prometheus' text format."`
	Listen     string        `xor:"mode" placeholder:"HOST:PORT" help:"Serve the counters at /metrics, to anyone who can reach that address."`
}

// Validate is called by the parser.
func (c *Command) Validate() error {
	if c.Interval <= 0 || c.Timeout <= 0 || c.Count < 0 {
		return errors.New("--interval, --timeout and --count must be positive")
	}
	return nil
}

// Run shows the instances.
func (c *Command) Run(ctx context.Context, out *ui.Output) error {
	switch {
	case out.JSON && (c.Prometheus || c.Listen != ""):
		return ui.UsageError("choose one of --json and Prometheus' format")
	case c.Listen != "":
		return c.serve(ctx, out)
	case c.Prometheus:
		return c.writeMetrics(ctx, out)
	}
	before, err := c.sample(ctx)
	if err != nil {
		return err
	}
	if len(before) == 0 && !c.Watch {
		return c.nothingSeen()
	}
	for shown := 0; c.Watch || shown < max(c.Count, 1); shown++ {
		if err := task.Sleep(ctx, c.Interval); err != nil {
			return err
		}
		now, err := c.sample(ctx)
		if err != nil {
			return err
		}
		if len(now) == 0 && !c.Watch {
			return fmt.Errorf("%w any more", ErrNoProcess)
		}
		v := compare(before, now)
		if c.Watch {
			out.NewPage()
		}
		if err := out.Result(v, func() { v.print(out) }); err != nil {
			return err
		}
		before = now
	}
	return nil
}

func (c *Command) nothingSeen() error {
	among := "those that this user may read in this network namespace"
	if len(c.PID) > 0 {
		among = "those given with --pid"
	}
	return fmt.Errorf("%w, of %s; run keel stat as the job's user and in its container, and see that the job has NCCL_NET_PLUGIN=keel and not NCCL_KEEL_STAT=0", ErrNoProcess, among)
}
