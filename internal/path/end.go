package path

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"slices"
	"time"

	"keel/internal/clock"
	"keel/internal/cmem"
	"keel/internal/core"
	"keel/internal/errs"
	"keel/internal/fabric"
	"keel/internal/mem"
	"keel/internal/peer"
	"keel/internal/settings"
	"keel/internal/task"
	"keel/internal/undo"
	"keel/internal/worker"
	"keel/verbs"
)

const (
	// overdue is when a missing reply starts a search for another control connection.
	overdue = 250 * time.Millisecond
	// noticeGrace is how long a broken path waits to hear that the peer has closed it.
	noticeGrace = 250 * time.Millisecond
)

// Config describes one end of a connection.
type Config struct {
	Instance *core.Instance
	Device   *core.Device
	Channel  *peer.Channel
	Agent    worker.Agent
	Traffic  Traffic
	Queues   Queues
	// SharedSize is how much memory the traffic wants the peer to reach on every path. It
	// is zeroed, strictly ordered, and lasts until Close.
	SharedSize int
}

// end is what a leader and a follower have in common. All of it belongs to the goroutine in Run.
type end struct {
	in       *core.Instance
	settings *settings.Settings
	device   *core.Device
	channel  *peer.Channel
	agent    worker.Agent
	traffic  Traffic
	queues   Queues

	// memory is the scratch for proofs, and behind it the traffic's shared part.
	memorySize int
	memory     *mem.Region
	events     *fabric.Watch
	tasks      task.Group
	undo       undo.Stack

	path  Path
	trial Path // offered, and not yet committed
	// These are the numbers of their offers.
	pathNumber, trialNumber uint32
	// prepared says that the traffic may hold something for the trial.
	prepared bool
	// fenced says that the path has been stopped, and that none has taken its place yet.
	fenced bool
	// borrows says that the end is counted among the fabric's loans.
	borrows bool
	route   Route
	slow    PairSet // those in route.Slow
	// portChanged says that a port of the path has gone down or changed its address since this was last looked at.
	portChanged bool
	stall       stallWatch
}

func (e *end) init(c Config) {
	e.in = c.Instance
	e.settings = c.Instance.Settings
	e.device = c.Device
	e.channel = c.Channel
	e.agent = c.Agent
	e.traffic = c.Traffic
	e.queues = c.Queues
	e.memorySize = ScratchSize + c.SharedSize
	e.tasks = task.Group{Ledger: e.in.Ledger, Panicked: e.warnOfRelease}
}

// open acquires what outlives any path.
func (e *end) open(ctx context.Context) error {
	var pages []byte
	err := e.agent.Allocate(ctx, func() (err error) {
		pages, err = cmem.MapNow(e.in.Ledger, e.memorySize)
		return err
	})
	if err != nil {
		return err
	}
	e.undo.Push(func() error { return cmem.Unmap(e.in.Ledger, pages) })
	e.memory = e.in.Memory.NewRegion(verbs.Memory{Addr: cmem.AddrOfBytes(pages), Size: uint64(len(pages))}, mem.Access{Strict: true})
	e.undo.Push(e.memory.Close)
	e.events = e.in.Fabric.Watch(e.channel.Wake)
	e.undo.Do(e.events.Close)
	if e.recovers() && e.settings.StallTimeout > 0 {
		e.undo.Do(e.in.Fabric.Patrol.Add(e.lookForStall))
	}
	return nil
}

// Close releases everything, after Run has returned and the traffic has stopped.
func (e *end) Close() error {
	e.tasks.Wait()
	e.countDetours(-1)
	e.setBorrows(false)
	return errs.Join(e.trial.close(), e.path.close(), e.undo.Run())
}

func (e *end) recovers() bool { return e.settings.RecoveryTimeout > 0 }

// survey returns the state of every NIC that may carry the connection.
func (e *end) survey() []Port {
	return Survey(e.device.NICs, Spares(e.settings, e.in.Fabric, e.device, e.traffic.OnGPU()))
}

