// Package tcp carries a connection over the streams of package stream.
//
// Every stream is a series of chunks, each with a header that says where it belongs. The caller's
// thread drives the main stream. On a fused device, and where more streams raise throughput,
// goroutines spread large messages over extra streams.
//
// Nothing flows back on a stream, since closing a socket with unread bytes resets it and would drop
// completed sends. The little that the ends have to say about streams goes by the control channel.
package tcp

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"io"
	"maps"
	"slices"
	"time"
	"unsafe"

	"keel/internal/datapath"
	"keel/internal/errs"
	"keel/internal/mem"
	"keel/internal/sock"
	"keel/internal/stream"
	"keel/internal/task"
	"keel/internal/wire"
	"keel/ncclnet/internal/comm"
)

const (
	maxStreams = 64
	// noticeGrace leaves most of the second in which a failure is to be reported.
	noticeGrace = 250 * time.Millisecond
)

// header precedes a chunk, in the byte order of the hosts, which is little-endian.
type header struct{ seq, total, offset, size uint32 }

const headerSize = int(unsafe.Sizeof(header{}))

// label is the sender's number for a stream.
type label uint64

const mainLabel label = 0

// lossReport tells the sender that a stream's socket has ended at the receiver.
type lossReport struct {
	label label
	loss  stream.Loss
}

func (r *lossReport) Code(c *wire.Coder) {
	wire.Int(c, &r.label)
	r.loss.Code(c)
}

// dismissal tells the receiver that an extra stream will not be resumed.
type dismissal struct{ label label }

func (d *dismissal) Code(c *wire.Coder) { wire.Int(c, &d.label) }

// end is what the sender and the receiver have in common.
type end struct {
	comm *comm.Comm
	// setup ends when the peer's time for connecting has run out, or with endSetup.
	setup    context.Context
	endSetup func()

	// The owner word guards these.
	main   *stream.Stream
	extras map[label]*stream.Stream
	// recovered counts the recoveries of the extra streams that have gone.
	recovered uint64
	halted    bool
	broken    bool // a stream has ended, and the reason is awaited
}

// Register implements [comm.Transport]. A socket needs nothing for it.
func (e *end) Register(*datapath.Region, *mem.Region) error { return nil }

// Halt implements [comm.Transport]. What the kernel has taken is still delivered.
func (e *end) Halt(bool) {
	e.halted = true
	for _, s := range e.streams {
		s.Close()
	}
}

// Close implements [comm.Transport].
func (e *end) Close() error {
	e.endSetup()
	return nil
}

// beginSetup starts the peer's time for connecting.
func (e *end) beginSetup(life context.Context) {
	setup, cancel := e.comm.SetupContext(life)
	stop := context.AfterFunc(setup, e.comm.Attend)
	e.setup = setup
	e.endSetup = func() {
		stop()
		cancel()
	}
}

// setupErr returns why a set-up that is waiting for the peer cannot go on, or nil.
func (e *end) setupErr() error {
	// A connection that runs can do without the control channel. Set-up cannot.
	return cmp.Or(e.comm.Channel.Hindered(), context.Cause(e.setup))
}

// streams yields the main stream, if there is one, and the extra ones. It needs the owner word.
func (e *end) streams(yield func(label, *stream.Stream) bool) {
	if e.main == nil || !yield(mainLabel, e.main) || len(e.extras) == 0 {
		return
	}
	for _, l := range slices.Sorted(maps.Keys(e.extras)) {
		if !yield(l, e.extras[l]) {
			return
		}
	}
}

// find returns the stream with a label, or nil. It needs the owner word.
func (e *end) find(l label) *stream.Stream {
	if l == mainLabel {
		return e.main
	}
	return e.extras[l]
}

