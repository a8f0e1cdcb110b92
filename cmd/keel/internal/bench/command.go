// Package bench is "keel bench": timed and checked operations on host memory.
package bench

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"runtime"
	"sync"

	"github.com/dustin/go-humanize"
	"github.com/prometheus/procfs"

	"keel/cmd/keel/internal/conf"
	"keel/cmd/keel/internal/job"
	"keel/cmd/keel/internal/ui"
	"keel/gin"
)

const maxLocalRanks = 256

// Command is the command line.
type Command struct {
	Plan   `embed:""`
	Ranks  *int   `name:"np" placeholder:"N" help:"Run this many ranks here; also spelt -np. Without it, the rank comes from mpirun, srun or torchrun, or else 2 run here."`
	Device string `placeholder:"NAME" default:"0" help:"The NIC or interface, by its name or its number in keel doctor. Several joined by + are fused."`
	Plot   string `placeholder:"FILE" help:"Draw time and bandwidth in a .png, .svg or .pdf file."`
	// GPUs is on nearly every command line of nccl-tests.
	GPUs int `short:"g" name:"ngpus" default:"1" hidden:""`
}

// Help is the long description.
func (*Command) Help() string {
	return `sendrecv and allreduce use two-sided connections in a ring; alltoall and put are one-sided.

    keel bench allreduce -np 4 -b 8 -e 128M -f 2 --plot allreduce.png
    srun -N 2 keel bench sendrecv --device eth0+eth1`
}

// Validate is called by the parser.
func (c *Command) Validate() error {
	switch {
	case c.Ranks != nil && (*c.Ranks < 1 || *c.Ranks > maxLocalRanks):
		return fmt.Errorf("-np must be from 1 to %d", maxLocalRanks)
	case c.GPUs != 1:
		return errors.New("-g must be 1, since no GPU is used; -np N runs N ranks here")
	case c.Plot != "" && !c.movesData():
		return errors.New("a barrier has no sizes to plot")
	}
	return cmp.Or(c.settle(), checkPlotFormat(c.Plot))
}

// Run measures, and fails if any data was wrong.
func (c *Command) Run(ctx context.Context, out *ui.Output) error {
	config, err := gin.ConfigFromEnv()
	var local int
	switch {
	case c.Ranks != nil && config.Size > 1:
		return ui.UsageError("a launcher has already started the ranks; leave -np out")
	case c.Ranks != nil:
		local, config = *c.Ranks, gin.Config{Size: *c.Ranks}
	case errors.Is(err, gin.ErrNoLauncher):
		local, config = 2, gin.Config{Size: 2}
	case err != nil:
		return err
	}
	if err := checkRoom(max(local, 1) * arenaSize(c.capacity(config.Size))); err != nil {
		return err
	}
	var warned sync.Map
	config.Net.Env = conf.Load().Env
	config.Net.Log = func(warning bool, line string) {
		if _, before := warned.LoadOrStore(line, true); warning && !before {
			out.Warnf("%s", line)
		}
	}
	if err := chooseDevice(c.Device, &config); err != nil {
		return err
	}
	sweep := func(ctx context.Context, g *gin.Group) error { return c.sweep(ctx, g, config, out) }
	if local == 0 {
		return job.Launched(ctx, config, sweep)
	}
	if cpus := runtime.GOMAXPROCS(0); local > cpus {
		out.Warnf("%d ranks share %s, so the times include waiting for one", local, ui.Count(cpus, "CPU"))
	}
	return job.Local(ctx, config, sweep)
}

// checkRoom keeps a mistyped size from waking the kernel's out-of-memory killer.
func checkRoom(need int) error {
	proc, err := procfs.NewDefaultFS()
	if err != nil {
		return nil
	}
	if info, err := proc.Meminfo(); err == nil && info.MemAvailableBytes != nil && uint64(need) > *info.MemAvailableBytes {
		return ui.UsageError(fmt.Sprintf("the buffers need %s, and this host has %s free; lower -e", humanize.IBytes(uint64(need)), humanize.IBytes(*info.MemAvailableBytes)))
	}
	return nil
}