// prepare has the traffic acquire what it would need on some pairs of the trial.
func (e *end) prepare(ctx context.Context, next Path) error {
	ctx, cancel := e.channel.Context(ctx)
	defer cancel()
	// What was acquired for other pairs must not stand in the way of these.
	if err := e.unprepare(); err != nil {
		return err
	}
	e.prepared = true
	e.setBorrows(e.borrows || next.HasSpare(e.device))
	return e.traffic.Prepare(ctx, next)
}

// unprepare has the traffic give up what the present path does not need.
func (e *end) unprepare() error {
	if !e.prepared {
		return nil
	}
	e.prepared = false
	defer e.setBorrows(e.path.HasSpare(e.device))
	return e.traffic.Trim()
}

func (e *end) setBorrows(borrows bool) {
	switch {
	case borrows && !e.borrows:
		e.in.Fabric.AddLoans(1)
	case e.borrows && !borrows:
		e.in.Fabric.AddLoans(-1)
	}
	e.borrows = borrows
}

// ErrRecalled is why a spare is left, or not taken, while the user's own registrations need its locked memory.
var ErrRecalled = errors.New("a spare NIC takes locked memory that a registration needs; raise ulimit -l")

// repay gives up the registrations on spares if the fabric recalls them. The path has to stop first.
func (e *end) repay() {
	switch {
	case !e.in.Fabric.RecallsLoans() || !e.path.HasSpare(e.device):
	case !e.fenced:
		e.traffic.Break(Fault{Err: ErrRecalled})
	default:
		if err := e.traffic.Vacate(); err != nil {
			e.warnOfRelease(err)
		}
	}
}

// fence stops the path, if there is one.
func (e *end) fence(ctx context.Context) error {
	if e.path == nil || e.fenced {
		return nil
	}
	e.fenced = true
	e.publish(Recovering)
	defer e.repay()
	return e.traffic.Fence(ctx)
}

// move is why and since when a connection has been looking for the path that it takes.
type move struct {
	// cause is nil for a first path at home, and for a return there.
	cause error
	since clock.Instant
	away  bool
	left  Names // as in [Route]
}

// adopt makes some pairs of the trial the path. The present one, if any, is fenced. tell gets what
// [Traffic.Switch] has returned, before any time is spent on the old path.
func (e *end) adopt(ctx context.Context, keep, checkpoint []byte, m move, tell func(checkpoint []byte)) error {
	next, rest, ok := e.trial.at(keep)
	if !ok {
		return garbled(errors.New("it keeps a pair that was not built"))
	}
	checkpoint, err := e.traffic.Switch(ctx, next, checkpoint)
	if err != nil {
		return err
	}
	tell(checkpoint)
	old := e.path
	e.countDetours(-1)
	e.path = next
	e.pathNumber = e.trialNumber
	e.fenced = false
	e.countDetours(1)
	e.setBorrows(e.borrows || next.HasSpare(e.device))
	e.trial = slices.Concat(rest, old)
	e.dropTrial()
	// An event that came during the trial was not for the path of that time.
	e.portChanged = e.portChanged || slices.ContainsFunc(e.path, (*Pair).Outdated)
	e.announce(old, m)
	return nil
}

func (e *end) countDetours(change int) {
	for _, nic := range e.path.nics() {
		if !slices.Contains(e.device.NICs, nic) {
			e.device.NICs[0].AddDetours(nic, change)
		}
	}
}

// dropTrial closes the trial, and gives up all that only it needed.
func (e *end) dropTrial() {
	err := errs.Join(e.trial.close(), e.memory.Trim(e.keepsMemoryIn), e.unprepare())
	e.trial = nil
	if err != nil {
		e.warnOfRelease(err)
	}
}

// keepsMemoryIn holds on to the few pages at home, so that a return needs no more than new queues.
func (e *end) keepsMemoryIn(pd *verbs.PD) bool {
	return e.path.Uses(pd) || slices.ContainsFunc(e.device.NICs, func(nic *fabric.NIC) bool { return nic.PD == pd && !nic.Dead() })
}

