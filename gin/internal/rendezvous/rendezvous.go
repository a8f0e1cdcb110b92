// Package rendezvous is how the ranks of a group first get each other's handles.
//
// Each brings a ticket to rank 0, by package meet. When all have come, rank 0 tells each the handles
// that it has asked for. A rank asks only for those that it will dial, so rank 0 sends N log N in all, and not N².
package rendezvous

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"slices"

	"keel/gin/internal/engine"
	"keel/internal/errs"
	"keel/internal/meet"
	"keel/internal/wire"
	"keel/ncclnet"
)

// MaxWanted is how many handles a rank may ask for. A group of [meet.MaxRanks] needs that many.
const MaxWanted = 20

// Ticket is what a rank brings to the rendezvous.
type Ticket struct {
	// Wanted is the ranks whose handles it needs.
	Wanted []uint32
	Handle ncclnet.Handle
	// Failure says why it has no handle. Such a rank still comes, so that the others need not wait for it.
	Failure string
}

// Code implements [wire.Message].
func (t *Ticket) Code(c *wire.Coder) {
	wire.List(c, &t.Wanted, MaxWanted, func(rank *uint32, c *wire.Coder) { wire.Int(c, rank) })
	c.Array(t.Handle[:])
	c.Text(&t.Failure)
}

// handles is rank 0's answer to a ticket.
type handles []ncclnet.Handle

func (h *handles) Code(c *wire.Coder) {
	wire.List(c, (*[]ncclnet.Handle)(h), MaxWanted, func(one *ncclnet.Handle, c *wire.Coder) { c.Array(one[:]) })
}

// Meet waits for all ranks, and returns the handles that this one wants, in that order.
func Meet(ctx context.Context, m *meet.Meeting, mine *Ticket) ([]ncclnet.Handle, error) {
	play := attend
	if m.Rank == 0 {
		play = serve
	}
	wanted, err := play(ctx, m, mine)
	if absent, ok := errors.AsType[*meet.AbsentError](err); ok {
		err = &engine.RankError{Rank: absent.Ranks[0], Err: err}
	}
	if err != nil {
		return nil, fmt.Errorf("meeting at %s: %w", m.Place, err)
	}
	return wanted, nil
}

func attend(ctx context.Context, m *meet.Meeting, mine *Ticket) (handles, error) {
	c, payload, err := m.Attend(ctx, wire.Encode(mine))
	if err != nil {
		return nil, err
	}
	var wanted handles
	if wire.Decode(payload, &wanted) != nil || len(wanted) != len(mine.Wanted) {
		err = errs.Remote.Errorf("rank 0 has not sent the %d handles that were asked for", len(mine.Wanted))
	}
	return wanted, errs.Join(err, c.Close())
}

// serve collects the tickets, and tells every rank that came how it ended.
func serve(ctx context.Context, m *meet.Meeting, mine *Ticket) (handles, error) {
	root, err := m.Open(ctx, meet.Policy{Strict: true})
	if err != nil {
		return nil, err
	}
	guests, err := root.Wait(ctx)
	// A rank that has its answer may come to the job's next meeting at once.
	root.Close()
	tickets, failure := readTickets(m.Size, mine, guests)
	outcome := errs.Join(failure, err)

	var unsent error
	for _, g := range guests {
		var wanted handles
		if outcome == nil {
			wanted = handlesFor(tickets[g.Rank], tickets)
		}
		unsent = cmp.Or(unsent, g.Tell(wire.Encode(&wanted), outcome))
		_ = g.Conn.Close() // all that was sent on it still arrives
	}
	if unsent != nil {
		outcome = errs.Join(outcome, &engine.RankError{Rank: 0, Err: unsent})
	}
	if outcome != nil {
		return nil, outcome
	}
	return handlesFor(mine, tickets), nil
}

// readTickets returns them by rank, or the failure of the first rank that has come without a handle.
func readTickets(size int, mine *Ticket, guests []*meet.Guest) ([]*Ticket, error) {
	tickets := make([]*Ticket, size)
	tickets[0] = mine
	outside := func(rank uint32) bool { return int(rank) >= size }
	for _, g := range guests {
		t := new(Ticket)
		if wire.Decode(g.Payload, t) != nil || slices.ContainsFunc(t.Wanted, outside) {
			t.Failure = "its ticket is damaged"
		}
		tickets[g.Rank] = t
	}
	for rank, t := range tickets {
		if t != nil && t.Failure != "" {
			return nil, &engine.RankError{Rank: rank, Err: errs.Remote.Errorf("%s", t.Failure)}
		}
	}
	return tickets, nil
}

func handlesFor(t *Ticket, tickets []*Ticket) (wanted handles) {
	for _, rank := range t.Wanted {
		wanted = append(wanted, tickets[rank].Handle)
	}
	return wanted
}
