package peer

import (
	"maps"
	"net/netip"
	"slices"

	"keel/internal/errs"
)

// maxDeparted bounds the processes that a node remembers as gone.
const maxDeparted = 4096

// process is all that this node has with one peer process: a session in each direction,
// and the engines' streams and RDMA paths. The node's lock guards its fields.
type process struct {
	node  *Node
	key   Token
	users int

	sessions []*session
	watches  map[*watch]struct{}
	// routes holds the addresses that are being probed for a stream's sake.
	routes map[netip.AddrPort]struct{}
	// met says that a session with it has existed.
	met bool
	// exiting says that it has announced its exit.
	exiting bool
	// hungUp is when a link last ended in each way.
	hungUp [unprompted + 1]instant
}

// acquire returns the process with a key, until release.
func (n *Node) acquire(key Token) *process {
	n.mu.Lock()
	defer n.mu.Unlock()
	return n.acquireLocked(key)
}

func (n *Node) acquireLocked(key Token) *process {
	p := n.processes[key]
	if p == nil {
		p = &process{node: n, key: key, watches: map[*watch]struct{}{}, routes: map[netip.AddrPort]struct{}{}, hungUp: [...]instant{never, never, never}}
		n.processes[key] = p
	}
	p.users++
	return p
}

func (n *Node) release(p *process) {
	n.mu.Lock()
	defer n.mu.Unlock()
	n.releaseLocked(p)
}

func (n *Node) releaseLocked(p *process) {
	p.users--
	if p.users == 0 {
		delete(n.processes, p.key)
	}
}

func (p *process) meet() {
	p.node.mu.Lock()
	defer p.node.mu.Unlock()
	p.met = true
	delete(p.node.departed, p.key)
}

func (p *process) expectExit() {
	p.node.mu.Lock()
	defer p.node.mu.Unlock()
	p.exiting = true
}

func (p *process) isExiting() bool {
	p.node.mu.Lock()
	defer p.node.mu.Unlock()
	return p.exiting
}

// hangUp records that one of its links has ended.
func (p *process) hangUp(how hangUp) {
	p.node.mu.Lock()
	defer p.node.mu.Unlock()
	p.hungUp[how] = now()
}

// depart records that it has left or died, so that a later dial does not take its
// refusals for a firewall's.
func (p *process) depart() {
	n := p.node
	n.mu.Lock()
	defer n.mu.Unlock()
	if len(n.departed) == maxDeparted {
		clear(n.departed)
	}
	n.departed[p.key] = struct{}{}
}

func (p *process) parts() ([]*session, []*watch) {
	p.node.mu.Lock()
	defer p.node.mu.Unlock()
	return slices.Clone(p.sessions), slices.Collect(maps.Keys(p.watches))
}

// testify gives a judge all that the sessions and the engines know of the process.
func (p *process) testify(j *judge) {
	sessions, watches := p.parts()
	j.links, j.streams, j.rdma = 0, 0, noRDMA
	probes := j.probes(now())
	for _, s := range sessions {
		links, heard, doubted := s.standing()
		j.links += links
		j.noteAlive(heard)
		if links > 0 && !doubted {
			j.noteAlive(now())
			probes = 0
		}
	}
	for _, w := range watches {
		w.testify(j, probes)
	}
	p.node.mu.Lock()
	defer p.node.mu.Unlock()
	for how, at := range p.hungUp {
		j.hungUp(hangUp(how), at)
	}
	_, gone := p.node.departed[p.key]
	if gone {
		j.hungUp(unprompted, now())
	}
	if p.met || gone {
		j.meet(now())
	}
}

// pronounce ends all sessions with the process, and so every connection to it.
func (p *process) pronounce(e *Ending) {
	if e.Verdict == Died {
		p.depart()
	}
	p.node.mu.Lock()
	sessions, exiting := slices.Clone(p.sessions), p.exiting
	p.node.mu.Unlock()
	for _, s := range sessions {
		if exiting {
			e = &Ending{Orderly: true, Err: errs.Remote.Errorf("%s %w and exited; see its log for why it stopped early", s.name(), ErrLeft)}
		}
		s.end(e)
	}
}
