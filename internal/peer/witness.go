package peer

import (
	"sync"
	"time"

	"keel/internal/sock"
)

const (
	// A path is unanswered once this many probes, each some time after the last, have
	// had a further while to return.
	severalProbes            = 4
	probeSpacing, probeGrace = 80 * time.Millisecond, 150 * time.Millisecond
)

// Witness is how an engine reports what its connection to a peer shows. The engine
// decides nothing. The functions are called one at a time, from any goroutine, and must
// not block. Those that do not apply are nil.
type Witness struct {
	// Streams appends the status of each TCP stream, and says whether the peer owes a reply.
	Streams func([]sock.Status) (streams []sock.Status, awaited bool)
	// Ask sends a keepalive on each TCP stream, before the peer is called silent. A process that has
	// exited has no other way to show that its kernel still holds data for this one.
	Ask func()
	// Stranded, if set, is told when the route of a stream that this end dialled has been
	// silent for the peer timeout, whether or not the peer answers elsewhere.
	Stranded func(error)
	// Probe polls an RDMA path, and posts an empty write if fewer than limit are in flight.
	Probe func(limit int) Probing
}

// PathState is whether an RDMA path can be probed.
type PathState uint8

// The states of a path.
const (
	NoPath PathState = iota
	// Working is a path that has shown no fault.
	Working
	// Broken is a path on which the NIC has run out of retries.
	Broken
	// Fenced is a path that takes no work for any other reason, such as a move or a fault of this host.
	Fenced
	// Down is a path whose port on this host is down.
	Down
)

// Probing is what [Witness.Probe] finds.
type Probing struct {
	Path PathState
	// Answered says that a probe or a transfer has succeeded since the last call.
	Answered bool
	InFlight int
	// Backlog is how long the data that is queued before the probes may take.
	Backlog time.Duration
}

// watch is a witness, with what it has said so far.
type watch struct {
	process *process

	// mu is held while the witness is called.
	mu      sync.Mutex
	witness Witness // zero once stopped
	probes  probeLog
}

// Watch makes w a witness to the life of the process behind h. Once stop has returned,
// w is not called. Its caller must hold no lock that w takes.
func (n *Node) Watch(h Handle, w Witness) (stop func()) { return n.watch(h.Node, w) }

// Watch is [Node.Watch] for the peer of a channel.
func (ch *Channel) Watch(w Witness) (stop func()) {
	if streams := w.Streams; streams != nil {
		// Once the channel has ended, the state of its streams is no news.
		w.Streams = func(all []sock.Status) ([]sock.Status, bool) {
			if ch.Ended() != nil {
				return all, false
			}
			return streams(all)
		}
	}
	return ch.session.node.watch(ch.session.process.key, w)
}

func (n *Node) watch(key Token, witness Witness) (stop func()) {
	n.mu.Lock()
	defer n.mu.Unlock()
	p := n.acquireLocked(key)
	w := &watch{process: p, witness: witness, probes: newProbeLog()}
	p.watches[w] = struct{}{}
	if witness.Stranded != nil {
		n.patrolled[w] = struct{}{}
	}
	return sync.OnceFunc(func() {
		w.mu.Lock()
		w.witness = Witness{}
		w.mu.Unlock()
		n.mu.Lock()
		defer n.mu.Unlock()
		delete(p.watches, w)
		delete(n.patrolled, w)
		n.releaseLocked(p)
	})
}

// streams reuses the memory of room.
func (w *watch) streams(room []sock.Status) (streams []sock.Status, awaited bool) {
	w.mu.Lock()
	defer w.mu.Unlock()
	if w.witness.Streams == nil {
		return room[:0], false
	}
	return w.witness.Streams(room[:0])
}

func (w *watch) strand(err error) {
	w.mu.Lock()
	defer w.mu.Unlock()
	if w.witness.Stranded != nil {
		w.witness.Stranded(err)
	}
}

// testify gives a judge what the witness shows, with up to some probes in flight.
func (w *watch) testify(j *judge, probes int) {
	streams, _ := w.streams(nil)
	for _, s := range streams {
		if s.Open {
			j.streams++
			j.noteAlive(now() - s.Quiet)
		} else if hangUpOf(s) != noHangUp {
			j.hungUp(unprompted, now())
		}
	}
	w.mu.Lock()
	defer w.mu.Unlock()
	if w.witness.Ask != nil && probes > 0 && j.closing(now()) {
		w.witness.Ask()
	}
	if w.witness.Probe != nil {
		t := now()
		w.probes.add(w.witness.Probe(w.probes.limit(probes, t)), t)
		j.noteAlive(w.probes.heard)
		j.rdma = max(j.rdma, w.probes.state(j.start, t))
	}
}

// probeLog turns what a path reports over time into evidence.
type probeLog struct {
	last Probing
	// When the path was last polled, and was last given a probe.
	polled, posted instant
	// asking is when the path last worked with a probe in flight, unless that has been
	// answered or excused since.
	asking instant
	// excused counts the probes in flight that were so while our own port was down.
	excused int
	// several is since when enough probes have been in flight without an answer.
	several instant
	heard   instant
}

func newProbeLog() probeLog {
	return probeLog{polled: never, posted: never, asking: never, several: never, heard: never}
}

// limit spaces the probes out, so that one short fault cannot take them all.
func (l *probeLog) limit(wanted int, now instant) int {
	if now-l.posted < probeSpacing {
		return 0
	}
	return wanted
}

func (l *probeLog) add(p Probing, now instant) {
	if p.Answered {
		// The answer came at some time since the last poll.
		l.heard = l.polled
	}
	if p.InFlight > l.last.InFlight || p.Answered && p.InFlight > 0 {
		l.posted = now
	}
	switch {
	case p.Path == Down:
		l.excused = p.InFlight
	case p.Answered || p.InFlight < l.excused:
		l.excused = 0
	}
	switch {
	case p.Path == Working && p.InFlight > 0 && l.excused == 0:
		l.asking = now
	case p.Path != Broken || p.Answered:
		l.asking = never
	}
	switch {
	case p.Answered || p.InFlight-l.excused < severalProbes:
		l.several = never
	case l.several == never:
		l.several = now
	}
	l.last, l.polled = p, now
}

// state returns what the path shows to a search that began at start.
func (l *probeLog) state(start, now instant) rdmaState {
	switch {
	case l.last.Path == NoPath:
		return noRDMA
	case l.last.Path == Broken && l.asking >= start:
		return unanswered // the NIC has repeated the probe, and given up
	case l.last.Path != Working:
		return unprobed
	case l.several != never && now-l.several >= probeGrace+l.last.Backlog:
		return unanswered
	}
	return probing
}
