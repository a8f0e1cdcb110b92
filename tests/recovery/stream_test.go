package recovery

import (
	"bytes"
	"cmp"
	"math/rand/v2"

	"keel/ncclnet"
)

const (
	line    = 128 // of LL128
	largest = 70000
)

var (
	sizes = []int{0, 1, 8, 64, 128, 129, 1000, 1000, 4096, 9000, 9000, largest}
	// pattern has no zero byte. Each message is a stretch of it.
	pattern = func() []byte {
		b := make([]byte, 2*largest)
		for i := range b {
			b[i] = byte(1 + rand.IntN(255))
		}
		return b
	}()
	blank = make([]byte, largest+2*line)
)

// shape describes a stream. Its zero fields mean single buffers, 8 receives in flight and random sizes.
type shape struct {
	seed                         uint64
	receives, width, depth, size int
}

// message has a room of its own, at the same offset at both ends.
type message struct {
	offset, room, tag int
	payload           []byte
}

type pending[T any] struct {
	*ncclnet.Request
	of T
}

// stream is a connection and the checked traffic on it. A buffer is blanked as soon as
// its request has finished, so that a late write shows, and so does a late read.
type stream struct {
	*site
	tx       *ncclnet.Sender
	rx       *ncclnet.Receiver
	from, to *memory

	rng      *rand.Rand
	depth    int
	groups   [][]message // not yet posted
	unsent   []message
	sends    []pending[message]
	receives []pending[[]message]
	flushes  []*ncclnet.Request
	// delivered counts receives, and flushed the flushes that went to the NIC.
	delivered, flushed int
}

// connect returns a stream that has nothing to do yet.
func (s *site) connect() *stream {
	s.Helper()
	tx, rx, sendErr, receiveErr := s.tryConnect()
	s.ok(cmp.Or(receiveErr, sendErr))
	return &stream{site: s, tx: tx, rx: rx}
}

// plan registers fresh memory for more traffic. The last must have finished.
func (st *stream) plan(sh shape) *stream {
	st.Helper()
	st.rng, st.depth = rand.New(rand.NewPCG(sh.seed, 1)), cmp.Or(sh.depth, 8)
	end := 0
	for range sh.receives {
		group := make([]message, 1+st.rng.IntN(max(sh.width, 1)))
		for i := range group {
			size, start := cmp.Or(sh.size, sizes[st.rng.IntN(len(sizes))]), st.rng.IntN(largest)
			group[i] = message{end, (size/line + 1) * line, i, pattern[start : start+size]}
			end += group[i].room
		}
		st.groups = append(st.groups, group)
		for _, i := range st.rng.Perm(len(group)) {
			st.unsent = append(st.unsent, group[i])
		}
	}
	st.from, st.to = st.allocate(end), st.allocate(end)
	for _, m := range st.unsent {
		copy(st.from.bytes[m.offset:], m.payload)
	}
	st.ok(st.register(&st.tx.Conn, st.from))
	st.ok(st.register(&st.rx.Conn, st.to))
	return st
}

// stepSender makes a few calls, as NCCL's progress thread does.
func (st *stream) stepSender() error {
	for n := st.rng.IntN(4); n > 0 && len(st.unsent) > 0; n-- {
		m := st.unsent[0]
		r, err := st.tx.Send(st.from.buffer(m.offset, len(m.payload), m.tag))
		if err != nil {
			return err
		}
		if r != nil {
			st.unsent, st.sends = st.unsent[1:], append(st.sends, pending[message]{r, m})
		}
	}
	for len(st.sends) > 0 {
		var size [1]int
		if done, err := st.sends[0].Test(size[:]); !done {
			return err
		}
		m := st.sends[0].of
		st.assert(size[0] == len(m.payload), "a send of %d bytes reports %d", len(m.payload), size[0])
		clear(st.from.bytes[m.offset:][:m.room])
		st.sends = st.sends[1:]
	}
	return nil
}

