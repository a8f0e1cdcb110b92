package gin

// A collective call is ⌈log₂ N⌉ rounds. In each, a rank sends one message down a link and receives one
// from above, both a piece at a time through scratch that was registered when the group was formed.

import (
	"context"
	"encoding/binary"
	"errors"
	"fmt"

	"keel/gin/internal/presence"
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

// message is what one rank sends another in a round. Its length goes before it.
type message struct {
	kind   callKind
	number uint64
	blocks [][]byte
}

func (p *message) Code(c *wire.Coder) {
	wire.Int(c, &p.kind)
	wire.Int(c, &p.number)
	wire.List(c, &p.blocks, maxRound, func(b *[]byte, c *wire.Coder) { c.Bytes(b, maxRound) })
}

// call is a collective call in progress.
type call struct {
	group  *Group
	ctx    context.Context
	kind   callKind
	number uint64
	// peer is the rank that was being dealt with when an error arose.
	peer int
}

// begin starts a call, which is to be finished even if this fails.
func (g *Group) begin(ctx context.Context, kind callKind) (*call, error) {
	g.collective.Lock()
	return &call{group: g, ctx: ctx, kind: kind, number: g.calls.Add(1), peer: g.rank}, g.Err()
}

// finish is the one way out of a call. After an error it releases whatever is still
// posted, and returns the group's first failure and not one that followed from it.
func (c *call) finish(err error) error {
	defer c.group.collective.Unlock()
	if err == nil {
		c.group.finished = c.number
		return nil
	}
	return fmt.Errorf("%s on %s failed: %w", c.kind, c.group, c.group.blame(c.peer, err))
}

// swap sends blocks down a round's link, and returns as many from above.
func (c *call) swap(round int, blocks [][]byte) ([][]byte, error) {
	body := wire.Encode(&message{kind: c.kind, number: c.number, blocks: blocks})
	c.peer = c.group.rank
	if len(body) > maxRound {
		return nil, errs.Argument.Errorf("%d bytes in one round; at most %d fit", len(body), maxRound)
	}
	ln := &c.group.links[round]
	out := outflow{ln: ln, scratch: c.group.scratch[:pieceSize], left: append(binary.LittleEndian.AppendUint32(nil, uint32(len(body))), body...)}
	in := inflow{ln: ln, scratch: c.group.scratch[pieceSize:]}
	patience := c.group.patienceFor(round + 1)
	err := c.group.engine.Wait(c.ctx, func() (task.Progress, error) {
		moved, err := c.advance(round, &out, &in)
		if !moved && err == nil {
			err = patience.check()
		}
		return task.ProgressOf(out.done() && in.done(), moved), err
	})
	if err != nil {
		if c.ctx.Err() != nil && errors.Is(err, context.Cause(c.ctx)) {
			c.peer = c.group.rank
		}
		return nil, err
	}
	var p message
	c.peer = c.group.above(round)
	switch err := wire.Decode(in.got[4:], &p); {
	case err != nil:
		return nil, errs.Remote.Errorf("its message is damaged: %w", err)
	case p.kind != c.kind || p.number != c.number || len(p.blocks) != len(blocks):
		return nil, errs.Usage.Errorf("its call %d is %s, but on rank %d call %d is %s; all ranks must make the same calls in the same order", p.number, p.kind, c.group.rank, c.number, c.kind)
	}
	return p.blocks, nil
}

// advance reports whether a piece has moved.
func (c *call) advance(round int, out *outflow, in *inflow) (moved bool, err error) {
	c.peer = c.group.above(round)
	if !in.done() {
		if moved, err = in.advance(); err != nil {
			return false, err
		}
	}
	if !out.done() {
		sent, err := out.advance()
		moved = moved || sent
		if err != nil || in.done() {
			c.peer = c.group.below(round)
			return moved, err
		}
	}
	if moved {
		return true, nil
	}
	if rank, absent := c.group.presence.Absent(c.number); absent && c.group.Err() == nil {
		c.peer = rank
		return false, presence.Gone("without finishing %s", c.kind)
	}
	return false, c.group.Err()
}

// outflow sends a message, a piece at a time.
type outflow struct {
	ln      *roundLink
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
		f.request, err = f.ln.to.Send(ncclnet.Buffer{Addr: cmem.AddrOfBytes(f.scratch), Size: f.filled, Region: f.ln.toRegion})
		if f.request == nil {
			return false, err
		}
	}
	moved, err = f.request.Test(nil)
	if moved {
		f.left = f.left[f.filled:]
		f.filled = 0
		f.request = nil
	}
	return moved, err
}

// inflow receives a message.
type inflow struct {
	ln      *roundLink
	scratch []byte
	got     []byte
	request *ncclnet.Request
}

func (f *inflow) size() int  { return int(binary.LittleEndian.Uint32(f.got)) }
func (f *inflow) done() bool { return len(f.got) >= 4 && len(f.got)-4 >= f.size() }

func (f *inflow) advance() (moved bool, err error) {
	if f.request == nil {
		f.request, err = f.ln.from.Receive(ncclnet.Buffer{Addr: cmem.AddrOfBytes(f.scratch), Size: len(f.scratch), Region: f.ln.fromRegion})
		if f.request == nil {
			return false, err
		}
	}
	var size [1]int
	moved, err = f.request.Test(size[:])
	if !moved {
		return false, err
	}
	f.got = append(f.got, f.scratch[:size[0]]...)
	f.request = nil
	if len(f.got) < 4 || f.size() > maxRound {
		return false, errs.Remote.Errorf("its message is damaged")
	}
	return true, nil
}
