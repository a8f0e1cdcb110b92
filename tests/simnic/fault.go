package simnic

// #include "control.h"
import "C"

import (
	"cmp"

	"golang.org/x/sys/unix"
)

// CallFault makes verbs calls fail. Those that count are the ones that list,
// open, query, create, register, modify and post.
type CallFault struct {
	// Nth is which call fails, counted from 1 as of [NIC.FailCall]. 0 means none.
	Nth int
	// Onwards fails every later call too.
	Onwards bool
	// Only, if set, is the one call that counts, such as "ibv_modify_qp".
	// "ibv_poll_cq" and "ibv_get_async_event" count only when named here.
	Only string
	// Releases also counts the calls that destroy. They report the error but
	// still release their object, so that a leak stays the caller's fault.
	Releases bool
	// Errno is the error, by default ENOMEM.
	Errno unix.Errno
}

// FailCall arms f in place of any earlier CallFault.
func (n *NIC) FailCall(f CallFault) {
	fault := C.struct_simnic_call_fault{nth: C.uint64_t(f.Nth), onwards: C.bool(f.Onwards), releases: C.bool(f.Releases), error: C.int(cmp.Or(f.Errno, unix.ENOMEM))}
	setText(fault.only[:], f.Only)
	C.call_fail_call(n.lib, &fault)
}

// FailWR completes the nth send-queue request from now, counted from 1, with an
// ibv_wc_status. It moves no data, and its queue pair enters the error state.
func (n *NIC) FailWR(nth int, status uint32) {
	must(C.call_fail_wr(n.lib, &C.struct_simnic_wr_fault{nth: C.uint64_t(nth), status: C.uint32_t(status)}), "failing request %d", nth)
}

// Cut breaks a link under a work request. The port stays dead until [NIC.Heal].
type Cut struct {
	// Nth is the send-queue request, counted from 1 as of [NIC.Cut].
	Nth int
	// Device, if set, counts only the requests that it sends.
	Device string
	// AckOnly lets the request take effect, so that only its sender is in doubt.
	AckOnly bool
	// AtTarget cuts the receiver's port and not the sender's.
	AtTarget bool
	// PortDown takes the port down, with its event. Otherwise it is a silent blackhole.
	PortDown bool
}

// Cut arms c. Up to 8 cuts and failing requests may be armed together.
func (n *NIC) Cut(c Cut) {
	fault := C.struct_simnic_wr_fault{nth: C.uint64_t(c.Nth), loss: C.SIMNIC_DATA_LOST, at_target: C.bool(c.AtTarget), port_down: C.bool(c.PortDown)}
	if c.AckOnly {
		fault.loss = C.SIMNIC_ACK_LOST
	}
	setText(fault.device[:], c.Device)
	must(C.call_fail_wr(n.lib, &fault), "arming %+v", c)
}

// LosePacket loses the last packet of the nth send-queue request from now, once. The NIC repeats
// it after the queue pair's own timeout, or as soon as a later request shows the gap.
func (n *NIC) LosePacket(nth int) {
	must(C.call_fail_wr(n.lib, &C.struct_simnic_wr_fault{nth: C.uint64_t(nth), loss: C.SIMNIC_PACKET_LOST}), "losing request %d", nth)
}

// Fired describes the first armed fault that has fired since the last reset,
// such as "ibv_create_qp" or "error completion on sim0, for 64 bytes". A sweep is over when none has.
func (n *NIC) Fired() (what string, ok bool) {
	var text [C.SIMNIC_TEXT]C.char
	ok = bool(C.call_fired(n.lib, &text[0]))
	return C.GoString(&text[0]), ok
}

// Reset disarms the faults and zeroes the totals and violations. It leaves the ports as they are.
func (n *NIC) Reset() { C.call_reset(n.lib) }

func (n *NIC) flip(device string, port int, which uint32, on bool) {
	must(C.call_switch(n.lib, cName(device), C.int(port), which, C.bool(on)), "%s port %d", device, port)
}

// PortDown takes a port down and raises its event. Here and below, ports count
// from 1; 0 means all of the device's, and the device "" means all devices.
func (n *NIC) PortDown(device string, port int) { n.flip(device, port, C.SIMNIC_PORT_DOWN, true) }

