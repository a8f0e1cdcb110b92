package alltoall

import (
	"cmp"
	"fmt"
	"slices"

	"keel/gin/internal/engine"
	"keel/internal/cmem"
	"keel/internal/errs"
)

// check returns what is wrong with a plan's arguments, as far as this rank can tell.
func (p *Plan) check() error {
	m := p.mailbox
	if p.options.Algorithm > ByGet || p.options.MaxInFlight < 0 {
		return errs.Argument.Errorf("%s, with at most %d blocks in flight", p.options.Algorithm, p.options.MaxInFlight)
	}
	all := make([]placed, 0, 2*m.size)
	for _, b := range [...]*buffer{&p.send, &p.receive} {
		side := sending
		if b == &p.receive {
			side = receiving
		}
		if len(b.blocks) != m.size {
			return errs.Argument.Errorf("%d %s blocks for %d ranks", len(b.blocks), side, m.size)
		}
		for rank, block := range b.blocks {
			here := placed{block: block, start: cmem.AddrOfBytes(b.bytes) + cmem.Addr(block.Offset), rank: rank, side: side}
			if !block.Within(len(b.bytes)) {
				return errs.Argument.Errorf("%s does not fit the buffer of %d bytes", here, len(b.bytes))
			}
			if block.Size > 0 {
				all = append(all, here)
			}
		}
	}
	if out, in := p.send.blocks[m.rank].Size, p.receive.blocks[m.rank].Size; out != in {
		return mismatch(m.rank, m.rank, uint64(out), uint64(in))
	}
	return overlap(all)
}

func mismatch(from, to int, sent, expected uint64) error {
	return errs.Usage.Errorf("rank %d sends %d bytes to rank %d, which expects %d", from, sent, to, expected)
}

// side names a buffer in errors.
type side string

const sending, receiving side = "send", "receive"

// placed is a block and its address.
type placed struct {
	block engine.Segment
	start cmem.Addr
	rank  int
	side  side
}

func (p placed) end() cmem.Addr { return p.start + cmem.Addr(p.block.Size) }

func (p placed) String() string {
	return fmt.Sprintf("the %s block of rank %d, %d bytes at offset %d,", p.side, p.rank, p.block.Size, p.block.Offset)
}

// overlap refuses a receive block that shares a byte with any other.
func overlap(all []placed) error {
	slices.SortFunc(all, func(a, b placed) int { return cmp.Compare(a.start, b.start) })
	// These reach furthest among the blocks so far.
	var anySide, receive placed
	for _, p := range all {
		rival := receive
		if p.side == receiving {
			rival, receive = anySide, p
		}
		if p.start < rival.end() {
			return errs.Argument.Errorf("%s and %s overlap", rival, p)
		}
		if p.end() > anySide.end() {
			anySide = p
		}
	}
	return nil
}
