package harness

// Meeting is the ranks of a group once each has listened, before any has connected.
type Meeting struct {
	Plugins   []*Plugin
	Listeners []*Listener
	Handles   []Handle

	world *World
}

// Open opens table at ranks 0 to n-1.
func (w *World) Open(table Table, n int) (plugins []*Plugin) {
	w.T.Helper()
	for rank := range n {
		plugins = append(plugins, w.Process(rank).Open(table))
	}
	return plugins
}

// Meet listens on one device at every rank, and gathers the handles.
func (w *World) Meet(plugins []*Plugin, dev int) *Meeting {
	w.T.Helper()
	m := &Meeting{Plugins: plugins, world: w}
	for _, p := range plugins {
		l, err := p.Listen(dev)
		w.Must(err)
		m.Listeners, m.Handles = append(m.Listeners, l), append(m.Handles, l.Handle)
	}
	return m
}

// Join makes one rank's connect call, and then closes its listener.
func (m *Meeting) Join(rank int, cfg Config) (*Coll, error) {
	coll, err := m.Plugins[rank].Join(m.Listeners[rank], m.Handles, rank, cfg)
	if err != nil {
		return nil, err
	}
	return coll, m.Listeners[rank].Close()
}

// Group is the collComms of all ranks. Its methods make collective calls at every rank.
type Group struct {
	Ranks []*Coll

	world *World
}

// gather makes a collective call that is to succeed.
func gather[T any](w *World, n int, call func(rank int) (T, error)) []T {
	w.T.Helper()
	results := make([]T, n)
	w.All(n, func(rank int) (err error) {
		results[rank], err = call(rank)
		return err
	})
	return results
}

// Connect joins every rank. Only GIN v12 reads cfg here.
func (m *Meeting) Connect(cfg Config) *Group {
	m.world.T.Helper()
	return &Group{gather(m.world, len(m.Plugins), func(rank int) (*Coll, error) { return m.Join(rank, cfg) }), m.world}
}

// Group opens table at ranks 0 to n-1 and connects their first devices.
func (w *World) Group(table Table, n int, cfg Config) *Group {
	w.T.Helper()
	return w.Meet(w.Open(table, n), 0).Connect(cfg)
}

// Contexts creates a context object at every rank.
func (g *Group) Contexts(cfg Config) []*Context {
	g.world.T.Helper()
	return gather(g.world, len(g.Ranks), func(rank int) (*Context, error) { return g.Ranks[rank].CreateContext(cfg) })
}

// Windows registers size blank bytes at every rank.
func (g *Group) Windows(size int, memory MemoryType, flags MRFlags) []*Region {
	g.world.T.Helper()
	var buffers []*Buffer
	for _, c := range g.Ranks {
		buffers = append(buffers, c.Plugin.Process.Alloc(size, memory))
	}
	return gather(g.world, len(g.Ranks), func(rank int) (*Region, error) { return g.Ranks[rank].Register(buffers[rank].Span, flags) })
}
