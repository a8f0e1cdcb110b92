package gin_test

import (
	"bytes"
	"cmp"
	"encoding/binary"
	"errors"
	"fmt"
	"slices"
	"testing"

	"pgregory.net/rapid"

	"keel/gin"
	"keel/tests/seed"
)

// property checks a property on each rig.
func property(t *testing.T, holds func(*rapid.T, rig)) {
	onEachRig(t, func(t *testing.T, r rig) {
		seed.Check(t, r.cases, func(t *rapid.T) { holds(t, r) })
	})
}

// layout is a span, and the bytes that the model takes it to mean.
type layout struct {
	span func(*gin.Window) gin.Span
	at   []int
}

const zone = 4096

// drawLayout lays size bytes out in the zone that starts at base.
func drawLayout(t *rapid.T, base, block, count int) (l layout) {
	var segments []gin.Segment
	offset, gap := base+rapid.IntRange(0, 64).Draw(t, "offset"), rapid.IntRange(0, 9).Draw(t, "gap")
	switch rapid.IntRange(0, 2).Draw(t, "form") {
	case 0:
		segments = []gin.Segment{{Offset: offset, Size: block * count}}
		l.span = func(w *gin.Window) gin.Span { return w.Span(offset, block*count) }
	case 1:
		for i := range count {
			segments = append(segments, gin.Segment{Offset: offset + i*(block+gap), Size: block})
		}
		l.span = func(w *gin.Window) gin.Span { return w.Strided(offset, block, block+gap, count) }
	default:
		for left, at := block*count, offset; left > 0; {
			size := left
			if len(segments) < 20 {
				size = rapid.IntRange(0, left).Draw(t, "segment")
			}
			segments, left, at = append(segments, gin.Segment{Offset: at, Size: size}), left-size, at+size+gap
		}
		segments = rapid.Permutation(segments).Draw(t, "order")
		l.span = func(w *gin.Window) gin.Span { return w.Segments(segments...) }
	}
	for _, s := range segments {
		for i := range s.Size {
			l.at = append(l.at, s.Offset+i)
		}
	}
	return l
}

// A window has a zone that is only read, then counters, and then a zone for each step.
func TestOperationsMatchAModel(t *testing.T) {
	property(t, func(t *rapid.T, r rig) {
		n, steps := rapid.IntRange(1, 5).Draw(t, "ranks"), rapid.IntRange(0, 30).Draw(t, "steps")
		size := (2 + steps) * zone
		model := make([][]byte, n)
		for i := range model {
			model[i] = make([]byte, size)
			fill(model[i][:zone], i)
		}
		add := func(rank, offset int, value uint64) {
			word := model[rank][offset:]
			binary.LittleEndian.PutUint64(word, binary.LittleEndian.Uint64(word)+value)
		}
		scripts := make([][]func(*rank, *gin.Window) error, n)
		for step := range steps {
			origin, target := rapid.IntRange(0, n-1).Draw(t, "origin"), rapid.IntRange(0, n-1).Draw(t, "target")
			block, count := rapid.IntRange(0, 100).Draw(t, "block"), rapid.IntRange(0, 30).Draw(t, "count")
			from, to := drawLayout(t, 0, block, count), drawLayout(t, (2+step)*zone, block, count)
			word, values := zone+8*rapid.IntRange(0, 3).Draw(t, "word"), rapid.SliceOfN(rapid.Uint64(), 1, 5).Draw(t, "values")
			source, destination := origin, target
			var op func(*rank, *gin.Window) error
			switch rapid.IntRange(0, 3).Draw(t, "kind") {
			case 0:
				op = func(me *rank, w *gin.Window) error { return me.c.Put(me.ctx, target, to.span(w), from.span(w)) }
			case 1:
				add(target, word, values[0])
				op = func(me *rank, w *gin.Window) error {
					return me.c.PutSignal(me.ctx, target, to.span(w), from.span(w), w.Word(word), values[0])
				}
			case 2:
				source, destination = target, origin
				op = func(me *rank, w *gin.Window) error { return me.c.Get(me.ctx, target, to.span(w), from.span(w)) }
			default:
				to.at = nil
				for i, value := range values {
					add(target, word+8*i, value)
				}
				op = func(me *rank, w *gin.Window) error {
					return me.c.Accumulate(me.ctx, target, w.Word(word), values[0], values[1:]...)
				}
			}
			for i, at := range to.at {
				model[destination][at] = model[source][from.at[i]]
			}
			scripts[origin] = append(scripts[origin], op)
		}
		r.with(t, n, func(w world) {
			windows := w.windows(t, size)
			w.must(t, func(i int, me *rank) error {
				fill(windows[i].Bytes()[:zone], i)
				err := me.Barrier(me.ctx)
				for _, op := range scripts[i] {
					err = errors.Join(err, op(me, windows[i]))
				}
				return errors.Join(err, me.c.Fence(me.ctx))
			})
			for i, me := range w {
				if !bytes.Equal(windows[i].Bytes(), model[i]) || me.requests() != 0 {
					t.Fatalf("rank %d differs from the model, or holds %d requests", i, me.requests())
				}
			}
		})
	})
}

// plan is an alltoallv, by rank.
type plan struct {
	sends, receives [][]gin.Segment
	send, receive   [][]byte
	options         gin.AlltoallOptions
}

const planRoom = 400 << 10

