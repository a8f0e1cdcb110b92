// Package comm is one end of a connection, as far as that is the same on every transport.
package comm

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"maps"
	"sync"
	"time"

	"go.uber.org/atomic"

	"keel/internal/clock"
	"keel/internal/core"
	"keel/internal/datapath"
	"keel/internal/errs"
	"keel/internal/journal"
	"keel/internal/mem"
	"keel/internal/peer"
	"keel/internal/stat"
	"keel/internal/task"
)

// Transport looks after the way of a connection's data. Its constructor sets the anchor's Handler or OnFault.
type Transport interface {
	// Run connects, calls [Comm.Ready], and then watches over the connection until
	// it fails or ctx ends.
	Run(ctx context.Context) error
	// Witness returns what the connection can show of the peer's life. Its functions take the owner word.
	Witness() peer.Witness
	// Register registers a region, and puts its keys in its handle. It is called with [Comm.Registering] held.
	Register(handle *datapath.Region, r *mem.Region) error
	// Halt makes sure that no buffer is written or sent any more, and with flushes
	// that none is read back either. It is called with the owner word, perhaps again.
	Halt(flushes bool)
	// Close releases everything, after Run has returned and Halt has been called.
	Close() error
}

// Stopper is a [Transport] whose Halt only stops submitting, because stopping its NIC takes a blocking call.
type Stopper interface {
	// Stop makes the promise of the Halts so far come true. It is called without the owner word, perhaps again.
	Stop()
}

// Route is how a connection runs at present, for reports.
type Route struct {
	NIC, PeerNIC, State string
	Recoveries          uint64
	// InTransit is as in [stat.Flow].
	InTransit func() bool
	Avoided   stat.Avoided
}

// Comm is what both ends and both transports have. Its creator closes it.
type Comm struct {
	Instance *core.Instance
	Device   *core.Device
	// Kind is Send or Receive.
	Kind    datapath.Kind
	Data    *datapath.Net
	Channel *peer.Channel
	// Tasks are waited for before the transport is closed.
	Tasks task.Group
	Route atomic.Pointer[Route]

	// Over is closed when the connection has failed or is being closed.
	Over <-chan struct{}

	transport Transport
	// anchor outlives Data, which no call may touch once closed is set.
	anchor           *datapath.Anchor
	ready, closed    atomic.Bool
	cancel           context.CancelFunc
	untrack, unwatch func()

	// Registering keeps new regions out while a path gets its keys. It is taken before the owner
	// word, and that before the lock of Regions. Deregistering does not wait for it.
	Registering sync.Mutex
	Regions     mem.Set[*datapath.Region]
}

// New takes over the channel, also if it fails. Start comes next.
func New(in *core.Instance, d *core.Device, kind datapath.Kind, ch *peer.Channel) (*Comm, error) {
	g, err := datapath.NewNet(in.Ledger, in.Log, datapath.NetConfig{Kind: kind, Software: in.Fabric == nil, Truncates: in.Settings.Truncate, MaxSize: d.MaxMessage})
	if err != nil {
		ch.Close(peer.Failure(err))
		return nil, err
	}
	c := &Comm{Instance: in, Device: d, Kind: kind, Data: g, Channel: ch, anchor: g.Anchor()}
	c.Tasks = task.Group{Ledger: in.Ledger, Panicked: c.Fail}
	c.Route.Store(&Route{NIC: d.Name, State: "connecting"})
	c.anchor.Name = c.String
	c.anchor.Record = c.recordError
	return c, nil
}

func (c *Comm) String() string {
	if c.Kind == datapath.Send {
		return fmt.Sprintf("sending from %s (%s) to %s", c.Instance.Node.Self(), c.Device.Name, c.Channel.Peer())
	}
	return fmt.Sprintf("receiving on %s (%s) from %s", c.Instance.Node.Self(), c.Device.Name, c.Channel.Peer())
}

// Start runs the transport.
func (c *Comm) Start(t Transport) {
	ctx, cancel := context.WithCancel(context.Background())
	c.transport, c.cancel, c.Over = t, cancel, ctx.Done()
	c.anchor.OnFail = cancel
	c.untrack, c.unwatch = c.Instance.Monitor.Track(c.flows), c.Channel.Watch(t.Witness())
	c.Tasks.Go(func() {
		defer c.wind(ctx)
		defer task.Recover(c.Fail)
		if err := t.Run(ctx); err != nil && ctx.Err() == nil {
			c.Fail(c.withObstacle(err))
		}
	})
}

// withObstacle adds to the failure of a set-up what its dial was meeting.
func (c *Comm) withObstacle(err error) error {
	if obstacle := c.Channel.Obstacle(); obstacle != nil && !c.ready.Load() && c.Channel.Ended() == nil && errs.ClassOf(err) == errs.Remote {
		return errs.Remote.Errorf("%w (%v)", err, obstacle)
	}
	return err
}

