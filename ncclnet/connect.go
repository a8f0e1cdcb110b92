package ncclnet

import (
	"cmp"
	"errors"
	"fmt"
	"slices"
	"sync"
	"time"

	"keel/internal/clock"
	"keel/internal/core"
	"keel/internal/datapath"
	"keel/internal/errs"
	"keel/internal/peer"
	"keel/internal/settings"
	"keel/internal/wire"
	"keel/internal/worker"
	"keel/ncclnet/internal/comm"
	"keel/ncclnet/internal/rdma"
	"keel/ncclnet/internal/tcp"
)

// maxBacklog bounds the connections that a listener holds for Accept.
const maxBacklog = 64

// Handle leads to a listener. It holds a secret: whoever has it may connect.
type Handle [peer.HandleSize]byte

// opening is the first message of a connection.
type opening struct {
	transport settings.Transport
	label     uint64
	request   rdma.Request
}

func (o *opening) Code(c *wire.Coder) {
	wire.Int(c, &o.transport)
	wire.Int(c, &o.label)
	o.request.Code(c)
}

func (n *Net) checkTransport(theirs settings.Transport) error {
	if theirs == n.in.Transport {
		return nil
	}
	lacking := "the peer"
	if n.in.Transport == settings.TCP {
		lacking = "this host"
	}
	return errs.Usage.Errorf("this host uses %s and the peer uses %s; %s has no usable RDMA port or has it turned off: run keel doctor there, or set NCCL_KEEL_TRANSPORT=tcp on every host",
		n.in.Transport, theirs, lacking)
}

// DialOptions adjust a connection. The zero DialOptions are valid.
type DialOptions struct {
	// Label reaches the receiver, which can tell its senders apart by it.
	Label uint64
	// TrafficClass applies on RDMA where the settings name none.
	TrafficClass int
}

// Dial begins to connect from a device to a listener. The sender may be used once
// [Sender.Connected] says so, and is to be closed in any case.
func (n *Net) Dial(device int, to Handle, o DialOptions) (_ *Sender, err error) {
	release, err := n.hold()
	if err != nil {
		return nil, err
	}
	defer release(&err)
	d, err := n.in.Device(device)
	if err != nil {
		return nil, err
	}
	h, err := peer.ParseHandle(to)
	if errors.As(err, new(*peer.ForeignError)) {
		err = fmt.Errorf("sending from %s (%s): %w", n.in.Node.Self(), d.Name, err)
	}
	if err != nil {
		n.in.Node.Confide(err)
		return nil, err
	}
	if err := n.checkTransport(h.Transport); err != nil {
		err = fmt.Errorf("connecting to %s: %w", h.Addrs[0].Addr(), err)
		n.in.Node.Confide(err)
		return nil, err
	}
	first := opening{transport: n.in.Transport, label: o.Label}
	if n.in.Fabric != nil {
		first.request = rdma.NewRequest(n.in, d, o.TrafficClass)
	}
	ch, err := n.in.Node.Open(h, &first)
	if err != nil {
		return nil, err
	}
	c, err := comm.New(n.in, d, datapath.Send, ch)
	if err != nil {
		return nil, err
	}
	if n.in.Fabric != nil {
		c.Start(rdma.NewSender(c, first.request, worker.ForThisThread()))
	} else {
		c.Start(tcp.NewSender(c))
	}
	s := new(Sender)
	s.init(n, c)
	if err := n.keep(&s.Conn); err != nil {
		return nil, errs.Join(err, s.Close())
	}
	return s, nil
}

// Listener takes connections on a device. They are set up as they arrive, whether
// or not Accept is being called.
type Listener struct {
	net     *Net
	index   int
	device  *core.Device
	handle  peer.Handle
	closing sync.Once

	mu      sync.Mutex
	agent   worker.Agent // for the thread that listens, or that has begun to accept
	backlog []*Receiver
	err     error         // for the next Accept
	waiting clock.Instant // since when Accept has been waiting for a sender, or 0
	refusal error         // what senders are told once the listener takes no more
}

// Listen returns a listener on a device.
func (n *Net) Listen(device int) (_ *Listener, err error) {
	release, err := n.hold()
	if err != nil {
		return nil, err
	}
	defer release(&err)
	d, err := n.in.Device(device)
	if err != nil {
		return nil, err
	}
	l := &Listener{net: n, index: device, device: d, agent: worker.ForThisThread()}
	if l.handle, err = n.in.Node.Serve(peer.Service{Opened: l.opened}, d.Interface); err != nil {
		return nil, err
	}
	l.handle.Transport = n.in.Transport
	_ = n.in.Hold() // it cannot fail beside this call's own
	if err := n.keep(l); err != nil {
		return nil, errs.Join(err, l.Close())
	}
	return l, nil
}

