package meet

import (
	"context"
	"crypto/subtle"
	"errors"
	"fmt"
	"maps"
	"net/netip"
	"slices"
	"strings"
	"sync"
	"time"

	"keel/internal/errs"
	"keel/internal/greeting"
	"keel/internal/sock"
	"keel/internal/task"
	"keel/internal/wire"
)

// pingTimeout is how long a rank has to show that it still runs, when another claims its seat.
const pingTimeout = 3 * time.Second

// Guest is a rank that has come to rank 0.
type Guest struct {
	Rank    int
	Payload []byte
	Conn    *sock.Conn
}

// Tell ends the guest's [Meeting.Attend], with a payload or a failure. The message fits any socket's
// buffer, and so does not wait. It returns only this host's failures: a rank that is gone fails by itself.
func (g *Guest) Tell(payload []byte, failure error) error {
	r := &reply{kind: concluded, payload: payload, class: errs.ClassOf(failure)}
	if failure != nil {
		r.reason = failure.Error()
	}
	if err := greeting.Send(g.Conn, r); sock.Local(err) {
		return fmt.Errorf("answering rank %d: %w", g.Rank, err)
	}
	return nil
}

// Policy is what rank 0 does about ranks that do not fit or do not come.
type Policy struct {
	// Strict ends the meeting when a rank has another size, or the number of one that still runs.
	// Otherwise only that rank fails.
	Strict bool
	// Lull, if set, ends the meeting once most ranks have come and no other has for so long.
	Lull time.Duration
}

// Root is rank 0's side of a meeting.
type Root struct {
	meeting  *Meeting
	policy   Policy
	ctx      context.Context
	stop     context.CancelCauseFunc
	tasks    *task.Group
	acceptor *greeting.Acceptor
	arrived  task.Signal

	mu    sync.Mutex
	seats map[int]*Guest // by rank
	// contested holds the ranks whose seat a second process has claimed, while the first is being pinged.
	contested map[int]bool
	over      bool
	// For reports: the latest listener, and the last process that was turned away.
	listening  netip.AddrPort
	turnedAway string
}

// Open listens as rank 0. The caller calls [Root.Wait] once, and then [Root.Close].
func (m *Meeting) Open(ctx context.Context, policy Policy) (*Root, error) {
	l, err := m.listen(ctx)
	if err != nil {
		return nil, err
	}
	r := &Root{meeting: m, policy: policy, arrived: task.NewSignal(), seats: map[int]*Guest{}, contested: map[int]bool{}}
	r.ctx, r.stop = context.WithCancelCause(context.WithoutCancel(ctx))
	r.tasks = &task.Group{Ledger: m.Ledger, Panicked: r.stop}
	r.acceptor = &greeting.Acceptor{Tasks: r.tasks, Greeted: r.greeted, Deaf: r.deaf}
	r.serve(l)
	if l.Addr.Port() != m.Place.Port {
		m.Log.Infof("port %d is taken, so the ranks meet on port %d", m.Place.Port, l.Addr.Port())
		r.tasks.Go(r.reclaim)
	}
	return r, nil
}

// Close stops listening. Until then, ranks that come late are told so.
func (r *Root) Close() {
	r.stop(nil)
	r.tasks.Wait()
}

func (r *Root) deaf(_ *sock.Listener, err error) {
	if err != nil {
		r.stop(err)
	}
}

// greeted answers a knock, and seats the rank if it goes on to claim.
func (r *Root) greeted(c *sock.Conn, message []byte, err error) (taken bool) {
	var k knock
	if err == nil {
		err = wire.Decode(message, &k)
	}
	switch {
	case errors.Is(err, errs.Usage):
		r.turnAway(c, &reply{kind: rejected, reason: err.Error()}, "a rank of another release")
	case err == nil && r.welcomes(c, &k):
		var seat claim
		err = exchange(r.ctx, c, greeting.Timeout, &reply{kind: welcomed}, &seat)
		taken = err == nil && r.admit(c, &seat)
	}
	if sock.Local(err) {
		r.stop(err)
	}
	return taken
}

// welcomes answers only a knock that is not welcome.
func (r *Root) welcomes(c *sock.Conn, k *knock) bool {
	own := r.meeting.knock()
	r.mu.Lock()
	over := r.over
	r.mu.Unlock()
	switch {
	case subtle.ConstantTimeCompare(k.job[:], own.job[:]) == 0:
		// That job's own rank 0 may yet come and take a spare, unless both claim the same MASTER_PORT.
		kind := rejected
		if k.hasSpares && (!k.afterStore || !own.afterStore) {
			kind = deferred
		}
		r.turnAway(c, &reply{kind: kind, reason: "rank 0 of another job is there"}, "a rank of another job")
	case k.purpose != own.purpose:
		r.turnAway(c, &reply{kind: deferred, reason: "rank 0 runs " + own.purpose}, "a rank that runs "+k.purpose)
	case over:
		r.turnAway(c, &reply{kind: rejected, reason: "the other ranks have begun without this one"}, "a late rank")
	default:
		return true
	}
	return false
}

func (r *Root) turnAway(c *sock.Conn, answer *reply, who string) {
	r.mu.Lock()
	r.turnedAway = fmt.Sprintf("%s, from %s", who, c.Remote.Addr())
	r.mu.Unlock()
	_ = greeting.Send(c, answer) // it is no rank of this meeting
}