func (st *stream) buffers(group []message, size func(message) int) (all []ncclnet.Buffer) {
	for _, m := range group {
		all = append(all, st.to.buffer(m.offset, size(m), m.tag))
	}
	return all
}

func (st *stream) stepReceiver() error {
	for n := st.rng.IntN(4); n > 0 && len(st.groups) > 0 && len(st.receives)+len(st.flushes) < st.depth; n-- {
		r, err := st.rx.Receive(st.buffers(st.groups[0], func(m message) int { return m.room })...)
		if err != nil {
			return err
		}
		if r != nil {
			st.groups, st.receives = st.groups[1:], append(st.receives, pending[[]message]{r, st.groups[0]})
		}
	}
	for len(st.flushes) > 0 {
		if done, err := st.flushes[0].Test(nil); err != nil {
			return err
		} else if !done {
			break
		}
		st.flushes = st.flushes[1:]
	}
	if len(st.receives) == 0 {
		return nil
	}
	var got [8]int
	if done, err := st.receives[0].Test(got[:]); !done {
		return err
	}
	group := st.receives[0].of
	for i, m := range group {
		room := st.to.bytes[m.offset:][:m.room]
		st.assert(got[i] == len(m.payload), "receive %d, buffer %d: %d bytes, want %d", st.delivered, i, got[i], len(m.payload))
		st.assert(bytes.Equal(room[:got[i]], m.payload) && isBlank(room[got[i]:]), "receive %d, buffer %d: its %d bytes are wrong", st.delivered, i, got[i])
		clear(room)
	}
	st.receives, st.delivered = st.receives[1:], st.delivered+1
	r, err := st.rx.Flush(st.buffers(group, func(m message) int { return len(m.payload) })...)
	if r != nil {
		st.flushes, st.flushed = append(st.flushes, r), st.flushed+1
	}
	return err
}

func isBlank(b []byte) bool {
	for ; len(b) > len(blank); b = b[len(blank):] {
		if !bytes.Equal(b[:len(blank)], blank) {
			return false
		}
	}
	return bytes.Equal(b, blank[:len(b)])
}

// step advances both ends, which are to meet no error.
func (st *stream) step() {
	if err := cmp.Or(st.stepReceiver(), st.stepSender()); err != nil {
		st.Fatalf("after %d receives: %v", st.delivered, err)
	}
}

func (st *stream) left() int {
	return len(st.groups) + len(st.unsent) + len(st.sends) + len(st.receives) + len(st.flushes)
}

// until runs the stream until it has reached a point. It does not pause while things move.
func (st *stream) until(what string, reached func() bool) {
	st.Helper()
	st.await(what, func() bool {
		for still := 0; still < 8 && !reached(); still++ {
			before := st.left()
			if st.step(); st.left() != before {
				still = 0
			}
		}
		return reached()
	})
}

// finish runs the stream to its end, and once more checks the buffers when the test ends.
func (st *stream) finish() {
	st.Helper()
	st.until("the end of the stream", func() bool { return st.left() == 0 })
	to := st.to
	st.Cleanup(func() {
		// Whatever still waits for a dead link would land now.
		if st.nic.Heal(); !isBlank(to.bytes) {
			st.Error("bytes landed in a buffer whose receive had finished")
		}
	})
}

// prove runs a short stream.
func (st *stream) prove() {
	st.Helper()
	st.plan(shape{seed: uint64(st.delivered), receives: 12, width: 3}).finish()
}

// failure runs the stream until both ends have failed.
func (st *stream) failure() (sendErr, receiveErr error) {
	st.Helper()
	st.await("both ends to fail", func() bool {
		if receiveErr == nil {
			receiveErr = st.stepReceiver()
		}
		if sendErr == nil {
			sendErr = st.stepSender()
		}
		return sendErr != nil && receiveErr != nil
	})
	return sendErr, receiveErr
}
