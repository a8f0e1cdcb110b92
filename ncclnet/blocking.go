package ncclnet

// A message of SendBytes travels as several sends:
//
//  1. The first holds a header with the message's size, and as much of the message as fits. Both
//     ends copy it through a buffer of the connection's, so a small message needs no registration.
//  2. The rest moves in chunks, straight between the users' slices. Each chunk is registered while
//     those before it move, and only a few at a time, so any size fits a limit on locked memory.

import (
	"context"
	"encoding/binary"
	"errors"
	"io"
	"math"

	"keel/internal/cmem"
	"keel/internal/datapath"
	"keel/internal/errs"
	"keel/internal/ledger"
	"keel/internal/mem"
	"keel/internal/task"
)

// The two ends agree on the sizes, so those are part of the wire version.
const (
	// headerMagic tells a header from a message that was sent with [Sender.Send].
	headerMagic = "KEELMSG1"
	headerSize  = len(headerMagic) + 8
	firstSize   = 32 << 10
	chunkSize   = 1 << 20
	// chunksInFlight keeps within Linux's default limit on locked memory, which is 8 MiB.
	chunksInFlight = 4
)

// DialContext is [Net.Dial], and waits until the connection is ready.
func (n *Net) DialContext(ctx context.Context, device int, to Handle, o DialOptions) (*Sender, error) {
	if ctx.Err() != nil {
		return nil, context.Cause(ctx)
	}
	s, err := n.Dial(device, to, o)
	if err != nil {
		return nil, err
	}
	if err := task.Poll(ctx, s.Connected); err != nil {
		return nil, errs.Join(err, s.Close())
	}
	return s, nil
}

// AcceptContext waits for a connection, for as long as ctx lasts. After a
// [SetupError], which concerns one sender, the listener can be used again.
func (l *Listener) AcceptContext(ctx context.Context) (r *Receiver, err error) {
	err = task.Poll(ctx, func() (_ bool, err error) {
		r, err = l.accept(0)
		return r != nil, err
	})
	return r, err
}

// SendBytes sends b as one message, for [Receiver.ReceiveBytes]. It may wait until that
// is called. Once it has returned, b is the caller's again. It only reads b.
//
// If ctx ends after the message has begun to move, the connection fails.
func (s *Sender) SendBytes(ctx context.Context, b []byte) error {
	m, err := s.takeTurn(ctx)
	if err != nil {
		return err
	}
	defer m.endTurn()
	if err := s.Err(); err != nil {
		return err
	}
	var size int
	err = s.withFirst(func(first []byte) {
		copy(first, headerMagic)
		binary.LittleEndian.PutUint64(first[len(headerMagic):], uint64(len(b)))
		size = headerSize + copy(first[headerSize:], b)
	})
	if err == nil {
		_, err = s.moveFirst(ctx, datapath.Send, size)
	}
	if err == nil {
		err = s.moveChunks(ctx, datapath.Send, b[size-headerSize:])
	} else if m.request == nil {
		return err // nothing has left
	}
	m.request = nil
	return s.abortOn(err)
}

// ReceiveBytes waits for the next message of [Sender.SendBytes], puts it at the start
// of b, and returns its size. The error is [io.EOF] if the sender has closed instead,
// and matches [io.ErrUnexpectedEOF] if it has closed within the message.
//
// If b is too short, it returns the size that is needed with an error that matches
// [io.ErrShortBuffer], and the message stays the next. So a nil b asks for the size.
//
// If ctx ends after a message has begun to move into b, the connection fails. Before that it stays usable.
func (r *Receiver) ReceiveBytes(ctx context.Context, b []byte) (int, error) {
	m, err := r.takeTurn(ctx)
	if err == nil {
		defer m.endTurn()
		err = r.awaitHeader(ctx)
	}
	switch {
	case errors.Is(err, ErrPeerClosed):
		return 0, io.EOF
	case err != nil:
		return 0, err
	case m.size > len(b):
		return m.size, errs.Argument.Errorf("%w: a message of %d bytes does not fit into %d", io.ErrShortBuffer, m.size, len(b))
	case !mem.Writable(mem.Of(b[:m.size])):
		return 0, errs.Argument.Errorf("the buffer to receive into is mapped read-only")
	}
	b = b[:m.size]
	m.announced = false
	err = r.withFirst(func(first []byte) { b = b[copy(b, first[headerSize:]):] })
	if err == nil {
		err = r.moveChunks(ctx, datapath.Receive, b)
	}
	if errors.Is(err, ErrPeerClosed) {
		err = errs.Remote.Errorf("%s has closed within a message: %w", r.Peer(), io.ErrUnexpectedEOF)
	}
	if err != nil {
		m.truncated = err
		return 0, r.abortOn(err)
	}
	return m.size, nil
}

