package gin

import "keel/gin/internal/engine"

// Segment is a run of bytes.
type Segment struct{ Offset, Size int }

func copySegments(segments []Segment) []engine.Segment {
	copied := make([]engine.Segment, len(segments))
	for i, s := range segments {
		copied[i] = engine.Segment(s)
	}
	return copied
}

// Span is some bytes of a window, in order. It means this rank's part on the local
// side of an operation, and the peer's on the other. The zero Span is empty.
type Span struct{ span engine.Span }

// Span returns contiguous bytes.
func (w *Window) Span(offset, size int) Span { return w.Strided(offset, size, size, 1) }

// Strided returns count blocks of size bytes, whose starts lie stride apart.
func (w *Window) Strided(offset, size, stride, count int) Span {
	return Span{w.orNil().Strided(offset, size, stride, count)}
}

// Segments returns the segments, one after another.
func (w *Window) Segments(segments ...Segment) Span {
	return Span{w.orNil().Listed(copySegments(segments))}
}

// Word is an aligned 64-bit counter in a window.
type Word struct{ word engine.Word }

// Word returns the counter at an offset.
func (w *Window) Word(offset int) Word { return Word{w.orNil().Word(offset)} }

// orNil leaves a missing window for the operation to refuse.
func (w *Window) orNil() *engine.Window {
	if w == nil {
		return nil
	}
	return w.window
}
