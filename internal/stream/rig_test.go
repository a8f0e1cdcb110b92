package stream

import (
	"context"
	"errors"
	"maps"
	"sync"
	"time"

	"keel/internal/ledger"
	"keel/internal/peer"
	"keel/internal/settings"
	"keel/internal/sock"
	"keel/internal/stat"
	"keel/internal/task"
)

// tester is what testing.T and rapid.T have in common.
type tester interface {
	Helper()
	Errorf(format string, args ...any)
	Fatalf(format string, args ...any)
	Cleanup(func())
	Context() context.Context
}

func must(t tester, err error) {
	t.Helper()
	if err != nil {
		t.Fatalf("%v", err)
	}
}

// await repeats check until it is done. Only a hang takes as long as its limit.
func await(t tester, what string, check func() (bool, error)) {
	t.Helper()
	ctx, cancel := context.WithTimeoutCause(t.Context(), time.Minute, errors.New("still waiting for "+what))
	defer cancel()
	// A check also moves the data, a little at a time, so only some are followed by a pause.
	const checksPerPause = 256
	must(t, task.Poll(ctx, func() (done bool, err error) {
		for i := 0; i < checksPerPause && !done && err == nil; i++ {
			done, err = check()
		}
		return done, err
	}))
}

// host is a hub on loopback, which must hold nothing when its test ends.
type host struct {
	*Hub
	ledger  *ledger.Ledger
	streams task.Group
}

func newHost(t tester, veto func(call string) error, extra settings.Env) *host {
	env := settings.Env{"NCCL_SOCKET_IFNAME": "lo", "NCCL_KEEL_STAT": "0"}
	maps.Copy(env, extra)
	s, _, err := settings.Load(env)
	must(t, err)
	list, err := sock.Interfaces(&s.Socket)
	must(t, err)
	interfaces := list.All
	l := &ledger.Ledger{Veto: veto}
	node := peer.NewNode(s, l, nil, sock.Chosen(interfaces))
	h := &host{Hub: NewHub(s, l, nil, node, new(stat.Monitor), interfaces, []int{0}), ledger: l}
	h.streams = task.Group{Ledger: l, Panicked: func(err error) { t.Errorf("%v", err) }}
	t.Cleanup(func() {
		h.streams.Wait()
		must(t, errors.Join(h.Close(), node.Close()))
		if held := l.Held(); len(held) > 0 {
			t.Errorf("still held: %v", held)
		}
	})
	return h
}

func (h *host) config() Config {
	return Config{Name: func() string { return "test" }, Tasks: &h.streams, Stage: 4 << 10}
}

// offer passes sockets to take until the test ends.
func (h *host) offer(t tester, take func(peer.Stream)) *Offer {
	var mu sync.Mutex
	open := true
	offer, err := h.Offer([]int{0}, func(socket peer.Stream) {
		mu.Lock()
		defer mu.Unlock()
		if open {
			take(socket)
		} else {
			socket.Refuse()
		}
	})
	must(t, err)
	t.Cleanup(func() {
		mu.Lock()
		defer mu.Unlock()
		open = false
	})
	return offer
}

// accept returns a stream that takes every socket of an offer.
func (h *host) accept(t tester) (*Stream, *Offer) {
	s := h.Accept(h.config(), []int{0})
	t.Cleanup(s.Close)
	return s, h.offer(t, func(socket peer.Stream) { s.Take(socket) })
}

func (h *host) dial(t tester, o *Offer, answered bool) *Stream {
	config := h.config()
	config.Answered = answered
	s, err := h.Routes([]int{0}, o)[0].Dial(t.Context(), config, 0, h.node.DialStream)
	must(t, err)
	t.Cleanup(s.Close)
	return s
}

// report does what an engine's control channel does.
func report(from, to *Stream) error {
	if loss, lost := from.Loss(); lost {
		return to.Lose(loss)
	}
	return nil
}