// awaitHeader returns once the messenger has the size of the next message.
func (r *Receiver) awaitHeader(ctx context.Context) error {
	m := &r.state.messenger
	if m.announced || m.truncated != nil {
		return m.truncated
	}
	arrived, err := r.moveFirst(ctx, datapath.Receive, firstSize)
	if err != nil {
		return err
	}
	err = r.withFirst(func(first []byte) {
		size := binary.LittleEndian.Uint64(first[len(headerMagic):])
		m.size = int(min(size, math.MaxInt))
		m.announced = string(first[:len(headerMagic)]) == headerMagic && arrived == headerSize+min(m.size, firstSize-headerSize)
	})
	if err == nil && !m.announced {
		err = r.abortOn(errs.Usage.Errorf("ReceiveBytes has got a message that was not sent with SendBytes"))
	}
	return err
}

// messenger is a connection's state for the blocking calls.
type messenger struct {
	// turn is full during a call, and guards the rest.
	turn chan struct{}
	// first is the buffer for a message's first send. It is set and used only while the connection is kept open.
	first  []byte
	region *Region
	// request is moving first. That of a receiver outlasts a call whose context has ended.
	request *Request
	// announced says that first holds the start of a message of this size, which no call has taken yet.
	announced bool
	size      int
	// truncated is why a message has arrived only in part. Later calls repeat it, and never report a clean end.
	truncated error
}

func (m *messenger) endTurn() { <-m.turn }

// release is for a connection that has been closed.
func (m *messenger) release(l *ledger.Ledger) error {
	if m.first == nil {
		return nil
	}
	return cmem.Unmap(l, m.first)
}

// takeTurn returns the messenger, ready for use, once other blocking calls have ended.
func (c *Conn) takeTurn(ctx context.Context) (*messenger, error) {
	m := &c.state.messenger
	if ctx.Err() != nil {
		return nil, context.Cause(ctx)
	}
	select {
	case m.turn <- struct{}{}:
	case <-ctx.Done():
		return nil, context.Cause(ctx)
	}
	if err := c.equip(ctx, m); err != nil {
		m.endTurn()
		return nil, err
	}
	return m, nil
}

// equip gives the messenger its buffer, at the first call.
func (c *Conn) equip(ctx context.Context, m *messenger) error {
	if m.region != nil {
		return nil
	}
	err := task.Poll(ctx, c.comm.Connected)
	if err == nil {
		err = c.enter()
	}
	if err != nil {
		return err
	}
	// These calls return their errors, and a sender that has finished is no cause for a warning.
	c.comm.Anchor().Quiet.Store(true)
	if m.first == nil {
		m.first, err = cmem.Map(c.net.in.Ledger, firstSize)
	}
	c.leave()
	if err == nil {
		m.region, err = c.Register(mem.Of(m.first))
	}
	return err
}

// withFirst lets f use the messenger's buffer, unless that has gone with the connection.
func (c *Conn) withFirst(f func(first []byte)) error {
	if err := c.enter(); err != nil {
		return err
	}
	defer c.leave()
	f(c.state.messenger.first)
	return nil
}

