package gin

import (
	"cmp"
	"context"
	"crypto/sha256"
	"fmt"

	"keel/gin/internal/rendezvous"
	"keel/internal/errs"
	"keel/internal/task"
	"keel/ncclnet"
)

// Config says which group to join, and as which rank.
type Config struct {
	Rank, Size int
	// Rendezvous is a host and port. Rank 0 listens there until all ranks have met.
	Rendezvous string
	// Job keeps out the ranks of other jobs, and strangers who do not know it.
	Job string
	// Device is the index of the NIC or interface to use.
	Device int
	// Fuse, unless it is empty, lists devices to use as one in the place of Device; see [ncclnet.Net.Fuse].
	Fuse []int
	Net  ncclnet.Options
}

// Join meets the other ranks and returns their group. Ranks may come in any order,
// within NCCL_KEEL_SETUP_TIMEOUT of each other.
func Join(ctx context.Context, c Config) (*Group, error) {
	if c.Rank < 0 || c.Rank >= c.Size || c.Size > rendezvous.MaxRanks {
		return nil, errs.Argument.Errorf("rank %d of %d; a group has 1 to %d ranks, numbered from 0", c.Rank, c.Size, rendezvous.MaxRanks)
	}
	net, err := ncclnet.Open(c.Net)
	if err != nil {
		return nil, err
	}
	g, err := join(ctx, net, c)
	if err != nil {
		return nil, errs.Join(fmt.Errorf("joining as rank %d of %d: %w", c.Rank, c.Size, err), net.Close())
	}
	g.undo.Push(net.Close)
	return g, nil
}

// JoinEnv is [Join] with the configuration from [ConfigFromEnv].
func JoinEnv(ctx context.Context) (*Group, error) {
	c, err := ConfigFromEnv()
	if err != nil {
		return nil, err
	}
	return Join(ctx, c)
}

func listen(net *ncclnet.Net, c Config) (*ncclnet.Listener, error) {
	if len(c.Fuse) == 0 {
		return net.Listen(c.Device)
	}
	device, err := net.Fuse(c.Fuse...)
	if err != nil {
		return nil, err
	}
	return net.Listen(device)
}

func join(ctx context.Context, net *ncclnet.Net, c Config) (*Group, error) {
	ticket := &rendezvous.Ticket{Job: sha256.Sum256([]byte(c.Job)), Rank: uint32(c.Rank), Size: uint32(c.Size)}
	for round := range rounds(c.Size) {
		ticket.Wanted = append(ticket.Wanted, uint32(below(c.Rank, c.Size, round)))
	}
	l, cannotListen := listen(net, c)
	if cannotListen != nil {
		ticket.Failure = cannotListen.Error()
	} else {
		ticket.Handle = l.Handle()
	}
	in := net.Internals()
	limit := in.Settings.SetupTimeout
	meeting, cancel := task.Timeout(ctx, limit, errs.Remote.Errorf("NCCL_KEEL_SETUP_TIMEOUT (%s) ran out", limit))
	defer cancel()
	wanted, err := rendezvous.Meet(meeting, in.Ledger, c.Rendezvous, ticket)
	if err = cmp.Or(cannotListen, err); err != nil {
		return nil, err
	}
	// Connect looks only at the handles that it dials.
	handles := make([]ncclnet.Handle, c.Size)
	for i, rank := range ticket.Wanted {
		handles[rank] = wanted[i]
	}
	g, err := Connect(ctx, net, l, handles, c.Rank)
	if err != nil {
		return nil, err
	}
	if err := l.Close(); err != nil {
		return nil, errs.Join(err, g.Close())
	}
	return g, nil
}
