package verbs

// #include "binding.h"
import "C"

import (
	"errors"
	"fmt"
	"math/bits"
	"unsafe"

	"golang.org/x/sys/unix"

	"keel/internal/cmem"
	"keel/internal/errs"
	"keel/internal/ledger"
)

// QP is a reliable-connected queue pair.
type QP struct {
	Number uint32
	// MaxInline is how many bytes a request may carry itself.
	MaxInline uint32

	qp     *C.struct_ibv_qp
	port   int
	ledger *ledger.Ledger
	life   lifetime
}

// QPConfig describes a queue pair.
type QPConfig struct {
	CQ              *CQ
	Port, PKey      int
	Sends, Receives int
	// Inline is a wish: a device that refuses it gives a queue pair without.
	Inline int
	Access Access
}

// NewQP creates a queue pair that is ready for receives to be posted.
func (p *PD) NewQP(c QPConfig) (*QP, error) {
	if c.CQ == nil || c.CQ.device != p.Device {
		return nil, errs.Argument.Errorf("a queue pair needs a CQ of its own device")
	}
	if err := p.life.enter(); err != nil {
		return nil, err
	}
	defer p.life.leave()
	if err := c.CQ.life.enter(); err != nil {
		return nil, err
	}
	defer c.CQ.life.leave()
	return p.newQP(c)
}

func (p *PD) newQP(c QPConfig) (*QP, error) {
	init := C.struct_ibv_qp_init_attr{send_cq: c.CQ.cq, recv_cq: c.CQ.cq, qp_type: C.IBV_QPT_RC, cap: C.struct_ibv_qp_cap{
		max_send_wr: C.uint32_t(c.Sends), max_recv_wr: C.uint32_t(c.Receives), max_send_sge: 1, max_recv_sge: 1, max_inline_data: C.uint32_t(c.Inline),
	}}
	d := p.Device
	qp, errno := C.keel_ibv_create_qp(ibv, p.pd, &init)
	if qp == nil && c.Inline > 0 && errors.Is(errno, unix.EINVAL) {
		c.Inline = 0
		return p.newQP(c)
	}
	if qp == nil {
		return nil, fmt.Errorf("creating a QP on %s, %s: %w%s", d.Name, d.load(), refusal("ibv_create_qp", errno), memlockHint(errno))
	}
	d.ledger.Add(ledger.QP, 1)
	q := &QP{Number: uint32(qp.qp_num), MaxInline: min(uint32(init.cap.max_inline_data), uint32(c.Inline)), qp: qp, port: c.Port, ledger: d.ledger}
	q.life.need(&p.life, &c.CQ.life)
	attr := C.struct_ibv_qp_attr{qp_state: C.IBV_QPS_INIT, pkey_index: C.uint16_t(c.PKey), port_num: C.uint8_t(c.Port), qp_access_flags: C.uint(c.Access)}
	if err := q.modify("INIT", &attr, C.IBV_QP_PKEY_INDEX|C.IBV_QP_PORT|C.IBV_QP_ACCESS_FLAGS); err != nil {
		return nil, errs.Join(fmt.Errorf("%s port %d, partition index %d: %w", d.Name, c.Port, c.PKey, err), q.Close())
	}
	return q, nil
}

func (q *QP) modify(state string, attr *C.struct_ibv_qp_attr, mask C.int) error {
	if err := q.life.enter(); err != nil {
		return err
	}
	defer q.life.leave()
	if errno := C.keel_ibv_modify_qp(ibv, q.qp, attr, mask|C.IBV_QP_STATE); errno != 0 {
		return status("ibv_modify_qp to "+state, errno)
	}
	return nil
}

// Route is what a queue pair needs in order to talk to another.
type Route struct {
	QP                  uint32
	LocalPSN, RemotePSN uint32
	LID                 uint16
	// Global says to address the peer by GID, from the local entry GIDIndex.
	Global           bool
	GID              [16]byte
	GIDIndex         int
	MTU              int
	SL, TrafficClass int
	Timeout, Retries int
	// Reads is how many reads and atomics may be in flight, each way.
	Reads int
}

