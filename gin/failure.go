package gin

import (
	"context"
	"errors"
	"fmt"
	"strconv"
	"strings"
	"time"

	"keel/gin/internal/engine"
	"keel/internal/clock"
	"keel/internal/errs"
	"keel/internal/identity"
	"keel/internal/journal"
	"keel/ncclnet"
)

// RankError says which rank a failure concerns: its field Rank is that rank, and Err the failure.
type RankError = engine.RankError

// lateness is how much longer each later round waits. The rank that is waiting for
// the absent one then gives up first, and names it to those who wait behind.
const lateness = 200 * time.Millisecond

// patience bounds the wait for another rank. Its caller polls, so it needs no timer, which would cost as much as a message.
type patience struct {
	limit, extra time.Duration
	start        clock.Instant
}

// patienceFor returns that of a round.
func (g *Group) patienceFor(round int) patience {
	return patience{limit: g.in.Settings.SetupTimeout, extra: time.Duration(round) * lateness}
}

// check returns an error once too long has passed since its first call.
func (p *patience) check() error {
	switch {
	case p.limit == 0:
	case p.start == 0:
		p.start = clock.Now()
	case clock.Since(p.start) > p.limit+p.extra:
		return errs.Remote.Errorf("it did not arrive within NCCL_KEEL_SETUP_TIMEOUT (%s); see what it is doing, and that all ranks make the same calls", p.limit)
	}
	return nil
}

// Err returns why the group has failed, or nil. Failures are [RankError] values.
func (g *Group) Err() error { return context.Cause(g.life) }

// watch fails the group when a link does, also between collective calls.
func (g *Group) watch() {
	for rank, c := range g.conns {
		c.Internals().Anchor().Quiet.Store(true)
		g.tasks.Go(func() {
			select {
			case <-c.Done():
				if err := c.Err(); errors.Is(err, ncclnet.ErrPeerClosed) {
					g.presence.Depart(rank)
				} else if err != nil {
					_ = g.blame(rank, err)
				}
			case <-g.life.Done():
			}
		})
	}
}

// blame fails the group for an error in dealing with a rank, and finds whose fault it is.
func (g *Group) blame(rank int, err error) error {
	if report := (*ncclnet.PeerError)(nil); errors.As(err, &report) {
		// A rank that passes a failure on sends the text of its RankError.
		number, reason, _ := strings.Cut(strings.TrimPrefix(report.Reason, "rank "), ": ")
		if culprit, bad := strconv.Atoi(number); bad == nil && culprit >= 0 && culprit < g.size {
			return g.fail(culprit, errs.ClassOf(err).Errorf("%s", reason))
		}
	} else if class := errs.ClassOf(err); class == errs.System || class == errs.Internal {
		rank = g.rank
	}
	return g.fail(rank, err)
}

// process names a rank's, or is zero before the ranks have been introduced.
func (g *Group) process(rank int) identity.Process {
	if all := g.processes.Load(); all != nil && rank >= 0 && rank < len(*all) {
		return (*all)[rank]
	}
	return identity.Process{}
}

// fail ends the group, unless it has ended, and returns its first failure. Aborting
// the links releases what is posted on them and tells every rank, a neighbour at a time.
func (g *Group) fail(culprit int, err error) error {
	if g.life.Err() == nil {
		g.in.Journal.Record(engine.GroupFailure(g.process(culprit), culprit == g.rank, fmt.Errorf("%s: %w", g, &RankError{Rank: culprit, Err: err})))
	}
	g.mu.Lock()
	defer g.mu.Unlock()
	if g.life.Err() != nil {
		return g.Err()
	}
	failure := &RankError{Rank: culprit, Err: err}
	g.end(failure)
	if g.presence != nil {
		g.presence.Fail(failure)
	}
	var reason error = failure
	if culprit != g.rank {
		reason = &journal.Relayed{Culprit: g.process(culprit), Err: failure}
	}
	for _, c := range g.conns {
		c.Abort(reason)
	}
	// Other ranks may well be alive, so operations on them go on.
	if g.engine != nil && culprit != g.rank {
		g.engine.Abandon(culprit, failure)
	}
	return failure
}
