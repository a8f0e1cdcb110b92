package ncclnet

import (
	"keel/internal/datapath"
	"keel/internal/errs"
	"keel/ncclnet/internal/comm"
	"keel/verbs"
)

// Conn is what both ends of a connection have.
type Conn struct {
	net  *Net
	comm *comm.Comm
}

// Region is memory that is registered with a connection.
type Region struct{ region datapath.Region }

// Register makes memory usable on this connection. Host memory needs no
// registration on TCP, but may have one.
func (c *Conn) Register(m verbs.Memory) (*Region, error) {
	if err := c.usable(); err != nil {
		return nil, err
	}
	r, err := c.comm.Register(m)
	return regionOf(r), c.comm.Data.Anchor().Named(err)
}

// Deregister ends a registration. Nothing touches the memory afterwards: if a
// transfer is still using it, the connection fails.
func (c *Conn) Deregister(r *Region) error { return c.comm.Deregister(r.handle()) }

// Err returns why the connection has ended, or nil.
func (c *Conn) Err() error { return c.comm.Err() }

// Done is closed when the connection has ended. A receiver on TCP may find that
// out only by testing a receive.
func (c *Conn) Done() <-chan struct{} { return c.comm.Over }

// Peer names the process at the other end.
func (c *Conn) Peer() string { return c.comm.Channel.Peer().String() }

// Abort fails the connection with err, which reaches the peer as a [PeerError].
func (c *Conn) Abort(err error) { c.comm.Abort(err) }

// Close releases the connection, with its registrations and requests. It waits for
// no peer, and fails none of the peer's operations that this end has satisfied.
// Afterwards calls on the connection are safe, but its requests may not be tested.
func (c *Conn) Close() error {
	if !c.net.letGo(c) {
		return nil
	}
	return c.comm.Close()
}

// Gate is for Keel's own packages. It may change in any release.
func (c *Conn) Gate() *datapath.Net { return c.comm.Data }

func (c *Conn) usable() error {
	if ready, err := c.comm.Connected(); !ready && err == nil {
		return errs.Usage.Errorf("the connection is not ready yet")
	} else if !ready {
		return err
	}
	return nil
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
	if err := c.usable(); err != nil {
		return nil, err
	}
	var room [datapath.MaxGroup]datapath.Buffer
	all := room[:0]
	for _, b := range buffers {
		all = append(all, datapath.Buffer{Addr: b.Addr, Size: b.Size, Tag: b.Tag, Region: b.Region.handle()})
	}
	m, err := c.comm.Data.Post(kind, all...)
	return requestOf(m), err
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
type Request struct{ message datapath.Message }

// Test advances the connection and reports whether the request has finished. If so,
// it puts the size of each message in sizes, which may be nil, and the request is gone.
func (r *Request) Test(sizes []int) (done bool, err error) { return r.message.Test(sizes) }
