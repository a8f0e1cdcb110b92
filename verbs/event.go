package verbs

// #include "binding.h"
import "C"

import (
	"errors"
	"fmt"
	"os"

	"golang.org/x/sys/unix"

	"keel/internal/ledger"
)

// EventKind sorts asynchronous events by what they call for.
type EventKind int

// The kinds.
const (
	Notice EventKind = iota // needs no action
	PortUp
	PortDown
	AddressChanged
	QPFailed
	CQFailed
	DeviceFailed
)

// Event is something that a device reports on its own accord.
type Event struct {
	Kind EventKind
	Port int    // for the kinds that concern a port
	QP   uint32 // for QPFailed
	Text string
	// The rest is for Keel's own packages, and may change in any release.

	// CQ is the [CQ.Raw] of a queue that has overrun, for CQFailed. Polling it does not
	// fail, but completions are lost.
	CQ Addr
	// Fatal, for QPFailed, says that the queue pair's requests may never complete. One that
	// has only refused a request of its peer flushes them.
	Fatal bool
}

var eventKinds = map[uint32]EventKind{
	C.IBV_EVENT_PORT_ACTIVE:   PortUp,
	C.IBV_EVENT_PORT_ERR:      PortDown,
	C.IBV_EVENT_GID_CHANGE:    AddressChanged,
	C.IBV_EVENT_LID_CHANGE:    AddressChanged,
	C.IBV_EVENT_QP_FATAL:      QPFailed,
	C.IBV_EVENT_QP_REQ_ERR:    QPFailed,
	C.IBV_EVENT_QP_ACCESS_ERR: QPFailed,
	C.IBV_EVENT_CQ_ERR:        CQFailed,
	C.IBV_EVENT_DEVICE_FATAL:  DeviceFailed,
}

// Events is the stream of a device's events. Waiting on it holds no thread.
type Events struct {
	device *Device
	file   *os.File
	life   lifetime
}

// Events opens the stream, which is to be closed before the device.
func (d *Device) Events() (*Events, error) {
	if err := d.life.enter(); err != nil {
		return nil, err
	}
	defer d.life.leave()
	fd, err := duplicate(d.ledger, int(d.context.async_fd))
	if err != nil {
		return nil, fmt.Errorf("watching events: %w", err)
	}
	// The flag belongs to the open file, so libibverbs' own reads stop blocking too.
	err = unix.SetNonblock(fd, true)
	e := &Events{device: d, file: os.NewFile(uintptr(fd), d.Name)}
	e.life.need(&d.life)
	if err != nil {
		return nil, errors.Join(os.NewSyscallError("fcntl", err), e.Close())
	}
	return e, nil
}

// Next waits for an event. Close ends the wait with an error.
func (e *Events) Next() (Event, error) {
	raw, err := e.file.SyscallConn()
	if err != nil {
		return Event{}, err
	}
	var event C.struct_keel_ibv_event
	var errno C.int
	err = raw.Read(func(uintptr) bool {
		for errno = C.int(unix.EINTR); errno == C.int(unix.EINTR); {
			errno = C.keel_ibv_next_event(ibv, e.device.context, &event)
		}
		return errno != C.int(unix.EAGAIN)
	})
	if err == nil {
		err = status("ibv_get_async_event", errno)
	}
	return Event{
		Kind: eventKinds[event._type], Port: int(event.port), QP: uint32(event.qp), Text: C.GoString(event.text),
		CQ: Addr(event.cq), Fatal: event._type == C.IBV_EVENT_QP_FATAL,
	}, err
}

// Close ends the stream.
func (e *Events) Close() error {
	return e.life.end(func() error {
		e.device.ledger.Add(ledger.File, -1)
		return e.file.Close()
	})
}

// duplicate returns a second descriptor for fd, counted as a file.
func duplicate(l *ledger.Ledger, fd int) (int, error) {
	err := l.Try("dup")
	if err == nil {
		fd, err = unix.FcntlInt(uintptr(fd), unix.F_DUPFD_CLOEXEC, 0)
	}
	if err != nil {
		return -1, os.NewSyscallError("dup", err)
	}
	l.Add(ledger.File, 1)
	return fd, nil
}
