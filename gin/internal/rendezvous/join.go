package rendezvous

import (
	"context"
	"errors"
	"fmt"
	"net/netip"
	"time"

	"golang.org/x/sys/unix"

	"keel/gin/internal/engine"
	"keel/internal/errs"
	"keel/internal/greeting"
	"keel/internal/ledger"
	"keel/internal/sock"
	"keel/internal/task"
	"keel/ncclnet"
)

const (
	dialTimeout  = 2 * time.Second
	longestRetry = 500 * time.Millisecond
)

// join dials rank 0 until it is admitted, and waits for the outcome.
func join(ctx context.Context, l *ledger.Ledger, at netip.AddrPort, mine *Ticket) ([]ncclnet.Handle, error) {
	var absent error = unix.ETIMEDOUT // from the last attempt that ctx did not cut short
	for pause := time.Millisecond; ; pause = min(2*pause, longestRetry) {
		c, err := present(ctx, l, at, mine)
		switch {
		case err == nil:
			return awaitOutcome(ctx, c, mine)
		case ctx.Err() != nil:
		case sock.Local(err) || errors.As(err, new(errs.Class)):
			return nil, err
		default:
			absent = err
		}
		if cause := task.Sleep(ctx, pause); cause != nil {
			return nil, &engine.RankError{Rank: 0, Err: fmt.Errorf("%w, and it is not there (%w)", cause, absent)}
		}
	}
}

// present returns a connection on which rank 0 has admitted the ticket.
func present(ctx context.Context, l *ledger.Ledger, at netip.AddrPort, mine *Ticket) (*sock.Conn, error) {
	dialling, cancel := task.Timeout(ctx, dialTimeout, unix.ETIMEDOUT)
	defer cancel()
	c, err := sock.Dial(dialling, l, at, 0, sock.KeepAlive(time.Minute))
	if err != nil {
		return nil, err
	}
	var admission reply
	err = c.Until(ctx, func() error {
		if err := greeting.Send(c, mine); err != nil {
			return err
		}
		return greeting.Read(c, &admission)
	})
	switch {
	case errors.Is(err, errs.Argument):
		err = errs.Remote.Errorf("something other than Keel answers there; choose another port")
	case err == nil:
		err = admission.err()
	}
	if err != nil {
		return nil, errs.Join(err, c.Close())
	}
	return c, nil
}

// awaitOutcome takes over the connection.
func awaitOutcome(ctx context.Context, c *sock.Conn, mine *Ticket) ([]ncclnet.Handle, error) {
	defer c.Close()
	var outcome reply
	err := c.Until(ctx, func() error { return greeting.Read(c, &outcome) })
	switch {
	case err != nil && ctx.Err() == nil && !sock.Local(err):
		return nil, &engine.RankError{Rank: 0, Err: errs.Remote.Errorf("it has left (%w); see its error", err)}
	case err != nil:
		return nil, err
	case outcome.class == errs.None && len(outcome.handles) != len(mine.Wanted):
		return nil, errs.Remote.Errorf("rank 0 has sent %d handles instead of %d", len(outcome.handles), len(mine.Wanted))
	}
	return outcome.handles, outcome.err()
}