// enrol makes sure that Halt closes a stream, and reports whether it may be used.
func (e *end) enrol(l label, s *stream.Stream) (ok bool) {
	e.comm.Locked(func() {
		ok = !e.halted
		switch {
		case !ok:
			s.Close()
			return
		case l == mainLabel:
			e.main = s
		case e.extras == nil:
			e.extras = map[label]*stream.Stream{l: s}
		default:
			e.extras[l] = s
		}
		e.publish()
	})
	return ok
}

// forget drops an extra stream that has been closed. If it ended with an error, so does the connection.
func (e *end) forget(l label, err error) {
	e.comm.Locked(func() {
		e.recovered += e.extras[l].Report().Recoveries
		delete(e.extras, l)
		if err != nil {
			e.broke(err)
		}
		e.publish()
	})
}

// publish tells keel stat which interfaces the streams really use. It needs the owner word.
func (e *end) publish() {
	var reports []stream.Report
	var streams []*stream.Stream
	for l, s := range e.streams {
		streams = append(streams, s)
		r := s.Report()
		// A receiver cannot tell an extra stream that has broken from one that is being retired.
		r.Recovering = r.Recovering && (l == mainLabel || e.comm.Kind == datapath.Send)
		reports = append(reports, r)
	}
	all := stream.Combine(reports)
	inTransit := func() bool { return slices.ContainsFunc(streams, busy) }
	e.comm.Route.Store(&comm.Route{
		NIC: all.NIC, PeerNIC: all.PeerNIC, State: all.State(), Recoveries: all.Recoveries + e.recovered, Avoided: all.Avoided, InTransit: inTransit,
	})
}

// busy asks the kernel, since a send is pending for a slow receiver, and may finish before a slow link has carried it.
func busy(s *stream.Stream) bool {
	status, _ := s.Status()
	return status.Busy
}

// explained reports whether a stream's error needs no word from the peer: it is this host's fault, or a verdict.
func explained(err error) bool { return errors.As(err, new(errs.Class)) || sock.Local(err) }

// broke fails the connection for a stream that has ended for good. It needs the owner word.
func (e *end) broke(err error) {
	switch ending, class := e.comm.Channel.Ended(), errs.ClassOf(err); {
	case e.halted:
	case sock.Local(err) && class == errs.System:
		e.comm.Fail(fmt.Errorf("its TCP stream failed: %w", err))
	case ending != nil:
		e.comm.Fail(ending.Err)
	case explained(err):
		e.awaitReason(err)
	case errors.Is(err, io.EOF), errors.Is(err, io.ErrUnexpectedEOF):
		e.awaitReason(comm.ErrStreamClosed)
	default:
		e.awaitReason(errs.Remote.Errorf("its TCP stream to %s failed: %w; see the peer's log, and check the network", e.comm.Route.Load().PeerNIC, err))
	}
}

// awaitReason fails the connection with the peer's notice, or with err if none comes.
// A stream's end can overtake the notice, which may blame a third rank.
func (e *end) awaitReason(err error) {
	if e.broken {
		return
	}
	e.broken = true
	e.comm.Channel.Ask()
	e.comm.Tasks.Go(func() {
		ctx, cancel := task.Timeout(context.Background(), noticeGrace, nil)
		defer cancel()
		_ = task.Poll(ctx, func() (bool, error) { // running out of time leaves err as it is
			select {
			case <-e.comm.Over:
				return true, nil
			default:
				return e.comm.Channel.Ended() != nil, nil
			}
		})
		e.comm.Locked(func() {
			if ending := e.comm.Channel.Ended(); ending != nil {
				err = ending.Err
			}
			if !e.halted {
				e.comm.Fail(err)
			}
		})
	})
}

// appendMain appends the status of the main stream, if there is one. It needs the owner word.
func (e *end) appendMain(streams []sock.Status) []sock.Status {
	if e.main == nil {
		return streams
	}
	if status, ok := e.main.Status(); ok {
		return append(streams, status)
	}
	return streams
}

// askMain implements [peer.Witness].
func (e *end) askMain() {
	e.comm.Locked(func() {
		if e.main != nil {
			e.main.Ask()
		}
	})
}
