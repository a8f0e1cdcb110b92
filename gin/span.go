package gin

import (
	"slices"
	"sync/atomic"

	"keel/internal/cmem"
	"keel/internal/datapath"
	"keel/internal/errs"
)

// Segment is a run of bytes.
type Segment struct{ Offset, Size int }

// within reports whether the segment lies in room bytes.
func (s Segment) within(room int) bool {
	return s.Offset >= 0 && s.Size >= 0 && s.Offset <= room && s.Size <= room-s.Offset
}

// Span is some bytes of a window, in order. It means this rank's part on the local
// side of an operation, and the peer's on the other. The zero Span is empty.
type Span struct {
	window        *Window
	first         Segment
	stride, count int
	segments      []Segment
}

// Span returns contiguous bytes.
func (w *Window) Span(offset, size int) Span { return w.Strided(offset, size, size, 1) }

// Strided returns count blocks of size bytes, whose starts lie stride apart.
func (w *Window) Strided(offset, size, stride, count int) Span {
	return Span{window: w, first: Segment{offset, size}, stride: stride, count: count}
}

// Segments returns the segments, one after another.
func (w *Window) Segments(segments ...Segment) Span {
	return Span{window: w, count: len(segments), segments: slices.Clone(segments)}
}

func (s *Span) at(i int) Segment {
	if s.segments != nil {
		return s.segments[i]
	}
	return Segment{s.first.Offset + i*s.stride, s.first.Size}
}

// measure returns the number of bytes, if they all lie in room.
func (s *Span) measure(side string, room int) (total int, err error) {
	outside := func(i int) error {
		return errs.Argument.Errorf("block %d, of %d bytes at offset %d, lies outside the %s window of %d bytes", i, s.at(i).Size, s.at(i).Offset, side, room)
	}
	for i, segment := range s.segments {
		if total += segment.Size; !segment.within(room) {
			return 0, outside(i)
		}
	}
	switch last := s.count - 1; {
	case s.segments != nil || s.count == 0:
		return total, nil
	case s.count < 0 || s.stride < 0 || last > 0 && s.stride < s.first.Size:
		return 0, errs.Argument.Errorf("%d blocks of %d bytes with a stride of %d on the %s side", s.count, s.first.Size, s.stride, side)
	case !s.first.within(room):
		return 0, outside(0)
	case s.stride > 0 && last > (room-s.first.Offset-s.first.Size)/s.stride:
		return 0, outside(last)
	}
	return s.count * s.first.Size, nil
}

// cursor is a position in a span.
type cursor struct {
	Span
	index, used int
}

// run returns the contiguous bytes at the cursor. Some must be left.
func (c *cursor) run() (datapath.Place, int) {
	for c.at(c.index).Size == c.used {
		c.index, c.used = c.index+1, 0
	}
	s := c.at(c.index)
	if c.segments == nil && c.stride == s.Size {
		s.Size *= c.count // the blocks touch, so they go as one
		c.first.Size, c.count = s.Size, 1
	}
	return datapath.Place{Window: c.window.c, Offset: uint64(s.Offset + c.used)}, s.Size - c.used
}

// Word is an aligned 64-bit counter in a window.
type Word struct {
	window *Window
	offset int
}

// Word returns the counter at an offset.
func (w *Window) Word(offset int) Word { return Word{w, offset} }

// check returns why n words from this one are not all in a rank's part.
func (w Word) check(rank, n int) error {
	if !(Segment{w.offset, 8 * n}).within(w.window.Size(rank)) {
		return errs.Argument.Errorf("%d bytes at offset %d lie outside rank %d's window of %d bytes", 8*n, w.offset, rank, w.window.Size(rank))
	}
	if addr := w.window.c.On(rank).Addr; (addr+cmem.Addr(w.offset))%8 != 0 {
		return errs.Argument.Errorf("offset %d of the window at %s on rank %d is not aligned to 8 bytes", w.offset, addr, rank)
	}
	return nil
}

// local returns this rank's counter.
func (w Word) local(g *Group) (*atomic.Uint64, error) {
	if err := g.owns(w.window); err != nil {
		return nil, err
	}
	if w.window.memory.GPU {
		return nil, errs.Argument.Errorf("a word in GPU memory can be read only by the GPU")
	}
	return cmem.At[atomic.Uint64](w.window.memory.Addr + cmem.Addr(w.offset)), w.check(g.rank, 1)
}

// owns returns why w cannot be used on the group.
func (g *Group) owns(w *Window) error {
	if w == nil || w.group != g || w.closed.Load() {
		return errs.Argument.Errorf("a window is missing, closed, or of another group")
	}
	return nil
}