func drawPlan(t *rapid.T, n int) *plan {
	p := &plan{sends: make([][]gin.Segment, n), receives: make([][]gin.Segment, n), send: make([][]byte, n), receive: make([][]byte, n)}
	p.options = gin.AlltoallOptions{Algorithm: gin.Algorithm(rapid.IntRange(0, 2).Draw(t, "algorithm")), MaxInFlight: rapid.IntRange(0, 3).Draw(t, "cap")}
	for i := range n {
		p.sends[i], p.receives[i] = make([]gin.Segment, n), make([]gin.Segment, n)
	}
	ranks := make([]int, n)
	for i := range ranks {
		ranks[i] = i
	}
	for to := range n {
		at := 0
		for _, from := range rapid.Permutation(ranks).Draw(t, "order") {
			size := rapid.SampledFrom([]int{0, 0, 1, 8, 100, 5000, 70000}).Draw(t, "size")
			at += rapid.IntRange(0, 16).Draw(t, "gap")
			p.sends[from][to] = gin.Segment{rapid.IntRange(0, planRoom-size).Draw(t, "source"), size}
			p.receives[to][from], at = gin.Segment{Offset: at, Size: size}, at+size
		}
	}
	return p
}

// place puts each buffer in a window, in local registered memory, or in plain memory.
func (p *plan) place(t *rapid.T, w world) {
	windows := w.windows(t, 2*planRoom+64)
	for i, me := range w {
		for half, buffer := range []*[]byte{&p.send[i], &p.receive[i]} {
			switch *buffer = make([]byte, planRoom); rapid.IntRange(0, 2).Draw(t, "home") {
			case 0:
				*buffer = windows[i].Bytes()[half*planRoom+24:][:planRoom]
			case 1:
				_, err := me.Local(*buffer)
				must(t, err)
			}
		}
	}
}

func (p *plan) prepare(i int, me *rank) *gin.Alltoall {
	return me.c.NewAlltoallv(p.send[i], p.sends[i], p.receive[i], p.receives[i], p.options)
}

// round runs one exchange of fresh data, and checks every byte of the receive buffer.
func (p *plan) round(i int, me *rank, a *gin.Alltoall, seed int) error {
	fill(p.send[i], seed+i)
	clear(p.receive[i])
	if err := cmp.Or(a.Start(), a.Wait(me.ctx)); err != nil {
		return err
	}
	// Both buffers are the caller's again, so a peer that was still reading would notice this.
	clear(p.send[i])
	want := make([]byte, planRoom)
	for from, block := range p.receives[i] {
		source := p.sends[from][i]
		copy(want[block.Offset:], fill(make([]byte, source.Offset+source.Size), seed+from)[source.Offset:])
	}
	if !bytes.Equal(p.receive[i], want) {
		return fmt.Errorf("rank %d differs from the model", i)
	}
	return nil
}

func TestAlltoallvMatchesAModel(t *testing.T) {
	property(t, func(t *rapid.T, r rig) {
		n := rapid.IntRange(1, 5).Draw(t, "ranks")
		p := drawPlan(t, n)
		r.with(t, n, func(w world) {
			p.place(t, w)
			w.must(t, func(i int, me *rank) error {
				before := me.ledger.Held()["mr"]
				a := p.prepare(i, me)
				err := cmp.Or(p.round(i, me, a, 100), p.round(i, me, a, 200), a.Close(me.ctx))
				if after := me.ledger.Held()["mr"]; after != before || me.requests() != 0 {
					err = errors.Join(err, fmt.Errorf("rank %d holds %d registrations and %d requests more", i, after-before, me.requests()))
				}
				return err
			})
		})
	})
}

// Some ranks cancel after a few steps, and others may start only afterwards. All
// return, nothing is written after Close, and the next exchange is whole.
func TestAlltoallCanBeCancelledAtAnyStep(t *testing.T) {
	property(t, func(t *rapid.T, r rig) {
		n := rapid.IntRange(2, 4).Draw(t, "ranks")
		p := drawPlan(t, n)
		const never, late = -1, -2
		steps := rapid.SliceOfN(rapid.SampledFrom([]int{late, never, 0, 1, 3, 10, 100, 1000}), n, n).Draw(t, "steps")
		steps[0] = max(steps[0], 0)
		r.with(t, n, func(w world) {
			p.place(t, w)
			cancelled := make(chan struct{})
			closed := make([][]byte, n)
			w.must(t, func(i int, me *rank) (err error) {
				if steps[i] == late {
					<-cancelled
				} else if i == 0 {
					defer close(cancelled)
				}
				fill(p.send[i], i)
				a := p.prepare(i, me)
				if err = a.Start(); steps[i] < 0 {
					err = cmp.Or(err, a.Wait(me.ctx))
				}
				for step := 0; step < steps[i] && err == nil; step++ {
					_, err = a.Test()
				}
				if err != nil && !errors.Is(err, gin.ErrCancelled) {
					return err
				}
				err = a.Close(me.ctx)
				closed[i] = slices.Clone(p.receive[i])
				return err
			})
			w.must(t, func(i int, me *rank) error {
				if err := me.c.Fence(me.ctx); err != nil || !bytes.Equal(closed[i], p.receive[i]) {
					return cmp.Or(err, fmt.Errorf("rank %d was written to after Close", i))
				}
				a := p.prepare(i, me)
				return cmp.Or(p.round(i, me, a, 300), a.Close(me.ctx))
			})
		})
	})
}
