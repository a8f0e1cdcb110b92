package stream

// A frame is a header, whose size and meaning are the engine's, and a payload, which may be empty.

import (
	"keel/internal/cmem"
	"keel/internal/sock"
)

const (
	// MaxFrames is how many frames leave in one system call, and MaxHeader the size of the largest header.
	MaxFrames, MaxHeader = 64, 48
	// After a payload of this size the next is likely large too, so only its header is
	// staged and the kernel copies the rest into place.
	directSize = 32 << 10
	// From this size a payload calls for [Stream.expectBulk]. Those of an extra stream are parts of such a message.
	bulkSize = 128 << 10
	// A payload up to this size is copied behind its header, which costs less than a span of its own does in the kernel.
	packedSize = 128
)

// Writer sends frames in batches.
type Writer struct {
	stream *Stream
	batch  *batch
	frames int
	// packed counts the bytes that are used in the batch's own memory.
	packed int
	// left is what the stream is yet to take of the batch.
	left         []sock.Span
	written, end Position
	flush        Attempt
}

// batch lies on the heap, since the kernel reads it by its address and a stack can move.
type batch struct {
	spans [2 * MaxFrames]sock.Span
	// packed takes the headers, and small payloads for as long as that leaves room for all headers.
	packed [MaxFrames*MaxHeader + 16*packedSize]byte
}

// Idle reports whether the stream has taken every frame. Only then may a new batch begin.
func (w *Writer) Idle() bool { return len(w.left) == 0 }

// Full reports whether the batch takes no more frames.
func (w *Writer) Full() bool { return w.frames == MaxFrames }

// Written returns how much the stream has taken.
func (w *Writer) Written() Position { return w.written }

// Add appends a frame to a batch that has not been flushed yet, and returns where the frame ends.
// A payload of [LeastLoan] or more stays lent to the stream after it has been written.
func (w *Writer) Add(header []byte, payload sock.Span) Position {
	if w.batch == nil {
		w.batch = new(batch)
	}
	if w.Idle() {
		w.left = w.batch.spans[:0]
	}
	w.frames++
	room := w.batch.packed[w.packed : len(w.batch.packed)-(MaxFrames-w.frames)*MaxHeader]
	w.end += Position(len(header)) + Position(payload.Size)
	used := copy(room, header)
	// Memory that cannot be read is left to the kernel, which says so.
	fits := payload.Size > 0 && payload.Size <= uint64(min(len(room)-used, packedSize))
	if fits && cmem.TryCopy(cmem.AddrOf(&room[used]), payload.Addr, payload.Size) {
		used += int(payload.Size)
		payload.Size = 0
	}
	w.addPacked(room[:used])
	if payload.Size > 0 {
		w.left = append(w.left, payload)
	}
	return w.end
}

// addPacked appends the next bytes of the batch's own memory, in one span with those before them if it can.
func (w *Writer) addPacked(b []byte) {
	span := sock.SpanOf(b)
	w.packed += len(b)
	if last := len(w.left) - 1; last >= 0 && w.left[last].Addr+cmem.Addr(w.left[last].Size) == span.Addr {
		w.left[last].Size += span.Size
	} else {
		w.left = append(w.left, span)
	}
}

// Flush writes what the stream takes of the batch, and reports whether that was all.
func (w *Writer) Flush() (done bool, err error) { return w.flushBatch(false) }

// FlushMore is Flush, but lets the kernel keep the end of the batch until the next Flush or [Stream.Push].
func (w *Writer) FlushMore() (done bool, err error) { return w.flushBatch(true) }

func (w *Writer) flushBatch(more bool) (done bool, err error) {
	if !w.Idle() {
		var n int
		n, err = w.stream.write(w.left, more)
		w.left = sock.Advance(w.left, n)
		w.written += Position(n)
	}
	if w.Idle() {
		w.frames, w.packed = 0, 0
	}
	return w.Idle(), err
}

// Drain waits until the stream has taken the batch; see [Stream.AwaitOutput].
func (w *Writer) Drain() error {
	if w.flush == nil {
		w.flush = w.Flush
	}
	return w.stream.AwaitOutput(w.flush)
}

// Reader takes frames apart. One read takes many small ones into a stage, from where they are
// copied out. Large payloads land in place.
type Reader struct {
	stream *Stream
	stage  []byte
	staged []byte // the part of stage that is yet to be used
	// to is where the rest of the payload goes.
	to         sock.Span
	spans      [2]sock.Span
	headerSize int
	// large says that the last payload was, and bulk that the stream has been told to expect bulk.
	large, bulk bool
	fill        Attempt
}

// Header takes the next header if all of it is staged, and reports whether it was.
func (r *Reader) Header(into []byte) bool {
	r.headerSize = len(into)
	if len(r.staged) < len(into) {
		return false
	}
	r.staged = r.staged[copy(into, r.staged):]
	return true
}

// Expect says where the payload of the last header goes.
func (r *Reader) Expect(to sock.Span) {
	r.to, r.large = to, to.Size >= directSize
	if !r.bulk && (to.Size >= bulkSize || r.large && r.stream.config.Extra) {
		r.bulk = true
		r.stream.expectBulk()
	}
}

// Payload moves what is staged of the payload into place, and reports whether all of it is there.
func (r *Reader) Payload() bool {
	r.to, r.staged = r.to.Fill(r.staged)
	return r.to.Size == 0
}

// Fill reads once, after Header or Payload has reported false. It returns how many bytes
// came, and whether there may be more. It may write to the payload's place.
func (r *Reader) Fill() (n int, more bool, err error) {
	if r.stage == nil {
		r.stage = make([]byte, max(r.stream.config.Stage, MaxHeader))
	}
	kept, room := copy(r.stage, r.staged), len(r.stage)
	if r.large && kept < r.headerSize {
		room = r.headerSize
	}
	r.spans = [2]sock.Span{r.to, sock.SpanOf(r.stage[kept:room])}
	n, err = r.stream.read(sock.Advance(r.spans[:], 0))
	direct := min(uint64(n), r.to.Size)
	r.to, r.staged = r.to.After(direct), r.stage[:kept+n-int(direct)]
	return n, len(r.staged) == room, err
}

// Wait is Fill that waits for at least one byte; see [Stream.AwaitInput].
func (r *Reader) Wait() error {
	if r.fill == nil {
		r.fill = func() (bool, error) {
			n, _, err := r.Fill()
			return n > 0, err
		}
	}
	return r.stream.AwaitInput(r.fill)
}
