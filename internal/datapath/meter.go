package datapath

// #include "net.h"
import "C"

import (
	"slices"
	"time"
)

// BusyTimes returns how long each pair of NICs has been busy with large sends, since the connection began. It
// reports false unless so many have been timed since it last reported true. On one pair of NICs none is.
// One goroutine may call it, without the owner word.
func (n *Net) BusyTimes(leastSends int) (busy [MaxNICs]time.Duration, ok bool) {
	meter := &n.c.meter
	timed := load32(&meter.groups)
	if timed-load32(&meter.taken) < uint32(leastSends) {
		return busy, false
	}
	for pair := range busy {
		busy[pair] = time.Duration(load64(&meter.busy_ns[pair]))
	}
	store32(&meter.taken, timed)
	return busy, true
}

// SetShares has later sends striped over the pairs of NICs in proportion to their weights. It reports
// false, and does nothing, while a message is partly sent in pieces. It needs the owner word.
func (n *Net) SetShares(weights []float64) bool {
	if n.c.pieces_sent > 0 {
		return false
	}
	var total, before float64
	for _, weight := range weights {
		total += weight
	}
	for pair, weight := range weights {
		n.c.share_starts[pair] = C.uint32_t(C.KEEL_WHOLE * before / total)
		before += weight
	}
	n.c.uneven = C.bool(slices.Min(weights) != slices.Max(weights))
	return true
}
