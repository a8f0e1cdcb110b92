package engine

import (
	"context"
	"fmt"
	"sync"
	"sync/atomic"

	"keel/internal/datapath"
	"keel/internal/errs"
	"keel/internal/mem"
	"keel/internal/undo"
	"keel/internal/wire"
	"keel/verbs"
)

// Window is memory that operations can name. Its creator closes it, or else the engine does.
//
// Its C memory may be used with a queue's lock, once [Queue.Admit] has found it open.
type Window struct {
	engine *Engine
	region *mem.Region
	data   *datapath.Window
	// readOnly has the ranks whose parts cannot be written. It does not change once the window is shared.
	readOnly map[int]bool
	// lent is its place in the engine's index, if it has one.
	lent *mem.Entry[*Window]

	closed atomic.Bool
	// mu is held while the window is being closed.
	mu   sync.Mutex
	undo undo.Stack
}

// Pin returns a window on b that no other rank knows yet. It keeps b alive and in place until it is closed.
func (e *Engine) Pin(b []byte, access mem.Access) (*Window, error) {
	w := &Window{engine: e}
	m, unpin := mem.Pin(b)
	w.undo.Do(unpin)
	return w.open(m, access)
}

// Register returns a window on memory that Go does not manage. It is collective.
//
// If a dma-buf cannot be registered, this rank alone fails, before the collective part, and may try
// again in another way. If that too is a dma-buf and fails, as NCCL's last attempt is, so does the group.
func (e *Engine) Register(ctx context.Context, m verbs.Memory, strict bool) (*Window, error) {
	w, err := (&Window{engine: e}).open(m, mem.Access{Mode: mem.AsMapped, Reach: mem.Window, Strict: strict})
	alone := err != nil && m.DMABuf != nil
	e.mu.Lock()
	before := e.refused
	e.refused = verbs.Memory{}
	if alone {
		e.refused = m
	}
	e.mu.Unlock()
	if !alone {
		return e.Share(ctx, w, err)
	}
	if before.DMABuf != nil && before.Addr == m.Addr && before.Size == m.Size {
		_ = e.Group.Fail(e.Rank, err) // which err says already
	}
	return nil, err
}

// open returns w, with its memory registered here.
func (w *Window) open(m verbs.Memory, access mem.Access) (_ *Window, err error) {
	e := w.engine
	if err := e.enter(); err != nil {
		return nil, errs.Join(err, w.undo.Run())
	}
	defer e.constructors.Done()
	defer w.undo.OnError(&err)
	if err := e.Device.Admit(m); err != nil {
		return nil, err
	}
	if w.data, err = datapath.NewWindow(e.Instance.Ledger, m, e.team, e.Size); err != nil {
		return nil, err
	}
	w.undo.Do(func() { w.data.Free(e.Instance.Ledger) })
	w.region = e.Instance.Memory.NewRegion(m, access)
	w.undo.Push(w.region.Close)
	own := datapath.Remote{Addr: m.Addr, Size: m.Size}
	if m.Size > 0 {
		withdraw, err := e.Domain.Expose(w.region, w.data, &own)
		if err != nil {
			return nil, err
		}
		w.undo.Do(withdraw)
	}
	if access.Reach == mem.Window {
		w.data.SetOn(e.Rank, own)
	}
	e.mu.Lock()
	defer e.mu.Unlock()
	e.windows.add(w)
	return w, nil
}

// part is one rank's share of a window, as it travels.
type part struct {
	remote   datapath.Remote
	readOnly bool
}

func (p *part) Code(c *wire.Coder) {
	wire.Int(c, &p.remote.Addr)
	wire.Int(c, &p.remote.Size)
	for i := range p.remote.RKeys {
		wire.Int(c, &p.remote.RKeys[i])
	}
	c.Bool(&p.readOnly)
}

// Share tells all ranks of each other's parts of a window, which has opened here with the result mine.
// It is collective. A rank that has no window passes why, so that the others get the error and do not wait.
func (e *Engine) Share(ctx context.Context, w *Window, mine error) (*Window, error) {
	var own part
	if mine == nil {
		mine = w.whileOpen(func() error {
			own = part{remote: w.data.On(e.Rank), readOnly: w.region.ReadOnly()}
			return nil
		})
	}
	parts, err := e.ForWindows.Gather(ctx, wire.Encode(&own), mine)
	if mine != nil {
		return nil, err
	}
	if err == nil {
		err = w.whileOpen(func() error { return w.setParts(parts) })
	}
	if err != nil {
		return nil, errs.Join(fmt.Errorf("registering %s: %w", w.region.Memory(), err), w.Close())
	}
	return w, nil
}

func (w *Window) setParts(parts [][]byte) error {
	w.readOnly = map[int]bool{}
	for rank, encoded := range parts {
		var p part
		if err := wire.Decode(encoded, &p); err != nil {
			return &RankError{Rank: rank, Err: errs.Remote.Errorf("its part of the window is damaged: %w", err)}
		}
		w.data.SetOn(rank, p.remote)
		if p.readOnly {
			w.readOnly[rank] = true
		}
	}
	return nil
}

// whileOpen runs f, which may use the window's C memory, unless the engine has closed the window.
func (w *Window) whileOpen(f func() error) error {
	w.mu.Lock()
	defer w.mu.Unlock()
	if w.closed.Load() {
		return ErrClosed
	}
	return f()
}

// Size returns the size of a rank's part, or 0 if it has none or the window is closed.
func (w *Window) Size(rank int) (size int) {
	if rank >= 0 && rank < w.engine.Size {
		_ = w.whileOpen(func() error { // 0 says so
			size = int(w.data.On(rank).Size)
			return nil
		})
	}
	return size
}

// Data returns the window as the data path has it. Its address is NCCL's handle.
func (w *Window) Data() *datapath.Window { return w.data }

// Close ends this rank's part, and waits for no peer. Nothing touches the memory afterwards.
func (w *Window) Close() error {
	w.mu.Lock()
	defer w.mu.Unlock()
	if w.closed.Swap(true) {
		return nil
	}
	e := w.engine
	// Whoever holds a queue's lock may have found the window open, and be about to use it.
	for _, q := range e.openQueues() {
		q.Locked(func() {})
	}
	w.withdraw()
	err := w.undo.Run()
	// Until now, whoever closes the engine had to find this window and wait for it.
	e.mu.Lock()
	defer e.mu.Unlock()
	delete(e.windows.all, w)
	return err
}

// withdraw takes the window from all that may be using it. Flushes go on with another in GPU memory.
func (w *Window) withdraw() {
	e := w.engine
	if w.data.ReadInto() {
		e.redirecting.Lock()
		defer e.redirecting.Unlock()
	}
	e.mu.Lock()
	spare := e.windows.unlist(w)
	e.mu.Unlock()
	for _, l := range e.allLanes() {
		l.forget(w.data, spare)
	}
}
