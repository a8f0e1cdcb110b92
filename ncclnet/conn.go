package ncclnet

import (
	"sync"

	"keel/internal/datapath"
	"keel/internal/errs"
	"keel/ncclnet/internal/comm"
	"keel/verbs"
)

// Conn is what both ends of a connection have.
type Conn struct {
	net   *Net
	comm  *comm.Comm
	state *connState
}

// connState stands between the user's calls and the connection's C memory, which
// holds the registrations and requests too.
type connState struct {
	// open is held for reading by every call that uses that memory, and guards closed.
	open   sync.RWMutex
	closed bool

	// caller makes its holder the data path's one caller. It guards the fields of regions and requests.
	caller  sync.Mutex
	regions map[*datapath.Region]*Region

	messenger messenger
}

var errConnClosed = errs.Usage.Errorf("the connection has been closed")

// init is for a caller that has a hold on the instance.
func (c *Conn) init(n *Net, comm *comm.Comm) {
	_ = n.in.Hold() // it cannot fail beside the caller's
	c.net = n
	c.comm = comm
	c.state = &connState{messenger: messenger{turn: make(chan struct{}, 1)}}
}

// enter keeps the connection open until leave, unless it returns an error.
func (c *Conn) enter() error {
	c.state.open.RLock()
	if c.state.closed {
		c.leave()
		return errConnClosed
	}
	return nil
}

func (c *Conn) leave() { c.state.open.RUnlock() }

// Region is memory that is registered with a connection.
type Region struct {
	conn   *connState
	handle *datapath.Region
	// uses is how often it is yet to be deregistered.
	uses int
}

// Register makes memory usable on this connection. Host memory needs no
// registration on TCP, but may have one.
func (c *Conn) Register(m verbs.Memory) (*Region, error) {
	if err := c.enter(); err != nil {
		return nil, err
	}
	defer c.leave()
	if err := c.usable(); err != nil {
		return nil, err
	}
	handle, err := c.comm.Register(m)
	if err != nil {
		return nil, c.comm.Anchor().Named(err)
	}
	s := c.state
	s.caller.Lock()
	defer s.caller.Unlock()
	if s.regions == nil {
		s.regions = map[*datapath.Region]*Region{}
	}
	r := s.regions[handle]
	if r == nil {
		r = &Region{conn: s, handle: handle}
		s.regions[handle] = r
	}
	r.uses++
	return r, nil
}

// Deregister ends a registration. Nothing touches the memory afterwards: if a
// transfer is still using it, the connection fails. After Close there is nothing left to do.
func (c *Conn) Deregister(r *Region) error {
	if r == nil || c.enter() != nil {
		return nil
	}
	defer c.leave()
	if !c.state.forget(r) {
		return errs.Argument.Errorf("the handle to deregister is not a registration of this connection")
	}
	return c.comm.Deregister(r.handle)
}

// has needs s.caller.
func (s *connState) has(r *Region) bool { return r.conn == s && r.uses > 0 }

// forget ends one use of a region, and reports whether it had one.
func (s *connState) forget(r *Region) bool {
	s.caller.Lock()
	defer s.caller.Unlock()
	if !s.has(r) {
		return false
	}
	r.uses--
	if r.uses == 0 {
		delete(s.regions, r.handle)
	}
	return true
}

// Err returns why the connection has ended, or nil.
func (c *Conn) Err() error { return c.comm.Err() }

// Done is closed when the connection has ended. A receiver on TCP may find that
// out only by testing a receive.
func (c *Conn) Done() <-chan struct{} { return c.comm.Over }

// Peer names the process at the other end.
func (c *Conn) Peer() string { return c.comm.Channel.Peer().String() }

// Abort fails the connection with err, which reaches the peer as a [PeerError].
func (c *Conn) Abort(err error) {
	if c.enter() == nil {
		defer c.leave()
		c.comm.Abort(err)
	}
}

// Close releases the connection, with its registrations and requests. It waits for
// no peer, and fails none of the peer's operations that this end has satisfied.
func (c *Conn) Close() error {
	s := c.state
	s.open.Lock()
	defer s.open.Unlock()
	if s.closed {
		return nil
	}
	s.closed = true
	defer c.net.letGo(c)
	err := c.comm.Close()
	return errs.Join(err, s.messenger.release(c.net.in.Ledger), c.net.in.Close())
}

// Internals is for Keel's own packages. It may change in any release.
func (c *Conn) Internals() *comm.Comm { return c.comm }

func (c *Conn) usable() error {
	ready, err := c.comm.Connected()
	if !ready && err == nil {
		return errs.Usage.Errorf("the connection is not ready yet")
	}
	return err
}

// Buffer is some memory in a region.
type Buffer struct {
	Addr verbs.Addr
	Size int
	// A send fills the first empty buffer with its Tag in the oldest receive.
	Tag    int
	Region *Region
}

func (c *Conn) post(kind datapath.Kind, buffers ...Buffer) (*Request, error) {
	if err := c.enter(); err != nil {
		return nil, err
	}
	defer c.leave()
	if err := c.usable(); err != nil {
		return nil, err
	}
	s := c.state
	s.caller.Lock()
	defer s.caller.Unlock()
	var room [datapath.MaxBuffers]datapath.Buffer
	all := room[:0]
	for _, b := range buffers {
		checked := datapath.Buffer{Addr: b.Addr, Size: b.Size, Tag: b.Tag}
		if b.Region != nil {
			if !s.has(b.Region) {
				return nil, errs.Argument.Errorf("a buffer's region has been deregistered, or belongs to another connection")
			}
			checked.Region = b.Region.handle
		}
		all = append(all, checked)
	}
	m, err := c.comm.Data.Post(kind, all...)
	if m == nil {
		return nil, err
	}
	return &Request{conn: c, message: m}, err
}

// Sender is the end that dialled.
type Sender struct{ Conn }

// Connected reports whether the connection is ready, or why it never will be.
func (s *Sender) Connected() (bool, error) { return s.comm.Connected() }

// Send begins to send b. It returns nil if it cannot yet, as when the receive has
// not been posted.
func (s *Sender) Send(b Buffer) (*Request, error) { return s.post(datapath.Send, b) }

// Receiver is the end that was accepted.
type Receiver struct {
	Conn
	// Label is the sender's [DialOptions.Label].
	Label uint64
}

// Receive posts buffers that one send each will fill. It returns nil if it cannot yet.
func (r *Receiver) Receive(buffers ...Buffer) (*Request, error) {
	return r.post(datapath.Receive, buffers...)
}

// Flush makes received data visible to the GPU. Here nil means that it is done.
func (r *Receiver) Flush(buffers ...Buffer) (*Request, error) {
	return r.post(datapath.ReadBack, buffers...)
}

// Request is a send, receive or flush.
type Request struct {
	conn *Conn
	// message is nil once the request has finished, since the data path then reuses it.
	message *datapath.Message
}

var errNoRequest = errs.Argument.Errorf("the request is nil, or has finished already")

// Test advances the connection and reports whether the request has finished. If so,
// it puts the size of each message in sizes, which may be nil, and the request is gone.
func (r *Request) Test(sizes []int) (done bool, err error) {
	if r == nil || r.conn == nil {
		return false, errNoRequest
	}
	c := r.conn
	if err := c.enter(); err != nil {
		return false, err
	}
	defer c.leave()
	c.state.caller.Lock()
	defer c.state.caller.Unlock()
	if r.message == nil {
		return false, errNoRequest
	}
	done, err = r.message.Test(sizes)
	if done {
		r.message = nil
	}
	return done, err
}
