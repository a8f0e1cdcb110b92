package simnic

// #include "control.h"
import "C"

import "time"

// DelayCalls makes control calls sleep, as they do in the kernel and in firmware. They are the
// calls that create, modify, register and destroy. only, such as "ibv_reg_mr", sets the delay
// of one of them; "" sets that of all, and starts [NIC.Sleepers] afresh.
func (n *NIC) DelayCalls(only string, d time.Duration) {
	must(C.call_delay_calls(n.lib, cName(only), C.uint64_t(d)), "delaying %q", only)
}

// Sleepers returns how many threads sleep in control calls now, and the most that did so at once.
func (n *NIC) Sleepers() (now, most int) {
	var cNow, cMost C.uint
	C.call_sleepers(n.lib, &cNow, &cMost)
	return int(cNow), int(cMost)
}

// LimitPinned acts like RLIMIT_MEMLOCK: what would pin more than so many bytes in all fails
// with ENOMEM. Queues count, and so does each registration of host memory, even of pages that
// another has pinned. GPU memory does not. 0 lifts the limit.
func (n *NIC) LimitPinned(bytes int) { C.call_limit_pinned(n.lib, C.uint64_t(bytes)) }

// Pinned returns how many bytes count against [NIC.LimitPinned] now.
func (n *NIC) Pinned() int { return int(C.call_pinned(n.lib)) }
