// Package bench is "keel bench": timed and checked operations on host memory.
package bench

import (
	"context"
	"errors"
	"fmt"
	"math"
	"strconv"
	"strings"
	"sync"

	"github.com/alecthomas/kong"
	"github.com/dustin/go-humanize"
	"github.com/prometheus/procfs"

	"keel/cmd/keel/internal/conf"
	"keel/cmd/keel/internal/job"
	"keel/cmd/keel/internal/ui"
	"keel/gin"
)

const (
	maxLocalRanks = 256
	maxSizes      = 10000
)

// Plan is what all ranks must agree on.
type Plan struct {
	Operation string `arg:"" enum:"sendrecv,allreduce,alltoall,put,barrier" help:"sendrecv, allreduce, alltoall, put or barrier."`
	Min       size   `short:"b" name:"minbytes" default:"8" help:"The first size. K, M and G are powers of 1024."`
	Max       size   `short:"e" name:"maxbytes" placeholder:"SIZE" help:"The last size (8M, or the first if that is larger)."`
	Factor    int    `short:"f" name:"stepfactor" default:"2" help:"Multiply the size by this."`
	Step      size   `short:"i" name:"stepbytes" placeholder:"SIZE" help:"Add this to the size instead."`
	Iters     int    `short:"n" default:"20" help:"Timed operations at each size."`
	Warmup    int    `short:"w" name:"warmup_iters" default:"5" help:"Untimed operations before them."`
	Checks    int    `short:"c" name:"check" default:"1" help:"Checked operations at each size."`
}

// Command is the command line.
type Command struct {
	Plan   `embed:""`
	Ranks  int    `name:"np" placeholder:"N" help:"Run this many ranks here; also spelt -np. Without it, the rank comes from mpirun, srun or torchrun, or else 2 run here."`
	Device int    `placeholder:"N" help:"The NIC or interface, by its number in keel doctor."`
	Plot   string `placeholder:"FILE" help:"Draw time and bandwidth in a .png, .svg or .pdf file."`
}

// Help is the long description.
func (*Command) Help() string {
	return `sendrecv and allreduce use two-sided connections in a ring; alltoall and put are one-sided.

    keel bench allreduce -np 4 -b 8 -e 128M -f 2 --plot allreduce.png
    srun -N 2 keel bench sendrecv --device 1`
}

// size is a number of bytes.
type size int

// Decode is called by the parser.
func (s *size) Decode(c *kong.DecodeContext) error {
	var text string
	if err := c.Scan.PopValueInto("size", &text); err != nil {
		return err
	}
	number, unit := strings.TrimSuffix(strings.TrimSuffix(strings.ToUpper(text), "IB"), "B"), 1.0
	for i, suffix := range []string{"K", "M", "G"} {
		if rest, ok := strings.CutSuffix(number, suffix); ok {
			number, unit = rest, math.Pow(1024, float64(i+1))
			break
		}
	}
	n, err := strconv.ParseFloat(number, 64)
	if n *= unit; err != nil || !(n >= 1 && n <= 1<<40) {
		return fmt.Errorf("%q is not a size from 1 to 1024G, such as 8, 64K or 128M", text)
	}
	*s = size(n)
	return nil
}

// Validate is called by the parser.
func (c *Command) Validate() error {
	if c.Max == 0 {
		c.Max = max(c.Min, 8<<20)
	}
	switch {
	case c.Min > c.Max:
		return fmt.Errorf("-b %d is larger than -e %d", c.Min, c.Max)
	case c.Step == 0 && (c.Factor < 2 || c.Factor > 1<<20):
		return errors.New("-f must be from 2 to 1048576, unless -i gives a step")
	case c.Step > 0 && (c.Max-c.Min)/c.Step >= maxSizes:
		return fmt.Errorf("-i %d makes more than %d sizes", c.Step, maxSizes)
	case c.Iters < 1 || c.Warmup < 0 || c.Checks < 0:
		return errors.New("-n must be positive, and -w and -c not negative")
	case c.Ranks < 0 || c.Ranks > maxLocalRanks:
		return fmt.Errorf("-np must be from 1 to %d", maxLocalRanks)
	case c.Plot != "" && c.Operation == "barrier":
		return errors.New("a barrier has no sizes to plot")
	}
	return checkPlotFormat(c.Plot)
}

// counts returns the elements in a rank's buffer at each size, as whole blocks and without repeats.
func (p *Plan) counts(blocks int) (counts []int) {
	if p.Operation == "barrier" {
		return []int{0}
	}
	for s := p.Min; s <= p.Max; {
		if n := max(int(s)/elementSize/blocks, 1) * blocks; len(counts) == 0 || n != counts[len(counts)-1] {
			counts = append(counts, n)
		}
		if p.Step > 0 {
			s += p.Step
		} else {
			s *= size(p.Factor)
		}
	}
	return counts
}

// Run measures, and fails if any data was wrong.
func (c *Command) Run(ctx context.Context, out *ui.Output) error {
	config, err := gin.ConfigFromEnv()
	start, here := job.Launched, 1
	switch {
	case c.Ranks > 0 && config.Size > 1:
		return ui.UsageError("a launcher has already started the ranks; leave -np out")
	case c.Ranks > 0:
		start, here, config = job.Local, c.Ranks, gin.Config{Size: c.Ranks}
	case errors.Is(err, gin.ErrNoLauncher):
		start, here, config = job.Local, 2, gin.Config{Size: 2}
	case err != nil:
		return err
	}
	if err := checkRoom(here * arenaSize(c.capacity(config.Size))); err != nil {
		return err
	}
	var warned sync.Map
	config.Device, config.Net.Env = c.Device, conf.Load().Env
	config.Net.Log = func(warning bool, line string) {
		if _, before := warned.LoadOrStore(line, true); warning && !before {
			out.Warnf("%s", line)
		}
	}
	return start(ctx, config, func(ctx context.Context, g *gin.Group) error { return c.sweep(ctx, g, config, out) })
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
