package peer

import (
	"slices"
	"time"
)

// This file decides whether a peer lives. It reads no clock and touches no socket:
// a search feeds a judge with evidence, and asks it when to dial and what to conclude.
//
// The rule is that Keel may end a doomed job sooner than NCCL's own transports would,
// and never one that would have lived. So no single sign is fatal. A reset, a refusal
// and a lost probe can each come from a firewall, a proxy or a passing fault.

// Verdict is what is known of a peer process.
type Verdict uint8

// All verdicts from Died on end a search.
const (
	// Unknown means that the evidence is not enough. Keep asking.
	Unknown Verdict = iota
	// Alive means that the peer's kernel or NIC has just answered, even if the process is paused.
	Alive
	// Died means that every connection has ended and the peer's host says that it is gone.
	Died
	// Silent means that fresh attempts on every path have failed for the whole peer timeout.
	Silent
	// Stale means that a first dial found that the handle's process is not at its addresses.
	Stale
	// Unreachable means that a first dial was refused or found no route, and its retries are spent.
	Unreachable
	// Hindered means that this host cannot dial, which says nothing of the peer.
	Hindered
)

// instant is a reading of a clock that stands still while this process is stopped.
type instant = time.Duration

// never lies before every reading.
const never instant = -1 << 62

const (
	// A death is reported within a second. For most of it the peer must refuse, this often at least.
	refusalSpan   = 600 * time.Millisecond
	leastRefusals = 3
	// lifeSpan is how long evidence of life lasts.
	lifeSpan = time.Second
	// longestProxyWait is how long a proxy may hold a connection for which it finds no server.
	longestProxyWait = 15 * time.Second

	// Dials follow each other by an eighth of the search's age, within these bounds.
	quickestPace, slowestPace = 100 * time.Millisecond, time.Second
	// dialPatience lets the kernel repeat a lost SYN once.
	dialPatience = 2 * time.Second
	// In the last stretch before the deadline, short dials overlap the patient ones, so
	// that a network which returns just in time is found.
	lastStretch, shortPatience = 500 * time.Millisecond, 250 * time.Millisecond
	// An address that has not been dialled for longestGap has not failed all along.
	longestGap = dialPatience + 2*slowestPace

	// A live Keel drops a connection when it is full, and a call can fail in passing.
	// The first few such failures are repeated at once, and are not counted as retries.
	freeAttempts, freePause = 8, 5 * time.Millisecond
	// shortagePatience is how long a dial waits for a descriptor or a port to come free.
	shortagePatience = 2 * time.Second
)

// outcome is how a dial failed.
type outcome uint8

const (
	untried outcome = iota
	// timedOut is also how a full backlog looks.
	timedOut
	noRoute
	refused
	// dropped is a connection that was closed at once, without a word.
	dropped
	// stranger is an answer from another process.
	stranger
	// vacant is a refusal at an address of this host, whose kernel confirms that nobody listens there.
	vacant
	// shortage is a lack of descriptors or ports here, and localFault any other failure of this host.
	shortage
	localFault
)

func (o outcome) refuses() bool { return o >= refused && o <= vacant }
func (o outcome) local() bool   { return o >= shortage }

// rdmaState is what probes have shown of the RDMA paths to a peer. Of several paths,
// the greatest state counts.
type rdmaState uint8

const (
	noRDMA rdmaState = iota
	// unprobed paths are fenced or have their port down, so they can show nothing.
	unprobed
	// unanswered paths were working, and have since ignored several probes.
	unanswered
	// probing paths answer, or may yet.
	probing
)

// hangUp is how surely the end of a connection shows that the peer's kernel closed it.
type hangUp uint8

const (
	// noHangUp includes a reset in reply to a keepalive. A firewall sends those, and NCCL's
	// own idle sockets would not have drawn one.
	noHangUp hangUp = iota
	// prompted is a reset of a control connection that was carrying data.
	prompted
	// unprompted is a FIN, a reset that came by itself, or the end of a data stream.
	unprompted
)

// standing is the evidence that holds only for the moment at which it was gathered.
type standing struct {
	// links and streams count the control connections and data streams that have not ended.
	links, streams int
	rdma           rdmaState
	// suspected stands in for a hang-up. See [Channel.Suspect].
	suspected bool
	// handshake says that a dial has connected, at connected, and waits for its answer.
	handshake bool
	connected instant
}

// rules are the settings of a judge.
type rules struct {
	timeout time.Duration
	// first marks a first dial, which may be refused only retries times. Each pause is
	// longer than the last by retryPause.
	first      bool
	retries    int
	retryPause time.Duration
	// urgent marks a dial that NCCL's own transports would be making at the same time,
	// so that they would fail for want of a descriptor or a port too.
	urgent bool
}

// record is what the dials to one address have shown.
type record struct {
	last outcome
	// ended is when the last dial failed, and asked when the latest one began that left this host.
	ended, asked instant
	// run counts the failures in a row like the last, of which the first ended at runStart.
	run      int
	runStart instant
	retries  int
	// closed is when the far end last hung up on a dial at once.
	closed instant
}

// judge weighs the evidence of one search for a peer.
type judge struct {
	rules
	standing
	addrs []record
	start instant
	// met says that the peer has been reached, so that its silence means something.
	met bool
	// since is when the present run of failures began.
	since, heard instant
	hangUp       hangUp
	// The refusals since the peer was last heard.
	refusals                  int
	firstRefusal, lastRefusal instant
}

