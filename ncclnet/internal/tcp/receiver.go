package tcp

import (
	"context"
	"sync"

	"keel/internal/cmem"
	"keel/internal/datapath"
	"keel/internal/errs"
	"keel/internal/peer"
	"keel/internal/sock"
	"keel/internal/stream"
	"keel/internal/task"
	"keel/internal/wire"
	"keel/ncclnet/internal/comm"
)

// stageSize is how much one read of the main stream may take.
const stageSize = 64 << 10

// Receiver is the end that accepts.
type Receiver struct {
	end
	// token leads the sender's sockets here.
	token     peer.Token
	lingering lingering

	// door is held while a socket is taken in, and is taken before the owner word.
	door            sync.Mutex
	started, closed bool

	// The owner word guards these.
	slots  [datapath.MaxRecvGroups]slot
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
	r := &Receiver{end: end{comm: c}}
	c.Data.Anchor().Handler = r
	return r
}

// Begin implements [comm.Transport]. It tells the sender where to dial.
func (r *Receiver) Begin(life context.Context) error {
	r.beginSetup(life)
	offer, err := r.comm.Instance.Streams.Offer(r.comm.Device.Members, r.arrive)
	if err != nil {
		return err
	}
	r.token = offer.Handle.Token
	r.comm.Channel.Send(offer)
	return nil
}

// Run implements [comm.Transport].
func (r *Receiver) Run(context.Context) error {
	for {
		switch b, ending := r.comm.Channel.Next(); {
		case b != nil:
			if err := r.dismiss(b); err != nil {
				return comm.Garbled(err)
			}
		case ending != nil:
			return r.conclude(ending)
		default:
			return r.awaitStream()
		}
	}
}

// awaitStream returns why the main stream will not come, if it has not and will not.
func (r *Receiver) awaitStream() error {
	r.door.Lock()
	defer r.door.Unlock()
	if r.started {
		return nil
	}
	return r.setupErr()
}

// Stop implements [comm.Stopper]. It turns further sockets away.
func (r *Receiver) Stop() {
	r.door.Lock()
	defer r.door.Unlock()
	r.closed = true
}

// Close implements [comm.Transport].
func (r *Receiver) Close() error {
	r.comm.Instance.Node.Withdraw(r.token)
	if r.lingering.timer != nil {
		r.lingering.timer.Stop()
	}
	return r.end.Close()
}

// Witness implements [comm.Transport].
func (r *Receiver) Witness() peer.Witness {
	return peer.Witness{Streams: r.statuses, Ask: r.askMain}
}

func (r *Receiver) statuses(streams []sock.Status) ([]sock.Status, bool) {
	r.comm.Data.Lock()
	defer r.comm.Data.Unlock()
	return r.appendMain(streams), false
}

// arrive takes a socket that the sender has dialled, for a new stream or for one to resume.
func (r *Receiver) arrive(socket peer.Stream) {
	r.door.Lock()
	defer r.door.Unlock()
	if r.closed {
		socket.Refuse()
		return
	}
	l := label(socket.Label)
	var known *stream.Stream
	var full bool
	r.comm.Locked(func() { known, full = r.find(l), len(r.extras) >= 2*maxStreams })
	switch {
	case known != nil:
		known.Take(socket)
	case l == mainLabel:
		r.start(socket)
	case r.started && !full:
		r.startExtra(l, socket)
	default:
		socket.Refuse()
	}
}

// start needs r.door.
func (r *Receiver) start(socket peer.Stream) {
	config := r.streamConfig(mainLabel)
	config.Polled, config.Stage = true, stageSize
	main := r.comm.Instance.Streams.Accept(config, r.comm.Device.Members)
	if !main.Take(socket) || !r.enrol(mainLabel, main) {
		return
	}
	if !r.comm.Instance.Streams.Replays() {
		main.Abandon()
	}
	r.started = true
	r.comm.Ready()
	r.endSetup()
}

// startExtra needs r.door.
func (r *Receiver) startExtra(l label, socket peer.Stream) {
	config := r.streamConfig(l)
	config.Extra = true
	extra := r.comm.Instance.Streams.Accept(config, r.comm.Device.Members)
	if !extra.Take(socket) || !r.enrol(l, extra) {
		return
	}
	r.comm.Tasks.Go(func() {
		err := r.drain(extra)
		extra.Close()
		// A stream that has merely ended has been dismissed, or its sender has gone.
		// Then a receive that lacks a chunk fails with the main stream's end.
		if !explained(err) {
			err = nil
		}
		r.forget(l, err)
	})
}

func (r *Receiver) streamConfig(l label) stream.Config {
	return stream.Config{Name: r.comm.String, Tasks: &r.comm.Tasks, Changed: func() {
		r.comm.Locked(func() {
			changed := r.find(l)
			if changed == nil {
				return
			}
			r.publish()
			if loss, lost := changed.Loss(); lost {
				r.comm.Channel.Send(&lossReport{l, loss})
			}
			if err := changed.Err(); explained(err) {
				r.broke(err)
			}
		})
	}}
}

// dismiss lets an extra stream end with its socket.
func (r *Receiver) dismiss(message []byte) error {
	var d dismissal
	if err := wire.Decode(message, &d); err != nil {
		return err
	}
	r.comm.Locked(func() {
		if extra := r.extras[d.label]; extra != nil {
			extra.Abandon()
		}
	})
	return nil
}

// admit readies the receives that were posted since the last call. It needs the owner word.
func (r *Receiver) admit() {
	if r.comm.Data.Submitted() == r.comm.Data.Posted() {
		return
	}
	for seq := range r.comm.Data.Waiting {
		r.slots[seq%datapath.MaxRecvGroups] = slot{}
	}
	for _, wake := range r.parked {
		wake.Raise()
	}
	r.parked = r.parked[:0]
}

// claim returns where a chunk goes, or false if its receive is yet to be posted.
// It needs the owner word.
func (r *Receiver) claim(h header) (to sock.Span, ok bool, err error) {
	done, submitted := r.comm.Data.Done(), r.comm.Data.Submitted()
	if int32(h.seq-submitted) >= 0 {
		return to, false, nil
	}
	group, s := r.comm.Data.Group(h.seq), &r.slots[h.seq%datapath.MaxRecvGroups]
	if h.seq-done >= submitted-done || group.Finished() {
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
	// An empty chunk can land after the rest of its message, when the slot is another's.
	if h.size == 0 && h.total > 0 {
		return
	}
	s := &r.slots[h.seq%datapath.MaxRecvGroups]
	s.arrived += h.size
	if s.arrived == h.total {
		r.comm.Data.Group(h.seq).Finish()
	}
}
