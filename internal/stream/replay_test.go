package stream

import (
	"bytes"
	"encoding/binary"
	"errors"
	"fmt"
	"math/rand/v2"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"go.uber.org/goleak"
	"golang.org/x/sys/unix"
	"pgregory.net/rapid"

	"keel/internal/cmem"
	"keel/internal/errs"
	"keel/internal/settings"
	"keel/internal/sock"
	"keel/tests/seed"
	"keel/tests/sever"
)

func TestMain(m *testing.M) { goleak.VerifyTestMain(m) }

const largestMessage = 256 << 10

// noise is what messages are cut from: message i starts at byte i.
var noise = sync.OnceValue(func() []byte {
	b := make([]byte, 2*largestMessage)
	_, _ = rand.NewChaCha8([32]byte{}).Read(b)
	return b
})

func buffer(t tester) []byte {
	b, err := cmem.Map(nil, largestMessage)
	must(t, err)
	t.Cleanup(func() { must(t, cmem.Unmap(nil, b)) })
	return b
}

// talker sends numbered messages from one buffer, which it spoils as soon as it has it back.
type talker struct {
	*Stream
	buffer []byte
	sent   int
	// ends holds where each message ends, including one that is on its way.
	ends []Position
}

// say goes on with the next message, and reports whether that has been sent.
func (k *talker) say(size int) (bool, error) {
	if len(k.ends) == k.sent {
		payload := k.buffer[:copy(k.buffer, noise()[k.sent:][:size])]
		header := binary.LittleEndian.AppendUint64(nil, uint64(k.sent)<<32|uint64(size))
		k.ends = append(k.ends, k.Out.Add(header, sock.SpanOf(payload)))
	}
	done, err := k.Out.Flush()
	if !done || !k.Reclaim(k.ends[k.sent], false) {
		return false, err
	}
	clear(k.buffer[:size])
	k.sent++
	return true, nil
}

// listener checks each message of a talker.
type listener struct {
	*Stream
	buffer  []byte
	heard   int
	payload []byte // nil between messages
}

func (l *listener) listen() error {
	for {
		var header [8]byte
		if l.payload == nil && l.In.Header(header[:]) {
			size, number := binary.LittleEndian.Uint32(header[:]), binary.LittleEndian.Uint32(header[4:])
			if int(number) != l.heard || size > largestMessage {
				return fmt.Errorf("message %d has the number %d, and %d bytes", l.heard, number, size)
			}
			l.payload = l.buffer[:size]
			l.In.Expect(sock.SpanOf(l.payload))
		}
		if l.payload != nil && l.In.Payload() {
			if !bytes.Equal(l.payload, noise()[l.heard:][:len(l.payload)]) {
				return fmt.Errorf("message %d is damaged", l.heard)
			}
			l.heard++
			l.payload = nil
			continue
		}
		if n, _, err := l.In.Fill(); n == 0 {
			return err
		}
	}
}

// cut is a fault that strikes just before some write to a socket, be it of data, of a greeting or of a handshake.
type cut struct {
	// After counts the writes since the last cut.
	After int
	// Keep is how many bytes of that write arrive.
	Keep int
}

// saboteur makes cuts, one after another.
type saboteur struct {
	mu       sync.Mutex
	cuts     []cut
	breaking sync.WaitGroup
}

func (s *saboteur) veto(call string) error {
	s.mu.Lock()
	defer s.mu.Unlock()
	if call != "send" || len(s.cuts) == 0 {
		return nil
	}
	s.cuts[0].After--
	if s.cuts[0].After >= 0 {
		return nil
	}
	finish := sever.Cut(s.cuts[0].Keep)
	s.cuts = s.cuts[1:]
	s.breaking.Go(func() {
		time.Sleep(time.Millisecond)
		finish()
	})
	return nil
}

func (s *saboteur) arm(cuts []cut) {
	s.mu.Lock()
	defer s.mu.Unlock()
	s.cuts = cuts
}

func (s *saboteur) disarm() {
	s.arm(nil)
	s.breaking.Wait()
}

func cases() int {
	if testing.Short() {
		return 40
	}
	return 200
}

