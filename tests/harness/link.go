package harness

// Link is the two ends of a net connection.
type Link struct {
	Send, Recv *Comm

	world *World
}

// Handshake is a connection being made, one call at a time.
type Handshake struct {
	Link
	Listener *Listener
	Dial     *Dial
}

// Handshake listens at the receiver and hands the handle to the sender.
func (w *World) Handshake(from *Plugin, fromDev int, to *Plugin, toDev int) (h *Handshake, err error) {
	h = &Handshake{Link: Link{world: w}}
	if h.Listener, err = to.Listen(toDev); err == nil {
		h.Dial, err = from.Dial(fromDev, h.Listener.Handle)
	}
	return h, err
}

// Step calls connect and then accept, each unless it has given its comm, as NCCL's one
// service thread does. It closes the listener right after accept.
func (h *Handshake) Step() (done bool, err error) {
	if h.Send == nil {
		if h.Send, err = h.Dial.Connect(); err != nil {
			return false, err
		}
	}
	if h.Recv == nil {
		if h.Recv, err = h.Listener.Accept(); h.Recv != nil {
			err = h.Listener.Close()
		}
	}
	return h.Send != nil && h.Recv != nil, err
}

// Connect makes a connection between two devices.
func (w *World) Connect(from *Plugin, fromDev int, to *Plugin, toDev int) *Link {
	w.T.Helper()
	h, err := w.Handshake(from, fromDev, to, toDev)
	w.Must(err)
	w.Must(w.Poll(h.Step))
	return &h.Link
}

// Link opens table at ranks 0 and 1 and connects their first devices, from 0 to 1.
func (w *World) Link(table Table) *Link {
	w.T.Helper()
	return w.Connect(w.Process(0).Open(table), 0, w.Process(1).Open(table), 0)
}

// Memory returns size blank bytes that are registered with the comm.
func (c *Comm) Memory(size int, memory MemoryType) *Region {
	w := c.Plugin.Process.world
	w.T.Helper()
	r, err := c.Register(c.Plugin.Process.Alloc(size, memory).Span)
	w.Must(err)
	return r
}

// retry repeats a post until it gives a request. Meanwhile it tests the requests
// ahead, since only test is sure to make progress.
func (w *World) retry(post func() (*Request, error), ahead []*Request) (r *Request, err error) {
	err = w.Poll(func() (done bool, err error) {
		if r, err = post(); r != nil || err != nil {
			return true, err
		}
		_, err = Advance(ahead...)
		return false, err
	})
	return r, err
}

// Post repeats isend until it is accepted, testing the given requests meanwhile.
func (c *Comm) Post(s Span, ahead ...*Request) (*Request, error) {
	return c.Plugin.Process.world.retry(func() (*Request, error) { return c.Isend(s) }, ahead)
}

// Expect repeats irecv until it is accepted.
func (c *Comm) Expect(spans ...Span) (*Request, error) {
	return c.Plugin.Process.world.retry(func() (*Request, error) { return c.Irecv(spans...) }, nil)
}

// Transfer moves one message, and returns the size that the receiver reported, or -1 if
// its plugin is bare.
func (l *Link) Transfer(from, to Span) (size int, err error) {
	receive, err := l.Recv.Expect(to)
	if err != nil {
		return 0, err
	}
	send, err := l.Send.Post(from, receive)
	if err != nil {
		return 0, err
	}
	if err := l.world.Finish(send, receive); err != nil || receive.Sizes == nil {
		return -1, err
	}
	return receive.Sizes[0], nil
}

// Prove moves a message of size bytes between fresh host buffers, and checks it.
func (l *Link) Prove(size int) {
	w := l.world
	w.T.Helper()
	from, to := l.Send.Memory(size, Host), l.Recv.Memory(size, Host)
	w.Must(from.Fill(Seed(size)))
	got, err := l.Transfer(from.Span, to.Span)
	w.Must(err)
	if got != size && !l.Recv.Plugin.Bare {
		w.T.Fatalf("received %d bytes, want %d", got, size)
	}
	w.Must(to.Check(Seed(size)))
	w.Must(from.Close())
	w.Must(to.Close())
}
