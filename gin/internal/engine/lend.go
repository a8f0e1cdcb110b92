package engine

import (
	"keel/internal/datapath"
	"keel/internal/mem"
)

// windowSet is an engine's windows. The engine's lock guards it.
type windowSet struct {
	all map[*Window]struct{}
	// lent has those that an exchange may use for a buffer inside them, by their abilities.
	lent  [allAbilities + 1]mem.Index[*Window]
	onGPU map[*Window]struct{}
}

// abilities are what a window allows beyond being read here.
type abilities uint8

const (
	reachable abilities = 1 << iota
	writable
	allAbilities = reachable | writable
)

func abilitiesOf(reach mem.Reach, readOnly bool) (a abilities) {
	if reach == mem.Window {
		a |= reachable
	}
	if !readOnly {
		a |= writable
	}
	return a
}

func (w *Window) abilities() abilities {
	return abilitiesOf(w.region.Access().Reach, w.region.ReadOnly())
}

func (s *windowSet) add(w *Window) {
	if s.all == nil {
		s.all = map[*Window]struct{}{}
		s.onGPU = map[*Window]struct{}{}
	}
	s.all[w] = struct{}{}
	if m := w.region.Memory(); m.GPU && m.Size > 0 {
		s.onGPU[w] = struct{}{}
	}
}

// unlist takes a window out of the indices. If flushes may be reading it, it returns another that a get has
// read into, or nil. A flush of a window that no get has named would stand in the way of closing that one.
func (s *windowSet) unlist(w *Window) (spare *datapath.Window) {
	if w.lent != nil {
		s.lent[w.abilities()].Remove(w.lent)
	}
	delete(s.onGPU, w)
	if !w.data.ReadInto() {
		return nil
	}
	for other := range s.onGPU {
		if other.data.ReadInto() {
			return other.data
		}
	}
	return nil
}

// Lend lets [Engine.Borrow] find the window, unless it is in GPU memory.
func (w *Window) Lend() {
	e, m := w.engine, w.region.Memory()
	e.mu.Lock()
	defer e.mu.Unlock()
	if !m.GPU && !w.closed.Load() {
		w.lent = e.windows.lent[w.abilities()].Add(m, w)
	}
}

// Borrow returns a lent window that holds b and allows the access, and where in it b starts. Or else it returns nil.
func (e *Engine) Borrow(b []byte, access mem.Access) (w *Window, offset int) {
	m := mem.Of(b)
	needed := abilitiesOf(access.Reach, access.Mode == mem.ReadOnly)
	e.mu.Lock()
	defer e.mu.Unlock()
	for has := range allAbilities + 1 {
		if has&needed != needed {
			continue
		}
		if w, found := e.windows.lent[has].Around(m); found {
			return w, int(m.Addr - w.region.Memory().Addr)
		}
	}
	return nil, 0
}
