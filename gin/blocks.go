package gin

import (
	"cmp"
	"fmt"
	"slices"

	"keel/internal/cmem"
	"keel/internal/errs"
)

// check returns what is wrong with an alltoall's arguments, as far as this rank can tell.
func (a *Alltoall) check() error {
	g := a.context.group
	if a.options.Algorithm > ByGet || a.options.MaxInFlight < 0 {
		return errs.Argument.Errorf("%s, with at most %d blocks in flight", a.options.Algorithm, a.options.MaxInFlight)
	}
	var all []placed
	for _, s := range [...]*side{&a.send, &a.receive} {
		name := "send"
		if s == &a.receive {
			name = "receive"
		}
		if len(s.blocks) != g.size {
			return errs.Argument.Errorf("%d %s blocks for %d ranks", len(s.blocks), name, g.size)
		}
		for rank, b := range s.blocks {
			p := placed{b, cmem.AddrOfBytes(s.bytes) + cmem.Addr(b.Offset), rank, name}
			if !b.within(len(s.bytes)) {
				return errs.Argument.Errorf("%s does not fit the buffer of %d bytes", p, len(s.bytes))
			}
			if b.Size > 0 {
				all = append(all, p)
			}
		}
	}
	if out, in := a.send.blocks[g.rank].Size, a.receive.blocks[g.rank].Size; out != in {
		return mismatch(g.rank, g.rank, uint64(out), uint64(in))
	}
	return overlap(all)
}

func mismatch(from, to int, sent, expected uint64) error {
	return errs.Usage.Errorf("rank %d sends %d bytes to rank %d, which expects %d", from, sent, to, expected)
}

// placed is a block and its address.
type placed struct {
	Segment
	start cmem.Addr
	rank  int
	side  string
}

func (p placed) end() cmem.Addr { return p.start + cmem.Addr(p.Size) }

func (p placed) String() string {
	return fmt.Sprintf("the %s block of rank %d, %d bytes at offset %d,", p.side, p.rank, p.Size, p.Offset)
}

// overlap refuses a receive block that shares a byte with any other.
func overlap(all []placed) error {
	slices.SortFunc(all, func(a, b placed) int { return cmp.Compare(a.start, b.start) })
	// These reach furthest among the blocks so far.
	var anySide, receive placed
	for _, p := range all {
		rival := receive
		if p.side == "receive" {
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
