package gin

import (
	"cmp"
	"context"
	"fmt"
	"log"

	"keel/gin/internal/rendezvous"
	"keel/internal/core"
	"keel/internal/errs"
	"keel/internal/launcher"
	"keel/internal/logging"
	"keel/internal/meet"
	"keel/internal/task"
	"keel/ncclnet"
)

// Config says which group to join, and as which rank.
type Config struct {
	Rank, Size int
	// Rendezvous is a host and port by which this rank reaches rank 0. Until all ranks have met, rank 0
	// listens on that port of all its addresses, or only on the host if that is localhost or an address of its own.
	Rendezvous string
	// Job keeps out the ranks of other jobs, and strangers who do not know it.
	Job string
	// Device is the index of the NIC or interface to use.
	Device int
	// Fuse, unless it is empty, lists devices to use as one in the place of Device; see [ncclnet.Net.Fuse].
	Fuse []int
	Net  ncclnet.Options

	// launched is what [ConfigFromEnv] has found. Its place holds for as long as Rendezvous is left alone.
	launched *launcher.Job
}

// Join meets the other ranks and returns their group. Ranks may come in any order,
// within NCCL_KEEL_SETUP_TIMEOUT of each other. One that has waited for some seconds
// says what for: to Net.Log, or else to the standard logger.
func Join(ctx context.Context, c Config) (*Group, error) {
	if c.Rank < 0 || c.Rank >= c.Size || c.Size > meet.MaxRanks {
		return nil, errs.Argument.Errorf("rank %d of %d; a group has 1 to %d ranks, numbered from 0", c.Rank, c.Size, meet.MaxRanks)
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
	ticket := &rendezvous.Ticket{}
	for round := range rounds(c.Size) {
		ticket.Wanted = append(ticket.Wanted, uint32(below(c.Rank, c.Size, round)))
	}
	l, cannotListen := listen(net, c)
	if cannotListen != nil {
		ticket.Failure = cannotListen.Error()
	} else {
		ticket.Handle = l.Handle()
	}
	wanted, err := exchangeHandles(ctx, net.Internals(), c, ticket)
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

// exchangeHandles returns those that the ticket asks for.
func exchangeHandles(ctx context.Context, in *core.Instance, c Config, ticket *rendezvous.Ticket) (_ []ncclnet.Handle, err error) {
	if c.Size == 1 {
		return nil, nil
	}
	limit := in.Settings.SetupTimeout
	expired := errs.Remote.Errorf("NCCL_KEEL_SETUP_TIMEOUT (%s) ran out", limit)
	ctx, cancel := task.Timeout(ctx, limit, expired)
	defer cancel()
	m := &meet.Meeting{
		Job: c.Job, Purpose: "keel bench or a Go program", Rank: c.Rank, Size: c.Size,
		Limit: limit, Expired: expired, Log: in.Log, Ledger: in.Ledger,
	}
	if c.Net.Log == nil {
		m.Log = logWarnings
	}
	if c.launched != nil && c.launched.Locatable() && c.Rendezvous == c.launched.Place.String() {
		err = c.launched.Locate(ctx, m, &in.Settings.Socket)
	} else {
		m.Place, err = meet.ParsePlace(c.Rendezvous)
	}
	if err != nil {
		return nil, err
	}
	return rendezvous.Meet(ctx, m, ticket)
}

// logWarnings keeps a program that takes no log from waiting for minutes in silence.
func logWarnings(level logging.Level, line string) {
	if level == logging.Warn {
		log.Print("keel: ", line)
	}
}
