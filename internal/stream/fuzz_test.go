package stream

import (
	"errors"
	"io"
	"slices"
	"strings"
	"sync/atomic"
	"testing"

	"keel/internal/errs"
	"keel/internal/peer"
	"keel/internal/settings"
	"keel/internal/sock"
	"keel/internal/wire"
)

// said is how many bytes each honest end has sent when its peer begins to lie.
const said = 108

func script(markers ...marker) (b []byte) {
	for _, m := range markers {
		b = append(b, wire.Encode(&m)...)
	}
	return b
}

// recite writes data, says no more, and waits for the other end to close.
func recite(conn *sock.Conn, data []byte) {
	defer conn.Close()
	if conn.WriteAll(data[:min(len(data), 8<<10)]) == nil {
		conn.FD().StopWriting()
		_, _ = io.Copy(io.Discard, conn)
	}
}

// outcome drains a stream that a script has been recited to, and returns its error.
func outcome(s *Stream) error {
	for {
		s.In.staged = nil
		if n, _, _ := s.In.Fill(); n == 0 {
			return s.Err()
		}
	}
}

// lieToAcceptor plays a dialler that resumes with a script.
func lieToAcceptor(t tester, data []byte) error {
	accepting, dialling := newHost(t, nil, nil), newHost(t, nil, nil)
	s, offer := accepting.accept(t)
	first, err := dialling.node.DialStream(t.Context(), offer.Handle, 0)
	must(t, err)
	defer first.Close()
	must(t, first.WriteAll(make([]byte, said)))
	k := &talker{Stream: s, buffer: make([]byte, said)}
	await(t, "the send", func() (bool, error) { return k.say(said - 8) })
	await(t, "the bytes", func() (done bool, err error) {
		err = outcome(s)
		s.locked(func() { done = s.received == said })
		return done, err
	})
	second, err := dialling.node.DialStream(t.Context(), offer.Handle, 0)
	must(t, err)
	dialling.streams.Go(func() { recite(second, data) })
	await(t, "the handshake", func() (over bool, _ error) {
		s.locked(func() { over = s.arrivals.waiting == 0 })
		return over, nil
	})
	defer s.Close()
	return outcome(s)
}

// lieToDialler plays an acceptor that answers the first resumption with a script, and refuses the next.
func lieToDialler(t tester, data []byte) error {
	accepting := newHost(t, nil, nil)
	var sockets atomic.Int32
	offer := accepting.offer(t, func(socket peer.Stream) {
		switch sockets.Add(1) {
		case 1:
			_ = socket.Welcome(wire.Encode(&welcome{}))
			accepting.streams.Go(func() {
				_, _ = io.ReadFull(socket, make([]byte, said))
				recite(socket.Conn, make([]byte, said))
			})
		case 2:
			_ = socket.Welcome(wire.Encode(&welcome{resumes: true}))
			accepting.streams.Go(func() { recite(socket.Conn, data) })
		default:
			socket.Refuse()
		}
	})
	s := newHost(t, nil, settings.Env{"NCCL_KEEL_RECOVERY_TIMEOUT": "5"}).dial(t, offer, true)
	defer s.Close()
	k := &talker{Stream: s, buffer: make([]byte, said)}
	await(t, "the send", func() (bool, error) { return k.say(said - 8) })
	await(t, "the stream's end", func() (bool, error) { return outcome(s) != nil, nil })
	return s.Err()
}

var (
	diallersLies = map[string][]byte{
		"ToHaveSentLess":     script(marker{request, 1, said - 1, said}, marker{commit, 1, said - 1, said}),
		"ToHaveReceivedMore": script(marker{request, 1, said, said}, marker{commit, 1, said, said + 1}),
		"AHugeNumber":        script(marker{request, 1, said, said}, marker{commit, 1, said, 1<<64 - 1}),
	}
	acceptorsLies = map[string][]byte{
		"ToHaveSentLess":     script(marker{reply, 1, said - 1, said}, marker{confirm, 1, said - 1, said}),
		"ToHaveReceivedMore": script(marker{reply, 1, said, said + 1}),
		"AHugeNumber":        script(marker{reply, 1, said, 1<<64 - 1}),
	}
)

func TestAnImpossiblePositionIsAnError(t *testing.T) {
	check := func(t *testing.T, err error) {
		if !errors.Is(err, errs.Remote) || !strings.Contains(err.Error(), "impossible position") {
			t.Errorf("got %v", err)
		}
	}
	for name, data := range diallersLies {
		t.Run("TheDiallerClaims"+name, func(t *testing.T) { check(t, lieToAcceptor(t, data)) })
	}
	for name, data := range acceptorsLies {
		t.Run("TheAcceptorClaims"+name, func(t *testing.T) { check(t, lieToDialler(t, data)) })
	}
	t.Run("InALossReport", func(t *testing.T) {
		_, k, _ := oneWay(t, nil)
		check(t, k.Lose(Loss{Received: 1}))
	})
}

// Its sender has given the handshake up, and has since written more on the old socket.
func TestALateMarkerIsNoLie(t *testing.T) {
	if err := lieToAcceptor(t, script(marker{request, 1, said - 1, said})); err != nil {
		t.Errorf("a late request: %v", err)
	}
	if err := lieToDialler(t, script(marker{reply, 1, said - 1, said})); !errors.Is(err, ErrRefused) {
		t.Errorf("a late reply: got %v, want the refusal of the next dial", err)
	}
}

// FuzzResumption says anything to both ends. They must neither panic, hang nor leak.
func FuzzResumption(f *testing.F) {
	f.Add(slices.Concat(script(marker{request, 1, 2 * said, 0}, marker{commit, 1, 2 * said, said}), make([]byte, said)))
	f.Add(slices.Concat(script(marker{reply, 1, 2 * said, said}, marker{confirm, 1, 2 * said, said}), make([]byte, said)))
	f.Add(script(marker{reply, 1, said, 0}, marker{gone, 1, 0, 0}))
	f.Add(diallersLies["AHugeNumber"])
	f.Add(acceptorsLies["AHugeNumber"][:10])
	f.Fuzz(func(t *testing.T, data []byte) {
		for _, err := range []error{lieToAcceptor(t, data), lieToDialler(t, data)} {
			if err != nil && !errors.Is(err, errs.Remote) {
				t.Error(err)
			}
		}
	})
}

// FuzzOffer picks routes from any offer that parses. It dials none of them.
func FuzzOffer(f *testing.F) {
	h := newHost(f, nil, nil)
	f.Add(wire.Encode(h.offer(f, peer.Stream.Refuse)))
	f.Fuzz(func(t *testing.T, data []byte) {
		offer, err := ParseOffer(data)
		if err != nil {
			return
		}
		for _, r := range h.Routes([]int{0}, offer) {
			if len(r.alternatives(r.homePath(), broken)) == 0 {
				t.Error("a broken stream has no way to try")
			}
		}
	})
}
