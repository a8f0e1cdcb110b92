package tcp

// The way of an operation at its target:
//
//  1. fill reads requests into the stream's stage, and the rest of a large put straight into its window.
//  2. apply checks each request against the windows, copies its data, and then adds to its signal.
//  3. flush sends one reply for all that has been applied, or the data of a get.
//
// No step waits, so whoever holds the lock can take them: the target's goroutine, or a caller that
// would otherwise spin (attend.go). The stream delivers each byte once, so each operation is applied once.

import (
	"errors"
	"math"
	"sync"
	"sync/atomic"

	"keel/internal/cmem"
	"keel/internal/datapath"
	"keel/internal/sock"
	"keel/internal/stream"
)

const stageSize = 16 << 10

var (
	errRefused  = errors.New("an operation lies outside every window")
	errFarewell = errors.New("the origin has given the stream back")
	errShunned  = errors.New("this rank has given the origin up")
)

// phase is how far a target has got with its request.
type phase uint8

const (
	betweenRequests phase = iota
	receivingData
	// sendingData has a part of a window in the stream's batch.
	sendingData
)

// target applies the operations of one stream.
type target struct {
	transport *Transport
	origin    int
	stream    *stream.Stream
	// active says that the context's attendance lists it, whose lock guards idleLooks.
	active    atomic.Bool
	idleLooks int

	// mu guards the rest, and the stream's reader and writer. It is taken before the domain's.
	mu sync.Mutex
	request
	phase phase
	// done counts the operations that are applied and not acknowledged.
	done uint64
	// doneBytes is the data of those, and awaited says that one of them is not eager.
	doneBytes uint64
	awaited   bool
	// lent says that the stream may repeat a get's data from its window.
	lent bool
	// err is why the target applies no more.
	err error
}

// serve is the target's goroutine. It returns why the stream has ended.
func (t *target) serve() error {
	var ended, blocked bool
	// The attempt is done when there is something else to wait for.
	attempt := func() (bool, error) {
		t.mu.Lock()
		defer t.mu.Unlock()
		if t.advance(math.MaxInt) {
			t.transport.attendance.add(t)
			t.transport.spec.Wake.Raise()
		}
		t.sendWithheld()
		wasBlocked := blocked
		ended, blocked = t.err != nil, !t.stream.Out.Idle()
		return ended || blocked != wasBlocked, nil
	}
	for !ended {
		await := t.stream.AwaitInput
		if blocked {
			await = t.stream.AwaitOutput
		}
		_ = await(attempt) // the attempt leaves its error in t.err
	}
	t.sendLastReplies()
	return t.err
}

// sendLastReplies acknowledges what was applied, so that closing fails none of it.
func (t *target) sendLastReplies() {
	if t.phase == sendingData {
		return
	}
	t.acknowledge()
	if errors.Is(t.err, errRefused) {
		t.reply(reply{kind: replyRefused}, sock.Span{})
	}
	_ = t.stream.Out.Drain() // the origin learns of a failure from the stream's end
}

// advance goes on until the stream takes or brings no more, or has been read so many times. It
// reports whether anything has come. It needs t.mu.
func (t *target) advance(reads int) (moved bool) {
	for t.err == nil {
		if !t.stream.Out.Idle() && !t.flush() {
			break
		}
		t.err = t.apply()
		if t.awaited || t.done >= mostWithheld {
			t.acknowledge()
		}
		if t.err != nil || !t.stream.Out.Idle() {
			continue
		}
		if reads == 0 || !t.fill() {
			break
		}
		reads--
		moved = true
	}
	return moved
}

// sendWithheld acknowledges the eager puts that advance has not. It needs t.mu.
func (t *target) sendWithheld() {
	if t.done > 0 && t.err == nil && t.stream.Out.Idle() {
		t.acknowledge()
		t.flush()
	}
}

// fill reports whether anything has come.
func (t *target) fill() bool {
	var n int
	read := func() { n, _, t.err = t.stream.In.Fill() }
	if t.phase != receivingData {
		read()
	} else if refused := t.guarded(read); refused != nil {
		t.err = refused
	}
	return n > 0
}

// flush reports whether the stream has taken all replies.
func (t *target) flush() (done bool) {
	write := func() { done, t.err = t.stream.Out.Flush() }
	if t.phase != sendingData {
		write()
	} else if refused := t.guarded(write); refused != nil {
		t.err = refused
	} else if done {
		t.phase = betweenRequests
	}
	return done && t.err == nil
}

// apply uses up what is staged, unless it comes to a get.
func (t *target) apply() error {
	for t.phase != sendingData {
		if t.phase == betweenRequests {
			if !t.stream.In.Header(cmem.BytesOf(&t.request)) {
				return nil
			}
			if err := t.begin(); err != nil {
				return err
			}
			continue
		}
		if err := t.guarded(t.land); err != nil || t.phase == receivingData {
			return err
		}
	}
	return nil
}

// begin acts on a new request.
func (t *target) begin() error {
	switch {
	case t.kind == datapath.Get && t.size > 0:
		if err := t.guarded(func() {}); err != nil {
			return err
		}
		t.acknowledge()
		t.reply(reply{replyData, t.size}, sock.Span{Addr: t.at, Size: t.size})
		t.transport.served[t.origin].add(t.size, 1)
		t.phase = sendingData
		t.lent = t.lent || t.size >= stream.LeastLoan
	case t.kind == datapath.Get, t.kind == datapath.Put:
		// Data that is repeated must be what its get saw, and not what this put or its signal brings about.
		if t.lent {
			t.stream.ReclaimAll()
			t.lent = false
		}
		t.stream.In.Expect(sock.Span{Addr: t.at, Size: t.size})
		t.phase = receivingData
	case t.kind == farewell:
		return errFarewell
	default:
		return errRefused
	}
	return nil
}

// land copies what is staged of a put, and finishes it if that is all. It must be guarded.
func (t *target) land() {
	if !t.stream.In.Payload() {
		return
	}
	if t.signals != 0 {
		cmem.Add(t.signalAt, t.value)
	}
	t.done++
	t.doneBytes += t.size
	t.awaited = t.awaited || t.eager == 0
	t.phase = betweenRequests
}

// guarded runs f if the operation's windows exist, and keeps them until it has returned.
func (t *target) guarded(f func()) error {
	d := t.transport.domain
	d.mu.RLock()
	defer d.mu.RUnlock()
	switch {
	case t.transport.shunned[t.origin]:
		return errShunned
	case t.size > 0 && !d.allows(t.key, t.at, t.size, t.kind != datapath.Get):
		return errRefused
	case t.signals != 0 && (t.signalAt%8 != 0 || !d.allows(t.signalKey, t.signalAt, 8, true)):
		return errRefused
	}
	f()
	return nil
}

func (t *target) acknowledge() {
	if t.done > 0 {
		t.reply(reply{replyDone, t.done}, sock.Span{})
		t.transport.served[t.origin].add(t.doneBytes, t.done)
		t.done, t.doneBytes = 0, 0
		t.awaited = false
	}
}

func (t *target) reply(r reply, data sock.Span) { t.stream.Out.Add(cmem.BytesOf(&r), data) }

// tally is what the targets of one origin have served. It changes once for each reply.
type tally struct{ bytes, operations atomic.Uint64 }

func (t *tally) add(bytes, operations uint64) {
	t.bytes.Add(bytes)
	t.operations.Add(operations)
}

// Served implements [engine.Counting].
func (tr *Transport) Served(peer int) (bytes, operations uint64) {
	return tr.served[peer].bytes.Load(), tr.served[peer].operations.Load()
}
