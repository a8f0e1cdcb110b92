package engine

import (
	"slices"

	"keel/internal/datapath"
	"keel/internal/errs"
)

// Kind is what an operation does.
type Kind uint8

// The kinds.
const (
	KindPut Kind = iota + 1
	KindPutSignal
	KindGet
	KindAccumulate
)

// Operation is a call's arguments, and how much of it has been handed to the data path.
//
// The data path takes one contiguous piece at a time, or one addition, or a piece with an addition
// behind it. Those are an operation's fragments.
type Operation struct {
	Kind Kind
	Rank int

	local, remote cursor
	left          int // bytes
	// value is to be added to word, and then more to the words after it.
	word  Word
	value uint64
	more  []uint64
}

// Put copies from local memory to a rank's.
func Put(rank int, to, from Span) Operation {
	return Operation{Kind: KindPut, Rank: rank, local: cursor{span: from}, remote: cursor{span: to}}
}

// PutSignal is Put, after which value is added to the rank's signal.
func PutSignal(rank int, to, from Span, signal Word, value uint64) Operation {
	return Operation{Kind: KindPutSignal, Rank: rank, local: cursor{span: from}, remote: cursor{span: to}, word: signal, value: value}
}

// Get copies from a rank's memory to local memory.
func Get(rank int, to, from Span) Operation {
	return Operation{Kind: KindGet, Rank: rank, local: cursor{span: to}, remote: cursor{span: from}}
}

// Accumulate adds value to a rank's word, and more to the words that follow it.
func Accumulate(rank int, to Word, value uint64, more []uint64) Operation {
	return Operation{Kind: KindAccumulate, Rank: rank, word: to, value: value, more: slices.Clone(more)}
}

func (o *Operation) adds() bool { return o.Kind == KindPutSignal || o.Kind == KindAccumulate }

// admitWindows returns why the operation's windows cannot be used now.
func (o *Operation) admitWindows(q *Queue) (err error) {
	if !o.local.span.isEmpty() {
		err = q.Admit(o.local.span.window)
	}
	if err == nil && !o.remote.span.isEmpty() {
		err = q.Admit(o.remote.span.window)
	}
	if err == nil && o.adds() {
		err = q.Admit(o.word.window)
	}
	return err
}

// check refuses the whole operation before any of it has been done.
func (o *Operation) check(q *Queue) error {
	if o.Rank < 0 || o.Rank >= q.engine.Size {
		return errs.Argument.Errorf("the group has %d ranks", q.engine.Size)
	}
	err := o.admitWindows(q)
	local, remote := &o.local.span, &o.remote.span
	var here, there int
	if err == nil && !local.isEmpty() {
		here, err = local.measure("local", int(local.window.region.Memory().Size))
	}
	if err == nil && !remote.isEmpty() {
		there, err = remote.measure("remote", int(remote.window.data.On(o.Rank).Size))
	}
	if err == nil && here != there {
		err = errs.Argument.Errorf("%d bytes on the local side and %d on the remote", here, there)
	}
	if err == nil && o.adds() {
		err = o.word.check(o.Rank, 1+len(o.more))
	}
	if err != nil {
		return err
	}
	o.left = here
	return o.checkWrites()
}

// checkWrites refuses to write into read-only memory. A NIC would refuse too, but end the lane for it.
func (o *Operation) checkWrites() error {
	switch {
	case o.left > 0 && o.Kind == KindGet && o.local.span.window.region.ReadOnly():
		return errs.Argument.Errorf("the local window is mapped read-only")
	case o.left > 0 && o.Kind != KindGet && o.remote.span.window.readOnly[o.Rank], o.adds() && o.word.window.readOnly[o.Rank]:
		return errs.Argument.Errorf("rank %d's part of the window is mapped read-only", o.Rank)
	}
	return nil
}

// nextFragment cuts one off, and says whether it ends with an addition.
func (o *Operation) nextFragment() (t datapath.Transfer, signals, last bool) {
	if o.left > 0 {
		var here, there int
		t.Local, here = o.local.contiguous()
		t.Remote, there = o.remote.contiguous()
		size := min(here, there)
		t.Size = uint64(size)
		o.local.used += size
		o.remote.used += size
		o.left -= size
	}
	if o.left > 0 || !o.adds() {
		return t, false, o.left == 0
	}
	t.Signal = datapath.Place{Window: o.word.window.data, Offset: uint64(o.word.offset)}
	t.Value = o.value
	if len(o.more) == 0 {
		return t, true, true
	}
	o.word.offset += wordSize
	o.value, o.more = o.more[0], o.more[1:]
	return t, true, false
}