func TestAStreamThatIsCutAtAnyByteDeliversEachMessageOnce(t *testing.T) {
	size := rapid.OneOf(rapid.IntRange(0, 64), rapid.IntRange(0, 2*LeastLoan), rapid.IntRange(0, largestMessage))
	anyCut := rapid.Custom(func(t *rapid.T) cut {
		// A resumption takes six writes, of which the longest has about a hundred bytes.
		return cut{rapid.IntRange(0, 9).Draw(t, "after"), rapid.OneOf(rapid.IntRange(0, markerSize), rapid.IntRange(0, 60000)).Draw(t, "keep")}
	})
	var resumed atomic.Uint64
	seed.Check(t, cases(), func(t *rapid.T) {
		sizes := rapid.SliceOfN(size, 1, 24).Draw(t, "sizes")
		answered := rapid.Bool().Draw(t, "answered")
		// A receiver that is late has acknowledged bytes in the socket that breaks.
		readEvery := rapid.SampledFrom([]int{1, 1, 50}).Draw(t, "read every")
		var s saboteur
		acceptor, offer := newHost(t, s.veto, nil).accept(t)
		dialler := newHost(t, s.veto, nil).dial(t, offer, answered)
		s.arm(rapid.SliceOfN(anyCut, 1, 6).Draw(t, "cuts"))
		defer s.disarm()

		asker, askee := &talker{Stream: dialler, buffer: buffer(t)}, &listener{Stream: acceptor, buffer: buffer(t)}
		replier, repliee := &talker{Stream: acceptor, buffer: buffer(t)}, &listener{Stream: dialler, buffer: buffer(t)}
		defer dialler.Close() // before its buffer goes
		defer acceptor.Close()
		turn := 0
		await(t, "the messages", func() (_ bool, err error) {
			if asker.sent < len(sizes) {
				_, err = asker.say(sizes[asker.sent])
			}
			turn++
			if turn%readEvery == 0 {
				err = errors.Join(err, askee.listen())
			}
			if !answered {
				return askee.heard == len(sizes), errors.Join(err, report(acceptor, dialler))
			}
			if replier.sent < askee.heard {
				_, failure := replier.say(sizes[len(sizes)-1-replier.sent])
				err = errors.Join(err, failure)
			}
			err = errors.Join(err, repliee.listen())
			if repliee.heard > 0 {
				dialler.Answer(asker.ends[repliee.heard-1])
			}
			return repliee.heard == len(sizes), err
		})
		resumed.Add(dialler.Report().Recoveries)
	})
	if resumed.Load() == 0 {
		t.Error("no stream was resumed")
	}
}

// oneWay returns the ends of a stream that nothing flows back on.
func oneWay(t *testing.T, env settings.Env) (*host, *talker, *listener) {
	from, to := buffer(t), buffer(t)
	acceptor, offer := newHost(t, nil, env).accept(t)
	sending := newHost(t, nil, env)
	return sending, &talker{Stream: sending.dial(t, offer, false), buffer: from}, &listener{Stream: acceptor, buffer: to}
}

func TestReplayHoldsASendBufferAtMostAndNothingWhenIdle(t *testing.T) {
	const sendBuffer = 256 << 10
	for _, size := range []int{100, LeastLoan, largestMessage / 2} {
		t.Run(fmt.Sprint(size), func(t *testing.T) {
			h, k, l := oneWay(t, settings.Env{"NCCL_SOCKET_SNDBUF": fmt.Sprint(sendBuffer), "NCCL_SOCKET_RCVBUF": "65536"})
			// The kernel doubles what it is asked for, and finishes a segment that it has begun.
			most := int64(2*sendBuffer/blockSize + 4)
			for range 4 {
				// Each send that the kernel takes finishes, although the receiver makes no call.
				await(t, "the socket to fill", func() (bool, error) {
					_, err := k.say(size)
					if blocks := h.ledger.Held()["memory"]; blocks > most {
						return false, fmt.Errorf("%d blocks are held after %d messages, want at most %d", blocks, k.sent, most)
					}
					return !k.Out.Idle(), err
				})
				await(t, "the messages", func() (bool, error) {
					_, err := k.say(size)
					return l.heard >= k.sent-1 && len(k.ends) == k.sent, errors.Join(err, l.listen())
				})
			}
			await(t, "the blocks to be unmapped", func() (bool, error) { return h.ledger.Held()["memory"] == 0, l.listen() })
		})
	}
}

func TestBytesThatWereAcknowledgedAndLostAreAnError(t *testing.T) {
	_, k, l := oneWay(t, nil)
	await(t, "the send", func() (bool, error) { return k.say(100) })
	await(t, "its acknowledgement", func() (bool, error) {
		load, _ := k.Load(true)
		return load.Acknowledged == k.ends[0], nil
	})
	for _, s := range sever.Sockets() {
		s.Forget()
	}
	var err error
	await(t, "the error", func() (bool, error) {
		err = report(l.Stream, k.Stream)
		return err != nil, l.listen()
	})
	if !errors.Is(err, errs.Remote) || !strings.Contains(err.Error(), "byte 0 was acknowledged and never delivered") {
		t.Errorf("got %v", err)
	}
}

func TestWithoutReplayNothingIsKeptAndAResetIsAnError(t *testing.T) {
	h, k, _ := oneWay(t, settings.Env{"NCCL_KEEL_RECOVERY_TIMEOUT": "0"})
	await(t, "the send", func() (bool, error) { return k.say(100) })
	if blocks := h.ledger.Held()["memory"]; blocks != 0 {
		t.Errorf("%d blocks are held", blocks)
	}
	sever.Cut(0)()
	if _, err := k.say(100); !errors.Is(err, unix.EPIPE) {
		t.Errorf("got %v", err)
	}
}
