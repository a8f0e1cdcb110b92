package verbs

// #include "binding.h"
import "C"

import (
	"fmt"
	"unsafe"

	"keel/internal/cmem"
	"keel/internal/ledger"
)

// CQ is a completion queue.
type CQ struct {
	cq     *C.struct_ibv_cq
	device *Device
	life   lifetime
}

// NewCQ creates a queue with room for depth completions.
func (d *Device) NewCQ(depth int) (*CQ, error) {
	if err := d.life.enter(); err != nil {
		return nil, err
	}
	defer d.life.leave()
	cq, errno := C.keel_ibv_create_cq(ibv, d.context, C.int(depth))
	if cq == nil {
		return nil, fmt.Errorf("creating a CQ of %d entries on %s, %s: %w%s", depth, d.Name, d.load(), refusal("ibv_create_cq", errno), memlockHint(errno))
	}
	d.ledger.Add(ledger.CQ, 1)
	c := &CQ{cq: cq, device: d}
	c.life.need(&d.life)
	return c, nil
}

// load says what is in use, for errors that may come from running out.
func (d *Device) load() string {
	if d.ledger == nil {
		return fmt.Sprintf("which allows %d QPs", d.MaxQPs)
	}
	held := d.ledger.Held()
	return fmt.Sprintf("with %d QPs and %d CQs in use here", held[ledger.QP.String()], held[ledger.CQ.String()])
}

// Raw returns the address of the struct ibv_cq.
func (c *CQ) Raw() Addr { return cmem.AddrOf(c.cq) }

// Poll takes one completion, if there is one.
func (c *CQ) Poll() (wc Completion, ok bool, err error) {
	if err := c.life.enter(); err != nil {
		return wc, false, err
	}
	defer c.life.leave()
	n := C.ibv_poll_cq(c.cq, 1, (*C.struct_ibv_wc)(unsafe.Pointer(&wc)))
	if n < 0 {
		err = fmt.Errorf("ibv_poll_cq failed with %d", n)
	}
	return wc, n > 0, err
}

// Close destroys the queue.
func (c *CQ) Close() error {
	return c.life.end(func() error {
		c.device.ledger.Add(ledger.CQ, -1)
		return status("ibv_destroy_cq", C.keel_ibv_destroy_cq(ibv, c.cq))
	})
}

// Completion is a struct ibv_wc. Unless it is a success, only ID, Status,
// Vendor and QP mean anything.
type Completion struct {
	ID     uint64
	Status Status
	_      uint32
	Vendor uint32
	Bytes  uint32
	Imm    uint32
	QP     uint32
	_      [16]byte
}

var _ [unsafe.Sizeof(Completion{})]byte = [C.sizeof_struct_ibv_wc]byte{}

// Status is the outcome of a work request.
type Status uint32

// The outcomes that callers tell apart.
const (
	Success         Status = C.IBV_WC_SUCCESS
	LocalProtection Status = C.IBV_WC_LOC_PROT_ERR
	Flushed         Status = C.IBV_WC_WR_FLUSH_ERR
	RemoteAccess    Status = C.IBV_WC_REM_ACCESS_ERR
	RemoteOperation Status = C.IBV_WC_REM_OP_ERR
	RetryExceeded   Status = C.IBV_WC_RETRY_EXC_ERR
)

var statusNames = [...]string{
	"SUCCESS", "LOC_LEN_ERR", "LOC_QP_OP_ERR", "LOC_EEC_OP_ERR", "LOC_PROT_ERR", "WR_FLUSH_ERR", "MW_BIND_ERR",
	"BAD_RESP_ERR", "LOC_ACCESS_ERR", "REM_INV_REQ_ERR", "REM_ACCESS_ERR", "REM_OP_ERR", "RETRY_EXC_ERR",
	"RNR_RETRY_EXC_ERR", "LOC_RDD_VIOL_ERR", "REM_INV_RD_REQ_ERR", "REM_ABORT_ERR", "INV_EECN_ERR",
	"INV_EEC_STATE_ERR", "FATAL_ERR", "RESP_TIMEOUT_ERR", "GENERAL_ERR",
}

func (s Status) String() string {
	if int(s) < len(statusNames) {
		return fmt.Sprintf("IBV_WC_%s (%d)", statusNames[s], uint32(s))
	}
	return fmt.Sprintf("status %d", uint32(s))
}

// BlamesPath reports whether the link or the NIC failed, and not the request.
func (s Status) BlamesPath() bool {
	switch s {
	case Flushed, RetryExceeded, C.IBV_WC_RNR_RETRY_EXC_ERR, C.IBV_WC_FATAL_ERR, C.IBV_WC_RESP_TIMEOUT_ERR, C.IBV_WC_GENERAL_ERR:
		return true
	}
	return false
}
