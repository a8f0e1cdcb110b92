package gin

import (
	"cmp"
	"context"
	"crypto/subtle"
	"errors"
	"fmt"
	"net/netip"
	"os"
	"slices"

	"keel/internal/errs"
	"keel/internal/ledger"
	"keel/internal/sock"
	"keel/internal/task"
	"keel/ncclnet"
)

// guest is a rank that has shown its ticket.
type guest struct {
	conn *sock.Conn
	ticket
}

// preside collects the tickets, and tells every rank that came how it ended.
func preside(ctx context.Context, l *ledger.Ledger, at netip.AddrPort, me ticket) ([]ncclnet.Handle, error) {
	listener, err := sock.Listen(l, at, 0, []sock.Option{sock.ReuseAddr})
	if err != nil {
		return nil, err
	}
	ctx, stop := context.WithCancelCause(ctx)
	tasks := task.Group{Ledger: l, Panicked: stop}
	arrivals := make(chan guest)
	tasks.Go(func() { stop(usher(ctx, stop, &tasks, listener, me, arrivals)) })
	guests, r, err := collect(ctx, me, arrivals)
	stop(nil)
	err = errs.Join(err, listener.Close())
	if err != nil {
		r = roster{Class: errs.ClassOf(err), Failure: err.Error()}
	}
	reply := framed(&r)
	unsent := make([]error, len(guests))
	for i, g := range guests {
		// A rank that misses its reply fails by itself, and the others notice in connecting.
		tasks.Go(func() {
			defer g.conn.Close()
			answering, cancel := task.Timeout(context.Background(), ticketTimeout, os.ErrDeadlineExceeded)
			defer cancel()
			if err := g.conn.Until(answering, func() error { return g.conn.WriteAll(reply) }); sock.Local(err) {
				unsent[i] = &RankError{Rank: 0, Err: fmt.Errorf("answering rank %d: %w", g.Rank, err)}
			}
		})
	}
	tasks.Wait()
	return r.Handles, errs.Join(err, cmp.Or(unsent...))
}

// usher passes on the connections that show a ticket of this job.
func usher(ctx context.Context, stop func(error), tasks *task.Group, listener *sock.Listener, me ticket, arrivals chan<- guest) error {
	waiting := make(chan struct{}, int(me.Size)+maxStrangers)
	for {
		c, err := listener.Accept()
		if err != nil {
			return err
		}
		select {
		case waiting <- struct{}{}:
		case <-ctx.Done():
			return c.Close()
		}
		tasks.Go(func() {
			defer func() { <-waiting }()
			if t, err := examine(ctx, c, me); sock.Local(err) {
				stop(err)
			} else if err == nil {
				select {
				case arrivals <- guest{c, t}:
					return
				case <-ctx.Done():
				}
			}
			_ = c.Close()
		})
	}
}

func examine(ctx context.Context, c *sock.Conn, me ticket) (t ticket, err error) {
	ctx, cancel := task.Timeout(ctx, ticketTimeout, os.ErrDeadlineExceeded)
	defer cancel()
	err = c.Until(ctx, func() error {
		err := readFramed(c, &t, maxTicket)
		if err == nil && subtle.ConstantTimeCompare(t.Job[:], me.Job[:]) == 0 {
			err = errs.Usage.Errorf("rank 0 of another job is there; choose another port")
		}
		if errors.Is(err, errs.Usage) {
			_ = c.WriteAll(framed(&roster{Class: errs.Usage, Failure: err.Error()}))
		}
		return err
	})
	return t, err
}

// collect waits for all ranks even after a failure, so that each is told of it.
func collect(ctx context.Context, me ticket, arrivals <-chan guest) (guests []guest, r roster, err error) {
	r.Handles = make([]ncclnet.Handle, me.Size)
	present := make([]bool, me.Size)
	for t := me; ; {
		if t.Size != me.Size || t.Rank >= me.Size || present[t.Rank] {
			return guests, r, errs.Usage.Errorf("rank %d of %d came to a group of %d that has no place for it; each rank needs its own number and the same size", t.Rank, t.Size, me.Size)
		}
		if r.Handles[t.Rank], present[t.Rank] = t.Handle, true; t.Failure != "" && err == nil {
			err = &RankError{Rank: int(t.Rank), Err: errs.Remote.Errorf("%s", t.Failure)}
		}
		if len(guests) == int(me.Size)-1 {
			return guests, r, err
		}
		select {
		case g := <-arrivals:
			guests, t = append(guests, g), g.ticket
		case <-ctx.Done():
			absent := &RankError{Rank: slices.Index(present, false), Err: fmt.Errorf("%w, and it has not come (%d of %d ranks have)", context.Cause(ctx), len(guests)+1, me.Size)}
			return guests, r, errs.Join(err, absent)
		}
	}
}
