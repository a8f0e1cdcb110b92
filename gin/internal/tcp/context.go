package tcp

import (
	"context"
	"fmt"
	"sync"
	"time"

	"keel/gin/internal/engine"
	"keel/internal/errs"
	"keel/internal/peer"
	"keel/internal/sock"
	"keel/internal/task"
	"keel/internal/wire"
)

// lastWords bounds how long closing lets a target acknowledge what it has applied.
const lastWords = 100 * time.Millisecond

// Context implements [engine.Context].
type Context struct {
	*engine.Spec
	domain *Domain
	handle peer.Handle
	ctx    context.Context
	cancel context.CancelFunc
	tasks  task.Group

	// The owner word guards these.
	links []*link // by peer; nil if it is none
	busy  []*link

	shunned []bool // by peer; the domain's lock guards it

	mu      sync.Mutex
	targets map[*sock.Conn]struct{} // nil once closed
}

// NewContext implements [engine.Domain].
func (d *Domain) NewContext(s *engine.Spec) (_ engine.Context, err error) {
	c := &Context{Spec: s, domain: d, links: make([]*link, s.Ranks), shunned: make([]bool, s.Ranks), targets: map[*sock.Conn]struct{}{}}
	c.tasks = task.Group{Ledger: s.Ledger, Panicked: c.panicked}
	if c.handle, err = s.Node.Serve(peer.Service{Stream: c.arrive}, s.Device.Interface); err != nil {
		return nil, err
	}
	s.Data.Anchor().Handler = c
	c.ctx, c.cancel = context.WithCancel(context.Background())
	return c, nil
}

// panicked logs at once, since a rank that is only a target makes no call that would.
func (c *Context) panicked(err error) {
	c.Log.Warnf("%v", c.Data.Anchor().Named(err))
	c.Data.Anchor().Fail(err)
}

// Offer implements [engine.Context].
func (c *Context) Offer(int) wire.Message { return &c.handle }

// Connect implements [engine.Context].
func (c *Context) Connect(_ context.Context, peer int, offer []byte) error {
	l := &link{peer: peer}
	if err := wire.Decode(offer, &l.handle); err != nil || len(l.handle.Addrs) == 0 {
		return errs.Remote.Errorf("its offer is damaged")
	}
	c.links[peer] = l
	return nil
}

// Prove implements [engine.Context]. Streams are dialled on first use, so that
// descriptors grow only with the peers that are really used.
func (c *Context) Prove(context.Context) error { return nil }

// Route implements [engine.Context].
func (c *Context) Route(peer int) (nic, peerNIC string) {
	return c.Device.Name, c.links[peer].handle.Addrs[0].Addr().String()
}

// Shun implements [engine.Context].
func (c *Context) Shun(peer int) {
	c.domain.mu.Lock()
	defer c.domain.mu.Unlock()
	c.shunned[peer] = true
}

func (c *Context) arrive(s peer.Stream) {
	c.mu.Lock()
	defer c.mu.Unlock()
	// An origin whose answer was lost dials again.
	if c.targets == nil || len(c.targets) >= 2*c.Ranks || s.Label >= uint64(c.Ranks) {
		_ = s.Close()
		return
	}
	c.targets[s.Conn] = struct{}{}
	c.tasks.Go(func() {
		defer c.depart(s.Conn)
		if s.Welcome() != nil {
			return
		}
		// The origin learns of any failure from the stream's end, but not of its cause.
		if err := c.domain.serve(s.Conn, &c.shunned[s.Label]); sock.Local(err) {
			c.Log.Warnf("%s: serving rank %d at %s: %v; its operations on this rank will fail, see dmesg", c.Data.Anchor().Name(), s.Label, s.Remote.Addr(), err)
			// An exchange with that rank must not wait for what cannot arrive.
			c.Halt(c.Position(0, int(s.Label)), fmt.Errorf("serving rank %d failed on this host: %w; see dmesg", s.Label, err), true)
		}
	})
}

func (c *Context) depart(conn *sock.Conn) {
	_ = conn.Close()
	c.mu.Lock()
	defer c.mu.Unlock()
	delete(c.targets, conn)
}

// Close implements [engine.Context].
func (c *Context) Close() error {
	c.Node.Withdraw(c.handle.Token)
	c.cancel()
	c.mu.Lock()
	for conn := range c.targets {
		conn.Expire(lastWords)
	}
	c.targets = nil
	c.mu.Unlock()
	c.Locked(func() {
		for _, l := range c.links {
			if l != nil {
				l.close()
			}
		}
	})
	c.tasks.Wait()
	for _, l := range c.links {
		if l != nil && l.unwatch != nil {
			l.unwatch()
		}
	}
	return nil
}