// PortUp brings a port up and raises its event.
func (n *NIC) PortUp(device string, port int) { n.flip(device, port, C.SIMNIC_PORT_DOWN, false) }

// Blackhole drops all that a port sends and receives, while it looks active.
func (n *NIC) Blackhole(device string, port int, on bool) {
	n.flip(device, port, C.SIMNIC_BLACKHOLE, on)
}

// Impairment is what is wrong with a link that looks active. The zero Impairment is nothing.
type Impairment struct {
	// Rate is in bytes a second, for each direction. The port's queue pairs take turns.
	Rate int
	// MaxPacket drops packets with more payload, like a switch whose MTU is too small.
	MaxPacket int
	// Loss is the share of requests that lose their last packet, as with [NIC.LosePacket].
	Loss float64
	// Mute drops what the port sends, and Deaf what it is sent. Acknowledgements are packets too,
	// so a write can land and yet time out.
	Mute, Deaf bool
}

// Impair replaces the impairment of one port of one device. [NIC.Heal] leaves it as it is.
func (n *NIC) Impair(device string, port int, i Impairment) {
	impairment := C.struct_simnic_impairment{
		bytes_per_second: C.uint64_t(i.Rate), max_packet: C.uint32_t(i.MaxPacket), losses_per_million: C.uint32_t(i.Loss * 1e6),
		mute: C.bool(i.Mute), deaf: C.bool(i.Deaf),
	}
	must(C.call_impair(n.lib, cName(device), C.int(port), &impairment), "%s port %d", device, port)
}

// BlackholeQP drops all that one queue pair sends and receives, like a switch that hashes it to a dead link.
func (n *NIC) BlackholeQP(number uint32, on bool) {
	must(C.call_blackhole_qp(n.lib, C.uint32_t(number), C.bool(on)), "QP %d", number)
}

// BlackholeQPIfAlive is [NIC.BlackholeQP] for a queue pair that its owner may just have destroyed.
func (n *NIC) BlackholeQPIfAlive(number uint32) { C.call_blackhole_qp(n.lib, C.uint32_t(number), true) }

// Carries reports whether a device is alive, and has a port that is up and no blackhole.
func (n *NIC) Carries(device string) bool { return bool(C.call_carries(n.lib, cName(device))) }

// Heal ends every blackhole and brings every port up.
func (n *NIC) Heal() {
	n.Blackhole("", 0, false)
	n.PortUp("", 0)
}

// Hold keeps the requests that a device sends or is sent waiting, with no timeout.
func (n *NIC) Hold(device string, on bool) { n.flip(device, 0, C.SIMNIC_HOLD, on) }

// HoldQP does so for the requests that one queue pair sends.
func (n *NIC) HoldQP(number uint32, on bool) {
	must(C.call_hold_qp(n.lib, C.uint32_t(number), C.bool(on)), "QP %d", number)
}

// SetGID changes an entry of a port's table and raises its event. Queue pairs
// that send from the old entry lose their path.
func (n *NIC) SetGID(device string, port, index int, g GID) {
	gid := g.toC()
	must(C.call_set_gid(n.lib, cName(device), C.int(port), C.int(index), &gid), "%s port %d GID %d", device, port, index)
}

// KillDevice raises a fatal event and flushes the device's queue pairs. From
// then on its objects can be released, but none made or connected.
func (n *NIC) KillDevice(device string) { must(C.call_kill_device(n.lib, cName(device)), "%s", device) }

// KillQP stops a queue pair and raises IBV_EVENT_QP_FATAL. Its requests never complete,
// not even as flushed, which verbs allows after such an error.
func (n *NIC) KillQP(number uint32) { must(C.call_kill_qp(n.lib, C.uint32_t(number)), "QP %d", number) }

// OverrunCQ makes the send CQ of a queue pair act as if it had overflowed, with no violation.
// It raises IBV_EVENT_CQ_ERR and loses every later completion. Polling it does not fail.
func (n *NIC) OverrunCQ(qp uint32) { must(C.call_overrun_cq(n.lib, C.uint32_t(qp)), "QP %d", qp) }
