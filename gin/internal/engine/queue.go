package engine

// An operation of a caller in Go, from its post to its end:
//
//  1. Post checks it whole, and puts it on its rank's list of unfinished operations.
//  2. feed cuts it into fragments, which join the lane. The lane is what batches them and waits for the NIC.
//     Only so many are cut at a time, or a stride over a million words would take a million requests.
//  3. Advance polls, and takes back the fragments that have finished, which they do in order.
//  4. After its last fragment, the operation leaves the list and its observer is told.

import (
	"cmp"
	"context"
	"fmt"
	"slices"
	"sync"
	"sync/atomic"

	"keel/internal/cmem"
	"keel/internal/datapath"
	"keel/internal/errs"
	"keel/internal/ledger"
	"keel/internal/task"
)

const (
	// maxFragments is how many a queue has in one lane. It is several send
	// queues' worth, so that the NIC does not run dry between two calls.
	maxFragments = 1024
	// batchFrom is how many fragments must be ahead of an operation for it to wait for a batch.
	batchFrom = 64
	// mostVisits is how many busy ranks one advance looks at, in turn, so that its cost does not grow with the group.
	mostVisits = 64
)

// ErrContextClosed is the error of calls on a context that has been closed.
var ErrContextClosed = errs.Usage.Errorf("the context has been closed")

// Observer learns how an operation has ended. It is called with the queue's lock, on any goroutine.
type Observer interface {
	Finished(kind Kind, rank int, err error)
}

// Protocol is work that posts operations as others finish, and so must be advanced with them.
type Protocol interface {
	// Busy reports whether there is such work. It needs no lock.
	Busy() bool
	// Advance does what can be done now. It is called with the queue's lock.
	Advance()
}

// Queue posts on a context's lanes for callers in Go. Its creator closes it, or else the engine does.
type Queue struct {
	engine *Engine
	lanes  *Lanes
	server Server // nil on RDMA
	// moves counts the advances in which something has happened.
	moves atomic.Uint64

	// These spare those who assist the queue from taking its lock; see assist.go.
	// waiters counts the calls that are waiting on it.
	waiters   atomic.Int32
	operating atomic.Bool
	// signalWaits counts the waits for a signal that have begun, and signalsSeen those that have ended.
	signalWaits, signalsSeen atomic.Uint64
	// attended is set by each call of Advance, and leased while the caller keeps the streams; see serve.go.
	attended, leased atomic.Bool
	protocol         atomic.Pointer[Protocol]
	// closed is set with the lock.
	closed atomic.Bool

	// polling guards the state of [Queue.Polled].
	polling     sync.Mutex
	spinner     task.Spinner
	movesPolled uint64

	// mu guards the rest, and makes its holder the data path's caller. It is
	// not held during a user's callback, nor while a window is closed.
	mu      sync.Mutex
	targets []target // by rank
	// busy is the targets with unfinished operations, and turn the position of the next to look at.
	busy []*target
	turn int
	// spare is a list of records to reuse. live counts the others, and allocated both.
	spare           *record
	live, allocated int
	service         service
}

// record is an unfinished operation. It counts its own fragments, and ends
// when the last has been cut and none is left in the lane.
type record struct {
	operation Operation
	observer  Observer
	fragments int
	err       error
	next      *record
}

// target is the unfinished operations on one rank.
type target struct {
	// The list runs from oldest to newest. uncut is the first with fragments still to cut, or nil.
	oldest, uncut, newest *record
	// inLane has the fragments of those operations, from the position reaped on.
	inLane []*datapath.Op
	reaped int
}

func (t *target) fragments() int { return len(t.inLane) - t.reaped }

// NewQueue connects a context with one lane to each rank. It is collective.
func (e *Engine) NewQueue(ctx context.Context, trafficClass int) (*Queue, error) {
	q := &Queue{engine: e, targets: make([]target, e.Size), spinner: task.Spinner{Waiter: &e.waiter}}
	if _, err := e.newLanes(ctx, 1, 1, trafficClass, q); err != nil {
		return nil, err
	}
	return q, nil
}

