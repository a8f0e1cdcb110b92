package gin

import "keel/gin/internal/engine"

// Poisoned reports whether a request is as Release left it.
func (r *Request) Poisoned() bool { return r.released && !r.busy && r.callback == nil && r.err == nil }

// Descriptors returns how many of the data path's requests the context holds.
func (c *Context) Descriptors() uint64 {
	data := c.queue.Lanes().Data
	return data.Taken() - data.Returned()
}

// Engine returns the engine's side of a window.
func (w *Window) Engine() *engine.Window { return w.window }

// Posted returns how many requests are unfinished on links that still run.
func (g *Group) Posted() (n uint32) {
	for _, c := range g.conns {
		if c.Err() == nil {
			n += c.Internals().Data.Posted() - c.Internals().Data.Done()
		}
	}
	return n
}

// ListenAddress returns where the rank takes connections.
func (g *Group) ListenAddress() string { return g.in.Node.Self().Addrs[0].String() }