// Connect makes the queue pair ready to receive and to send. After a failure
// to resolve the peer's address it may be called again.
func (q *QP) Connect(r Route) error {
	const (
		rnrDelay   = 12 // 0.64 ms
		rnrForever = 7
	)
	attr := C.struct_ibv_qp_attr{
		qp_state: C.IBV_QPS_RTR, path_mtu: C.enum_ibv_mtu(bits.Len(uint(r.MTU)) - 8), dest_qp_num: C.uint32_t(r.QP),
		rq_psn: C.uint32_t(r.RemotePSN), max_dest_rd_atomic: C.uint8_t(r.Reads), min_rnr_timer: rnrDelay,
		ah_attr: C.struct_ibv_ah_attr{dlid: C.uint16_t(r.LID), sl: C.uint8_t(r.SL), port_num: C.uint8_t(q.port)},
	}
	if r.Global {
		attr.ah_attr.is_global = 1
		attr.ah_attr.grh = C.struct_ibv_global_route{sgid_index: C.uint8_t(r.GIDIndex), hop_limit: 255, traffic_class: C.uint8_t(r.TrafficClass)}
		*(*[16]byte)(unsafe.Pointer(&attr.ah_attr.grh.dgid)) = r.GID
	}
	if err := q.modify("RTR", &attr, C.IBV_QP_AV|C.IBV_QP_PATH_MTU|C.IBV_QP_DEST_QPN|C.IBV_QP_RQ_PSN|C.IBV_QP_MAX_DEST_RD_ATOMIC|C.IBV_QP_MIN_RNR_TIMER); err != nil {
		return err
	}
	attr = C.struct_ibv_qp_attr{
		qp_state: C.IBV_QPS_RTS, timeout: C.uint8_t(r.Timeout), retry_cnt: C.uint8_t(r.Retries), rnr_retry: rnrForever,
		sq_psn: C.uint32_t(r.LocalPSN), max_rd_atomic: C.uint8_t(r.Reads),
	}
	return q.modify("RTS", &attr, C.IBV_QP_TIMEOUT|C.IBV_QP_RETRY_CNT|C.IBV_QP_RNR_RETRY|C.IBV_QP_SQ_PSN|C.IBV_QP_MAX_QP_RD_ATOMIC)
}

// Halt puts the queue pair in the error state: it touches no more memory, and
// what is posted completes as [Flushed].
func (q *QP) Halt() error { return q.modify("ERR", &C.struct_ibv_qp_attr{qp_state: C.IBV_QPS_ERR}, 0) }

// ECE is a vendor's options for enhanced connection establishment. The zero ECE means none.
type ECE struct{ Vendor, Options uint32 }

// ECE returns the options that the queue pair offers or has accepted.
func (q *QP) ECE() (ECE, error) {
	if err := q.life.enter(); err != nil {
		return ECE{}, err
	}
	defer q.life.leave()
	var ece C.struct_ibv_ece
	errno := C.keel_ibv_query_ece(ibv, q.qp, &ece)
	if lacksECE(errno) {
		return ECE{}, nil
	}
	return ECE{uint32(ece.vendor_id), uint32(ece.options)}, status("ibv_query_ece", errno)
}

// SetECE applies the peer's options, before Connect, and reports whether the NIC
// has ECE. An mlx5 that lacks it answers [QP.ECE] all the same.
func (q *QP) SetECE(e ECE) (bool, error) {
	if err := q.life.enter(); err != nil {
		return false, err
	}
	defer q.life.leave()
	errno := C.keel_ibv_set_ece(ibv, q.qp, &C.struct_ibv_ece{vendor_id: C.uint32_t(e.Vendor), options: C.uint32_t(e.Options)})
	if lacksECE(errno) {
		return false, nil
	}
	return errno == 0, status("ibv_set_ece", errno)
}

func lacksECE(errno C.int) bool {
	return unix.Errno(errno) == unix.EOPNOTSUPP || unix.Errno(errno) == unix.EPROTONOSUPPORT
}

// Raw returns the address of the struct ibv_qp.
func (q *QP) Raw() Addr { return cmem.AddrOf(q.qp) }

// Close destroys the queue pair.
func (q *QP) Close() error {
	return q.life.end(func() error {
		q.ledger.Add(ledger.QP, -1)
		return status("ibv_destroy_qp", C.keel_ibv_destroy_qp(ibv, q.qp))
	})
}
