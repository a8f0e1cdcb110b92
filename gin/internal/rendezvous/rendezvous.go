// Package rendezvous is how the ranks of a job first find each other.
//
//  1. Rank 0 listens at an address that all ranks know (root.go).
//  2. Each other rank dials until it is there, and sends a ticket with its handle (join.go).
//  3. Rank 0 admits or refuses it at once.
//  4. When all have come, rank 0 tells each the handles that it has asked for, and stops listening.
//
// A rank asks only for those that it will dial, so rank 0 sends N log N handles in all, and not N².
package rendezvous

import (
	"context"
	"crypto/sha256"
	"fmt"

	"keel/internal/errs"
	"keel/internal/ledger"
	"keel/internal/wire"
	"keel/ncclnet"
)

const (
	// MaxWanted is how many handles a rank may ask for.
	MaxWanted = 20
	// MaxRanks is the largest group that needs no more than that.
	MaxRanks = 1 << MaxWanted
)

// Ticket is what a rank brings to the rendezvous.
type Ticket struct {
	// Job is a digest of the job's name, which strangers do not know.
	Job        [sha256.Size]byte
	Rank, Size uint32
	// Wanted is the ranks whose handles it needs.
	Wanted []uint32
	Handle ncclnet.Handle
	// Failure says why it has no handle. Such a rank still comes, so that the others need not wait for it.
	Failure string
}

// Code implements [wire.Message].
func (t *Ticket) Code(c *wire.Coder) {
	c.Array(t.Job[:])
	wire.Int(c, &t.Rank, &t.Size)
	wire.List(c, &t.Wanted, MaxWanted, func(rank *uint32, c *wire.Coder) { wire.Int(c, rank) })
	c.Array(t.Handle[:])
	c.Text(&t.Failure)
}

// reply is rank 0's answer to a ticket. An empty one admits the rank, and is followed by the outcome.
type reply struct {
	handles []ncclnet.Handle
	class   errs.Class
	failure string
}

func refusal(err error) *reply { return &reply{class: errs.ClassOf(err), failure: err.Error()} }

func (r *reply) Code(c *wire.Coder) {
	wire.List(c, &r.handles, MaxWanted, func(h *ncclnet.Handle, c *wire.Coder) { c.Array(h[:]) })
	wire.Int(c, &r.class)
	c.Text(&r.failure)
}

// err returns the failure that the reply reports, if any.
func (r *reply) err() error {
	switch r.class {
	case errs.None:
		return nil
	case errs.Usage:
		return errs.Usage.Errorf("%s", r.failure)
	}
	return errs.Remote.Errorf("rank 0 reports: %s", r.failure)
}

// Meet waits for all ranks at a host and port, and returns the handles that this one wants, in that order.
func Meet(ctx context.Context, l *ledger.Ledger, address string, mine *Ticket) (handles []ncclnet.Handle, err error) {
	if mine.Size == 1 {
		return nil, nil
	}
	dial, listen, err := resolve(ctx, address)
	if err != nil {
		return nil, err
	}
	if mine.Rank == 0 {
		handles, err = serve(ctx, l, listen, mine)
	} else {
		handles, err = join(ctx, l, dial, mine)
	}
	if err != nil {
		return nil, fmt.Errorf("meeting at %s: %w", address, err)
	}
	return handles, nil
}
