// Package rdma carries a connection over reliable-connected queue pairs.
//
// The data path, which is in C, moves the messages, and package path finds queue pairs that work.
// This package joins the two: it is the [path.Traffic] that knows what has been delivered and what
// to send again. The receiver leads, since all that it sends is credits. When a path is replaced, both
// ends go on from the first group that the receiver has not completed.
package rdma

import (
	"context"
	"errors"
	"sync"
	"sync/atomic"

	"keel/internal/core"
	"keel/internal/datapath"
	"keel/internal/mem"
	"keel/internal/path"
	"keel/internal/peer"
	"keel/internal/task"
	"keel/internal/wire"
	"keel/internal/worker"
	"keel/ncclnet/internal/comm"
	"keel/verbs"
)

const (
	// probeDepth is the room that each send queue keeps for the probes of its path, or for its proof.
	probeDepth = max(2*maxLaneProbes, path.ProofRequests)
	// A group takes a write for each buffer and one to complete it. The last request is the marker that ends a drain.
	senderDepth = datapath.MaxRecvGroups*(datapath.MaxBuffers+1) + probeDepth + peer.MaxProbes + 1
	creditDepth = datapath.MaxCreditWrites + probeDepth + peer.MaxProbes
	// Receives are posted MaxRecvGroups at a time, when the last ones are all spoken for.
	receiveDepth = 2*datapath.MaxRecvGroups + 2
)

var (
	loopbackQueue = verbs.QPConfig{Sends: datapath.MaxRecvGroups, Receives: 1, Access: verbs.RemoteRead}
	senderQueue   = verbs.QPConfig{Sends: senderDepth, Receives: 1, Access: verbs.RemoteWrite | verbs.RemoteRead}
	senderQueues  = path.Queues{First: senderQueue, Rest: senderQueue}
	// Credits take the first lane.
	receiverQueues = path.Queues{
		First:    verbs.QPConfig{Sends: creditDepth, Receives: receiveDepth, Access: verbs.RemoteWrite},
		Rest:     verbs.QPConfig{Sends: probeDepth, Receives: receiveDepth, Access: verbs.RemoteWrite},
		Loopback: loopbackQueue,
	}
)

// Request is what a sender opens the channel with.
type Request struct {
	path path.Request
	// split is the sender's NCCL_IB_SPLIT_DATA_ON_QPS.
	split bool
}

// NewRequest returns the request of a sender on a device.
func NewRequest(in *core.Instance, d *core.Device, trafficClass int) Request {
	return Request{path: path.NewRequest(in, d, trafficClass), split: in.Settings.IB.SplitData}
}

// Code implements [wire.Message].
func (r *Request) Code(c *wire.Coder) {
	r.path.Code(c)
	c.Bool(&r.split)
}

// keeper is a [path.Leader] or a [path.Follower].
type keeper interface {
	Connect(ctx context.Context) error
	Run(ctx context.Context) error
	Close() error
}

// verbsLink is one end of a connection.
type verbsLink struct {
	comm   *comm.Comm
	data   *datapath.Net
	keeper keeper
	// split has a receiver stripe each group over all lanes, and not over one for each pair of NICs.
	split bool
	// read is the regions that the path in preparation has read. It belongs to the goroutine in Run.
	read map[*mem.Region]bool

	// To change these takes Registering, stopping and the owner word, in that order; to read them, any one.
	path  path.Path
	lanes []path.Lane // as the data path numbers them

	// stopping is held while queue pairs are put in the error state, and guards these.
	stopping                       sync.Mutex
	lanesStopped, loopbacksStopped bool

	// broken says that fault has an error. It spares a sound connection the owner word.
	broken atomic.Bool

	// The owner word guards these.
	fenced bool
	halted bool       // for good
	fault  path.Fault // the first of this path
	// exhausted says that the NIC has run out of retries on this path.
	exhausted bool
	// These are as the last probe for the peer's life left them.
	probesThen int
	doneThen   uint32
}

// NewSender returns the transport of a connection that this end has opened with r.
func NewSender(c *comm.Comm, r Request, agent worker.Agent) comm.Transport {
	l := newLink(c)
	l.keeper = path.NewFollower(l.config(agent, senderQueues), r.path, l)
	return l
}

// NewReceiver returns the transport of a connection that a sender has opened with r.
func NewReceiver(c *comm.Comm, r Request, agent worker.Agent) comm.Transport {
	l := newLink(c)
	l.split = r.split || c.Instance.Settings.IB.SplitData
	l.keeper = path.NewLeader(l.config(agent, receiverQueues), r.path)
	return l
}

func newLink(c *comm.Comm) *verbsLink {
	l := &verbsLink{comm: c, data: c.Data}
	c.Data.Anchor().OnFault = l.onFault
	return l
}

func (l *verbsLink) config(agent worker.Agent, queues path.Queues) path.Config {
	c := l.comm
	return path.Config{Instance: c.Instance, Device: c.Device, Channel: c.Channel, Agent: agent, Traffic: l, Queues: queues, SharedSize: datapath.RingsSize}
}

func (l *verbsLink) receives() bool { return l.comm.Kind == datapath.Receive }

// Begin implements [comm.Transport].
func (l *verbsLink) Begin(context.Context) error {
	l.comm.Attend()
	return nil
}

// Run implements [comm.Transport]. It returns only when the connection is over.
func (l *verbsLink) Run(ctx context.Context) error {
	task.GrowStack(task.Stack16KiB)
	setup, cancel := l.comm.SetupContext(ctx)
	err := l.keeper.Connect(setup)
	cancel()
	if err == nil {
		err = l.keeper.Run(ctx)
	}
	if ending := l.comm.Channel.Ended(); ending != nil && errors.Is(err, ending.Err) {
		l.conclude(ending)
	}
	return err
}

// conclude finishes what the peer had satisfied before the channel ended.
func (l *verbsLink) conclude(e *peer.Ending) {
	l.comm.Locked(func() {
		l.data.Poll()
		// The receiver's last acknowledgement may have gone down with its queue pairs.
		if e.Notice != nil && !l.receives() {
			l.data.Settle(e.Notice.Done)
		}
		l.comm.Fail(e.Err)
	})
}

// Close implements [comm.Transport].
func (l *verbsLink) Close() error { return l.keeper.Close() }

// String implements [path.Traffic].
func (l *verbsLink) String() string { return l.comm.String() }

// Publish implements [path.Traffic].
func (l *verbsLink) Publish(r path.Route) {
	route := &comm.Route{State: string(r.Condition), Recoveries: r.Moves}
	route.NIC, route.PeerNIC = r.NICs.Joined()
	route.Avoided.LeftNIC, route.Avoided.LeftPeerNIC = r.Left.Joined()
	route.Avoided.SlowNIC, route.Avoided.SlowPeerNIC = r.Slow.Joined()
	l.comm.Route.Store(route)
	if r.Condition != path.Recovering {
		l.comm.Ready()
	}
}
