package engine

// What keel stat and the journal learn of a context, beside its own operations.

import (
	"errors"
	"fmt"

	"keel/internal/errs"
	"keel/internal/identity"
	"keel/internal/journal"
	"keel/internal/peer"
	"keel/internal/stat"
)

// Counting is a [Transport] whose target sees the operations that it serves. An RDMA NIC serves them unseen.
type Counting interface {
	// Served returns what a peer has put and got, and in how many operations. It takes no lock.
	Served(peer int) (bytes, operations uint64)
}

func (l *Lanes) appendTargetFlows(flows []stat.Flow) []stat.Flow {
	counting, ok := l.transport.(Counting)
	for rank := 0; ok && rank < l.Ranks; rank++ {
		if bytes, operations := counting.Served(rank); operations > 0 && l.Lane(0, rank).Connected() {
			nic, peerNIC := l.transport.Route(rank)
			flows = append(flows, stat.Flow{
				Kind: stat.Target, Peer: fmt.Sprintf("rank %d", rank), Rank: rank, Process: l.engine.Group.Process(rank),
				Device: l.Device.Name, NIC: nic, PeerNIC: peerNIC, State: "ok", Bytes: bytes, Requests: operations,
			})
		}
	}
	return flows
}

// BeginSignalWait shows a wait for a signal in keel stat, until [Queue.EndSignalWait].
func (q *Queue) BeginSignalWait() { q.signalWaits.Add(1) }

// EndSignalWait follows each [Queue.BeginSignalWait].
func (q *Queue) EndSignalWait() { q.signalsSeen.Add(1) }

func (l *Lanes) appendSignalFlow(flows []stat.Flow) []stat.Flow {
	if l.queue == nil {
		return flows
	}
	// In this order, no more can have ended than have begun.
	ended := l.queue.signalsSeen.Load()
	begun := l.queue.signalWaits.Load()
	if begun == 0 {
		return flows
	}
	return append(flows, stat.Flow{
		Kind: stat.Signal, Peer: "any rank", Rank: -1, Device: l.Device.Name, NIC: l.Device.Name, State: "ok",
		Requests: begun, Pending: begun - ended, Finished: ended,
	})
}

// causeOf says where an error in dealing with another rank has come from.
func causeOf(err error) journal.Cause {
	switch {
	case errors.Is(err, peer.ErrLeft):
		return journal.Left
	case errs.ClassOf(err) == errs.Remote:
		return journal.Unreachable
	case errors.As(err, new(*RankError)): // the group has given that rank up
		return journal.Reported
	}
	return journal.Local
}

// GroupFailure returns the event for a group's first failure. If that is a connection's, the connection has recorded how it came about.
func GroupFailure(culprit identity.Process, itself bool, err error) journal.Event {
	e := failure(culprit, itself, err)
	if !itself && e.Cause != journal.Left {
		e.Cause = journal.Reported
	}
	return e
}

// failure returns the event for an error in dealing with a process, which may be this one.
func failure(with identity.Process, itself bool, err error) journal.Event {
	if itself {
		return journal.Event{Kind: journal.Error, Cause: journal.Local, Text: err.Error()}
	}
	return journal.Event{Kind: journal.Error, Cause: causeOf(err), Peer: with, Text: err.Error()}
}

// recordError is the anchor's Record. A lane's failure counts once a call has met it.
func (l *Lanes) recordError(err error, met bool) {
	if met && l.Data.Anchor().Cause() != nil {
		return
	}
	for position := range l.Indices * l.Ranks {
		if rank := position % l.Ranks; met && l.Data.Lanes[position].Failed() && errors.Is(l.Data.Cause(position), err) {
			l.Instance.Journal.Record(failure(l.engine.Group.Process(rank), rank == l.Rank, l.Data.Anchor().Named(err)))
			return
		}
	}
	l.Instance.Journal.Record(failure(identity.Process{}, true, l.Data.Anchor().Named(err)))
}

// recordClosing takes lanes that are closed with operations pending for an abort.
func (l *Lanes) recordClosing() {
	for _, f := range l.flows() {
		if f.Kind == stat.OneSided && f.Pending > 0 && f.Error == "" {
			l.Instance.Journal.Record(journal.Event{Kind: journal.Abort, Peer: f.Process, NIC: f.NIC, PeerNIC: f.PeerNIC, Text: l.Data.Anchor().Name() + ": closed with operations pending"})
			return
		}
	}
}
