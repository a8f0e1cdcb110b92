// Package tcp carries a connection over TCP.
//
// Every stream is a series of chunks, each with a header that says where it
// belongs. The caller's thread drives the main stream. Where more streams raise
// throughput, goroutines spread large messages over those.
package tcp

import (
	"context"
	"errors"
	"fmt"
	"io"
	"net/netip"
	"time"
	"unsafe"

	"keel/internal/datapath"
	"keel/internal/errs"
	"keel/internal/mem"
	"keel/internal/peer"
	"keel/internal/sock"
	"keel/internal/task"
	"keel/ncclnet/internal/comm"
)

const (
	mainLabel, extraLabel = 0, 1
	maxStreams            = 64
	// noticeGrace leaves most of the second in which a failure is to be reported.
	noticeGrace = 250 * time.Millisecond
)

// header precedes a chunk, in the byte order of the hosts, which is little-endian.
type header struct{ seq, total, offset, size uint32 }

const headerSize = int(unsafe.Sizeof(header{}))

// end is what the sender and the receiver have in common.
type end struct {
	*comm.Comm

	// The owner word guards these.
	main   *sock.FD
	remote netip.AddrPort
	extras map[*sock.Conn]struct{}
	halted bool
	broken bool // a stream has ended, and the reason is awaited
}

func newEnd(c *comm.Comm) end { return end{Comm: c, extras: map[*sock.Conn]struct{}{}} }

// Register implements [comm.Transport]. A socket needs nothing for it.
func (e *end) Register(*datapath.Region, *mem.Region) error { return nil }

// Halt implements [comm.Transport]. What the kernel has taken is still delivered.
func (e *end) Halt(bool) {
	if e.halted = true; e.main != nil {
		_ = e.main.Close() // the descriptor is gone whatever this says
		e.main = nil
	}
	for c := range e.extras {
		_ = c.Close()
	}
	clear(e.extras)
}

// Close implements [comm.Transport]. Halt has left nothing.
func (e *end) Close() error { return nil }

// start takes over the main stream.
func (e *end) start(c *sock.Conn) error {
	fd, err := c.Detach()
	if err != nil {
		return err
	}
	e.Locked(func() {
		e.main, e.remote = &fd, c.Remote
		if e.halted {
			e.Halt(true)
		}
	})
	e.Route.Store(&comm.Route{NIC: e.Device.Name, PeerNIC: c.Remote.Addr().String(), State: "ok"})
	e.Ready()
	return nil
}

// enrol makes sure that Halt closes an extra stream, and reports whether it may be used.
func (e *end) enrol(c *sock.Conn) (ok bool) {
	e.Locked(func() {
		if ok = !e.halted && len(e.extras) < 2*maxStreams; ok {
			e.extras[c] = struct{}{}
		}
	})
	if !ok {
		_ = c.Close()
	}
	return ok
}

// dismiss closes an extra stream, which ended with err or nil.
func (e *end) dismiss(c *sock.Conn, err error) {
	_ = c.Close()
	e.Locked(func() {
		if delete(e.extras, c); err != nil && !e.halted {
			e.broke(err)
		}
	})
}

// broke fails the connection for an error of one of its streams. It needs the owner word.
func (e *end) broke(err error) {
	switch ending := e.Channel.Ended(); {
	case errors.As(err, new(errs.Class)):
	case sock.Local(err):
		err = fmt.Errorf("its TCP stream failed: %w", err)
	case ending != nil:
		err = ending.Err
	case errors.Is(err, io.EOF):
		e.awaitReason(errs.Remote.Errorf("the peer closed its TCP stream; it has exited or aborted, see its log"))
		return
	default:
		e.awaitReason(errs.Remote.Errorf("its TCP stream to %s failed: %w; see the peer's log, and check the network", e.Route.Load().PeerNIC, err))
		return
	}
	e.Fail(err)
}

// awaitReason fails the connection with the peer's notice, or with err if none comes.
// A stream's end can overtake the notice, which may blame a third rank.
func (e *end) awaitReason(err error) {
	if e.broken {
		return
	}
	e.broken = true
	e.Tasks.Go(func() {
		ctx, cancel := task.Timeout(context.Background(), noticeGrace, nil)
		defer cancel()
		_ = task.Poll(ctx, func() (bool, error) { // running out of time leaves err as it is
			select {
			case <-e.Over:
				return true, nil
			default:
				return e.Channel.Ended() != nil, nil
			}
		})
		e.Locked(func() {
			if ending := e.Channel.Ended(); ending != nil {
				err = ending.Err
			}
			if !e.halted {
				e.Fail(err)
			}
		})
	})
}

// next returns the peer's next message or the ending. If there is neither it sleeps
// until something happens, and returns neither.
func (e *end) next(ctx context.Context) ([]byte, *peer.Ending, error) {
	if b, ending := e.Channel.Next(); b != nil || ending != nil {
		return b, ending, nil
	}
	return nil, nil, e.Wait(ctx, 0)
}

// appendMain appends the status of the main stream, if there is one. It needs the owner word.
func (e *end) appendMain(streams []sock.Status) []sock.Status {
	if e.main == nil {
		return streams
	}
	status := e.main.Status()
	status.Remote = e.remote
	return append(streams, status)
}