// Attach has a protocol advanced with the queue.
func (q *Queue) Attach(p Protocol) { q.protocol.Store(&p) }

// Engine returns the queue's engine.
func (q *Queue) Engine() *Engine { return q.engine }

// Lanes returns what the queue posts on. Its data path may be used with the lock, unless the queue is closed.
func (q *Queue) Lanes() *Lanes { return q.lanes }

// Closed reports whether the queue has been closed. With the lock, the answer lasts.
func (q *Queue) Closed() bool { return q.closed.Load() }

// Close releases the queue with what is unfinished, whose observers are not told. It waits for no peer.
func (q *Queue) Close() error { return q.lanes.Close() }

// stop ends all use of the lanes, which are about to go.
func (q *Queue) stop() {
	q.mu.Lock()
	q.closed.Store(true)
	q.count(-q.live)
	q.targets, q.busy, q.spare = nil, nil, nil
	q.mu.Unlock()
	q.engine.removeQueue(q)
}

// Lock takes the queue's lock.
func (q *Queue) Lock() { q.mu.Lock() }

// Unlock gives it back.
func (q *Queue) Unlock() { q.mu.Unlock() }

// Locked runs f with the lock.
func (q *Queue) Locked(f func()) {
	q.mu.Lock()
	defer q.mu.Unlock()
	f()
}

// Everything below needs the lock.

// Admit returns why a window cannot be used. If it can, it stays open until the lock is given back.
func (q *Queue) Admit(w *Window) error {
	if w == nil || w.engine != q.engine || w.closed.Load() {
		return errs.Argument.Errorf("a window is missing, closed, or of another group")
	}
	return nil
}

// Idle reports whether every operation has finished.
func (q *Queue) Idle() bool { return len(q.busy) == 0 }

// Unfinished reports whether some operation on a rank is.
func (q *Queue) Unfinished(rank int) bool {
	return rank >= 0 && rank < len(q.targets) && q.targets[rank].oldest != nil
}

// Full reports whether a further operation on a rank would have to wait for room in the lane.
func (q *Queue) Full(rank int) bool { return q.Unfinished(rank) && q.targets[rank].uncut != nil }

// Post starts an operation, and never waits. Unless it returns an error, a later Advance tells the observer.
func (q *Queue) Post(o *Operation, observer Observer) error {
	if q.Closed() {
		return ErrContextClosed
	}
	if err := o.check(q); err != nil {
		return err
	}
	q.service.noteReturn()
	r, err := q.newRecord()
	if err != nil {
		return err
	}
	r.operation = *o
	r.observer = observer
	t := &q.targets[o.Rank]
	if t.oldest == nil {
		t.oldest = r
		q.busy = append(q.busy, t)
	} else {
		t.newest.next = r
	}
	t.newest = r
	t.uncut = cmp.Or(t.uncut, r)
	q.feed(t)
	if !q.operating.Load() {
		q.operating.Store(true)
		q.engine.posted.Raise()
	}
	return nil
}

// newRecord returns an empty record. Requests never wait, so they can pile up for a slow
// peer, and Go would abort the process if its heap could not grow with them.
func (q *Queue) newRecord() (*record, error) {
	const unchecked, checkEvery = 4 * maxFragments, 256
	if q.spare == nil {
		if q.allocated >= unchecked && q.allocated%checkEvery == 0 {
			if err := cmem.CheckRoom(cmem.HeapRoom); err != nil {
				return nil, fmt.Errorf("%d operations are unfinished, and no more fit: %w", q.allocated, err)
			}
		}
		q.spare = new(record)
		q.allocated++
	}
	r := q.spare
	q.spare = r.next
	r.next = nil
	q.count(1)
	return r, nil
}

