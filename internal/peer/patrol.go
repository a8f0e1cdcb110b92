package peer

import (
	"time"

	"keel/internal/clock"
	"keel/internal/sock"
)

// No timer of the kernel's decides anything. Its retransmissions back off, so they say
// little about the network as it is now, and a socket that it gives up is lost for good.
// The patrol only reads from the kernel which sockets go unanswered, and starts searches.

const (
	// With many sockets the patrol and the keepalives slow down, which bounds their cost.
	// Silence is then noticed later, by up to a sixth of the peer timeout for each.
	quickestPatrol, patrolPerSocket     = 250 * time.Millisecond, 2 * time.Millisecond
	quickestKeepAlive, keepAlivePerPeer = time.Second, time.Second / 64

	// A silence began at some time between two keepalives. It is taken to have begun this
	// long before the one that failed, which keeps the timeout to about half a second.
	keepAliveDoubt = 400 * time.Millisecond
	// A second retransmission leaves this long after the data, at the earliest.
	twoRetries = 600 * time.Millisecond
)

// keepAliveInterval returns that of a new control connection, in whole seconds.
func (n *Node) keepAliveInterval() time.Duration {
	interval := min(time.Duration(n.sessionCount.Load())*keepAlivePerPeer, n.settings.PeerTimeout/6)
	return max(interval.Truncate(time.Second), quickestKeepAlive)
}

// unansweredFor reports whether a socket with keepalives at some interval has asked twice
// in vain, and for how long it has been asking.
func unansweredFor(s sock.Status, keepAlive time.Duration) (time.Duration, bool) {
	switch {
	case s.Quiet > 2*keepAlive+keepAlive/4:
		// Whatever lies further back may be a time in which this process was stopped.
		return min(s.Quiet-keepAlive, 2*keepAlive) + keepAliveDoubt, true
	case s.Queued && s.Retries >= 2:
		return twoRetries, true
	}
	return 0, false
}

// stalled reports whether a data stream, which has no keepalives, gives reason to probe its route.
func stalled(s sock.Status, awaited bool) bool {
	return s.Open && (s.Queued && s.Retries >= 2 || awaited && !s.InFlight && s.Quiet > time.Second)
}

// patrol allocates nothing while all is well.
func (n *Node) patrol() {
	timer := time.NewTimer(quickestPatrol)
	defer timer.Stop()
	var sessions []*session
	var watches []*watch
	var streams []sock.Status
	for {
		select {
		case <-n.ctx.Done():
			return
		case <-timer.C:
		}
		n.mu.Lock()
		for _, s := range n.sessions {
			sessions = append(sessions, s)
		}
		for w := range n.patrolled {
			watches = append(watches, w)
		}
		n.mu.Unlock()
		// While nothing is on its way, nothing can have been retried twice before this.
		least := twoRetries
		for _, s := range sessions {
			if s.inspect(false) {
				least = quickestPatrol
			}
		}
		for _, w := range watches {
			var awaited bool
			streams, awaited = w.streams(streams)
			for _, s := range streams {
				if s.Queued || awaited {
					least = quickestPatrol
				}
				if stalled(s, awaited) {
					w.process.probeRoute(s.Remote)
				}
			}
		}
		period := min(time.Duration(len(sessions)+len(watches))*patrolPerSocket, n.settings.PeerTimeout/6)
		timer.Reset(clock.OnBeat(max(period, least)))
		clear(sessions)
		clear(watches)
		sessions, watches = sessions[:0], watches[:0]
	}
}
