package plugin

// #include "tables.h"
import "C"

import (
	"encoding/binary"
	"unsafe"

	"keel/internal/cmem"
	"keel/internal/datapath"
	"keel/internal/errs"
	"keel/internal/journal"
	"keel/internal/peer"
	"keel/internal/settings"
	"keel/ncclnet"
)

//export keelInit
func keelInit(ctx *C.keel_ref, trafficClass C.int) C.int {
	return run(func() error {
		r, err := host.begin(&session{trafficClass: int(trafficClass), twoSided: true})
		*ctx = C.keel_ref(r)
		return err
	})
}

//export keelInitOnce
func keelInitOnce() C.int { return run(host.beginLegacy) }

//export keelFuse
func keelFuse(dev *C.int, members *C.int, n, room C.int) C.int {
	refused := errs.None
	class := run(func() error {
		net, err := host.network()
		if err != nil {
			return err
		}
		if n > room {
			return errs.Usage.Errorf("cannot fuse %d NICs; this table takes %d", n, room)
		}
		var indices []int
		for _, member := range unsafe.Slice(members, max(n, 0)) {
			indices = append(indices, int(member))
		}
		index, err := net.Fuse(indices...)
		if err == nil {
			*dev = C.int(index)
		} else if errs.ClassOf(err) == errs.Usage {
			// NCCL asks on its own accord, and goes on without.
			log(false, err.Error())
			refused, err = errs.Usage, nil
		}
		return err
	})
	return max(class, C.int(refused))
}

// dialling is a connection that has not been handed to NCCL yet.
type dialling struct {
	*ncclnet.Sender
	to ncclnet.Handle
}

//export keelConnect
func keelConnect(ctx C.keel_ref, dev, trafficClass C.int, buffer unsafe.Pointer, sendComm *C.keel_ref) C.int {
	return run(func() (err error) {
		h := (*handle)(buffer)
		if h == nil {
			return errNoHandle
		}
		attempt := ref(binary.NativeEndian.Uint64(h.dialling[:]))
		// Another plugin may have left anything in those bytes.
		if attempt == 0 || peer.Foreign(h.Handle) {
			if attempt, err = dial(host.session(ref(ctx)), int(dev), int(trafficClass), h.Handle); err != nil {
				return err
			}
			binary.NativeEndian.PutUint64(h.dialling[:], uint64(attempt))
		}
		d, owner, err := find[dialling](attempt, "a connection attempt")
		if err != nil || d.to != h.Handle {
			return errs.Argument.Errorf("the peer's handle is damaged, or belongs to a communicator that has been finalized")
		}
		ready, err := d.Connected()
		if !ready && err == nil {
			return nil
		}
		delay := d.Internals().Anchor().Delay.Load()
		if !ready && delay.Withholds(err) {
			return nil
		}
		host.forget(attempt)
		h.dialling = [8]byte{}
		if err != nil {
			return errs.Join(release(delay, err), d.Close())
		}
		*sendComm = hand(&d.Conn, owner)
		return nil
	})
}

func dial(owner *session, dev, trafficClass int, to ncclnet.Handle) (ref, error) {
	net, err := host.network()
	if err != nil {
		return 0, err
	}
	if owner != nil && trafficClass == settings.Unset {
		trafficClass = owner.trafficClass
	}
	s, err := net.Dial(dev, to, ncclnet.DialOptions{TrafficClass: trafficClass})
	if err != nil {
		return 0, recorded(err)
	}
	s.Internals().Anchor().Delay.Store(newDelay(net.Internals()))
	return host.keep(0, dialling{s, to}, owner), nil
}

// hand returns what NCCL is to hold for a connection.
func hand(c *ncclnet.Conn, owner *session) C.keel_ref {
	c.Internals().HoldsNotice = true // NCCL learns of a close only through a request
	return C.keel_ref(host.keep(ref(c.Internals().Data.Addr()), c, owner))
}

//export keelAccept
func keelAccept(listenComm C.keel_ref, recvComm *C.keel_ref) C.int {
	return run(func() error {
		l, owner, err := find[*listening](ref(listenComm), "a listener")
		if err != nil {
			return err
		}
		r, err := l.accept()
		if r != nil {
			*recvComm = hand(&r.Conn, owner)
		}
		return err
	})
}

//export keelRegister
func keelRegister(comm C.keel_ref, m C.struct_keel_memory, mhandle *C.keel_ref) C.int {
	return run(func() error {
		c, _, err := find[*ncclnet.Conn](ref(comm), "a connection")
		if err != nil {
			return err
		}
		memory, err := memoryOf(m)
		if err != nil {
			return err
		}
		region, err := c.Internals().Register(memory)
		*mhandle = C.keel_ref(cmem.AddrOf(region))
		err = c.Internals().Anchor().Named(err)
		// After a refused dma-buf, NCCL tries the same memory without.
		if err != nil && memory.DMABuf == nil && c.Err() == nil {
			return recorded(err)
		}
		return err
	})
}

// recorded puts an error in the journal that is this host's, and that no connection has met.
func recorded(err error) error {
	if net, closed := host.network(); closed == nil {
		net.Internals().Journal.Record(journal.Event{Kind: journal.Error, Cause: journal.Local, Text: err.Error()})
	}
	return err
}

//export keelDeregister
func keelDeregister(comm, mhandle C.keel_ref) C.int {
	return run(func() error {
		c, _, err := find[*ncclnet.Conn](ref(comm), "a connection")
		if err != nil {
			return err
		}
		return c.Internals().Deregister(cmem.At[datapath.Region](cmem.Addr(mhandle)))
	})
}
