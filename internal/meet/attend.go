package meet

import (
	"context"
	"errors"
	"fmt"
	"time"

	"golang.org/x/sys/unix"

	"keel/internal/errs"
	"keel/internal/sock"
	"keel/internal/task"
)

const (
	// comeback is how long a rank looks for a rank 0 that has hung up: it may be restarting, or a proxy may be.
	comeback = 10 * time.Second
	// returnPause keeps a rank that is dropped again and again from spinning.
	returnPause = 100 * time.Millisecond
)

// Attend brings a payload to rank 0, and waits for what [Guest.Tell] sends. The connection is then the caller's.
func (m *Meeting) Attend(ctx context.Context, payload []byte) (*sock.Conn, []byte, error) {
	ctx, end := context.WithCancelCause(ctx)
	s := &search{meeting: m}
	reminder := task.Group{Ledger: m.Ledger, Panicked: end}
	reminder.Go(func() { m.Remind(ctx, s.status) })
	defer reminder.Wait()
	defer end(nil)

	seat := &claim{rank: uint32(m.Rank), size: uint32(m.Size), payload: payload}
	c, err := s.find(ctx)
	for err == nil {
		outcome, lost := awaitOutcome(ctx, c, seat)
		if lost == nil && outcome.err() == nil {
			return c, outcome.payload, nil
		}
		_ = c.Close() // nothing that was sent on it matters any more
		switch {
		case lost == nil:
			err = outcome.err()
		case ctx.Err() != nil:
			err = fmt.Errorf("%w; this rank has reached rank 0, which names those that have not", context.Cause(ctx))
		case sock.Local(lost):
			err = lost
		default:
			c, err = s.findAgain(ctx, lost)
		}
	}
	return nil, nil, err
}

// awaitOutcome claims the seat, and again whenever rank 0 asks whether this rank still runs.
func awaitOutcome(ctx context.Context, c *sock.Conn, seat *claim) (*reply, error) {
	r := &reply{kind: pinged}
	for r.kind == pinged {
		if err := exchange(ctx, c, 0, seat, r); err != nil {
			return nil, err
		}
	}
	if r.kind != concluded {
		return nil, errStranger
	}
	return r, nil
}

// findAgain follows the loss of the connection to rank 0. An outage may last as long as the caller waits.
func (s *search) findAgain(ctx context.Context, lost error) (*sock.Conn, error) {
	var limit time.Duration
	if !errors.Is(lost, unix.ETIMEDOUT) && !sock.NoRoute(lost) {
		limit = comeback
	}
	ctx, cancel := task.Timeout(ctx, limit, errs.Remote.Errorf("it has left (%w) and not come back in %s, so see its error", lost, limit))
	defer cancel()
	_ = task.Sleep(ctx, returnPause) // find looks at ctx
	return s.find(ctx)
}
