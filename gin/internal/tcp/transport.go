package tcp

import (
	"context"
	"errors"
	"fmt"
	"sync"
	"time"

	"keel/gin/internal/engine"
	"keel/internal/datapath"
	"keel/internal/errs"
	"keel/internal/peer"
	"keel/internal/sock"
	"keel/internal/stream"
	"keel/internal/task"
	"keel/internal/wire"
)

// lastWords bounds how long closing lets a target acknowledge what it has applied.
const lastWords = 100 * time.Millisecond

// Transport implements [engine.Transport].
type Transport struct {
	spec   *engine.Spec
	domain *Domain
	offer  *stream.Offer
	ctx    context.Context
	cancel context.CancelFunc
	tasks  task.Group

	// The owner word guards these.
	links []*originLink // by peer; nil if it is none
	busy  []*originLink

	shunned []bool  // by peer; the domain's lock guards it
	served  []tally // by peer

	attendance attendance
	// serving counts the targets' goroutines.
	serving sync.WaitGroup

	mu sync.Mutex
	// targets is by the label of their streams, and nil once closed. One that has failed stays, to refuse its origin.
	targets map[uint64]*target
}

// NewTransport implements [engine.Domain].
func (d *Domain) NewTransport(s *engine.Spec) (_ engine.Transport, err error) {
	tr := &Transport{spec: s, domain: d, links: make([]*originLink, s.Ranks), shunned: make([]bool, s.Ranks), targets: map[uint64]*target{}}
	tr.served = make([]tally, s.Ranks)
	tr.tasks = task.Group{Ledger: s.Instance.Ledger, Panicked: tr.panicked}
	tr.offer, err = s.Instance.Streams.Offer(s.Device.Members, tr.arrive)
	if err != nil {
		return nil, err
	}
	s.Data.Anchor().Handler = tr
	tr.ctx, tr.cancel = context.WithCancel(context.Background())
	return tr, nil
}

// panicked logs at once, since a rank that is only a target makes no call that would.
func (tr *Transport) panicked(err error) {
	tr.spec.Instance.Log.Warnf("%v", tr.spec.Data.Anchor().Named(err))
	tr.spec.Data.Anchor().Fail(err)
}

// Offer implements [engine.Transport].
func (tr *Transport) Offer(int) wire.Message { return tr.offer }

// Connect implements [engine.Transport]. Streams are dialled on first use, so that
// descriptors grow only with the peers that are really used.
func (tr *Transport) Connect(_ context.Context, peer int, offer []byte) error {
	parsed, err := stream.ParseOffer(offer)
	if err != nil {
		return errs.Remote.Errorf("its offer is damaged: %w", err)
	}
	tr.links[peer] = &originLink{peer: peer, offer: parsed}
	return nil
}

// Route implements [engine.Transport].
func (tr *Transport) Route(peer int) (nic, peerNIC string) {
	r := tr.report(peer)
	return r.NIC, r.PeerNIC
}

// Recovery implements [engine.Recovering].
func (tr *Transport) Recovery(peer int) (state string, recoveries uint64) {
	r := tr.report(peer)
	return r.State(), r.Recoveries + tr.links[peer].recovered.Load()
}

func (tr *Transport) report(peer int) stream.Report {
	l := tr.links[peer]
	var reports []stream.Report
	for _, s := range l.streams() {
		reports = append(reports, s.Report())
	}
	if reports != nil {
		return stream.Combine(reports)
	}
	return stream.Report{NIC: tr.spec.Device.Name, PeerNIC: l.offer.Handle.Addrs[0].Addr().String()}
}

// Shun implements [engine.Transport].
func (tr *Transport) Shun(peer int) {
	tr.domain.mu.Lock()
	defer tr.domain.mu.Unlock()
	tr.shunned[peer] = true
	tr.domain.endLoans()
}

// arrive takes a socket that an origin has dialled, for a new stream or for one to resume.
func (tr *Transport) arrive(socket peer.Stream) {
	tr.mu.Lock()
	defer tr.mu.Unlock()
	if t := tr.targets[socket.Label]; t != nil {
		t.stream.Take(socket)
		return
	}
	extra := socket.Label >= uint64(tr.spec.Ranks)
	if tr.targets == nil || extra && len(tr.targets) >= 2*datapath.MaxNICs*tr.spec.Ranks {
		socket.Refuse()
		return
	}
	t := &target{transport: tr, origin: int(socket.Label % uint64(tr.spec.Ranks))}
	t.stream = tr.spec.Instance.Streams.Accept(stream.Config{Tasks: &tr.tasks, Stage: stageSize, Extra: extra}, tr.spec.Device.Members)
	if !t.stream.Take(socket) {
		return
	}
	tr.targets[socket.Label] = t
	tr.serving.Add(1)
	tr.tasks.Go(func() {
		defer tr.serving.Done()
		if errors.Is(tr.serve(t), errFarewell) && extra {
			tr.mu.Lock()
			defer tr.mu.Unlock()
			delete(tr.targets, socket.Label)
		}
	})
}

// serve runs a target until its stream has ended for good, and returns why.
func (tr *Transport) serve(t *target) error {
	defer tr.domain.enrol(t.stream)()
	defer t.stream.Close()
	// The origin learns of any failure from the stream's end, but not of its cause.
	err := t.serve()
	switch {
	case sock.Local(err):
		tr.spec.Instance.Log.Warnf("%s: serving rank %d at %s: %v; its operations on this rank will fail, see dmesg", tr.spec.Data.Anchor().Name(), t.origin, t.stream.Report().PeerNIC, err)
		// An exchange with that rank must not wait for what cannot arrive.
		tr.Halt(tr.spec.Position(0, t.origin), fmt.Errorf("serving rank %d failed on this host: %w; see dmesg", t.origin, err), true)
	case errors.As(err, new(errs.Class)):
		tr.spec.Instance.Log.Warnf("%s: serving rank %d at %s: %v", tr.spec.Data.Anchor().Name(), t.origin, t.stream.Report().PeerNIC, err)
	}
	return err
}

// closeTargets lets them acknowledge what they have applied, if their streams take that soon.
func (tr *Transport) closeTargets() {
	tr.mu.Lock()
	targets := tr.targets
	tr.targets = nil
	tr.mu.Unlock()
	for _, t := range targets {
		t.stream.StopReading()
		t.stream.Abandon()
	}
	overdue := time.AfterFunc(lastWords, func() {
		for _, t := range targets {
			t.stream.Close()
		}
	})
	defer overdue.Stop()
	tr.serving.Wait()
}

// Close implements [engine.Transport].
func (tr *Transport) Close() error {
	tr.spec.Instance.Node.Withdraw(tr.offer.Handle.Token)
	tr.cancel()
	tr.closeTargets()
	tr.awaitConfirmations()
	tr.spec.Locked(func() {
		for _, l := range tr.links {
			if l != nil {
				l.close()
			}
		}
	})
	tr.tasks.Wait()
	for _, l := range tr.links {
		if l != nil && l.unwatch != nil {
			l.unwatch()
		}
	}
	return nil
}
