package bench

import (
	"context"
	"unsafe"

	"keel/cmd/keel/internal/job"
	"keel/cmd/keel/internal/pipe"
	"keel/gin"
	"keel/internal/errs"
	"keel/ncclnet"
)

// step does an operation once. from and to have the same length.
type step func(ctx context.Context, from, to []float32) error

// operation is something to measure.
type operation struct {
	open func(context.Context, *rank) (step, error)
	// expect returns element i of a result of n elements.
	expect func(r *rank, i, n int) float32
	// busFactor turns bytes of buffer into bytes on a rank's link.
	busFactor func(ranks float64) float64
	// reduces says that it sums, and also works in place. splits says that the buffer has a block for each rank.
	reduces, splits bool
}

var operations = map[string]operation{
	"sendrecv":  {open: openSendRecv, expect: fromPrevious, busFactor: whole},
	"put":       {open: openPut, expect: fromPrevious, busFactor: whole},
	"barrier":   {open: openBarrier, busFactor: whole},
	"allreduce": {open: openAllReduce, expect: sum, busFactor: func(n float64) float64 { return 2 * (n - 1) / n }, reduces: true},
	"alltoall":  {open: openAlltoall, expect: transposed, busFactor: func(n float64) float64 { return (n - 1) / n }, splits: true},
}

func whole(float64) float64 { return 1 }

func fromPrevious(r *rank, i, _ int) float32 { return r.value(r.neighbour(-1), i) }

func sum(r *rank, i, _ int) (total float32) {
	for peer := range r.Size() {
		total += r.value(peer, i)
	}
	return total
}

func transposed(r *rank, i, n int) float32 {
	block := n / r.Size()
	return r.value(i/block, r.Rank()*block+i%block)
}

func bytesOf(elements []float32) []byte {
	return unsafe.Slice((*byte)(unsafe.Pointer(unsafe.SliceData(elements))), len(elements)*elementSize)
}

func elementsOf(b []byte) []float32 {
	return unsafe.Slice((*float32)(unsafe.Pointer(unsafe.SliceData(b))), len(b)/elementSize)
}

func openBarrier(_ context.Context, r *rank) (step, error) {
	return func(ctx context.Context, _, _ []float32) error { return r.Barrier(ctx) }, nil
}

// openSendRecv's step sends to the next rank while it receives from the previous.
func openSendRecv(ctx context.Context, r *rank) (step, error) {
	l, err := r.net.Listen(r.device)
	if err != nil {
		return nil, err
	}
	r.undo.Push(l.Close)
	handles, err := job.Gather(ctx, r.Group, l.Handle())
	if err != nil {
		return nil, err
	}
	next, err := pipe.Dial(ctx, r.net, r.device, handles[r.neighbour(1)], r.arena, ncclnet.DialOptions{})
	if err != nil {
		return nil, err
	}
	r.undo.Push(next.Close)
	accepted, err := pipe.Accept(ctx, l)
	if err != nil {
		return nil, err
	}
	r.undo.Push(accepted.Close)
	previous, err := pipe.Receiving(accepted, r.arena)
	if err != nil {
		return nil, err
	}
	return func(ctx context.Context, from, to []float32) error {
		return pipe.Move(ctx, pipe.Transfer{End: previous, Bytes: bytesOf(to)}, pipe.Transfer{End: next, Bytes: bytesOf(from)})
	}, nil
}

// openAllReduce's step goes round the ring twice: to sum each part, and to hand the sums out.
func openAllReduce(ctx context.Context, r *rank) (step, error) {
	shift, err := openSendRecv(ctx, r)
	n := r.Size()
	part := func(all []float32, behind int) []float32 {
		i := r.neighbour(-behind)
		return all[len(all)*i/n : len(all)*(i+1)/n]
	}
	return func(ctx context.Context, from, to []float32) error {
		if n == 1 {
			copy(to, from)
		}
		partial := from
		for hop := range n - 1 {
			mine, sums := part(from, hop+1), part(to, hop+1)
			theirs := r.scratch[:len(mine)]
			if err := shift(ctx, part(partial, hop), theirs); err != nil {
				return err
			}
			for i, v := range theirs {
				sums[i] = mine[i] + v
			}
			partial = to
		}
		for hop := range n - 1 {
			if err := shift(ctx, part(to, hop-1), part(to, hop)); err != nil {
				return err
			}
		}
		return nil
	}, err
}

func openOneSided(ctx context.Context, r *rank) (*gin.Context, *gin.Window, error) {
	w, err := r.NewWindow(ctx, r.arena)
	if err != nil {
		return nil, nil, err
	}
	r.undo.Push(w.Close)
	c, err := r.NewContext(ctx, gin.ContextOptions{})
	if err != nil {
		return nil, nil, err
	}
	r.undo.Push(c.Close)
	return c, w, nil
}

func openAlltoall(ctx context.Context, r *rank) (step, error) {
	c, _, err := openOneSided(ctx, r)
	return func(ctx context.Context, from, to []float32) error {
		return c.Alltoall(ctx, bytesOf(from), bytesOf(to))
	}, err
}

// openPut's step puts to the next rank with a signal, and waits for the previous rank's signal.
func openPut(ctx context.Context, r *rank) (step, error) {
	c, w, err := openOneSided(ctx, r)
	var puts uint64
	return func(ctx context.Context, from, to []float32) error {
		signal, next := w.Word(signalOffset), r.neighbour(1)
		span := func(b []float32) gin.Span { return w.Span(r.offset(b), len(b)*elementSize) }
		if err := c.PutSignal(ctx, next, span(to), span(from), signal, 1); err != nil {
			return err
		}
		puts++
		_, err := c.WaitSignal(ctx, signal, puts)
		return errs.Join(err, c.Flush(ctx, next))
	}, err
}