func (q *Queue) count(records int) {
	q.live += records
	q.engine.Instance.Ledger.Add(ledger.Request, records)
}

// feed hands the lane as many fragments as it has room for. An operation that has failed gets no more.
func (q *Queue) feed(t *target) {
	for t.uncut != nil && t.fragments() < maxFragments {
		r, last := t.uncut, false
		if r.err == nil {
			last, r.err = q.issue(t, r)
		}
		if last || r.err != nil {
			t.uncut = r.next
		}
	}
}

// issue posts an operation's next fragment, and reports whether that was its last.
func (q *Queue) issue(t *target, r *record) (last bool, err error) {
	o := &r.operation
	if err := o.admitWindows(q); err != nil {
		return false, err
	}
	kind := datapath.Put
	if o.Kind == KindGet {
		kind = datapath.Get
	}
	fragment, signals, last := o.nextFragment()
	// What is hinted leaves with the next fragment that is not, or with the next Advance.
	hinted := !last || r.next != nil || t.fragments() >= batchFrom
	op, err := q.lanes.Data.Issue(0, o.Rank, kind, &fragment, signals, hinted)
	if err != nil {
		return false, err
	}
	if len(t.inLane) == cap(t.inLane) && t.reaped > len(t.inLane)/2 {
		t.inLane = slices.Delete(t.inLane, 0, t.reaped)
		t.reaped = 0
	}
	t.inLane = append(t.inLane, op)
	r.fragments++
	return last, nil
}

// reap takes back the fragments that have finished, and ends the operations that have no more.
func (q *Queue) reap(t *target) {
	for r := t.oldest; r != nil; r = t.oldest {
		for r.fragments > 0 && !t.inLane[t.reaped].Pending() {
			r.err = cmp.Or(r.err, q.lanes.Data.Reap(t.inLane[t.reaped]))
			r.fragments--
			t.reaped++
		}
		if r.fragments > 0 || r == t.uncut {
			return
		}
		t.oldest = r.next
		r.observer.Finished(r.operation.Kind, r.operation.Rank, r.err)
		*r = record{next: q.spare}
		q.spare = r
		q.count(-1)
	}
}

// Advance is for the context's own caller. It moves the operations on, and then the protocol.
func (q *Queue) Advance() error {
	if q.Closed() {
		return ErrContextClosed
	}
	q.service.noteReturn()
	if !q.attended.Load() {
		q.attended.Store(true)
	}
	q.advanceAll()
	return nil
}

// advanceAll also serves the peers' operations.
func (q *Queue) advanceAll() {
	served := q.serve()
	if finished := q.advanceOperations(mostVisits); finished || served {
		q.moves.Add(1)
	}
	if q.protocolBusy() {
		(*q.protocol.Load()).Advance()
	}
}

// advanceOperations looks at up to so many ranks, and reports whether a fragment has finished.
func (q *Queue) advanceOperations(visits int) (moved bool) {
	data := q.lanes.Data
	before := data.Returned()
	if q.server != nil {
		// An eager put has finished at its post. Taking it back first spares a poll that would find nothing.
		q.visit(visits)
	}
	if err := data.Progress(); err != nil {
		for rank := range q.targets {
			q.lanes.Abandon(rank, err)
		}
	}
	q.visit(visits)
	if q.Idle() && q.operating.Load() {
		q.operating.Store(false)
	}
	return data.Returned() != before
}

// visit reaps and feeds up to so many busy ranks, in turn.
func (q *Queue) visit(visits int) {
	if visits >= len(q.busy) {
		q.turn = 0
	}
	for range min(visits, len(q.busy)) {
		q.turn %= len(q.busy)
		t := q.busy[q.turn]
		q.reap(t)
		q.feed(t)
		if t.oldest != nil {
			q.turn++
			continue
		}
		last := len(q.busy) - 1
		q.busy[q.turn] = q.busy[last]
		q.busy = q.busy[:last]
	}
}
