package tcp

import (
	"context"
	"slices"
	"sync"
	"time"

	"keel/internal/cmem"
	"keel/internal/datapath"
	"keel/internal/errs"
	"keel/internal/peer"
	"keel/internal/sock"
	"keel/internal/task"
	"keel/ncclnet/internal/comm"
)

// Receiver is the end that accepts.
type Receiver struct {
	end
	lastExtra streamID // only Run touches it

	mu       sync.Mutex
	arrivals []peer.Stream
	closed   bool

	// The owner word guards these.
	slots  [datapath.MaxGroups]slot
	parked []task.Signal // extra streams whose chunk has no receive yet
	reader reader
}

// slot is how far a receive has got.
type slot struct {
	begun            bool
	claimed, arrived uint32
}

// NewReceiver returns the transport of a connection that a sender opened.
func NewReceiver(c *comm.Comm) *Receiver {
	r := &Receiver{end: newEnd(c)}
	c.Data.Anchor().Handler = r
	return r
}

// Run implements [comm.Transport].
func (r *Receiver) Run(life context.Context) error {
	streams, err := r.Node.Serve(peer.Service{Stream: r.arrive}, r.Device.Interface)
	if err != nil {
		return err
	}
	defer r.turnAway(streams.Token)
	r.Channel.Send(&streams)
	ctx, cancel := r.SetupContext(life)
	defer cancel()
	for started := false; ; {
		if started, err = r.welcome(life, started); err != nil {
			return err
		}
		if started {
			ctx = life
		}
		switch b, ending, err := r.next(ctx); {
		case err != nil:
			return err
		case b != nil:
			return comm.Garbled(comm.ErrUnexpected)
		case ending == nil:
		case started && (ending.Orderly || ending.Verdict == peer.Died || ending.Verdict == peer.Silent && !r.streamOpen()):
			r.turnAway(streams.Token)
			return r.linger(life, ending)
		default:
			return ending.Err
		}
	}
}

// Witness implements [comm.Transport].
func (r *Receiver) Witness() peer.Witness {
	return peer.Witness{Streams: func(streams []sock.Status) ([]sock.Status, bool) {
		r.Data.Lock()
		defer r.Data.Unlock()
		return r.appendMain(streams), false
	}}
}

func (r *Receiver) streamOpen() (open bool) {
	r.Locked(func() { open = r.main != nil && r.main.Status().Open })
	return open
}

// linger lets the receives take what a sender wrote before it left. The streams' end
// follows that, and fails the rest. If the network has gone too, it never comes.
func (r *Receiver) linger(ctx context.Context, ending *peer.Ending) error {
	const looks = 8
	limit := r.Settings.PeerTimeout
	for idle := 0; idle < looks; {
		if err := task.Sleep(ctx, limit/looks); err != nil {
			return err
		}
		r.Locked(func() {
			r.Handle(datapath.Poll)
			idle++
			if r.main == nil || !r.waiting() || !r.quiet(limit/looks) {
				idle = 0
			}
		})
	}
	return ending.Err
}

// quiet reports whether no stream has brought anything for d. It needs the owner word.
func (r *Receiver) quiet(d time.Duration) bool {
	for c := range r.extras {
		if status, _ := c.Status(); status.Quiet < d {
			return false
		}
	}
	return r.main.Status().Quiet >= d
}

func (r *Receiver) arrive(s peer.Stream) {
	r.mu.Lock()
	defer r.mu.Unlock()
	if r.closed || len(r.arrivals) > maxStreams {
		_ = s.Close()
		return
	}
	r.arrivals = append(r.arrivals, s)
	r.Channel.Wake.Raise()
}

func (r *Receiver) turnAway(t peer.Token) {
	r.Node.Withdraw(t)
	r.mu.Lock()
	defer r.mu.Unlock()
	for _, s := range r.arrivals {
		_ = s.Close()
	}
	r.arrivals, r.closed = nil, true
}

// welcome takes in the streams that have arrived, and reports whether the main one has.
func (r *Receiver) welcome(ctx context.Context, started bool) (_ bool, err error) {
	r.mu.Lock()
	arrivals := r.arrivals
	r.mu.Unlock()
	for _, s := range arrivals {
		switch {
		case err != nil:
			_ = s.Close()
		case s.Label == mainLabel && started:
			_ = s.Close()
			err = errs.Remote.Errorf("its TCP stream broke as it was opened; check the network for a firewall or proxy that ends connections")
		case s.Label == mainLabel:
			if s.Welcome() != nil {
				_ = s.Close() // the sender dials again, or gives up and says so
			} else if err = r.start(s.Conn); err == nil {
				started = true
			}
		case !r.enrol(s.Conn):
		case s.Welcome() != nil:
			r.dismiss(s.Conn, nil)
		default:
			r.lastExtra++
			id := r.lastExtra
			r.Tasks.Go(func() { r.dismiss(s.Conn, r.drain(ctx, s.Conn, id)) })
		}
	}
	// They stay listed until now, so that turnAway closes them after a panic.
	r.mu.Lock()
	r.arrivals = slices.Delete(r.arrivals, 0, len(arrivals))
	r.mu.Unlock()
	return started, err
}

// admit readies the receives that were posted since the last call. It needs the owner word.
func (r *Receiver) admit() {
	if r.Data.Submitted() == r.Data.Posted() {
		return
	}
	for seq := range r.Data.Waiting {
		r.slots[seq%datapath.MaxGroups] = slot{}
	}
	for _, wake := range r.parked {
		wake.Raise()
	}
	r.parked = r.parked[:0]
}

// claim returns where a chunk goes, or false if its receive is yet to be posted.
// It needs the owner word.
func (r *Receiver) claim(h header) (to sock.Span, ok bool, err error) {
	g := r.Data
	if int32(h.seq-g.Submitted()) >= 0 {
		return to, false, nil
	}
	group, s, done := g.Group(h.seq), &r.slots[h.seq%datapath.MaxGroups], g.Done()
	if h.seq-done >= g.Submitted()-done || group.Finished() {
		return to, false, errs.Remote.Errorf("the peer sent data for receive %d, which has finished", h.seq)
	}
	m := group.First()
	switch {
	case !s.begun && h.total > m.Size():
		return to, false, datapath.Oversize(uint64(h.total), uint64(m.Size()))
	case s.begun && h.total != m.Size(), h.offset > h.total, h.size > h.total-h.offset, h.size > h.total-s.claimed:
		return to, false, errs.Remote.Errorf("the peer sent %d bytes at offset %d of a message of %d, which does not fit what it sent before", h.size, h.offset, h.total)
	case m.Addr() == 0 && h.total > 0:
		return to, false, errs.Argument.Errorf("a receive of %d bytes has a NULL buffer", m.Size())
	}
	s.begun = true
	s.claimed += h.size
	m.SetSize(h.total)
	return sock.Span{Addr: m.Addr() + cmem.Addr(h.offset), Size: uint64(h.size)}, true, nil
}

// landed records a chunk that is in place. It needs the owner word.
func (r *Receiver) landed(h header) {
	s := &r.slots[h.seq%datapath.MaxGroups]
	if s.arrived += h.size; s.arrived == h.total {
		r.Data.Group(h.seq).Finish()
	}
}
