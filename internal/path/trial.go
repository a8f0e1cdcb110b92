package path

// This file is how both ends build and connect the pairs of a trial.

import (
	"context"
	"slices"
	"time"

	"keel/internal/errs"
	"keel/internal/fabric"
	"keel/internal/task"
)

// connectGrace is the least that a move waits for further pairs to connect, once one has.
const connectGrace = 100 * time.Millisecond

var errSlow = Failure{Unresolved, "the peer's address is slow to resolve"}

// newPair builds this end's part of a pair on a NIC, whose port has an address.
func (e *end) newPair(ctx context.Context, nic *fabric.NIC, address fabric.Address, followerNIC uint8, lanes int) (p *Pair, err error) {
	if e.path != nil || !slices.Contains(e.device.NICs, nic) {
		return e.tryPair(ctx, nic, address, followerNIC, lanes)
	}
	// NCCL's own transport would make these queues too, so they come before what others hold on spares.
	err = e.in.Fabric.WithRecall(func() (err error) {
		p, err = e.tryPair(ctx, nic, address, followerNIC, lanes)
		return err
	})
	return p, err
}

func (e *end) tryPair(ctx context.Context, nic *fabric.NIC, address fabric.Address, followerNIC uint8, lanes int) (_ *Pair, err error) {
	p := &Pair{NIC: nic, Address: address, followerNIC: followerNIC, queues: &e.queues, agent: e.agent}
	defer p.undo.OnError(&err)
	mr, err := e.memory.Register(nic.PD)
	if err != nil {
		return nil, err
	}
	scratch := Target{e.memory.Memory().Addr, mr.LKey}
	p.scratchKey = mr.RKey
	p.Shared = Target{scratch.Addr + ScratchSize, mr.LKey}
	p.CQ, err = nic.NewCQ(ctx, e.agent, e.queues.completions(lanes))
	if err != nil {
		return nil, err
	}
	p.undo.Push(p.CQ.Close)
	for config := e.queues.First; len(p.Lanes) < lanes; config = e.queues.Rest {
		qp, err := p.CQ.NewQP(ctx, config)
		if err != nil {
			return nil, err
		}
		p.undo.Push(qp.Close)
		p.Lanes = append(p.Lanes, Lane{QP: qp, Scratch: scratch})
	}
	return p, nil
}

// isFatal reports whether a failure to build a pair ends the connection. In the first trial, which
// is at home, a fault of this host does: another NIC would only hide it. Later it costs only that pair.
func (e *end) isFatal(ctx context.Context, err error) bool {
	return err != nil && (ctx.Err() != nil || e.isFirstTrial() && !fabric.Unreachable(err) || errs.ClassOf(err) == errs.Internal)
}

// isFirstTrial reports whether the trial is that of the leader's first question, which came before any survey.
func (e *end) isFirstTrial() bool { return e.path == nil && e.trialNumber == 1 }

// connected is the outcome of connecting the pair at a position.
type connected struct {
	position int
	err      error
}

// connectTrial connects the pairs of the trial side by side, since each may wait a second for ARP.
// It returns the error of each, and leaves nil in place of those that have failed.
func (e *end) connectTrial(ctx context.Context, theirs []endpoints, class fabric.Class) []error {
	ctx, cancel := e.channel.Context(ctx)
	defer cancel()
	isMove := e.path != nil
	failed := make([]error, len(e.trial))
	outcomes := make(chan connected, len(e.trial))
	pending := map[int]*Pair{}
	for i, p := range e.trial {
		if p == nil {
			continue
		}
		pending[i] = p
		connect := func() {
			outcome := connected{position: i}
			defer func() { outcomes <- outcome }()
			defer task.Recover(func(err error) { outcome.err = err })
			outcome.err = p.connectInTurn(ctx, theirs[i], class, isMove)
		}
		if len(e.trial) == 1 {
			connect()
		} else {
			e.tasks.Go(connect)
		}
	}
	start := time.Now()
	var late <-chan time.Time
	for len(pending) > 0 {
		select {
		case o := <-outcomes:
			delete(pending, o.position)
			if o.err != nil {
				failed[o.position] = errs.Join(o.err, e.discard(o.position))
			} else if late == nil && isMove {
				// Where calls are slow or queued, the others are given as much longer.
				late = time.After(max(connectGrace, 2*time.Since(start)))
			}
		case <-late:
			for position := range pending {
				failed[position] = errSlow
				e.trial[position] = nil
			}
			e.tasks.Go(func() { e.closeWhenConnected(pending, outcomes) })
			return failed
		}
	}
	return failed
}

// discard closes one pair of the trial.
func (e *end) discard(position int) error {
	p := e.trial[position]
	e.trial[position] = nil
	return Path{p}.close()
}

// closeWhenConnected takes over the pairs that a move no longer waits for.
func (e *end) closeWhenConnected(pairs map[int]*Pair, outcomes <-chan connected) {
	for range pairs {
		o := <-outcomes
		if err := pairs[o.position].undo.Run(); err != nil {
			e.warnOfRelease(err)
		}
	}
}