// newJudge returns the judge of a search that begins now. The kernel has been asking
// in vain, at an even pace, for lead.
func newJudge(r rules, addrs int, now instant, lead time.Duration) *judge {
	j := &judge{rules: r, addrs: make([]record, addrs), start: now, met: !r.first, since: now - lead, heard: never}
	for i := range j.addrs {
		j.addrs[i] = record{asked: now, closed: never}
	}
	return j
}

// meet records that the peer is, or was, really there.
func (j *judge) meet(now instant) {
	if !j.met {
		j.met, j.since = true, max(j.since, now)
	}
}

// noteAlive records evidence of life: an acknowledged byte, an answered keepalive or probe,
// or a handshake that has outlasted [judge.proxyWait].
func (j *judge) noteAlive(at instant) {
	j.heard, j.since = max(j.heard, at), max(j.since, at)
	if at > j.firstRefusal {
		j.refusals = 0
	}
}

// hungUp records the end of a connection, unless that was long before the search.
func (j *judge) hungUp(how hangUp, at instant) {
	if at+lifeSpan >= j.start {
		j.hangUp = max(j.hangUp, how)
	}
}

// closedAtOnce records that the far end of a dial to the address at a position hung up before
// it could be told from a proxy, or from a live Keel that is full. Those go on taking connections,
// so it counts as the peer's own hang-up only if a refusal follows.
func (j *judge) closedAtOnce(addr int, at instant) { j.addrs[addr].closed = at }

// proxyWait is how long a handshake must stay open to show that the peer itself holds it.
func (j *judge) proxyWait() time.Duration { return min(j.timeout/2, longestProxyWait) }

// fail records a dial to the address at a position.
func (j *judge) fail(addr int, o outcome, began, now instant) {
	r := &j.addrs[addr]
	if o != r.last {
		r.run, r.runStart = 0, now
	}
	r.last, r.ended = o, now
	r.run++
	if o.local() {
		if now-r.asked > longestGap {
			j.since = now
		}
		return
	}
	r.asked = max(r.asked, began)
	if o == refused && now-r.closed < lifeSpan {
		j.meet(now)
		j.hungUp(unprompted, now)
	}
	if o != timedOut && !r.free() {
		r.retries++
	}
	if o.refuses() {
		if j.refusals == 0 {
			j.firstRefusal = now
		}
		j.refusals++
		j.lastRefusal = now
	}
}

// free reports whether the last failure is to be repeated at once.
func (r *record) free() bool {
	return (r.last == dropped || r.last == localFault) && r.run < freeAttempts
}

func (j *judge) every(holds func(record) bool) bool {
	return !slices.ContainsFunc(j.addrs, func(r record) bool { return !holds(r) })
}

// verdict returns what the evidence shows.
func (j *judge) verdict(now instant) Verdict {
	switch {
	case j.died():
		return Died
	case j.silent(now):
		return Silent
	case j.handshake, !j.every(func(r record) bool { return r.last != untried }):
	case !j.met && j.every(func(r record) bool { return r.last == stranger || r.last == vacant }):
		return Stale
	case j.first && j.retriesSpent(now):
		return Unreachable
	case j.every(j.hindered):
		return Hindered
	}
	if now-j.heard < lifeSpan {
		return Alive
	}
	return Unknown
}

func (j *judge) hindered(r record) bool {
	return r.last == localFault && !r.free() || r.last == shortage && j.urgent && r.ended-r.runStart >= shortagePatience
}

func (j *judge) died() bool {
	switch {
	case !j.met || j.handshake || j.links > 0:
		return false
	case j.every(func(r record) bool { return r.last == vacant }):
		return true
	case j.streams > 0 || j.refusals < leastRefusals || j.lastRefusal-j.firstRefusal < refusalSpan:
		return false
	case j.rdma != noRDMA:
		// A link that flaps makes Keel talk on the control connection, and so draw a firewall's reset.
		return j.rdma == unanswered && (j.hangUp == unprompted || j.suspected)
	}
	return j.hangUp != noHangUp || j.suspected
}

// retriesSpent goes by time as well as by count, since a peer that has hung up is dialled
// more often than the settings ask for.
func (j *judge) retriesSpent(now instant) bool {
	n := float64(j.retries)
	return j.addrs[0].retries > j.retries && (now-j.start).Seconds() >= n*(n+1)/2*j.retryPause.Seconds()
}

func (j *judge) deadline() instant { return j.since + j.timeout }

func (j *judge) silent(now instant) bool {
	// A handshake that began in time may yet turn out to be a paused peer.
	if !j.met || now < j.deadline() || j.handshake && j.connected <= j.deadline()+dialPatience {
		return false
	}
	return j.every(func(r record) bool { return r.asked >= j.deadline()-shortPatience })
}

// closing reports whether the deadline is near or past.
func (j *judge) closing(now instant) bool { return j.met && now >= j.deadline()-lastStretch }

// pause returns how long after a failure the address at a position is dialled again.
func (j *judge) pause(addr int) time.Duration {
	switch r := &j.addrs[addr]; {
	case r.free():
		return time.Duration(r.run) * freePause
	case r.last == timedOut:
		return 0
	case j.first && !r.last.local() && j.hangUp == noHangUp:
		return time.Duration(r.retries) * j.retryPause
	default:
		return min(max((r.ended-j.start)/8, quickestPace), slowestPace)
	}
}

// MaxProbes is how many RDMA probes a path may be asked to have in flight.
const MaxProbes = 8

// probes returns how many RDMA probes each path may have in flight. A NIC repeats a lost
// packet only after seconds, or when a later one shows the gap, so some are held back
// for the moments at which a verdict is near.
func (j *judge) probes(now instant) int {
	switch {
	case j.closing(now):
		return MaxProbes
	case j.refusals > 0:
		return MaxProbes - 2
	}
	return 1
}
