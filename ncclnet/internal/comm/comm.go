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
	// Begin takes the first step of connecting, without waiting. ctx ends with the connection.
	Begin(ctx context.Context) error
	// Run goes on from there, calls [Comm.Ready], and watches over the connection. It is called after
	// [Comm.Attend] and when the channel has news, and may return nil for as long as it has nothing to do.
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

// Stopper is a [Transport] whose Halt leaves something that must not be done with the owner word, such as a blocking call.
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

	// HoldsNotice may be set before Close, where no user waits for the peer's close itself. See [peer.Channel.CloseSoon].
	HoldsNotice bool

	// Over is closed when the connection has failed or is being closed.
	Over <-chan struct{}

	transport Transport
	attendant task.OnCall
	// wound, which is the attendant's, says that a failure has been dealt with.
	wound bool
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
	self, other := c.Instance.Node.Self().String(), c.Channel.Peer().String()
	if c.Kind == datapath.Send {
		return "sending from " + self + " (" + c.Device.Name + ") to " + other
	}
	return "receiving on " + self + " (" + c.Device.Name + ") from " + other
}

// Start runs the transport.
func (c *Comm) Start(t Transport) {
	ctx, cancel := context.WithCancel(context.Background())
	c.transport, c.cancel, c.Over = t, cancel, ctx.Done()
	c.attendant = task.OnCall{Tasks: &c.Tasks, Work: func() { c.attend(ctx) }}
	c.anchor.OnFail = func() {
		cancel()
		c.Attend()
	}
	c.untrack, c.unwatch = c.Instance.Monitor.Track(c.flows), c.Channel.Watch(t.Witness())
	if err := t.Begin(ctx); err != nil {
		c.Fail(err)
	}
	c.Channel.OnWake(c.Attend)
}

// Attend has the transport's Run called. It never waits, and may follow Close.
func (c *Comm) Attend() { c.attendant.Call() }

func (c *Comm) attend(ctx context.Context) {
	if ctx.Err() == nil {
		c.run(ctx)
	}
	if err := c.anchor.Cause(); err != nil && !c.wound {
		c.wound = true
		c.wind(err)
	}
}

func (c *Comm) run(ctx context.Context) {
	defer task.Recover(c.Fail)
	if err := c.transport.Run(ctx); err != nil && ctx.Err() == nil {
		c.Fail(c.withObstacle(err))
	}
}

// withObstacle adds to the failure of a set-up what its dial was meeting.
func (c *Comm) withObstacle(err error) error {
	if obstacle := c.Channel.Obstacle(); obstacle != nil && !c.ready.Load() && c.Channel.Ended() == nil && errs.ClassOf(err) == errs.Remote {
		return errs.Remote.Errorf("%w (%v)", err, obstacle)
	}
	return err
}

// wind stops a connection that has failed, and tells the peer.
func (c *Comm) wind(err error) {
	e := c.Channel.Ended()
	if e == nil || !e.Orderly {
		c.Instance.Monitor.Errors.Inc()
	}
	// A peer that has left in good order concerns only a call that needs it.
	if e != nil && !e.Orderly && (e.Notice != nil || e.Verdict != peer.Unknown) {
		c.anchor.Announce()
	}
	// The peer should have the reason before it meets the consequences.
	c.Channel.Close(c.farewell(err))
	c.Locked(func() { c.transport.Halt(false) })
	c.stop()
}

// stop follows each Halt, once the owner word has been given back.
func (c *Comm) stop() {
	if s, ok := c.transport.(Stopper); ok {
		s.Stop()
	}
}

// farewell returns the last notice, which reports err unless that is nil.
func (c *Comm) farewell(err error) peer.Notice {
	notice := peer.Failure(err)
	notice.Done = c.Data.Done()
	return notice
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
	var err error
	select {
	case <-c.Over: // until then, a caller that polls takes no lock from those who are connecting
		err = c.Err()
	default:
	}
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
	c.Channel.Close(c.farewell(c.anchor.Cause()))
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
	return task.Timeout(ctx, limit, setupTimeout(limit))
}

// setupTimeout is an error that is put into words only if it occurs.
type setupTimeout time.Duration

func (setupTimeout) Unwrap() error { return errs.Remote }

func (t setupTimeout) Error() string {
	return fmt.Sprintf("the peer did not finish connecting within NCCL_KEEL_SETUP_TIMEOUT (%s); see whether it is paused or stuck", time.Duration(t))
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
	c.attendant.Stop()
	c.cancel()
	heard := c.Channel.Heard()
	c.Locked(func() {
		c.Data.Poll()
		c.transport.Halt(true)
	})
	c.stop()
	c.Tasks.Wait()
	// On TCP the stream's end shows a peer that needs the notice to ask for it.
	if cause := c.anchor.Cause(); cause == nil && c.HoldsNotice && c.Instance.Fabric == nil {
		c.Channel.CloseSoon(c.farewell(nil), heard)
	} else {
		c.Channel.Close(c.farewell(cause))
	}
	err := c.transport.Close()
	for handle, region := range maps.Collect(c.Regions.All) {
		err = errs.Join(err, c.release(handle, region))
	}
	c.Data.Free(c.Instance.Ledger)
	return err
}