// moveFirst sends or receives the messenger's buffer, and returns how many bytes have moved.
func (c *Conn) moveFirst(ctx context.Context, kind datapath.Kind, size int) (int, error) {
	m := &c.state.messenger
	var moved [1]int
	err := c.net.waiter.Wait(ctx, func() (_ task.Progress, err error) {
		if m.request == nil {
			m.request, err = c.post(kind, Buffer{Addr: cmem.AddrOfBytes(m.first), Size: size, Region: m.region})
		}
		if m.request == nil {
			return task.Idle, err
		}
		done, err := m.request.Test(moved[:])
		if done {
			m.request = nil
		}
		return task.ProgressOf(done, false), err
	}, nil)
	return moved[0], err
}

// abortOn fails the connection if there is an error, since the peer would be left with half a message.
func (c *Conn) abortOn(err error) error {
	if err != nil {
		c.Abort(err)
	}
	return err
}

// registeredChunk is a chunk that is ready to move, or moving.
type registeredChunk struct {
	buffer  Buffer
	request *Request // nil until it has been posted
}

// pipeline moves the chunks of one message.
type pipeline struct {
	conn *Conn
	kind datapath.Kind
	// rest is not registered yet. chunks is those that are, oldest first.
	rest   []byte
	chunks []registeredChunk
}

// moveChunks sends or receives all of b. Nothing touches it afterwards, whatever the outcome.
func (c *Conn) moveChunks(ctx context.Context, kind datapath.Kind, b []byte) error {
	if len(b) == 0 {
		return nil
	}
	_, unpin := mem.Pin(b)
	defer unpin()
	p := &pipeline{conn: c, kind: kind, rest: b}
	err := c.abortOn(c.net.waiter.Wait(ctx, p.step, nil))
	for _, unfinished := range p.chunks {
		err = errs.Join(err, c.Deregister(unfinished.buffer.Region))
	}
	return err
}

func (p *pipeline) step() (task.Progress, error) {
	posted, err := p.post()
	if err != nil {
		return task.Idle, err
	}
	finished, err := p.reap()
	return task.ProgressOf(len(p.rest)+len(p.chunks) == 0, posted || finished), err
}

// post registers and posts as many chunks as may be in flight, and reports whether there were any.
func (p *pipeline) post() (moved bool, err error) {
	for {
		allPosted := len(p.chunks) == 0 || p.chunks[len(p.chunks)-1].request != nil
		if allPosted && (len(p.rest) == 0 || len(p.chunks) == chunksInFlight) {
			return moved, nil
		}
		if allPosted {
			if err := p.register(); err != nil {
				return moved, err
			}
		}
		newest := &p.chunks[len(p.chunks)-1]
		newest.request, err = p.conn.post(p.kind, newest.buffer)
		if newest.request == nil || err != nil {
			return moved, err
		}
		moved = true
	}
}

func (p *pipeline) register() error {
	b := p.rest[:min(len(p.rest), chunkSize)]
	region, err := p.conn.Register(mem.Of(b))
	if err != nil {
		return err
	}
	p.rest = p.rest[len(b):]
	p.chunks = append(p.chunks, registeredChunk{buffer: Buffer{Addr: cmem.AddrOfBytes(b), Size: len(b), Region: region}})
	return nil
}

// reap deregisters the chunks that have moved, and reports whether there were any.
func (p *pipeline) reap() (moved bool, err error) {
	for len(p.chunks) > 0 && p.chunks[0].request != nil {
		oldest := p.chunks[0]
		var size [1]int
		if done, err := oldest.request.Test(size[:]); !done || err != nil {
			return moved, err
		}
		if size[0] != oldest.buffer.Size {
			return moved, errs.Usage.Errorf("a part of a message has %d bytes instead of %d; Send was called during SendBytes", size[0], oldest.buffer.Size)
		}
		p.chunks = p.chunks[1:]
		moved = true
		if err := p.conn.Deregister(oldest.buffer.Region); err != nil {
			return moved, err
		}
	}
	return moved, nil
}
