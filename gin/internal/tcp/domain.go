// Package tcp carries one-sided operations over TCP, on host memory.
//
// An origin dials one stream to each target that it uses, and drives it from its
// caller's thread. At the target a goroutine applies the operations in order and
// acknowledges them, so the target itself need make no call. Package stream keeps
// both directions whole when a socket breaks.
package tcp

import (
	"sync"
	"unsafe"

	"keel/internal/cmem"
	"keel/internal/datapath"
	"keel/internal/mem"
	"keel/internal/stream"
)

// request precedes a put's data, or asks for a get's. Like reply, it has the byte
// order of the hosts, which is little-endian.
type request struct {
	kind           datapath.Kind
	signals, eager uint8
	_              [5]byte
	key, signalKey uint32
	at, signalAt   cmem.Addr
	size, value    uint64
}

// farewell is the kind of the last request on a further stream of a fused device.
const farewell datapath.Kind = 0xff

type replyKind uint64

const (
	// replyDone finishes n operations.
	replyDone replyKind = iota
	// replyData is followed by the n bytes of a get, which finish it.
	replyData
	// replyRefused says that the next operation lies outside every window, and ends the stream.
	replyRefused
)

type reply struct {
	kind replyKind
	n    uint64
}

const requestSize = int(unsafe.Sizeof(request{}))

// Domain implements [engine.Domain]. The zero Domain is ready.
type Domain struct {
	// mu is held for reading across each access to a window, none of which waits.
	mu      sync.RWMutex
	windows map[uint32]*mem.Region
	lastKey uint32
	// borrowers is the targets' streams, which may repeat the data of gets from the windows.
	borrowers map[*stream.Stream]struct{}
}

// Expose implements [engine.Domain].
func (d *Domain) Expose(r *mem.Region, _ *datapath.Window, own *datapath.Remote) (withdraw func(), err error) {
	if err := r.UseWithoutNIC(); err != nil || r.Access().Reach != mem.Window {
		return func() {}, err
	}
	d.mu.Lock()
	defer d.mu.Unlock()
	if d.windows == nil {
		d.windows = map[uint32]*mem.Region{}
	}
	var key uint32
	for key == 0 || d.windows[key] != nil {
		d.lastKey++
		key = d.lastKey &^ eagerKey
		if r.Access().Eager {
			key |= eagerKey
		}
	}
	d.windows[key] = r
	own.RKeys[0] = key
	return func() {
		d.mu.Lock()
		defer d.mu.Unlock()
		delete(d.windows, key)
		d.endLoans()
	}, nil
}

// enrol adds a borrower until leave is called, by when it must be closed.
func (d *Domain) enrol(s *stream.Stream) (leave func()) {
	d.mu.Lock()
	defer d.mu.Unlock()
	if d.borrowers == nil {
		d.borrowers = map[*stream.Stream]struct{}{}
	}
	d.borrowers[s] = struct{}{}
	return func() {
		d.mu.Lock()
		defer d.mu.Unlock()
		delete(d.borrowers, s)
	}
}

// endLoans makes sure that no stream reads a window by itself. It needs d.mu for writing.
func (d *Domain) endLoans() {
	for s := range d.borrowers {
		s.ReclaimAll()
	}
}

// allows reports whether a range lies in the window with this key, and may be written if need be. It needs d.mu.
func (d *Domain) allows(key uint32, at cmem.Addr, size uint64, writes bool) bool {
	r := d.windows[key]
	if r == nil || writes && r.ReadOnly() {
		return false
	}
	m := r.Memory()
	offset := uint64(at - m.Addr)
	return offset <= m.Size && size <= m.Size-offset
}
