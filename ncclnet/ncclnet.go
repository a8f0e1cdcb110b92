// Package ncclnet is two-sided messaging in the manner of NCCL's net plugins, over
// InfiniBand, RoCE or TCP.
//
// A connection runs one way. The receiver calls [Net.Listen] and passes the
// listener's [Handle] to the sender by any means; the sender calls [Net.Dial].
//
// # Blocking calls
//
// [Net.DialContext], [Listener.AcceptContext], [Sender.SendBytes] and [Receiver.ReceiveBytes]
// move slices of any size. They register, split and pipeline by themselves. Start with these.
//
// # Calls that never block
//
// The others are NCCL's own. One that cannot finish yet returns nil and no error, and is
// repeated. Data moves while the caller polls its requests. Buffers are given by address,
// so they must lie outside the Go heap or be pinned.
//
// # Goroutines
//
// Any goroutine may make any call, and close anything at any time. What has been closed
// or deregistered gives an error. What is dropped without Close is leaked.
package ncclnet

import (
	"io"
	"maps"
	"slices"
	"sync"

	"keel/internal/core"
	"keel/internal/errs"
	"keel/internal/ledger"
	"keel/internal/logging"
	"keel/internal/peer"
	"keel/internal/settings"
	"keel/internal/task"
)

// The classes of error, for [errors.Is]. An error of none of them is a failure of this host.
var (
	// ErrArgument is a call that was refused and changed nothing.
	ErrArgument error = errs.Argument
	// ErrUsage is a wrong setting, or peers that do not agree.
	ErrUsage error = errs.Usage
	// ErrRemote is a peer or a path that has failed.
	ErrRemote error = errs.Remote
	// ErrInternal is a fault in Keel.
	ErrInternal error = errs.Internal
)

// ErrPeerClosed is the [ErrRemote] of a peer that closed its end without an error.
var ErrPeerClosed = peer.ErrLeft

// PeerError is a failure that the peer reported, in its own words.
type PeerError = peer.PeerError

// Options configure a [Net]. The zero Options are valid.
type Options struct {
	// Env holds the NCCL_ settings. If nil they are read from the process's environment.
	Env map[string]string
	// Log, if set, gets each log line, from any goroutine. It must not call into Keel, which may be holding a lock.
	Log func(warning bool, line string)
	// Ledger and Earlier are for Keel's own packages.
	Ledger  *ledger.Ledger
	Earlier core.Inventory
}

// Net is one instance of the network. A process may have many, which share nothing.
type Net struct {
	in      *core.Instance
	waiter  task.Waiter
	closing sync.Once

	mu     sync.Mutex
	open   map[io.Closer]struct{}
	closed bool
}

// Open reads the settings and chooses the transport and its devices.
func Open(o Options) (*Net, error) {
	if o.Env == nil {
		o.Env = settings.ProcessEnv()
	}
	if o.Ledger == nil {
		o.Ledger = new(ledger.Ledger)
	}
	var log logging.Func
	if o.Log != nil {
		log = func(level logging.Level, line string) { o.Log(level == logging.Warn, line) }
	}
	in, err := core.Reopen(o.Earlier, o.Env, o.Ledger, log)
	if err != nil {
		return nil, err
	}
	return &Net{in: in, open: map[io.Closer]struct{}{}}, nil
}

// Internals is for Keel's own packages. It may change in any release.
func (n *Net) Internals() *core.Instance { return n.in }

// Transport returns "verbs" or "tcp".
func (n *Net) Transport() string { return n.in.Transport.String() }

// Device is a port, several fused ports, or a network interface.
type Device struct {
	Name string
	// Speed is in Mbit/s.
	Speed int
	// MaxBuffers is how many buffers one receive may have, and MaxMessage their largest size.
	MaxBuffers, MaxMessage int
	// PeerMemory and DMABuf say how GPU memory may be registered.
	PeerMemory, DMABuf bool
}

// Devices lists the devices by index.
func (n *Net) Devices() (devices []Device) {
	for _, d := range n.in.Devices() {
		devices = append(devices, Device{d.Name, d.Speed, d.MaxRecvs, d.MaxMessage, d.PeerMemory, d.DMABuf})
	}
	return devices
}

// Fuse adds a device that stripes over up to 8 others, and returns its index.
func (n *Net) Fuse(members ...int) (index int, err error) {
	release, err := n.hold()
	if err != nil {
		return 0, err
	}
	defer release(&err)
	return n.in.Fuse(members)
}

// hold keeps the NICs open for a call, which defers release. Close may overtake the
// call, and releasing the instance then falls to it.
func (n *Net) hold() (release func(*error), err error) {
	n.mu.Lock()
	defer n.mu.Unlock()
	if n.closed {
		return nil, core.ErrClosed
	}
	if err := n.in.Hold(); err != nil {
		return nil, err
	}
	return func(err *error) { *err = errs.Join(*err, n.in.Close()) }, nil
}

// keep has Close close c, unless it is let go first.
func (n *Net) keep(c io.Closer) error {
	n.mu.Lock()
	defer n.mu.Unlock()
	if n.closed {
		return core.ErrClosed
	}
	n.open[c] = struct{}{}
	return nil
}

// letGo is for the end of c's Close. Until then, the network's Close has to find c and wait for it.
func (n *Net) letGo(c io.Closer) {
	n.mu.Lock()
	defer n.mu.Unlock()
	delete(n.open, c)
}

// Close releases the instance, and every listener and connection that is still open. It waits
// for no peer. A group that was formed on the network fails, and is still to be closed.
func (n *Net) Close() (err error) {
	if n == nil {
		return nil
	}
	n.closing.Do(func() {
		n.mu.Lock()
		open := slices.Collect(maps.Keys(n.open))
		n.closed = true
		n.mu.Unlock()
		for _, c := range open {
			err = errs.Join(err, c.Close())
		}
		n.waiter.Close()
		err = errs.Join(err, n.in.Close())
	})
	return err
}