// Handle returns what a sender needs in order to dial.
func (l *Listener) Handle() Handle { return l.handle.Bytes() }

// opened runs on the control channel's reader, so it only starts the work.
func (l *Listener) opened(ch *peer.Channel, first []byte) {
	var o opening
	err := wire.Decode(first, &o)
	if err == nil {
		err = l.net.checkTransport(o.transport)
	}
	l.mu.Lock()
	defer l.mu.Unlock()
	err = cmp.Or(err, l.refusal)
	if err == nil && len(l.backlog) == maxBacklog {
		err = fmt.Errorf("its listener holds %d connections already", maxBacklog)
	}
	if err != nil {
		ch.Close(peer.Failure(err))
		return
	}
	in := l.net.in
	var c *comm.Comm
	err = l.agent.Nearby(func() (err error) {
		c, err = comm.New(in, l.device, datapath.Receive, ch)
		return err
	})
	if err != nil {
		l.err = err
		return
	}
	if in.Fabric != nil {
		c.Start(rdma.NewReceiver(c, o.request, l.agent))
	} else {
		c.Start(tcp.NewReceiver(c))
	}
	r := &Receiver{Label: o.label}
	r.init(l.net, c)
	l.backlog = append(l.backlog, r)
}

// SetupError is a connection that reached a listener and could not be set up.
type SetupError struct {
	// Label is the sender's [DialOptions.Label].
	Label uint64
	Err   error
}

func (e *SetupError) Error() string { return e.Err.Error() }
func (e *SetupError) Unwrap() error { return e.Err }

// Accept returns a connection that is ready, or nil. It returns a [SetupError] for each
// that could not be set up, and an error when none has come within NCCL_KEEL_SETUP_TIMEOUT.
func (l *Listener) Accept() (*Receiver, error) { return l.accept(l.net.in.Settings.SetupTimeout) }

// accept gives up on senders after limit, unless that is 0.
func (l *Listener) accept(limit time.Duration) (*Receiver, error) {
	r, err := l.take(limit)
	if err == nil && r != nil {
		err = l.net.keep(&r.Conn)
	}
	if err != nil && r != nil {
		return nil, errs.Join(err, r.Close())
	}
	return r, err
}

// take removes the first connection that is ready or has failed.
func (l *Listener) take(limit time.Duration) (r *Receiver, err error) {
	l.mu.Lock()
	defer l.mu.Unlock()
	if l.waiting == 0 && len(l.backlog) == 0 {
		l.agent = worker.ForThisThread()
	}
	for i, r := range l.backlog {
		if ready, err := r.comm.Connected(); ready || err != nil {
			l.backlog = slices.Delete(l.backlog, i, i+1)
			l.waiting = 0
			if err != nil {
				err = &SetupError{r.Label, err}
			}
			return r, err
		}
	}
	switch deaf := l.net.in.Node.Deaf(); {
	case l.refusal != nil:
		err = errs.Usage.Errorf("the listener has been closed")
	case l.err != nil:
		err, l.err = l.err, nil
	// A connection over verbs that has got this far needs no further socket.
	case deaf != nil && (len(l.backlog) == 0 || l.net.in.Fabric == nil):
		err = deaf
	case limit == 0 || len(l.backlog) > 0:
	case l.waiting == 0:
		l.waiting = clock.Now()
	case clock.Since(l.waiting) > limit:
		err = errs.Remote.Errorf("no peer connected to %s on %s within NCCL_KEEL_SETUP_TIMEOUT (%s); see whether the sending rank is alive, and can reach this address. "+
			"If it has logged an address of family %d, the sending end probably runs without Keel: run keel doctor on its host",
			l.handle.Addrs[0], l.net.in.Node.Self(), limit, peer.HandleAsFamily)
	}
	return nil, err
}

// Refuse fails the connections that were not accepted, and all that come later, with
// err. The listener is still to be closed.
func (l *Listener) Refuse(reason error) (err error) {
	l.mu.Lock()
	backlog := l.backlog
	l.backlog = nil
	l.refusal = cmp.Or(l.refusal, reason, peer.ErrNotListening)
	l.mu.Unlock()
	for _, r := range backlog {
		r.Abort(reason)
		err = errs.Join(err, r.Close())
	}
	return err
}

// Close releases the listener, and the connections that were not accepted.
func (l *Listener) Close() (err error) {
	if l == nil {
		return nil
	}
	l.closing.Do(func() {
		l.net.in.Node.Withdraw(l.handle.Token)
		err = errs.Join(l.Refuse(peer.ErrNotListening), l.net.in.Close())
		l.net.letGo(l)
	})
	return err
}

// Device returns the index of the listener's device.
func (l *Listener) Device() int { return l.index }
