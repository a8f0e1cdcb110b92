package bench

import (
	"errors"
	"fmt"
	"math"
	"slices"
	"strconv"
	"strings"

	"github.com/alecthomas/kong"
)

const maxSizes = 10000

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
	n *= unit
	if err != nil || !(n >= 1 && n <= 1<<40) {
		return fmt.Errorf("%q is not a size from 1 to 1024G, such as 8, 64K or 128M", text)
	}
	*s = size(n)
	return nil
}

// settle fills in what follows from the flags, and checks them.
func (p *Plan) settle() error {
	if p.Max == 0 {
		p.Max = max(p.Min, 8<<20)
	}
	if p.Factor == 1 && p.Step == 0 {
		p.Step = 1 << 20 // as in nccl-tests
	}
	switch {
	case p.Min > p.Max:
		return fmt.Errorf("-b %d is larger than -e %d", p.Min, p.Max)
	case p.Factor < 1 || p.Factor > 1<<20:
		return errors.New("-f must be from 1 to 1048576")
	case p.Step > 0 && (p.Max-p.Min)/p.Step >= maxSizes:
		return fmt.Errorf("steps of %d bytes make more than %d sizes; raise -i", p.Step, maxSizes)
	case p.Iters < 1 || p.Warmup < 0 || p.Checks < 0:
		return errors.New("-n must be positive, and -w and -c not negative")
	}
	if !p.movesData() {
		p.Checks = 0
	}
	return nil
}

func (p *Plan) movesData() bool { return p.Operation != "barrier" }

// counts returns the elements in a rank's buffer at each size, as whole blocks and without repeats.
func (p *Plan) counts(ranks int) (counts []int) {
	if !p.movesData() {
		return []int{0}
	}
	blocks := p.blocks(ranks)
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

// capacity returns the elements in a buffer that holds every size.
func (p *Plan) capacity(ranks int) int { return slices.Max(p.counts(ranks)) }

func (p *Plan) blocks(ranks int) int {
	if operations[p.Operation].splits {
		return ranks
	}
	return 1
}
