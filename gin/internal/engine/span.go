package engine

import (
	"sync/atomic"

	"keel/internal/cmem"
	"keel/internal/datapath"
	"keel/internal/errs"
)

// wordSize is that of a signal.
const wordSize = 8

// Segment is a run of bytes.
type Segment struct{ Offset, Size int }

// Within reports whether the segment lies in room bytes.
func (s Segment) Within(room int) bool {
	return s.Offset >= 0 && s.Size >= 0 && s.Offset <= room && s.Size <= room-s.Offset
}

// Span is some blocks of a window, in order: either evenly spaced, or listed. The zero Span is empty.
type Span struct {
	window        *Window
	first         Segment
	stride, count int
	listed        []Segment
}

// Span returns contiguous bytes. Like the methods below it takes a nil window, which an operation then refuses.
func (w *Window) Span(offset, size int) Span { return w.Strided(offset, size, size, 1) }

// Strided returns count blocks of size bytes, whose starts lie stride apart.
func (w *Window) Strided(offset, size, stride, count int) Span {
	return Span{window: w, first: Segment{Offset: offset, Size: size}, stride: stride, count: count}
}

// Listed returns the segments, one after another. It keeps the slice.
func (w *Window) Listed(segments []Segment) Span {
	return Span{window: w, count: len(segments), listed: segments}
}

func (s *Span) isEmpty() bool { return s.count == 0 }

func (s *Span) block(i int) Segment {
	if s.listed != nil {
		return s.listed[i]
	}
	return Segment{Offset: s.first.Offset + i*s.stride, Size: s.first.Size}
}

// measure returns the number of bytes, if they all lie in room. side is for the error.
func (s *Span) measure(side string, room int) (total int, err error) {
	outside := func(i int) error {
		return errs.Argument.Errorf("block %d, of %d bytes at offset %d, lies outside the %s window of %d bytes", i, s.block(i).Size, s.block(i).Offset, side, room)
	}
	for i, segment := range s.listed {
		if !segment.Within(room) {
			return 0, outside(i)
		}
		total += segment.Size
	}
	switch last := s.count - 1; {
	case s.listed != nil || s.isEmpty():
		return total, nil
	case s.count < 0 || s.stride < 0 || last > 0 && s.stride < s.first.Size:
		return 0, errs.Argument.Errorf("%d blocks of %d bytes with a stride of %d on the %s side", s.count, s.first.Size, s.stride, side)
	case !s.first.Within(room):
		return 0, outside(0)
	case s.stride > 0 && last > (room-s.first.Offset-s.first.Size)/s.stride:
		return 0, outside(last)
	}
	return s.count * s.first.Size, nil
}

// cursor is a position in a span: so many bytes into one of its blocks.
type cursor struct {
	span        Span
	index, used int
}

// contiguous returns the bytes from the cursor up to the next gap. Some must be left.
func (c *cursor) contiguous() (start datapath.Place, size int) {
	s := &c.span
	if s.listed == nil && s.stride == s.first.Size {
		// The blocks touch, so they go as one.
		s.first.Size *= s.count
		s.count = 1
	}
	for s.block(c.index).Size == c.used {
		c.index++
		c.used = 0
	}
	block := s.block(c.index)
	return datapath.Place{Window: s.window.data, Offset: uint64(block.Offset + c.used)}, block.Size - c.used
}

// Word is an aligned 64-bit counter in a window.
type Word struct {
	window *Window
	offset int
}

// Word returns the counter at an offset.
func (w *Window) Word(offset int) Word { return Word{window: w, offset: offset} }

// check returns why n words from this one are not all in a rank's part.
func (w Word) check(rank, n int) error {
	part := w.window.data.On(rank)
	if !(Segment{Offset: w.offset, Size: wordSize * n}).Within(int(part.Size)) {
		return errs.Argument.Errorf("%d bytes at offset %d lie outside rank %d's window of %d bytes", wordSize*n, w.offset, rank, part.Size)
	}
	if (part.Addr+cmem.Addr(w.offset))%wordSize != 0 {
		return errs.Argument.Errorf("offset %d of the window at %s on rank %d is not aligned to 8 bytes", w.offset, part.Addr, rank)
	}
	return nil
}

// Load reads this rank's counter. It needs the lock, which keeps the window from going meanwhile.
func (q *Queue) Load(w Word) (uint64, error) {
	if q.Closed() {
		return 0, ErrContextClosed
	}
	if err := q.Admit(w.window); err != nil {
		return 0, err
	}
	m := w.window.region.Memory()
	if m.GPU {
		return 0, errs.Argument.Errorf("a word in GPU memory can be read only by the GPU")
	}
	if err := w.check(q.engine.Rank, 1); err != nil {
		return 0, err
	}
	return cmem.At[atomic.Uint64](m.Addr + cmem.Addr(w.offset)).Load(), nil
}
