// Package gather collects a report from every process of a job, over the sessions that they have already.
//
// The query floods the job, and the reports flow back along the tree that the flood has drawn:
//
//  1. A process that is asked for the first time joins the one who asked, its parent, and asks all its other neighbours.
//  2. Each of those either joins it or, having been asked by someone else, asks in turn. So each
//     session carries one message each way, and a neighbour that sends none is reported as missing.
//  3. The process sends its own report to its parent, and passes on those of its children as they come.
//  4. It is done when they are. If one stops halfway, it is done when the query's time is up.
//
// No connection is opened. A stopped process delays nobody's report, since the flood goes round it.
package gather

import (
	"context"
	"encoding/json"
	"errors"
	"slices"
	"sync"
	"time"

	"keel/internal/identity"
	"keel/internal/task"
	"keel/internal/wire"
)

const (
	// MaxReport bounds that of one process, so that it fits a batch. A batch fits a session's frame.
	MaxReport = 56 << 10
	maxBatch  = 60 << 10
	// maxQueries is how many a process works on at once.
	maxQueries = 8
	// remembered is how many finished ones it knows again. A process that has been stopped asks them all when it wakes.
	remembered = 512
)

// ErrBusy says that the process is working on too many queries.
var ErrBusy = errors.New("it is answering too many others")

// Neighbour is a process with which this one has a session. No method blocks.
type Neighbour interface {
	Identity() identity.Process
	// Send delivers messages in order, to the neighbour's [Relay.Receive].
	Send(message []byte)
	// Backlogged reports whether it has left many earlier messages unread.
	Backlogged() bool
	// Reachable reports whether its kernel answers, and Gone whether the session has ended.
	Reachable() bool
	Gone() bool
}

// Config is what a relay needs of its process.
type Config struct {
	Self       identity.ID
	Neighbours func() []Neighbour
	// Report watches the process for a time, and returns one line of JSON, or nil if ctx ends first.
	Report func(ctx context.Context, window time.Duration) json.RawMessage
	// Tasks runs the relay's goroutines. Its owner waits for them after [Relay.Close].
	Tasks *task.Group
}

// Relay is one process's part in all queries.
type Relay struct {
	config Config
	ctx    context.Context
	cancel context.CancelFunc

	// mu guards these, and the rounds.
	mu       sync.Mutex
	rounds   map[uint64]*round // by the query's ID
	finished []uint64
}

// New returns a relay, which runs no goroutine between queries.
func New(config Config) *Relay {
	r := &Relay{config: config, rounds: map[uint64]*round{}}
	r.ctx, r.cancel = context.WithCancel(context.Background())
	return r
}

// Close ends all queries.
func (r *Relay) Close() {
	r.mu.Lock()
	defer r.mu.Unlock()
	r.cancel()
}

// Ask starts a query here, and calls deliver with whole lines of [Record] until all have come or the
// time is up. If the query has been here already, this process reports elsewhere, and nothing is delivered.
func (r *Relay) Ask(q Query, deliver func(lines []byte)) error {
	r.mu.Lock()
	if r.knows(q.ID) {
		r.mu.Unlock()
		return nil
	}
	d := r.begin(q, "")
	r.mu.Unlock()
	if d == nil {
		return ErrBusy
	}
	d.run(deliver)
	return nil
}

// Receive takes a neighbour's message, and does not block. A query is only ever optional, so one that makes no sense is dropped.
func (r *Relay) Receive(from Neighbour, encoded []byte) {
	var m message
	if wire.Decode(encoded, &m) != nil || !m.query.Valid() {
		return
	}
	reply := func(k kind, lines []byte) { from.Send(wire.Encode(&message{k, m.query, lines})) }
	id := from.Identity().ID
	r.mu.Lock()
	defer r.mu.Unlock()
	if d := r.rounds[m.query.ID]; d != nil && d.take(id, &m) || m.kind != ask {
		return
	}
	if r.knows(m.query.ID) {
		reply(done, nil)
		return
	}
	d := r.begin(m.query, id)
	if d == nil {
		reply(refuse, nil)
		return
	}
	reply(join, nil)
	r.config.Tasks.Go(func() {
		d.run(func(lines []byte) { reply(records, lines) })
		reply(done, nil)
	})
}

// knows needs r.mu.
func (r *Relay) knows(query uint64) bool {
	return r.rounds[query] != nil || slices.Contains(r.finished, query)
}

// begin returns nil if the relay has no room. It needs r.mu.
func (r *Relay) begin(q Query, parent identity.ID) *round {
	if len(r.rounds) == maxQueries || r.ctx.Err() != nil {
		return nil
	}
	d := &round{relay: r, query: q, wake: task.NewSignal(), unanswered: map[identity.ID]Neighbour{}, children: map[identity.ID]struct{}{}}
	for _, n := range r.config.Neighbours() {
		if id := n.Identity().ID; id != parent {
			d.unanswered[id] = n
			d.toAsk = append(d.toAsk, n)
		}
	}
	r.rounds[q.ID] = d
	return d
}

func (r *Relay) end(query uint64) {
	r.mu.Lock()
	defer r.mu.Unlock()
	delete(r.rounds, query)
	if len(r.finished) == remembered {
		r.finished = slices.Delete(r.finished, 0, 1)
	}
	r.finished = append(r.finished, query)
}
