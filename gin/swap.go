package gin

import (
	"context"
	"encoding/binary"
	"errors"
	"fmt"

	"keel/internal/cmem"
	"keel/internal/errs"
	"keel/internal/task"
	"keel/internal/wire"
	"keel/ncclnet"
)

const (
	// pieceSize is each half of the scratch: one to send from, one to receive into.
	pieceSize = 32 << 10
	maxRound  = 1 << 30
)

// callKind lets ranks notice that they are not making the same call.
type callKind uint8

const (
	callBarrier callKind = iota
	callAllgather
	callRegister
	callContext
	callFence
	callConnect
)

func (k callKind) String() string {
	if names := [...]string{"a barrier", "an allgather", "a registration", "the creation of a context", "a fence", "the forming of the group"}; int(k) < len(names) {
		return names[k]
	}
	return fmt.Sprintf("a call of kind %d", uint8(k))
}

// parcel is what one rank sends another in a round. Its length goes before it.
type parcel struct {
	kind   callKind
	number uint64
	blocks [][]byte
}

func (p *parcel) Code(c *wire.Coder) {
	wire.Int(c, &p.kind)
	wire.Int(c, &p.number)
	wire.List(c, &p.blocks, maxRound, func(b *[]byte, c *wire.Coder) { c.Bytes(b, maxRound) })
}

// call is a collective call in progress.
type call struct {
	*Group
	ctx    context.Context
	kind   callKind
	number uint64
	// peer is the rank that was being dealt with when an error arose.
	peer int
}

// begin starts a call, which is to be finished even if this fails.
func (g *Group) begin(ctx context.Context, kind callKind) (*call, error) {
	g.collective.Lock()
	return &call{g, ctx, kind, g.calls.Add(1), g.rank}, g.Err()
}

// finish is the one way out of a call. After an error it releases whatever is still
// posted, and returns the group's first failure and not one that followed from it.
func (c *call) finish(err error) error {
	defer c.collective.Unlock()
	if err == nil {
		c.finished = c.number
		return nil
	}
	return fmt.Errorf("%s on %s failed: %w", c.kind, c.Group, c.blame(c.peer, err))
}

// swap sends blocks down a round's link, and returns as many from above.
func (c *call) swap(round int, blocks [][]byte) ([][]byte, error) {
	body := wire.Encode(&parcel{c.kind, c.number, blocks})
	if c.peer = c.rank; len(body) > maxRound {
		return nil, errs.Argument.Errorf("%d bytes in one round; at most %d fit", len(body), maxRound)
	}
	ln := &c.links[round]
	out := outflow{ln: ln, scratch: c.scratch[:pieceSize], left: append(binary.LittleEndian.AppendUint32(nil, uint32(len(body))), body...)}
	in := inflow{ln: ln, scratch: c.scratch[pieceSize:]}
	ctx, cancel := c.deadline(c.ctx, round+1)
	defer cancel()
	step := c.assisting(ctx, func() (bool, error) { return c.advance(round, &out, &in) })
	for !out.done() || !in.done() {
		// Each piece that moves starts the wait afresh, so that a long parcel meets no long pause.
		if err := task.Poll(ctx, step); err != nil {
			if c.ctx.Err() != nil && errors.Is(err, context.Cause(c.ctx)) {
				c.peer = c.rank
			}
			return nil, err
		}
	}
	var p parcel
	c.peer = c.above(round)
	switch err := wire.Decode(in.got[4:], &p); {
	case err != nil:
		return nil, errs.Remote.Errorf("its message is damaged: %w", err)
	case p.kind != c.kind || p.number != c.number || len(p.blocks) != len(blocks):
		return nil, errs.Usage.Errorf("its call %d is %s, but on rank %d call %d is %s; all ranks must make the same calls in the same order", p.number, p.kind, c.rank, c.number, c.kind)
	}
	return p.blocks, nil
}

// advance reports whether a piece has moved.
func (c *call) advance(round int, out *outflow, in *inflow) (moved bool, err error) {
	if c.peer = c.above(round); !in.done() {
		if moved, err = in.advance(); err != nil {
			return false, err
		}
	}
	if !out.done() {
		sent, err := out.advance()
		if moved = moved || sent; err != nil || in.done() {
			c.peer = c.below(round)
			return moved, err
		}
	}
	if moved {
		return true, nil
	}
	if rank, absent := c.presence.Absent(c.number); absent && c.Err() == nil {
		c.peer = rank
		return false, gone("without finishing %s", c.kind)
	}
	return false, c.Err()
}

// outflow sends a parcel, a piece at a time.
type outflow struct {
	ln      *link
	scratch []byte
	left    []byte
	filled  int
	request *ncclnet.Request
}

func (f *outflow) done() bool { return len(f.left) == 0 }

func (f *outflow) advance() (moved bool, err error) {
	if f.filled == 0 {
		f.filled = copy(f.scratch, f.left)
	}
	if f.request == nil {
		if f.request, err = f.ln.to.Send(ncclnet.Buffer{Addr: cmem.AddrOfBytes(f.scratch), Size: f.filled, Region: f.ln.toRegion}); f.request == nil {
			return false, err
		}
	}
	if moved, err = f.request.Test(nil); moved {
		f.left, f.filled, f.request = f.left[f.filled:], 0, nil
	}
	return moved, err
}

// inflow receives a parcel.
type inflow struct {
	ln      *link
	scratch []byte
	got     []byte
	request *ncclnet.Request
}

func (f *inflow) size() int  { return int(binary.LittleEndian.Uint32(f.got)) }
func (f *inflow) done() bool { return len(f.got) >= 4 && len(f.got)-4 >= f.size() }

func (f *inflow) advance() (moved bool, err error) {
	if f.request == nil {
		if f.request, err = f.ln.from.Receive(ncclnet.Buffer{Addr: cmem.AddrOfBytes(f.scratch), Size: len(f.scratch), Region: f.ln.fromRegion}); f.request == nil {
			return false, err
		}
	}
	var size [1]int
	if moved, err = f.request.Test(size[:]); !moved {
		return false, err
	}
	if f.got, f.request = append(f.got, f.scratch[:size[0]]...), nil; len(f.got) < 4 || f.size() > maxRound {
		return false, errs.Remote.Errorf("its message is damaged")
	}
	return true, nil
}
