package rendezvous

import (
	"context"
	"crypto/subtle"
	"errors"
	"fmt"
	"net/netip"
	"slices"

	"keel/gin/internal/engine"
	"keel/internal/errs"
	"keel/internal/greeting"
	"keel/internal/ledger"
	"keel/internal/sock"
	"keel/internal/task"
	"keel/internal/wire"
	"keel/ncclnet"
)

// member is a rank of this job, and its connection. Rank 0 has none.
type member struct {
	ticket *Ticket
	conn   *sock.Conn
}

// root is rank 0's side of the rendezvous.
type root struct {
	mine     *Ticket
	ctx      context.Context
	stop     context.CancelCauseFunc
	arrivals chan member

	// Only the caller of serve touches these. members is by rank, and has no ticket for one that has not come.
	members []member
	present int
}

// serve collects the tickets, and tells every rank that came how it ended.
func serve(ctx context.Context, l *ledger.Ledger, at netip.AddrPort, mine *Ticket) ([]ncclnet.Handle, error) {
	listener, err := sock.Listen(l, at, 0, greeting.ListenOptions)
	if err != nil {
		return nil, err
	}
	r := &root{mine: mine, arrivals: make(chan member), members: make([]member, mine.Size), present: 1}
	r.members[0].ticket = mine
	r.ctx, r.stop = context.WithCancelCause(ctx)
	tasks := &task.Group{Ledger: l, Panicked: r.stop}
	acceptor := &greeting.Acceptor{Tasks: tasks, Greeted: r.greeted, Deaf: r.deaf}
	tasks.Go(func() { acceptor.Serve(r.ctx, listener) })

	err = r.collect()
	r.stop(nil)
	err = errs.Join(err, listener.Close())
	tasks.Wait()
	if err = errs.Join(err, r.answer(err)); err != nil {
		return nil, err
	}
	return r.handlesFor(mine), nil
}

func (r *root) deaf(_ *sock.Listener, err error) {
	if err != nil {
		r.stop(err)
	}
}

// greeted passes on the connections that show a ticket of this job.
func (r *root) greeted(c *sock.Conn, message []byte, err error) (taken bool) {
	ticket := new(Ticket)
	if err == nil {
		err = wire.Decode(message, ticket)
	}
	if err == nil && subtle.ConstantTimeCompare(ticket.Job[:], r.mine.Job[:]) == 0 {
		err = errs.Usage.Errorf("rank 0 of another job is there; choose another port")
	}
	switch {
	case err == nil:
		select {
		case r.arrivals <- member{ticket: ticket, conn: c}:
			return true
		case <-r.ctx.Done():
		}
	case errors.Is(err, errs.Usage):
		_ = greeting.Send(c, refusal(err)) // it is no rank of ours
	case sock.Local(err):
		r.stop(err)
	}
	return false
}

// collect waits for all ranks even if one reports a failure, so that each is told of it.
func (r *root) collect() error {
	for r.present < len(r.members) {
		select {
		case m := <-r.arrivals:
			if err := r.admit(m); err != nil {
				return err
			}
		case <-r.ctx.Done():
			absent := slices.IndexFunc(r.members, func(m member) bool { return m.ticket == nil })
			err := fmt.Errorf("%w, and it has not come (%d of %d ranks have)", context.Cause(r.ctx), r.present, len(r.members))
			return errs.Join(r.reportedFailure(), &engine.RankError{Rank: absent, Err: err})
		}
	}
	return r.reportedFailure()
}

// admit takes over a rank's connection. It returns an error if the group cannot form any more.
func (r *root) admit(m member) error {
	t, size := m.ticket, r.mine.Size
	inGroup := func(rank uint32) bool { return rank < size }
	if t.Size != size || !inGroup(t.Rank) || r.members[t.Rank].ticket != nil || slices.ContainsFunc(t.Wanted, func(rank uint32) bool { return !inGroup(rank) }) {
		err := errs.Usage.Errorf("rank %d of %d came to a group of %d that has no place for it; each rank needs its own number and the same size", t.Rank, t.Size, size)
		return errs.Join(err, tell(m, refusal(err)), m.conn.Close())
	}
	r.members[t.Rank] = m
	r.present++
	return tell(m, new(reply))
}

// reportedFailure returns that of the first rank which came without a handle.
func (r *root) reportedFailure() error {
	for rank, m := range r.members {
		if m.ticket != nil && m.ticket.Failure != "" {
			return &engine.RankError{Rank: rank, Err: errs.Remote.Errorf("%s", m.ticket.Failure)}
		}
	}
	return nil
}

// answer tells every rank that came the outcome, and closes its connection.
func (r *root) answer(outcome error) (err error) {
	for _, m := range r.members {
		if m.conn == nil {
			continue
		}
		var unsent error
		if outcome != nil {
			unsent = tell(m, refusal(outcome))
		} else {
			unsent = tell(m, &reply{handles: r.handlesFor(m.ticket)})
		}
		if err == nil {
			err = unsent
		}
		_ = m.conn.Close() // all that was sent on it still arrives
	}
	return err
}

func (r *root) handlesFor(t *Ticket) (handles []ncclnet.Handle) {
	for _, rank := range t.Wanted {
		handles = append(handles, r.members[rank].ticket.Handle)
	}
	return handles
}

// tell sends a reply, which fits any socket's buffer and so does not wait. It returns only this
// host's failures. A rank that misses its reply fails by itself, and the others notice in connecting.
func tell(m member, r *reply) error {
	if err := greeting.Send(m.conn, r); sock.Local(err) {
		return &engine.RankError{Rank: 0, Err: fmt.Errorf("answering rank %d: %w", m.ticket.Rank, err)}
	}
	return nil
}