// admit reports whether it has given a seat. A rank that is dropped without a word comes again.
func (r *Root) admit(c *sock.Conn, seat *claim) bool {
	g := &Guest{Rank: int(seat.rank), Payload: seat.payload, Conn: c}
	size := r.meeting.Size
	if int(seat.size) != size || g.Rank < 1 || g.Rank >= size {
		r.refuse(g, seat)
		return false
	}

	r.mu.Lock()
	if r.over || r.contested[g.Rank] {
		r.mu.Unlock()
		return false
	}
	holder := r.seats[g.Rank]
	if holder == nil {
		r.seat(g)
		r.mu.Unlock()
		return true
	}
	delete(r.seats, g.Rank)
	r.contested[g.Rank] = true
	r.mu.Unlock()

	// A rank that was restarted, or whose proxy was, can leave a connection behind that looks open.
	winner := holder
	if exchange(r.ctx, holder.Conn, pingTimeout, &reply{kind: pinged}, new(claim)) != nil {
		_ = holder.Conn.Close()
		winner = g
	}
	r.mu.Lock()
	delete(r.contested, g.Rank)
	r.seat(winner)
	r.mu.Unlock()
	if winner != g {
		r.refuse(g, seat)
	}
	return winner == g
}

// seat needs mu. It takes over the guest's connection.
func (r *Root) seat(g *Guest) {
	if r.over {
		_ = g.Conn.Close()
		return
	}
	r.seats[g.Rank] = g
	r.arrived.Raise()
}

func (r *Root) refuse(g *Guest, seat *claim) {
	err := errs.Usage.Errorf("rank %d of %d came to a group of %d that has no place for it; each rank needs its own number and the same size", seat.rank, seat.size, r.meeting.Size)
	_ = g.Tell(nil, err) // it has no seat either way
	if r.policy.Strict {
		r.stop(misfitError{err})
	}
}

type misfitError struct{ error }

// Wait returns once all ranks have come, or else with an error, which is an [*AbsentError] unless a rank
// did not fit. Either way the caller gets those that are there, in order, and tells and closes each.
func (r *Root) Wait(ctx context.Context) ([]*Guest, error) {
	ctx, cancel := context.WithCancel(ctx)
	defer cancel()
	r.tasks.Go(func() { r.meeting.Remind(ctx, r.status) })
	var cause error
	for cause == nil && !r.endIfComplete() {
		cause = r.awaitArrival(ctx)
	}

	r.mu.Lock()
	defer r.mu.Unlock()
	r.over = true
	guests := slices.SortedFunc(maps.Values(r.seats), func(a, b *Guest) int { return a.Rank - b.Rank })
	if misfit, ok := errors.AsType[misfitError](cause); ok {
		return guests, misfit.error
	}
	if absent := r.absent(); len(absent) > 0 {
		return guests, &AbsentError{absent, fmt.Errorf("%w, and %s", cause, r.describe(absent))}
	}
	return guests, nil
}

// awaitArrival returns why there will be none.
func (r *Root) awaitArrival(ctx context.Context) error {
	r.mu.Lock()
	missing := r.meeting.Size - 1 - len(r.seats)
	r.mu.Unlock()
	if lull := r.policy.Lull; lull > 0 && missing <= r.meeting.Size/2 {
		var cancel context.CancelFunc
		ctx, cancel = task.Timeout(ctx, lull, fmt.Errorf("no rank has come for %s", lull))
		defer cancel()
	}
	select {
	case <-r.arrived:
		return nil
	case <-ctx.Done():
		return context.Cause(ctx)
	case <-r.ctx.Done():
		return context.Cause(r.ctx)
	}
}

func (r *Root) endIfComplete() bool {
	r.mu.Lock()
	defer r.mu.Unlock()
	if len(r.seats) == r.meeting.Size-1 {
		r.vacate()
	}
	r.over = len(r.seats) == r.meeting.Size-1
	return r.over
}

// vacate frees the seats of ranks that have left. It needs mu. A seated rank
// speaks only when pinged, so what there is to read is the connection's end.
func (r *Root) vacate() {
	for rank, g := range r.seats {
		if g.Conn.Readable() {
			_ = g.Conn.Close()
			delete(r.seats, rank)
		}
	}
}

// absent needs mu.
func (r *Root) absent() (ranks []int) {
	for rank := 1; rank < r.meeting.Size; rank++ {
		if r.seats[rank] == nil {
			ranks = append(ranks, rank)
		}
	}
	return ranks
}

func (r *Root) status() string {
	r.mu.Lock()
	defer r.mu.Unlock()
	if r.over {
		return ""
	}
	r.vacate()
	absent := r.absent()
	if len(absent) == 0 {
		return ""
	}
	return r.meeting.waiting() + ": " + r.describe(absent)
}

// describe needs mu.
func (r *Root) describe(absent []int) string {
	const most = 4
	var names []string
	for _, rank := range absent[:min(len(absent), most)] {
		names = append(names, fmt.Sprint("rank ", rank))
	}
	text := strings.Join(names, ", ")
	if len(absent) > most {
		text += fmt.Sprintf(" and %d more", len(absent)-most)
	}
	m := r.meeting
	text += fmt.Sprintf(" had not reached rank 0 (%d of %d ranks had)", m.Size-len(absent), m.Size)
	if r.turnedAway != "" {
		text += "; it turned away " + r.turnedAway
	}
	switch {
	case r.listening.Port() != m.Place.Port:
		return text + fmt.Sprintf("; port %d is taken, so it listens on %d; if that is closed to the others, %s", m.Place.Port, r.listening.Port(), portCure)
	case !r.listening.Addr().IsUnspecified():
		return text + fmt.Sprintf("; it listens only on %s, and would on all its addresses if KEEL_RENDEZVOUS gave it a name or 0.0.0.0", r.listening)
	}
	return text + fmt.Sprintf("; it listens on port %d of all its addresses, and KEEL_RENDEZVOUS=host:port on every rank moves the meeting", m.Place.Port)
}
