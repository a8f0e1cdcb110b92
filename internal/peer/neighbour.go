package peer

import (
	"crypto/sha256"
	"encoding/hex"

	"keel/internal/identity"
)

const (
	// MaxQuery bounds a message to a [Neighbour].
	MaxQuery = maxFrame
	// promptAckAbove is the size from which such a message is acknowledged at once, so that its sender can drop it.
	promptAckAbove = 1 << 10
	// longBacklog is many more frames than a peer that reads leaves unacknowledged.
	longBacklog = 8 * ackEvery
)

// Identity returns what may be shown and stored of the peer. Its key cannot be worked out from that.
func (p Peer) Identity() identity.Process {
	digest := sha256.Sum256(p.Key[:])
	id := identity.ID(hex.EncodeToString(digest[:8]))
	if p.PID == 0 {
		return identity.Process{ID: id, Host: p.String(), Rank: identity.NoRank}
	}
	return identity.Process{ID: id, Host: p.Host, PID: int(p.PID), Rank: int(p.Rank)}
}

// Neighbour is another process with which the node has a session. It carries the queries of
// keel stat, which belong to no channel. Nothing on it blocks.
type Neighbour struct{ session *session }

// Neighbours returns one for each process that has been met.
func (n *Node) Neighbours() (all []Neighbour) {
	n.mu.Lock()
	defer n.mu.Unlock()
	for key, p := range n.processes {
		if key == n.key || len(p.sessions) == 0 {
			continue
		}
		// Of a session in each direction, one may have lost its connection.
		best := Neighbour{p.sessions[0]}
		if other := (Neighbour{p.sessions[len(p.sessions)-1]}); other != best && !best.Reachable() {
			best = other
		}
		all = append(all, best)
	}
	return all
}

// OnQuery names the function that takes the neighbours' messages. It must not block.
func (n *Node) OnQuery(take func(from Neighbour, message []byte)) { n.takeQuery.Store(&take) }

// passQuery needs s.mu, and returns what is to be done without it.
func (s *session) passQuery(message []byte) (then func()) {
	if len(message) > promptAckAbove {
		s.send(frameAck, 0, nil)
	}
	take := s.node.takeQuery.Load()
	if take == nil {
		return nil
	}
	return func() { (*take)(Neighbour{s}, message) }
}

// Identity names the neighbour.
func (b Neighbour) Identity() identity.Process {
	b.session.mu.Lock()
	defer b.session.mu.Unlock()
	return b.session.peer.Identity()
}

// Send sends a message of at most [MaxQuery] bytes.
func (b Neighbour) Send(message []byte) {
	b.session.mu.Lock()
	defer b.session.mu.Unlock()
	b.session.send(frameQuery, 0, message)
}

// Backlogged reports whether it has left much unread, as a process does that has long been stopped.
func (b Neighbour) Backlogged() bool {
	b.session.mu.Lock()
	defer b.session.mu.Unlock()
	return len(b.session.unacked) > longBacklog
}

// Gone reports whether the session has ended.
func (b Neighbour) Gone() bool {
	b.session.mu.Lock()
	defer b.session.mu.Unlock()
	return b.session.ending != nil
}

// Reachable reports whether its kernel answers, which that of a stopped process does too.
func (b Neighbour) Reachable() bool {
	b.session.mu.Lock()
	defer b.session.mu.Unlock()
	for _, l := range b.session.links {
		// One keepalive or window probe may be on its way.
		if status, _ := l.conn.Status(); status.Open && (status.Retries == 0 || status.Retries == 1 && !status.InFlight) {
			return true
		}
	}
	return false
}
