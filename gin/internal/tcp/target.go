package tcp

import (
	"errors"

	"keel/internal/cmem"
	"keel/internal/datapath"
	"keel/internal/errs"
	"keel/internal/sock"
)

const stageSize = 16 << 10

var (
	errRefused = errors.New("an operation lies outside every window")
	errShunned = errors.New("this rank has given the origin up")
)

// target applies one origin's operations.
type target struct {
	domain  *Domain
	shunned *bool
	send    sock.Mover
	// The functions are made once, so that serving allocates nothing.
	receive, transmit func() error

	request
	// rest is what is left of the operation's memory.
	rest sock.Span
	// done counts the operations that are applied and not acknowledged.
	done  uint64
	reply reply
	spans [2]sock.Span

	stage  [stageSize]byte
	staged []byte
}

// serve applies the operations that arrive on conn, until it ends.
func (d *Domain) serve(conn *sock.Conn, shunned *bool) error {
	t := &target{domain: d, shunned: shunned, send: conn.Sender(nil)}
	t.receive, t.transmit = conn.OnReadable(t.tryReceive), conn.OnWritable(t.tryTransmit)
	var err error
	for err == nil {
		err = t.step()
	}
	// What was applied is acknowledged even now, so that closing fails none of it.
	last := t.acknowledge()
	if errors.Is(err, errRefused) && last == nil && t.kind != datapath.Get {
		last = t.answer(reply{kind: replyRefused})
	}
	return errs.Join(err, last)
}

func (t *target) step() error {
	for len(t.staged) < requestSize {
		if err := t.await(); err != nil {
			return err
		}
	}
	t.staged = t.staged[copy(cmem.BytesOf(&t.request), t.staged):]
	err := errRefused
	if t.kind == datapath.Put || t.kind == datapath.Get {
		err = t.guarded(func() {})
	}
	if err != nil {
		t.kind = datapath.Free
		return err
	}
	if t.kind == datapath.Get && t.size > 0 {
		return t.get()
	}
	t.rest = sock.Span{Addr: t.at, Size: t.size}
	err = t.guarded(func() { t.rest, t.staged = t.rest.Fill(t.staged) })
	for err == nil && t.rest.Size > 0 {
		err = t.await()
	}
	if err == nil && t.signals != 0 {
		err = t.guarded(func() { cmem.Add(t.signalAt, t.value) })
	}
	if err == nil {
		t.done++
	}
	return err
}

// guarded runs f if the operation's windows exist, and keeps them until it has returned.
func (t *target) guarded(f func()) error {
	d := t.domain
	d.mu.RLock()
	defer d.mu.RUnlock()
	if *t.shunned {
		return errShunned
	}
	if t.size > 0 && !d.allows(t.key, t.at, t.size, t.kind != datapath.Get) || t.signals != 0 && (t.signalAt%8 != 0 || !d.allows(t.signalKey, t.signalAt, 8, true)) {
		return errRefused
	}
	f()
	return nil
}

// await acknowledges what has been applied, and waits for more.
func (t *target) await() error {
	if err := t.acknowledge(); err != nil {
		return err
	}
	return t.receive()
}

// tryReceive reads into the rest of a put, and then into the stage.
func (t *target) tryReceive(fd sock.FD) (done bool, err error) {
	kept, n := copy(t.stage[:], t.staged), 0
	t.spans = [2]sock.Span{t.rest, sock.SpanOf(t.stage[kept:])}
	read := func() { n, err = fd.Receive(sock.Advance(t.spans[:], 0)) }
	if t.rest.Size == 0 {
		read()
	} else if refused := t.guarded(read); refused != nil {
		return false, refused
	}
	direct := min(uint64(n), t.rest.Size)
	t.rest, t.staged = t.rest.After(direct), t.stage[:kept+n-int(direct)]
	return n > 0, err
}

func (t *target) get() error {
	if err := t.acknowledge(); err != nil {
		return err
	}
	t.reply = reply{replyData, t.size}
	t.spans = [2]sock.Span{sock.SpanOf(cmem.BytesOf(&t.reply)), {Addr: t.at, Size: t.size}}
	return t.transmit()
}

// tryTransmit writes what the socket takes of a get's reply.
func (t *target) tryTransmit(fd sock.FD) (done bool, err error) {
	for n := 1; n > 0 && t.spans[1].Size > 0; {
		if refused := t.guarded(func() { n, err = fd.Send(t.spans[:]) }); refused != nil {
			return false, refused
		}
		head := min(uint64(n), t.spans[0].Size)
		t.spans = [2]sock.Span{t.spans[0].After(head), t.spans[1].After(uint64(n) - head)}
	}
	return t.spans[1].Size == 0, err
}

func (t *target) acknowledge() error {
	n := t.done
	if t.done = 0; n == 0 {
		return nil
	}
	return t.answer(reply{replyDone, n})
}

func (t *target) answer(r reply) error {
	t.reply = r
	t.spans[0] = sock.SpanOf(cmem.BytesOf(&t.reply))
	return t.send(t.spans[:1])
}
