package gin

// Poisoned reports whether a request is as Release left it.
func (r *Request) Poisoned() bool {
	return r.context == nil && r.callback == nil && r.transfer == nil && r.err == nil
}

// Descriptors returns how many of the data path's requests the context holds.
func (c *Context) Descriptors() uint64 { return c.gate.Data.Taken() - c.gate.Data.Returned() }

// Posted returns how many requests are unfinished on links that still run.
func (g *Group) Posted() (n uint32) {
	for _, c := range g.conns {
		if c.Err() == nil {
			n += c.Gate().Posted() - c.Gate().Done()
		}
	}
	return n
}

// ListenAddress returns where the rank takes connections.
func (g *Group) ListenAddress() string { return g.in.Node.Self().Addrs[0].String() }
