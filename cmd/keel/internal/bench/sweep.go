package bench

import (
	"context"
	"fmt"
	"os"
	"slices"
	"time"

	"github.com/dustin/go-humanize"

	"keel/cmd/keel/internal/job"
	"keel/cmd/keel/internal/ui"
	"keel/gin"
	"keel/internal/cmem"
	"keel/internal/errs"
	"keel/internal/undo"
	"keel/internal/version"
	"keel/ncclnet"
)

// A rank's arena has a page for the signal, and then its three buffers.
const (
	elementSize  = 4
	signalOffset = 0
	headerSize   = 4096
)

func arenaSize(capacity int) int { return headerSize + 3*capacity*elementSize }

// rank is one rank's part in a run.
type rank struct {
	*gin.Group
	Plan
	operation
	step   step
	net    *ncclnet.Net
	device int
	undo   undo.Stack

	arena                   []byte
	source, result, scratch []float32
	// round changes the data for each check, so that an earlier result cannot pass.
	round int
}

func (r *rank) neighbour(distance int) int { return (r.Rank() + distance + r.Size()) % r.Size() }

func (r *rank) offset(b []float32) int {
	return int(cmem.AddrOfBytes(bytesOf(b)) - cmem.AddrOfBytes(r.arena))
}

// value returns element i of a rank's input: an integer so small that sums are exact.
func (r *rank) value(rank, i int) float32 {
	return float32((uint32(i)*0x9e3779b1>>22+uint32(37*rank+r.round))%1021 + 1)
}

func (c *Command) sweep(ctx context.Context, g *gin.Group, config gin.Config, out *ui.Output) (err error) {
	r := &rank{Group: g, Plan: c.Plan, operation: operations[c.Operation]}
	defer func() { err = errs.Join(err, r.undo.Run()) }()
	if r.net, err = ncclnet.Open(config.Net); err != nil {
		return err
	}
	r.undo.Push(r.net.Close)
	r.device, err = job.Device(r.net, config)
	if err != nil {
		return err
	}
	report, err := r.introduce(ctx)
	if err != nil {
		return err
	}
	if err := r.equip(ctx); err != nil {
		return err
	}
	leads := g.Rank() == 0
	if leads && !out.JSON {
		report.printHeader(out)
	}
	for _, count := range r.counts(g.Size()) {
		if leads {
			out.Progressf("measuring %s", humanize.IBytes(uint64(count*elementSize)))
		}
		row, err := r.row(ctx, count)
		if err != nil {
			return fmt.Errorf("%s of %d bytes: %w", c.Operation, count*elementSize, err)
		}
		report.add(row)
		if leads && !out.JSON {
			report.printRow(out, row)
		}
	}
	if leads {
		if err = out.Result(report, func() { report.printFooter(out) }); err == nil && c.Plot != "" {
			err = report.plot(c.Plot)
		}
	}
	// A launcher kills the job at the first failed rank, so none leaves before all is printed.
	if err = errs.Join(err, g.Barrier(ctx)); err == nil && report.Wrong > 0 {
		err = fmt.Errorf("%s arrived wrong", ui.Count(report.Wrong, "value"))
	}
	return err
}

// introduce returns an empty report, once all ranks are known to have the same plan.
func (r *rank) introduce(ctx context.Context) (*report, error) {
	plans, err := job.Gather(ctx, r.Group, r.Plan)
	if err != nil {
		return nil, err
	}
	if other := slices.IndexFunc(plans, func(p Plan) bool { return p != plans[0] }); other >= 0 {
		return nil, ui.UsageError(fmt.Sprintf("ranks 0 and %d were given different operations, sizes or counts", other))
	}
	host, _ := os.Hostname() // it is only a label
	members, err := job.Gather(ctx, r.Group, member{host, os.Getpid(), r.net.Devices()[r.device].Name})
	return &report{Release: version.Release, Operation: r.Operation, Transport: r.Transport(), Ranks: members, Iterations: r.Iters, Checks: r.Checks}, err
}

func (r *rank) equip(ctx context.Context) (err error) {
	n := r.capacity(r.Size())
	if r.arena, err = cmem.Map(nil, arenaSize(n)); err != nil {
		return err
	}
	r.undo.Push(func() error { return cmem.Unmap(nil, r.arena) })
	all := elementsOf(r.arena[headerSize:])
	r.source, r.result, r.scratch = all[:n], all[n:2*n], all[2*n:]
	r.step, err = r.open(ctx, r)
	return err
}

func (r *rank) row(ctx context.Context, count int) (result row, err error) {
	result = row{Bytes: count * elementSize, Count: count / r.blocks(r.Size())}
	if result.OutOfPlace, err = r.measure(ctx, r.source[:count], r.result[:count]); err == nil && r.reduces {
		result.InPlace, err = r.measure(ctx, r.result[:count], r.result[:count])
	}
	return result, err
}

// measure returns the mean time over the ranks, and the wrong values of them all.
func (r *rank) measure(ctx context.Context, from, to []float32) (*figures, error) {
	var mine figures
	for range r.Checks {
		wrong, err := r.check(ctx, from, to)
		if err != nil {
			return nil, err
		}
		mine.Wrong += wrong
	}
	// Untouched memory is one shared page, which would flatter the caches.
	if r.Checks == 0 {
		r.fill(from, to)
	}
	if _, err := r.repeat(ctx, r.Warmup, from, to); err != nil {
		return nil, err
	}
	took, err := r.repeat(ctx, r.Iters, from, to)
	if err != nil {
		return nil, err
	}
	mine.Micros = took.Seconds() * 1e6 / float64(r.Iters)
	all, err := job.Gather(ctx, r.Group, mine)
	if err != nil {
		return nil, err
	}
	var total figures
	for _, f := range all {
		total.Micros += f.Micros / float64(len(all))
		total.Wrong += f.Wrong
	}
	total.AlgBW = float64(len(from)*elementSize) / total.Micros / 1e3
	total.BusBW = total.AlgBW * r.busFactor(float64(r.Size()))
	return &total, nil
}

// repeat times n steps, which begin once every rank has let go of its buffers.
func (r *rank) repeat(ctx context.Context, n int, from, to []float32) (time.Duration, error) {
	err := r.Barrier(ctx)
	start := time.Now()
	for i := 0; i < n && err == nil; i++ {
		if err = r.step(ctx, from, to); err == nil {
			err = ctx.Err() // a step that never waits does not look
		}
	}
	return time.Since(start), err
}

func (r *rank) fill(from, to []float32) {
	r.round++
	clear(to)
	for i := range from {
		from[i] = r.value(r.Rank(), i)
	}
}

func (r *rank) check(ctx context.Context, from, to []float32) (wrong int, err error) {
	r.fill(from, to)
	if _, err := r.repeat(ctx, 1, from, to); err != nil {
		return 0, err
	}
	for i, got := range to {
		if got != r.expect(r, i, len(to)) {
			wrong++
		}
	}
	return wrong, nil
}
