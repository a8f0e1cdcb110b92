package gin

import (
	"context"

	"keel/gin/internal/engine"
	"keel/internal/mem"
	"keel/verbs"
)

// Window is memory that operations can name. Each rank has its own part of it,
// and the parts may differ in size. A part that is mapped read-only serves
// operations that only read it, and the others are refused.
type Window struct {
	window *engine.Window
	bytes  []byte
}

// WindowOptions adjust a window. The zero WindowOptions are valid.
type WindowOptions struct {
	// Strict forbids relaxed PCI ordering. Memory that holds signals needs it.
	Strict bool
}

// NewWindow makes b this rank's part of a new window, which may hold both data and
// signals. It is collective. The window keeps b alive and in place until it is closed,
// and b is ordinary memory again afterwards.
func (g *Group) NewWindow(ctx context.Context, b []byte) (*Window, error) {
	w, err := g.engine.Pin(b, mem.Access{Mode: mem.AsMapped, Reach: mem.Window, Strict: true})
	w, err = g.engine.Share(ctx, w, err)
	return newWindow(w, b, err)
}

// Local returns a window that only this rank knows, for the local side of operations.
func (g *Group) Local(b []byte) (*Window, error) {
	w, err := g.engine.Pin(b, mem.Access{Mode: mem.AsMapped, Reach: mem.Private})
	return newWindow(w, b, err)
}

// Register is NewWindow for memory that Go does not manage, such as a GPU's. The
// caller keeps it mapped until the window is closed.
//
// If a dma-buf cannot be registered, this rank alone fails, before the collective
// part, and may try again in another way. If that too is a dma-buf and fails, as
// NCCL's last attempt is, so does the group.
func (g *Group) Register(ctx context.Context, m verbs.Memory, o WindowOptions) (*Window, error) {
	w, err := g.engine.Register(ctx, m, o.Strict)
	return newWindow(w, nil, err)
}

// newWindow takes the result of making a user's window, which an alltoall may use for the buffers inside it.
func newWindow(w *engine.Window, b []byte, err error) (*Window, error) {
	if err != nil {
		return nil, err
	}
	w.Lend()
	return &Window{window: w, bytes: b}, nil
}

// Bytes returns this rank's part, or nil for a window from [Group.Register].
func (w *Window) Bytes() []byte { return w.bytes }

// Size returns the size of a rank's part, or 0 if it has none or the window is closed.
func (w *Window) Size(rank int) int { return w.window.Size(rank) }

// Close ends this rank's part, and waits for no peer. Nothing touches the memory
// afterwards: operations that still use it fail, and with them all later ones
// between the same two ranks on that context.
func (w *Window) Close() error {
	if w.orNil() == nil {
		return nil
	}
	return w.window.Close()
}
