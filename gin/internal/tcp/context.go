package tcp

import (
	"context"
	"errors"
	"fmt"
	"sync"
	"time"

	"keel/gin/internal/engine"
	"keel/internal/datapath"
	"keel/internal/errs"
	"keel/internal/peer"
	"keel/internal/sock"
	"keel/internal/stream"
	"keel/internal/task"
	"keel/internal/wire"
)

// lastWords bounds how long closing lets a target acknowledge what it has applied.
const lastWords = 100 * time.Millisecond

// Context implements [engine.Context].
type Context struct {
	*engine.Spec
	domain *Domain
	offer  *stream.Offer
	ctx    context.Context
	cancel context.CancelFunc
	tasks  task.Group

	// The owner word guards these.
	links []*link // by peer; nil if it is none
	busy  []*link

	shunned []bool  // by peer; the domain's lock guards it
	served  []tally // by peer

	attendance attendance
	// serving counts the targets' goroutines.
	serving sync.WaitGroup

	mu sync.Mutex
	// targets is by the label of their streams, and nil once closed. One that has failed stays, to refuse its origin.
	targets map[uint64]*target
}

// NewContext implements [engine.Domain].
func (d *Domain) NewContext(s *engine.Spec) (_ engine.Context, err error) {
	c := &Context{Spec: s, domain: d, links: make([]*link, s.Ranks), shunned: make([]bool, s.Ranks), targets: map[uint64]*target{}}
	c.served = make([]tally, s.Ranks)
	c.tasks = task.Group{Ledger: s.Ledger, Panicked: c.panicked}
	c.offer, err = s.Streams.Offer(s.Device.Members, c.arrive)
	if err != nil {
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
func (c *Context) Offer(int) wire.Message { return c.offer }

// Connect implements [engine.Context]. Streams are dialled on first use, so that
// descriptors grow only with the peers that are really used.
func (c *Context) Connect(_ context.Context, peer int, offer []byte) error {
	parsed, err := stream.ParseOffer(offer)
	if err != nil {
		return errs.Remote.Errorf("its offer is damaged: %w", err)
	}
	c.links[peer] = &link{peer: peer, offer: parsed}
	return nil
}

// Route implements [engine.Context].
func (c *Context) Route(peer int) (nic, peerNIC string) {
	r := c.report(peer)
	return r.NIC, r.PeerNIC
}

// Recovery implements [engine.Recovering].
func (c *Context) Recovery(peer int) (state string, recoveries uint64) {
	r := c.report(peer)
	return r.State(), r.Recoveries + c.links[peer].recovered.Load()
}

func (c *Context) report(peer int) stream.Report {
	l := c.links[peer]
	var reports []stream.Report
	for _, s := range l.streams() {
		reports = append(reports, s.Report())
	}
	if reports != nil {
		return stream.Combine(reports)
	}
	return stream.Report{NIC: c.Device.Name, PeerNIC: l.offer.Handle.Addrs[0].Addr().String()}
}

// Shun implements [engine.Context].
func (c *Context) Shun(peer int) {
	c.domain.mu.Lock()
	defer c.domain.mu.Unlock()
	c.shunned[peer] = true
	c.domain.endLoans()
}

// arrive takes a socket that an origin has dialled, for a new stream or for one to resume.
func (c *Context) arrive(socket peer.Stream) {
	c.mu.Lock()
	defer c.mu.Unlock()
	if t := c.targets[socket.Label]; t != nil {
		t.stream.Take(socket)
		return
	}
	extra := socket.Label >= uint64(c.Ranks)
	if c.targets == nil || extra && len(c.targets) >= 2*datapath.MaxNICs*c.Ranks {
		socket.Refuse()
		return
	}
	t := &target{context: c, origin: int(socket.Label % uint64(c.Ranks))}
	t.stream = c.Streams.Accept(stream.Config{Tasks: &c.tasks, Stage: stageSize, Extra: extra}, c.Device.Members)
	if !t.stream.Take(socket) {
		return
	}
	c.targets[socket.Label] = t
	c.serving.Add(1)
	c.tasks.Go(func() {
		defer c.serving.Done()
		if errors.Is(c.serve(t), errFarewell) && extra {
			c.mu.Lock()
			defer c.mu.Unlock()
			delete(c.targets, socket.Label)
		}
	})
}

// serve runs a target until its stream has ended for good, and returns why.
func (c *Context) serve(t *target) error {
	defer c.domain.enrol(t.stream)()
	defer t.stream.Close()
	// The origin learns of any failure from the stream's end, but not of its cause.
	err := t.serve()
	switch {
	case sock.Local(err):
		c.Log.Warnf("%s: serving rank %d at %s: %v; its operations on this rank will fail, see dmesg", c.Data.Anchor().Name(), t.origin, t.stream.Report().PeerNIC, err)
		// An exchange with that rank must not wait for what cannot arrive.
		c.Halt(c.Position(0, t.origin), fmt.Errorf("serving rank %d failed on this host: %w; see dmesg", t.origin, err), true)
	case errors.As(err, new(errs.Class)):
		c.Log.Warnf("%s: serving rank %d at %s: %v", c.Data.Anchor().Name(), t.origin, t.stream.Report().PeerNIC, err)
	}
	return err
}

// closeTargets lets them acknowledge what they have applied, if their streams take that soon.
func (c *Context) closeTargets() {
	c.mu.Lock()
	targets := c.targets
	c.targets = nil
	c.mu.Unlock()
	for _, t := range targets {
		t.stream.StopReading()
		t.stream.Abandon()
	}
	overdue := time.AfterFunc(lastWords, func() {
		for _, t := range targets {
			t.stream.Close()
		}
	})
	defer overdue.Stop()
	c.serving.Wait()
}

// Close implements [engine.Context].
func (c *Context) Close() error {
	c.Node.Withdraw(c.offer.Handle.Token)
	c.cancel()
	c.closeTargets()
	c.awaitConfirmations()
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