// warnOfRelease takes a failure to give up what is no longer used. A NIC that has
// failed may refuse even that, which is no reason to fail the connection.
func (e *end) warnOfRelease(err error) {
	e.in.Log.Warnf("%s: releasing a path that is not in use: %v", e.traffic, err)
}

// takeEvents acts on the devices' events.
func (e *end) takeEvents() {
	e.repay()
	for _, event := range e.events.Take() {
		for _, p := range e.path {
			if p.NIC == event.NIC {
				e.takeEvent(p, event.Event)
			}
		}
	}
}

func (e *end) takeEvent(p *Pair, event verbs.Event) {
	fault := Fault{Local: true}
	switch {
	case event.Kind == verbs.PortDown, event.Kind == verbs.AddressChanged:
		e.portChanged = e.portChanged || p.Outdated()
		return
	case event.Kind == verbs.QPFailed && p.lane(event.QP) >= 0:
		fault.Local = false
	case event.Kind == verbs.QPFailed && event.Fatal && p.IsLoopback(event.QP):
	case event.Kind == verbs.CQFailed && event.CQ == p.CQ.Raw():
	case event.Kind == verbs.DeviceFailed:
	default:
		return
	}
	fault.Err = fmt.Errorf("%s reports: %s; see dmesg", p.Describe(event.QP), event.Text)
	e.traffic.Break(fault)
}

// forever, as the time for which to wait, is no limit.
const forever time.Duration = -1

// receive returns the peer's next message. If there is none, it sleeps until something happens or
// for patience at most, and returns nil. Once the channel has ended, it returns the error of that.
func (e *end) receive(ctx context.Context, patience time.Duration) (*message, error) {
	defer e.takeEvents()
	b, ending := e.channel.Next()
	switch {
	case b != nil:
		return parse(b)
	case ending != nil:
		return nil, ending.Err
	case patience == 0:
		return nil, nil
	}
	// A connection that runs can do without the control channel. Set-up cannot.
	if err := e.channel.Hindered(); err != nil && e.path == nil {
		return nil, err
	}
	if patience != forever {
		defer clock.AfterFunc(patience, e.channel.Wake.Raise).Stop()
	}
	select {
	case <-e.channel.Wake:
		return nil, nil
	case <-ctx.Done():
		return nil, context.Cause(ctx)
	}
}

// until returns the time to wait for an instant.
func until(due clock.Instant) time.Duration { return max(due.Sub(clock.Now()), 0) }

// awaitPeer returns how long to wait next for a peer that has owed a word since some instant, and
// whether to give up. A peer that is merely paused is waited for, so only a silent channel runs out of time.
func (e *end) awaitPeer(since clock.Instant) (patience time.Duration, silent bool) {
	waited := clock.Since(since)
	if waited >= overdue {
		e.channel.Hurry()
	}
	return max(overdue, waited/8), min(waited, e.channel.Quiet()) >= e.settings.RecoveryTimeout
}

// giveUp ends a connection whose path is broken when recovery is off.
func (e *end) giveUp(ctx context.Context, cause error) error {
	for due := clock.Now().Add(noticeGrace); until(due) > 0; {
		if _, err := e.receive(ctx, until(due)); err != nil {
			return err
		}
	}
	return errs.Remote.Errorf("%w; recovery is off (NCCL_KEEL_RECOVERY_TIMEOUT=0)", cause)
}

// noPath is the error for a recovery that ran out of time. tried may be nil.
func (e *end) noPath(cause, tried error) error {
	return errs.Remote.Errorf("%w; no path worked within NCCL_KEEL_RECOVERY_TIMEOUT (%s): %w", cause, e.settings.RecoveryTimeout, cmp.Or(tried, errNoPorts))
}

var (
	errNoPorts = errs.Remote.Errorf("the peer named no port")
	errSilent  = errs.Remote.Errorf("the control connection is silent")
)
