package rdma

import (
	"context"
	"slices"
	"time"

	"keel/internal/clock"
	"keel/internal/cmem"
	"keel/internal/datapath"
	"keel/internal/errs"
	"keel/internal/fabric"
	"keel/internal/task"
	"keel/ncclnet/internal/comm"
	"keel/verbs"
)

// patience is how long a trial waits for proofs.
type patience struct {
	// grace is for couples that would be preferred to one that has worked.
	grace, total time.Duration
	// end, if set, cuts the waits of a search short.
	end clock.Instant
}

func (p patience) deadline() clock.Instant {
	if p.end != 0 {
		p.total = min(p.total, max(p.end.Sub(clock.Now()), firstProof))
	}
	return clock.Now().Add(p.total)
}

// verdict is what is known of an offered pair.
type verdict uint8

const (
	open verdict = iota
	works
	fails
)

// try builds and proves some couples. It leaves them in r.trial, and returns the
// positions of the best that work.
func (r *Receiver) try(ctx context.Context, cs []couple, wait patience, failed *failures) ([]byte, error) {
	r.drop()
	offer := &message{Kind: kindOffer, Patient: r.asked == 0}
	var tried []couple
	for _, c := range cs {
		p, err := r.newPair(r.Fabric.NICs[c.local.NIC], c.remote.NIC, r.qps)
		if err != nil {
			if err = r.excuse(c, err, failed); err != nil {
				return nil, err
			}
			continue
		}
		p.home = c.home
		r.trial, tried, offer.Halves = append(r.trial, p), append(tried, c), append(offer.Halves, r.half(p))
	}
	if tried == nil {
		return nil, nil
	}
	answer, err := r.ask(ctx, offer, kindAnswer)
	if err != nil {
		return nil, err
	}
	if r.offer = offer.Epoch; len(answer.Halves) != len(tried) {
		return nil, comm.Garbled(comm.ErrUnexpected)
	}
	verdicts := make([]verdict, len(tried))
	for i, p := range r.trial {
		if theirs := answer.Halves[i]; theirs.Why != "" {
			verdicts[i] = fails
			failed.add(tried[i], errs.Remote.Errorf("at the peer, %s", theirs.Why))
		} else if err := r.startProof(ctx, p, theirs, offer.Patient); err != nil {
			verdicts[i] = fails
			if err = r.excuse(tried[i], err, failed); err != nil {
				return nil, err
			}
		}
	}
	return r.judge(ctx, tried, verdicts, wait, failed)
}

// excuse notes why a couple could not be built. While connecting, a fault of this
// host is returned instead: another NIC would only hide it.
func (r *Receiver) excuse(c couple, err error, failed *failures) error {
	if r.path == nil && !fabric.Unreachable(err) {
		return err
	}
	failed.add(c, err)
	return nil
}

// startProof sends a full packet each way.
func (r *Receiver) startProof(ctx context.Context, p *pair, theirs half, patient bool) error {
	if err := r.connect(ctx, p, theirs, r.class, patient); err != nil {
		return err
	}
	size := min(proofSize, p.address.MaxMessage, theirs.Address.MaxMessage)
	for _, op := range [...]verbs.Opcode{verbs.Write, verbs.Read} {
		var w verbs.WR
		if w.Set(op, 0, cmem.AddrOf(r.block)+proofAt, p.block.LKey, theirs.Block+proofAt, theirs.Key, size); op == verbs.Read {
			w.Flags = verbs.Signaled
		}
		if err := p.qps[0].Post(w); err != nil {
			return err
		}
	}
	return nil
}

func (r *Receiver) judge(ctx context.Context, tried []couple, verdicts []verdict, wait patience, failed *failures) (keep []byte, err error) {
	deadline := wait.deadline()
	err = task.Poll(ctx, func() (bool, error) {
		// Reading the clock first gives every proof a last look after the deadline.
		late := clock.Now() > deadline
		for i, p := range r.trial {
			if verdicts[i] != open {
				continue
			}
			wc, ok, err := p.cq.Poll()
			switch {
			case err != nil:
				verdicts[i] = fails
				if err = r.excuse(tried[i], err, failed); err != nil {
					return false, err
				}
			case ok && wc.Status == verbs.Success:
				verdicts[i] = works
				if soon := clock.Now().Add(wait.grace); soon < deadline {
					deadline = soon
				}
			case ok:
				verdicts[i] = fails
				failed.add(tried[i], r.unproven(p, "failed with "+wc.Status.String()))
			case late:
				failed.add(tried[i], r.unproven(p, "got no answer"))
			}
		}
		var final bool
		keep, final = best(tried, verdicts)
		return final || late, r.listen()
	})
	return keep, err
}

func (r *Receiver) unproven(p *pair, outcome string) error {
	history := "which does not work now"
	if r.path == nil {
		history = fabric.NeverWorked
	}
	return errs.Remote.Errorf("a trial transfer %s on %s, %s", outcome, p.describe(0), history)
}

// best returns the home couples that work, or else the first other that does, and
// whether the open verdicts could change that.
func best(tried []couple, verdicts []verdict) (keep []byte, final bool) {
	final = true
	for i, c := range tried {
		if !c.home && len(keep) > 0 {
			break
		}
		if verdicts[i] == works {
			keep = append(keep, byte(i))
		}
		final = final && verdicts[i] != open
	}
	return keep, final
}

// search tries couples a batch at a time, until some work.
func (r *Receiver) search(ctx context.Context, home, others []couple, wait patience, failed *failures) ([]byte, error) {
	home, others = failed.usable(home), failed.usable(others)
	all := slices.Concat(home, others)
	for size := len(home) + firstSpares; len(all) > 0; size = datapath.MaxNICs {
		size = min(size, datapath.MaxNICs, len(all))
		if keep, err := r.try(ctx, all[:size], wait, failed); len(keep) > 0 || err != nil {
			return keep, err
		}
		all = all[size:]
	}
	return nil, nil
}

// searchWarily is search with the suspects as a last resort.
func (r *Receiver) searchWarily(ctx context.Context, home, others []couple, wait patience, failed *failures) ([]byte, error) {
	soundHome, suspectHome := r.history.sift(home)
	soundOthers, suspectOthers := r.history.sift(others)
	if keep, err := r.search(ctx, soundHome, soundOthers, wait, failed); len(keep) > 0 || err != nil {
		return keep, err
	}
	return r.search(ctx, suspectHome, suspectOthers, wait, failed)
}
