package gather

import (
	"context"
	"encoding/json"
	"time"

	"keel/internal/identity"
	"keel/internal/task"
	"keel/internal/wire"
)

const (
	// maxRelayed bounds what a process passes on for one query, and so what it may have to hold.
	maxRelayed = 128 << 20
	// maxMissing bounds the neighbours that one process reports. Others report those that it leaves out.
	maxMissing = 64
)

// round is one process's work on one query.
type round struct {
	relay *Relay
	query Query
	toAsk []Neighbour
	wake  task.Signal

	// The relay's lock guards the rest.
	unanswered map[identity.ID]Neighbour
	// children is the neighbours that have joined, and are not done.
	children map[identity.ID]struct{}
	// outbox holds whole lines, in pieces that each fit a batch.
	outbox           [][]byte
	relayed, missing int
	reported         bool
}

// take reports whether the round expected the message. It needs the relay's lock.
func (d *round) take(from identity.ID, m *message) bool {
	n, awaited := d.unanswered[from]
	delete(d.unanswered, from)
	switch m.kind {
	case join:
		d.children[from] = struct{}{}
	case records:
		d.post(m.lines)
	case done:
		delete(d.children, from)
	case refuse:
		if awaited {
			d.miss(n, Busy)
		}
	}
	if len(d.outbox) > 0 || d.complete() {
		d.wake.Raise()
	}
	return awaited
}

// complete needs the relay's lock.
func (d *round) complete() bool { return d.reported && len(d.unanswered) == 0 && len(d.children) == 0 }

// post needs the relay's lock.
func (d *round) post(lines []byte) {
	d.relayed += len(lines)
	if d.relayed <= maxRelayed && len(lines) <= maxBatch {
		d.outbox = append(d.outbox, lines)
	}
}

// postRecord needs the relay's lock.
func (d *round) postRecord(r Record[json.RawMessage]) {
	if line, err := json.Marshal(r); err == nil {
		d.post(append(line, '\n'))
	}
}

// miss needs the relay's lock.
func (d *round) miss(n Neighbour, why Reason) {
	d.missing++
	if d.missing <= maxMissing {
		d.postRecord(Record[json.RawMessage]{Missing: &Missing{n.Identity(), d.relay.config.Self, why}})
	}
}

// run asks the neighbours, and delivers batches until the round is complete or its time is up.
func (d *round) run(deliver func(lines []byte)) {
	r := d.relay
	defer r.end(d.query.ID)
	ctx, cancel := context.WithTimeout(r.ctx, d.query.Limit())
	defer cancel()
	question := wire.Encode(&message{kind: ask, query: d.query})
	for _, n := range d.toAsk {
		if !n.Backlogged() {
			n.Send(question)
		}
	}
	r.config.Tasks.Go(func() { d.report(ctx) })
	patience := time.NewTimer(d.query.Patience)
	defer patience.Stop()
	for complete := false; !complete; {
		select {
		case <-d.wake:
		case <-patience.C:
			d.giveUp()
		case <-ctx.Done():
			return
		}
		r.mu.Lock()
		pieces := d.outbox
		d.outbox = nil
		complete = d.complete()
		r.mu.Unlock()
		inBatches(pieces, deliver)
	}
}

func (d *round) report(ctx context.Context) {
	report := d.relay.config.Report(ctx, d.query.Window)
	d.relay.mu.Lock()
	defer d.relay.mu.Unlock()
	if report != nil {
		d.postRecord(Record[json.RawMessage]{Report: &report})
	}
	d.reported = true
	d.wake.Raise()
}

// giveUp reports the neighbours that have not said a word.
func (d *round) giveUp() {
	d.relay.mu.Lock()
	defer d.relay.mu.Unlock()
	for _, n := range d.unanswered {
		switch {
		case n.Gone(): // the connections to it tell whether it has left or died
		case n.Reachable():
			d.miss(n, Stopped)
		default:
			d.miss(n, Unreachable)
		}
	}
	clear(d.unanswered)
}

// inBatches joins pieces that have queued up, so that a process which falls behind sends fewer messages.
func inBatches(pieces [][]byte, deliver func(lines []byte)) {
	for len(pieces) > 0 {
		batch := pieces[0][:len(pieces[0]):len(pieces[0])]
		pieces = pieces[1:]
		for len(pieces) > 0 && len(batch)+len(pieces[0]) <= maxBatch {
			batch = append(batch, pieces[0]...)
			pieces = pieces[1:]
		}
		deliver(batch)
	}
}
