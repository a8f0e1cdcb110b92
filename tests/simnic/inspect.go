package simnic

// #include "control.h"
import "C"

import (
	"net/netip"
	"strings"
	"unsafe"
)

// Live is what exists now.
type Live struct{ Contexts, PDs, CQs, QPs, MRs, RegisteredBytes int }

// Counters is what exists now, and what has happened since the last reset.
type Counters struct {
	Live
	// Calls is how many calls a plain [CallFault] would have counted.
	Calls                int
	Registrations        int
	SendPosts, RecvPosts int // calls
	SendWRs, RecvWRs     int
	Completions          int
	Bytes                int // moved by work requests
	Violations           int
	Faults               int // how often an armed fault fired
}

// Counters reads the counters.
func (n *NIC) Counters() Counters {
	var c C.struct_simnic_counters
	C.call_counters(n.lib, &c)
	return Counters{
		Live:  Live{int(c.contexts), int(c.pds), int(c.cqs), int(c.qps), int(c.mrs), int(c.registered_bytes)},
		Calls: int(c.calls), Registrations: int(c.registrations), SendPosts: int(c.send_posts), RecvPosts: int(c.recv_posts),
		SendWRs: int(c.send_wrs), RecvWRs: int(c.recv_wrs), Completions: int(c.completions), Bytes: int(c.bytes),
		Violations: int(c.violations), Faults: int(c.faults),
	}
}

// Violation is a misuse of verbs, which also fails as it would on hardware.
// What a correct program can meet is not one: a dead path, a peer that has
// deregistered its memory, a registration that ends under a request in flight.
type Violation struct {
	// Rule is one of access, alignment, attribute, bounds, busy, cq-overflow,
	// dmabuf, gpu, inline, key, message-size, mtu, opcode, psn, reads,
	// rq-overflow, sq-overflow, stale and state.
	Rule   string
	Detail string
}

func (v Violation) String() string { return v.Rule + ": " + v.Detail }

// Violations returns the first 64 violations since the last reset.
func (n *NIC) Violations() (all []Violation) {
	var text [C.SIMNIC_TEXT]C.char
	for C.call_violation(n.lib, C.uint(len(all)), &text[0]) {
		rule, detail, _ := strings.Cut(C.GoString(&text[0]), ": ")
		all = append(all, Violation{rule, detail})
	}
	return all
}

// TakeViolations returns the violations and calls [NIC.Reset], for tests that expect some.
func (n *NIC) TakeViolations() []Violation {
	defer n.Reset()
	return n.Violations()
}

// QP is a live queue pair.
type QP struct {
	Device       string
	Number, Peer uint32
	State        string // RESET, INIT, RTR, RTS or ERR
	Access       uint32
	Port, PKey   int
	MTU          int // bytes
	// LID and GID are the peer's. GIDIndex is the local entry.
	LID                          uint16
	Global                       bool
	GID                          netip.Addr
	GIDIndex                     int
	SL, TrafficClass             int
	Timeout, Retries, RNRRetries int
	Reads, PeerReads             int // max_rd_atomic and max_dest_rd_atomic
	Sends, Receives, MaxInline   int
	ECE                          uint32
	// Waiting is how many of its SendWRs have not finished. Bytes is what they moved.
	Waiting, SendWRs, Bytes int
	// CreatorCPUs has a bit for each processor on which the thread that created it could run.
	CreatorCPUs uint64
}

// QPs lists the live queue pairs.
func (n *NIC) QPs() (all []QP) {
	states := [...]string{"RESET", "INIT", "RTR", "RTS", "SQD", "SQE", "ERR"}
	for _, q := range list(func(out *C.struct_simnic_qp, room C.size_t) C.size_t { return C.call_qps(n.lib, out, room) }) {
		all = append(all, QP{
			Device: C.GoString(&q.device[0]), Number: uint32(q.number), Peer: uint32(q.peer), State: states[q.state], Access: uint32(q.access),
			Port: int(q.port), PKey: int(q.pkey_index), MTU: int(q.mtu), LID: uint16(q.lid), Global: bool(q.global),
			GID: netip.AddrFrom16(*(*[16]byte)(unsafe.Pointer(&q.gid))).Unmap(), GIDIndex: int(q.gid_index),
			SL: int(q.sl), TrafficClass: int(q.traffic_class), Timeout: int(q.timeout), Retries: int(q.retries), RNRRetries: int(q.rnr_retries),
			Reads: int(q.reads), PeerReads: int(q.peer_reads), Sends: int(q.sends), Receives: int(q.receives), MaxInline: int(q.max_inline),
			ECE: uint32(q.ece_options), Waiting: int(q.waiting), SendWRs: int(q.send_wrs), Bytes: int(q.bytes),
			CreatorCPUs: uint64(q.creator_cpus),
		})
	}
	return all
}

// MR is a live registration.
type MR struct {
	Device     string
	Addr, Size uint64
	// Access has the bits of ibv_access_flags, as verbs.Access does.
	Access      uint32
	LKey, RKey  uint32
	GPU, DMABuf bool
}

// MRs lists the live registrations.
func (n *NIC) MRs() (all []MR) {
	for _, m := range list(func(out *C.struct_simnic_mr, room C.size_t) C.size_t { return C.call_mrs(n.lib, out, room) }) {
		all = append(all, MR{C.GoString(&m.device[0]), uint64(m.addr), uint64(m.size), uint32(m.access), uint32(m.lkey), uint32(m.rkey), bool(m.gpu), bool(m.dmabuf)})
	}
	return all
}

func list[T any](fill func(out *T, room C.size_t) C.size_t) []T {
	var items []T
	for {
		n := int(fill(unsafe.SliceData(items), C.size_t(len(items))))
		if n <= len(items) {
			return items[:n]
		}
		items = make([]T, 2*n)
	}
}
