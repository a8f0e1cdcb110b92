package faults

import (
	"bytes"
	"encoding/binary"

	"keel/gin"
	"keel/internal/datapath"
	"keel/internal/settings"
)

// group has each rank put to the next with a signal, and get the data back, as NCCL would.
// With three ranks, a failure has to be passed on.
var group = life{"group", 3, func(r *rank) error {
	const size, signalAt = 1000, 3000
	g, x, w, err := r.enter(pattern(r.id, size))
	if err != nil {
		return err
	}
	b := w.Addr().Bytes(windowSize)
	at := func(offset uint64) datapath.Place { return datapath.Place{Window: w, Offset: offset} }
	next := (r.id + 1) % g.Size()
	if err := r.operate(x, next, datapath.Put, datapath.Transfer{Local: at(0), Remote: at(size), Signal: at(signalAt), Size: size, Value: 1}); err != nil {
		return err
	}
	if err := r.operate(x, next, datapath.Get, datapath.Transfer{Local: at(2 * size), Remote: at(size), Size: size}); err != nil {
		return err
	}
	r.step()
	if err := g.Barrier(r.aborted); err != nil {
		return err
	}
	if !bytes.Equal(b[2*size:3*size], pattern(r.id, size)) || binary.NativeEndian.Uint64(b[signalAt:]) != 1 {
		return errCorrupt
	}
	return nil
}}

const windowSize = 4096

// enter joins the group, and makes a context and a window that starts with some content.
func (r *rank) enter(content []byte) (g *gin.Group, x *datapath.Context, w *datapath.Window, err error) {
	l, err := r.listen()
	if err != nil {
		return nil, nil, nil, err
	}
	if g, err = gin.Connect(r.aborted, r.net, l, r.handles, r.id); err != nil {
		return nil, nil, nil, err
	}
	r.undo.Push(g.Close)
	lanes, err := g.Internals().NewLanes(r.aborted, 1, 1, settings.Unset)
	if err != nil {
		return nil, nil, nil, err
	}
	r.undo.Push(lanes.Close)
	b, m := r.memory(windowSize)
	copy(b, content)
	window, err := g.Internals().Register(r.aborted, m, true)
	if err != nil {
		return nil, nil, nil, err
	}
	r.undo.Push(window.Close)
	r.working = true
	return g, lanes.Data, window.Data(), nil
}

func (r *rank) operate(x *datapath.Context, peer int, kind datapath.Kind, t datapath.Transfer) error {
	r.step()
	op, err := x.Issue(0, peer, kind, &t, t.Value != 0, false)
	if err == nil {
		err = r.poll(func() (bool, error) { return !op.Pending(), x.Progress() })
	}
	if err != nil {
		return err
	}
	return x.Reap(op)
}
