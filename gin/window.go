package gin

import (
	"context"
	"fmt"
	"runtime"
	"sync/atomic"

	"keel/gin/internal/engine"
	"keel/internal/cmem"
	"keel/internal/datapath"
	"keel/internal/errs"
	"keel/internal/undo"
	"keel/internal/wire"
	"keel/verbs"
)

// Window is memory that operations can name. Each rank has its own part of it,
// and the parts may differ in size.
type Window struct {
	group    *Group
	memory   verbs.Memory
	exposure engine.Exposure
	// lends says that an alltoall may use it for a buffer that lies inside.
	lends  bool
	bytes  []byte
	pin    runtime.Pinner
	c      *datapath.Window
	closed atomic.Bool
	undo   undo.Stack
}

// WindowOptions adjust a window. The zero WindowOptions are valid.
type WindowOptions struct {
	// Strict forbids relaxed PCI ordering. Memory that holds signals needs it.
	Strict bool
}

func (o WindowOptions) exposure() engine.Exposure {
	if o.Strict {
		return engine.Strict
	}
	return engine.Shared
}

// NewWindow makes b this rank's part of a new window, which may hold both data and
// signals. It is collective. The window keeps b alive and in place until it is closed,
// and b is ordinary memory again afterwards.
func (g *Group) NewWindow(ctx context.Context, b []byte) (*Window, error) {
	w, err := g.hold(b, engine.Strict, true)
	return g.share(ctx, w, err)
}

// Local returns a window that only this rank knows, for the local side of operations.
func (g *Group) Local(b []byte) (*Window, error) { return g.hold(b, engine.Private, true) }

// Register is NewWindow for memory that Go does not manage, such as a GPU's. The
// caller keeps it mapped until the window is closed.
//
// If a dma-buf cannot be registered, this rank alone fails, before the collective
// part, and may try again in another way. If that too is a dma-buf and fails, as
// NCCL's last attempt is, so does the group.
func (g *Group) Register(ctx context.Context, m verbs.Memory, o WindowOptions) (*Window, error) {
	w := &Window{group: g, memory: m, exposure: o.exposure(), lends: !m.GPU}
	err, before := w.open(), g.refused
	if g.refused = (verbs.Memory{}); err == nil || m.DMABuf == nil {
		return g.share(ctx, w, err)
	}
	if g.refused = m; before.DMABuf != nil && before.Addr == m.Addr && before.Size == m.Size {
		_ = g.fail(g.rank, err)
	}
	return nil, err
}

// Decline takes this rank's part in a [Group.Register] whose arguments it already knows
// to be wrong, so that the other ranks get the error and do not wait. It returns cause first.
// It is for Keel's own packages, and may change in any release.
func (g *Group) Decline(ctx context.Context, cause error) error {
	_, err := g.share(ctx, nil, cause)
	return err
}

// hold pins b and registers it here.
func (g *Group) hold(b []byte, e engine.Exposure, lends bool) (*Window, error) {
	w := &Window{group: g, bytes: b, exposure: e, lends: lends}
	if len(b) > 0 {
		w.pin.Pin(&b[0])
		w.undo.Do(w.pin.Unpin)
		w.memory = verbs.Memory{Addr: cmem.AddrOfBytes(b), Size: uint64(len(b))}
	}
	if err := w.open(); err != nil {
		return nil, err
	}
	return w, nil
}

// open registers the window's memory here. No other rank has a part yet.
func (w *Window) open() (err error) {
	g, m := w.group, w.memory
	defer w.undo.OnError(&err)
	if err := g.device.Admit(m); err != nil {
		return err
	}
	if w.c, err = datapath.NewWindow(g.in.Ledger, m, g.team, g.size); err != nil {
		return err
	}
	w.undo.Do(func() { w.c.Free(g.in.Ledger) })
	var own datapath.Remote
	if w.exposure != engine.Private {
		own = datapath.Remote{Addr: m.Addr, Size: m.Size}
	}
	g.mu.Lock()
	closed := g.closed
	g.mu.Unlock()
	if closed {
		return errClosed
	}
	if m.Size > 0 {
		release, err := g.domain.Expose(m, w.exposure, w.c, &own)
		if err != nil {
			return err
		}
		w.undo.Push(release)
	}
	w.c.SetOn(g.rank, own)
	g.mu.Lock()
	defer g.mu.Unlock()
	g.windows[w] = struct{}{}
	return nil
}

// windowAround returns a window that holds b and is exposed enough, or nil.
func (g *Group) windowAround(b []byte, e engine.Exposure) *Window {
	g.mu.Lock()
	defer g.mu.Unlock()
	for w := range g.windows {
		offset := uint64(cmem.AddrOfBytes(b) - w.memory.Addr)
		if w.lends && (e == engine.Private || w.exposure != engine.Private) && offset <= w.memory.Size && uint64(len(b)) <= w.memory.Size-offset {
			return w
		}
	}
	return nil
}

// part is a [datapath.Remote] on the wire.
type part datapath.Remote

func (p *part) Code(c *wire.Coder) {
	wire.Int(c, &p.Addr)
	wire.Int(c, &p.Size)
	for i := range p.RKeys {
		wire.Int(c, &p.RKeys[i])
	}
}

// share exchanges the parts of a window, which opened here with the result mine.
func (g *Group) share(ctx context.Context, w *Window, mine error) (*Window, error) {
	var own []byte
	if mine == nil {
		p := part(w.c.On(g.rank))
		own = wire.Encode(&p)
	}
	parts, err := g.agree(ctx, callRegister, own, mine)
	if mine != nil {
		return nil, err
	}
	for rank := 0; rank < len(parts) && err == nil; rank++ {
		var p part
		if err = wire.Decode(parts[rank], &p); err != nil {
			err = &RankError{Rank: rank, Err: errs.Remote.Errorf("its part of the window is damaged: %w", err)}
		}
		w.c.SetOn(rank, datapath.Remote(p))
	}
	if err != nil {
		return nil, errs.Join(fmt.Errorf("registering %s: %w", w.memory, err), w.Close())
	}
	return w, nil
}

// Bytes returns this rank's part, or nil for a window from [Group.Register].
func (w *Window) Bytes() []byte { return w.bytes }

// Size returns the size of a rank's part, or 0 if it has none or the window is closed.
func (w *Window) Size(rank int) int {
	if w.closed.Load() || rank < 0 || rank >= w.group.size {
		return 0
	}
	return int(w.c.On(rank).Size)
}

// Gate is for Keel's own packages. It may change in any release.
func (w *Window) Gate() *datapath.Window { return w.c }

// Close ends this rank's part, and waits for no peer. Nothing touches the memory
// afterwards: operations that still use it fail, and with them all later ones
// between the same two ranks on that context.
func (w *Window) Close() error {
	if w.closed.Swap(true) {
		return nil
	}
	g := w.group
	// Whoever is advancing a context may have found the window open, and be about to use it.
	for _, c := range g.openContexts() {
		c.locked(func() {})
	}
	g.mu.Lock()
	delete(g.windows, w)
	var spare *datapath.Window
	for other := range g.windows {
		if other.memory.GPU && other.memory.Size > 0 {
			spare = other.c
		}
	}
	for x := range g.gates {
		x.forget(w.c, spare)
	}
	g.mu.Unlock()
	return w.undo.Run()
}
