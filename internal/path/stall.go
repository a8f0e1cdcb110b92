package path

// A fault in a switch or a far cable raises no event, and the NIC reports it only when it has run out of
// retries, after half a minute. With NCCL_KEEL_STALL_TIMEOUT at T, it is found sooner:
//
//  1. The patrol looks at each connection's counters, every quarter of a second or more often. Work that has not
//     advanced for about T/2 is a stall. That proves nothing: the message may be large, or nobody may have polled.
//  2. The end polls for itself. A follower that is still stalled tells the leader.
//  3. The leader probes each lane of the path. Its send queues hold next to nothing, so the answer
//     does not wait behind a large message. The NIC gives it even if the peer is paused.
//  4. After the rest of T without an answer, it tries other pairs, while the old path keeps its retries. It
//     moves only if one of those answers and the old path still has not.
//
// Each search that brings no progress doubles the wait before the next.

import (
	"sync/atomic"
	"time"

	"keel/internal/clock"
	"keel/internal/fabric"
)

// stallWatch is step 1.
type stallWatch struct {
	// These are the patrol's alone: its last look, and for how long the work has stood still.
	seen  Progress
	still time.Duration
	// stalled is set by the patrol, and taken by the end. doneThen is published by it.
	stalled  atomic.Bool
	doneThen atomic.Uint32
	// vouched is a count of submitted work that is known to have arrived, plus 1 << 32. A
	// leader's work is credits, which rightly wait for a sender for any length of time.
	vouched atomic.Uint64
}

func vouch(submitted uint32) uint64 { return 1<<32 | uint64(submitted) }

// stallTime is the part of the stall timeout that step 1 takes: a whole number of the patrol's periods.
func (e *end) stallTime() time.Duration {
	period := e.in.Fabric.Patrol.Period
	return max((e.settings.StallTimeout / 2).Truncate(period), period)
}

// lookForStall is called by the patrol.
func (e *end) lookForStall() {
	w := &e.stall
	before, now := w.seen, e.traffic.Progress()
	w.seen = now
	if before.Submitted == before.Done || now.Done != before.Done || w.vouched.Load() == vouch(now.Submitted) {
		w.still = 0
		return
	}
	w.still += e.in.Fabric.Patrol.Period
	if w.still >= e.stallTime() {
		w.still = 0
		w.doneThen.Store(now.Done)
		w.stalled.Store(true)
		e.channel.Wake.Raise()
	}
}

// isStalled is step 2. It takes the patrol's finding.
func (e *end) isStalled() bool {
	if !e.stall.stalled.Swap(false) || e.route.Condition == Recovering {
		return false
	}
	e.traffic.Unanswered()
	return e.traffic.Progress().Done == e.stall.doneThen.Load()
}

// silence is a leader's steps 3 and 4.
type silence struct {
	// reported says that the follower has been stalled since the path was last probed.
	reported bool
	// since is when the probes that are out were posted, or 0. done is the progress then.
	since clock.Instant
	done  uint32
	// due is when to try other pairs.
	due clock.Instant
	// searches counts those that have been made since the progress reached searchedAt.
	searches   int
	searchedAt uint32
}

// watchSilence probes a path that has stalled. It returns the pairs that have been silent for long enough.
func (l *Leader) watchSilence() PairSet {
	s := &l.silence
	stalled := l.isStalled() || s.reported
	s.reported = false
	if s.since != 0 && l.silentPairs() == 0 {
		s.since = 0
	}
	if s.since == 0 && stalled && l.settings.StallTimeout > 0 {
		progress := l.traffic.Progress()
		l.stall.vouched.Store(vouch(progress.Submitted))
		l.traffic.Probe(FullPackets)
		s.since = clock.Now()
		s.done = progress.Done
		l.postponeSearch()
	}
	if s.since == 0 || until(s.due) > 0 {
		return 0
	}
	return l.silentPairs()
}

// silentPairs returns those that have not answered their probes, unless the traffic has advanced all the same.
func (l *Leader) silentPairs() PairSet {
	unanswered := l.traffic.Unanswered()
	if l.traffic.Progress().Done != l.silence.done {
		return 0
	}
	return unanswered
}

func (l *Leader) postponeSearch() {
	s := &l.silence
	if s.done != s.searchedAt {
		s.searches = 0
		s.searchedAt = s.done
	}
	rest := max(l.settings.StallTimeout-l.stallTime(), time.Millisecond)
	s.due = clock.Now().Add(rest << min(s.searches, fabric.MaxBackOff))
}

// silentFor returns how long the path has been without an answer, at least.
func (l *Leader) silentFor() time.Duration {
	return (l.stallTime() + clock.Since(l.silence.since)).Round(time.Millisecond)
}
