package peer

import (
	"context"
	"time"

	"keel/internal/errs"
	"keel/internal/task"
)

// Patrol calls check often enough for [Node.Stranded] to keep the timeout, until ctx ends.
//
// A stream with data on its way sends no keepalives, and the kernel would try it for a
// quarter of an hour. Its own limit on that would also end a stream to a paused peer.
func (n *Node) Patrol(ctx context.Context, check func()) {
	for task.Sleep(ctx, n.settings.PeerTimeout/12) == nil {
		check()
	}
}

// Stranded returns an error if a stream to an address has gone unanswered for too long.
func (n *Node) Stranded(address string, unanswered time.Duration) error {
	if unanswered < n.settings.SilenceLimit() {
		return nil
	}
	return errs.Remote.Errorf("%s is silent and NCCL_KEEL_PEER_TIMEOUT (%s) has run out; check that its host is up and its network", address, n.settings.PeerTimeout)
}
