package comm

// What keel stat and the journal learn of a connection.

import (
	"errors"

	"keel/internal/datapath"
	"keel/internal/errs"
	"keel/internal/journal"
	"keel/internal/peer"
	"keel/internal/stat"
)

func (c *Comm) flows() []stat.Flow {
	route, g, other := c.Route.Load(), c.Data, c.Channel.Peer()
	done := g.Done()
	f := stat.Flow{
		Kind: stat.Send, Peer: other.String(), Process: other.Identity(), Rank: -1,
		Device: c.Device.Name, NIC: route.NIC, PeerNIC: route.PeerNIC, State: route.State, Recoveries: route.Recoveries, Avoided: route.Avoided,
		Bytes: g.Bytes(), Requests: g.Taken(), Pending: uint64(g.Posted() - done), Finished: uint64(done),
	}
	if c.Kind == datapath.Receive {
		f.Kind = stat.Receive
	} else {
		f.InTransit = route.InTransit
	}
	ending := c.Channel.Ended()
	switch err := c.anchor.Cause(); {
	case ending != nil && ending.Orderly && f.Pending == 0:
		f.State = "closed"
	case err != nil:
		f.State, f.Error, f.Cause = "failed", err.Error(), c.causeOf(err)
		if relayed, ok := errors.AsType[*journal.Relayed](err); ok {
			f.Cause, f.Culprit = "", relayed.Culprit
		}
	case c.Channel.Quiet() > 0:
		f.State = "suspect"
	}
	return []stat.Flow{f}
}

// ErrStreamClosed is a peer's end of a TCP stream that has closed, with no word of why.
var ErrStreamClosed = errs.Remote.Errorf("the peer closed its TCP stream; it has exited or aborted, see its log")

// abortError marks the error with which this end has given the connection up.
type abortError struct{ error }

func (e abortError) Unwrap() error { return e.error }

// causeOf says where the error that ends the connection has come from.
func (c *Comm) causeOf(err error) journal.Cause {
	switch ending := c.Channel.Ended(); {
	case errors.As(err, new(abortError)):
		return journal.Local
	case errors.As(err, new(*peer.PeerError)):
		return journal.Reported
	case errors.Is(err, peer.ErrLeft):
		return journal.Left
	case errs.ClassOf(err) != errs.Remote:
		return journal.Local
	case errors.Is(err, ErrStreamClosed), ending != nil && (ending.Verdict == peer.Died || ending.Verdict == peer.Stale):
		return journal.Died
	}
	return journal.Unreachable
}

func (c *Comm) record(kind journal.Kind, cause journal.Cause, text string) {
	route := c.Route.Load()
	c.Instance.Journal.Record(journal.Event{
		Kind: kind, Cause: cause, Peer: c.Channel.Peer().Identity(), NIC: route.NIC, PeerNIC: route.PeerNIC, Text: c.String() + ": " + text,
	})
}

// recordError is the anchor's Record. A peer's orderly close is an error only if a call meets it.
func (c *Comm) recordError(err error, met bool) {
	switch cause := c.causeOf(err); {
	case met && cause != journal.Left, c.closed.Load(): // it has been recorded, or concerns nobody
	case errors.As(err, new(*journal.Relayed)): // whoever passes it on has recorded it
	case errors.As(err, new(abortError)):
		c.record(journal.Abort, "", err.Error())
	case cause == journal.Left && !met:
		c.record(journal.Closed, "", "the peer has closed the connection")
	default:
		c.record(journal.Error, cause, err.Error())
	}
}

// recordClosing takes a connection that is closed in the middle of a transfer for an abort, which is how NCCL aborts.
func (c *Comm) recordClosing() {
	if c.Data.Posted() == c.Data.Done() || c.anchor.Cause() != nil {
		return
	}
	c.Locked(c.Data.Poll)
	if c.Data.Posted() != c.Data.Done() {
		c.record(journal.Abort, "", "closed with requests pending")
	}
}
