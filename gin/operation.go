package gin

import (
	"fmt"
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

func (k Kind) String() string {
	if names := [...]string{"no operation", "put", "put with signal", "get", "accumulate"}; int(k) < len(names) {
		return names[k]
	}
	return fmt.Sprintf("kind %d", uint8(k))
}

// OpError is the failure of an operation, or of its callback.
type OpError struct {
	Kind Kind
	Rank int
	Err  error
}

func (e *OpError) Error() string { return fmt.Sprintf("%s on rank %d: %v", e.Kind, e.Rank, e.Err) }
func (e *OpError) Unwrap() error { return e.Err }

// operation is a call's arguments, and how much of it has been handed to the data path.
type operation struct {
	kind          Kind
	rank          int
	local, remote cursor
	bytes         int // that are left
	// value is to be added to word, and then more to the words after it.
	word  Word
	value uint64
	more  []uint64
}

func put(rank int, to, from Span) operation {
	return operation{kind: KindPut, rank: rank, local: cursor{Span: from}, remote: cursor{Span: to}}
}

func putSignal(rank int, to, from Span, signal Word, value uint64) operation {
	o := put(rank, to, from)
	o.kind, o.word, o.value = KindPutSignal, signal, value
	return o
}

func get(rank int, to, from Span) operation {
	return operation{kind: KindGet, rank: rank, local: cursor{Span: to}, remote: cursor{Span: from}}
}

func accumulate(rank int, to Word, value uint64, more []uint64) operation {
	return operation{kind: KindAccumulate, rank: rank, word: to, value: value, more: slices.Clone(more)}
}

func (o *operation) adds() bool { return o.kind == KindPutSignal || o.kind == KindAccumulate }

// windows returns why the windows that the operation has yet to use cannot be used.
func (o *operation) windows(g *Group) (err error) {
	if o.local.count != 0 {
		err = g.owns(o.local.window)
	}
	if err == nil && o.remote.count != 0 {
		err = g.owns(o.remote.window)
	}
	if err == nil && o.adds() {
		err = g.owns(o.word.window)
	}
	return err
}

// check refuses the whole operation before any of it has been done.
func (o *operation) check(g *Group) error {
	if o.rank < 0 || o.rank >= g.size {
		return errs.Argument.Errorf("the group has %d ranks", g.size)
	}
	err := o.windows(g)
	var here, there int
	if err == nil && o.local.count != 0 {
		here, err = o.local.measure("local", int(o.local.window.memory.Size))
	}
	if err == nil && o.remote.count != 0 {
		there, err = o.remote.measure("remote", o.remote.window.Size(o.rank))
	}
	if err == nil && here != there {
		err = errs.Argument.Errorf("%d bytes on the local side and %d on the remote", here, there)
	}
	if o.bytes = here; err == nil && o.adds() {
		err = o.word.check(o.rank, 1+len(o.more))
	}
	return err
}

// next cuts off what one request of the data path can do.
func (o *operation) next() (t datapath.Transfer, signals, last bool) {
	if o.bytes > 0 {
		var here, there int
		t.Local, here = o.local.run()
		t.Remote, there = o.remote.run()
		size := min(here, there)
		o.local.used, o.remote.used, o.bytes, t.Size = o.local.used+size, o.remote.used+size, o.bytes-size, uint64(size)
	}
	if o.bytes > 0 || !o.adds() {
		return t, false, o.bytes == 0
	}
	t.Signal, t.Value = datapath.Place{Window: o.word.window.c, Offset: uint64(o.word.offset)}, o.value
	if len(o.more) == 0 {
		return t, true, true
	}
	o.word.offset, o.value, o.more = o.word.offset+8, o.more[0], o.more[1:]
	return t, true, false
}
