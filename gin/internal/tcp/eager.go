package tcp

// A reply costs both ranks as much as the small put that it answers, and a protocol whose peer
// answers anyway has no use for it. So a put into an eager window, as an alltoall's mailbox is:
//
//  1. finishes at the origin once the stream has taken it, like a two-sided send;
//  2. is acknowledged with many others, or when the target's caller stops polling;
//  3. keeps its link busy until then. If it is lost, the group fails, since the target may be waiting for it.

import (
	"context"
	"time"

	"keel/internal/clock"
	"keel/internal/datapath"
	"keel/internal/stream"
	"keel/internal/task"
)

const (
	// eagerKey is the bit that marks the keys of eager windows.
	eagerKey = 1 << 31
	// A target acknowledges at the latest after mostWithheld puts, and their origin reads that after mostUnconfirmed.
	mostWithheld, mostUnconfirmed = 64, 256
	// confirmPause is how long replies stay unread if the origin has no other reason to read.
	confirmPause = 250 * time.Millisecond
	// linger bounds how long closing waits for them. It allows for one retransmission.
	linger = 500 * time.Millisecond
)

// eagerPuts is a link's. The owner word guards it.
type eagerPuts struct {
	// leaving counts those that are in the stream's batch. They are the oldest of the link's queue.
	leaving int
	// unconfirmed counts those that have finished, and have no reply yet.
	unconfirmed uint64
	// confirming says that a goroutine is going to read the replies.
	confirming bool
}

// idle reports whether the target owes no reply.
func (l *originLink) idle() bool { return l.queue.empty() && l.unconfirmed == 0 }

// markEager is for a request that is about to join the batch. A lane finishes
// in order, so one that is behind an ordinary operation waits for its reply too.
func (l *originLink) markEager(r *request) {
	inEagerWindows := r.signals != 0 && r.signalKey&eagerKey != 0 && (r.size == 0 || r.key&eagerKey != 0)
	if r.kind == datapath.Put && inEagerWindows && l.queue.written == l.leaving {
		r.eager = 1
		l.leaving++
	}
}

// finishEager finishes the eager puts that the stream has taken whole.
func (tr *Transport) finishEager(l *originLink) {
	for l.leaving > 0 && l.answer(1) {
		if l.queue.oldest.Size() >= stream.LeastLoan {
			l.stream.ReclaimAll()
		}
		l.leaving--
		l.unconfirmed++
		tr.finish(l, 1)
	}
}

// confirmLater has a goroutine read the replies, since the origin may make no further call.
func (tr *Transport) confirmLater(l *originLink) {
	if l.confirming {
		return
	}
	l.confirming = true
	tr.tasks.Go(func() {
		if task.Sleep(tr.ctx, clock.OnBeat(confirmPause)) != nil {
			return
		}
		tr.spec.Locked(func() {
			l.confirming = false
			tr.drive(l, true)
		})
	})
}

// awaitConfirmations is for Close. A socket that is closed before its replies have been read is
// reset, and drops what it has not delivered.
func (tr *Transport) awaitConfirmations() {
	ctx, cancel := context.WithTimeout(context.Background(), linger)
	defer cancel()
	for _, l := range tr.links {
		if l == nil {
			continue
		}
		_ = task.Poll(ctx, func() (done bool, err error) { // a peer that is late or gone is no error of Close
			tr.spec.Data.Lock()
			defer tr.spec.Data.Unlock()
			if l.unconfirmed > 0 {
				err = tr.read(l)
			}
			return l.unconfirmed == 0, err
		})
	}
}