// wind stops a connection that has failed, and tells the peer.
func (c *Comm) wind(ctx context.Context) {
	<-ctx.Done()
	err := c.anchor.Cause()
	if err == nil {
		return
	}
	e := c.Channel.Ended()
	if e == nil || !e.Orderly {
		c.Instance.Monitor.Errors.Inc()
	}
	// A peer that has left in good order concerns only a call that needs it.
	if e != nil && !e.Orderly && (e.Notice != nil || e.Verdict != peer.Unknown) {
		c.anchor.Announce()
	}
	// The peer should have the reason before it meets the consequences.
	c.farewell(err)
	c.Locked(func() { c.transport.Halt(false) })
	c.stop()
}

// stop follows each Halt, once the owner word has been given back.
func (c *Comm) stop() {
	if s, ok := c.transport.(Stopper); ok {
		s.Stop()
	}
}

func (c *Comm) farewell(err error) {
	notice := peer.Failure(err)
	notice.Done = c.Data.Done()
	c.Channel.Close(notice)
}

// Locked runs f with the owner word.
func (c *Comm) Locked(f func()) {
	c.Data.Lock()
	defer c.Data.Unlock()
	f()
}

// Ready says that the connection may be handed to its user.
func (c *Comm) Ready() {
	if !c.ready.Swap(true) {
		c.record(journal.Connected, "", "connected")
	}
}

// Connected reports whether the connection may be handed to its user. One that
// failed after it was ready is handed over, and fails on use.
func (c *Comm) Connected() (bool, error) {
	err := c.Err()
	if c.ready.Load() && !c.closed.Load() {
		return true, nil
	}
	return false, err
}

// Fail makes err the sticky error, unless there is one.
func (c *Comm) Fail(err error) { c.anchor.Fail(err) }

// Anchor returns the Go side of the data path. Unlike Data, it may be used after Close.
func (c *Comm) Anchor() *datapath.Anchor { return c.anchor }

var (
	errClosed  = errs.Usage.Errorf("the connection has been closed")
	errAborted = errs.Usage.Errorf("the connection has been aborted")
)

// Err returns why the connection has ended, or nil. It may overlap Close.
func (c *Comm) Err() error {
	err := c.anchor.Cause()
	if err == nil && c.closed.Load() {
		err = errClosed
	}
	return c.anchor.Named(err)
}

// Abort fails the connection here and at the peer. No buffer is touched afterwards.
func (c *Comm) Abort(err error) {
	if c.closed.Load() {
		return
	}
	err = cmp.Or(err, errAborted)
	c.Fail(abortError{err})
	c.farewell(c.anchor.Cause())
	c.Locked(func() { c.abort(err) })
	c.stop()
}

// abort needs the owner word.
func (c *Comm) abort(err error) {
	c.Fail(abortError{err})
	c.transport.Halt(true)
}

// SetupContext bounds the wait for the peer's part in connecting.
func (c *Comm) SetupContext(ctx context.Context) (context.Context, context.CancelFunc) {
	limit := c.Instance.Settings.SetupTimeout
	return task.Timeout(ctx, limit, errs.Remote.Errorf("the peer did not finish connecting within NCCL_KEEL_SETUP_TIMEOUT (%s); see whether it is paused or stuck", limit))
}

// Wait sleeps until the channel's signal is raised, or for d unless that is 0.
func (c *Comm) Wait(ctx context.Context, d time.Duration) error {
	// A connection that runs can do without the control channel. Set-up cannot.
	if err := c.Channel.Hindered(); err != nil && !c.ready.Load() {
		return err
	}
	if d != 0 {
		defer clock.AfterFunc(d, c.Channel.Wake.Raise).Stop()
	}
	select {
	case <-c.Channel.Wake:
	case <-ctx.Done():
		return context.Cause(ctx)
	}
	return nil
}

// Garbled is the error for a message that breaks the protocol.
func Garbled(err error) error {
	return errs.Remote.Errorf("the peer sent a bad control message: %w", err)
}

// ErrUnexpected is a cause for [Garbled].
var ErrUnexpected = errors.New("it was not expected")

// Close releases the connection at any stage, without waiting for the peer.
func (c *Comm) Close() error {
	c.recordClosing()
	c.closed.Store(true)
	c.untrack()
	c.unwatch()
	c.cancel()
	c.Locked(func() {
		c.Data.Poll()
		c.transport.Halt(true)
	})
	c.stop()
	c.Tasks.Wait()
	c.farewell(c.anchor.Cause())
	err := c.transport.Close()
	for handle, region := range maps.Collect(c.Regions.All) {
		err = errs.Join(err, c.release(handle, region))
	}
	c.Data.Free(c.Instance.Ledger)
	return err
}
