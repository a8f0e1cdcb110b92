package faults

import (
	"bytes"
	"encoding/binary"

	"keel/gin"
	"keel/internal/gate"
	"keel/internal/settings"
)

// group has each rank put to the next with a signal, and get the data back, as NCCL would.
// With three ranks, a failure has to be passed on.
var group = life{"group", 3, func(r *rank) error {
	const size, signalAt = 1000, 3000
	ctx := r.aborted
	l, err := r.listen()
	if err != nil {
		return err
	}
	g, err := gin.Connect(ctx, r.net, l, r.handles, r.id)
	if err != nil {
		return err
	}
	r.undo.Push(g.Close)
	x, err := g.NewGate(ctx, 1, 1, settings.Unset)
	if err != nil {
		return err
	}
	r.undo.Push(x.Close)
	b, m := r.memory(4096)
	copy(b, pattern(r.id, size))
	w, err := g.Register(ctx, m, gin.WindowOptions{Strict: true})
	if err != nil {
		return err
	}
	r.undo.Push(w.Close)

	r.working = true
	at := func(offset uint64) gate.Place { return gate.Place{Window: w.Gate(), Offset: offset} }
	next := (r.id + 1) % g.Size()
	if err := r.operate(x, next, gate.Put, gate.Transfer{Local: at(0), Remote: at(size), Signal: at(signalAt), Size: size, Value: 1}); err != nil {
		return err
	}
	if err := r.operate(x, next, gate.Get, gate.Transfer{Local: at(2 * size), Remote: at(size), Size: size}); err != nil {
		return err
	}
	r.step()
	if err := g.Barrier(ctx); err != nil {
		return err
	}
	if !bytes.Equal(b[2*size:3*size], pattern(r.id, size)) || binary.NativeEndian.Uint64(b[signalAt:]) != 1 {
		return errCorrupt
	}
	return nil
}}

func (r *rank) operate(x *gin.Gate, peer int, kind gate.Kind, t gate.Transfer) error {
	r.step()
	op, err := x.Gate.Issue(0, peer, kind, &t, t.Value != 0, false)
	if err == nil {
		err = r.poll(func() (bool, error) { return op.Pending.Load() == 0, x.Gate.Progress() })
	}
	if err != nil {
		return err
	}
	return x.Gate.Reap(op)
}
