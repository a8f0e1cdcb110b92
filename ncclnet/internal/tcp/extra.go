package tcp

// An extra stream is optional, so its end matters only if it takes data with it. The
// receiver cannot tell: a reset looks the same whether the sender gave up a dial or
// had chunks on their way. So the sender judges, from a count:
//
//  1. The sender dials the address of the main stream.
//  2. The receiver welcomes the stream and writes the number that it gives it.
//  3. The sender reads the number, and only then lets the stream take chunks.
//  4. To retire the stream, the sender shuts down its side. It keeps the socket, since
//     the kernel gives up on a closed one whose peer is slow to read.
//  5. However the stream ends, the receiver sends a receipt on the control channel.
//  6. The sender closes the socket. The connection fails only if chunks are missing.

import (
	"context"
	"encoding/binary"
	"errors"
	"io"
	"net/netip"
	"time"

	"keel/internal/cmem"
	"keel/internal/datapath"
	"keel/internal/sock"
	"keel/internal/task"
	"keel/internal/wire"
)

const (
	// A stream that takes little ahead leaves the work to the others when it is slow.
	streamBacklog = 128 << 10
	// A connection waits this long for a fixed number of streams. The rest join it later.
	fixedStreamsWait = time.Second
)

// streamID is the receiver's number for an extra stream.
type streamID uint32

// receipt says that an extra stream has ended, and how many whole chunks it delivered.
type receipt struct {
	stream streamID
	chunks uint64
}

func (r *receipt) Code(c *wire.Coder) {
	wire.Int(c, &r.stream)
	wire.Int(c, &r.chunks)
}

var errChunksLost = errors.New("an extra stream ended with data on its way")

// openExtras starts the tuner, or the streams that the settings ask for. They take the
// way that the main stream has found.
func (s *Sender) openExtras(ctx context.Context, main netip.AddrPort) {
	s.streams.Addrs = []netip.AddrPort{main}
	switch so := &s.Settings.Socket; {
	case so.Threads < 0 && so.PerThread < 0:
		s.Tasks.Go(func() { s.tune(ctx) })
	case so.Threads != 0:
		n := min(max(so.Threads, 1)*max(so.PerThread, 1), maxStreams)
		opening, opened := context.WithCancel(ctx)
		s.Tasks.Go(func() {
			defer opened()
			defer task.Recover(s.Fail) // before the connection is handed over
			if err := s.resize(ctx, n); err != nil && ctx.Err() == nil && s.Channel.Ended() == nil {
				s.Log.Warnf("%s: going on with fewer than the %d TCP streams that NCCL_SOCKET_NTHREADS and NCCL_NSOCKS_PERTHREAD ask for: %v", s, n, err)
			}
		})
		_ = task.Sleep(opening, fixedStreamsWait)
	}
}

// resize opens or retires extra streams until there are n. One goroutine calls it.
func (s *Sender) resize(ctx context.Context, n int) error {
	for range n - s.pool.want(n) {
		if err := s.openExtra(ctx); err != nil {
			return err
		}
	}
	return nil
}

func (s *Sender) openExtra(ctx context.Context) error {
	s.pool.expect()
	c, err := s.Node.DialExtraStream(ctx, s.streams, extraLabel)
	if err != nil {
		return err
	}
	if !s.enrol(c) {
		return errors.New("too many streams are yet to end")
	}
	_ = c.Set([]sock.Option{sock.Backlog(streamBacklog)}) // failing costs only speed
	var id streamID
	var m *member
	if err = binary.Read(c, binary.LittleEndian, &id); err == nil {
		m, err = s.pool.join(id)
	}
	if err != nil {
		s.dismiss(c, nil)
		return err
	}
	s.Tasks.Go(func() { s.dismiss(c, s.feed(ctx, c, m)) })
	return nil
}

// feed sends chunks on an extra stream, and then retires it.
func (s *Sender) feed(ctx context.Context, c *sock.Conn, m *member) error {
	// The kernel reads this by its address, so it must not lie on a stack, which moves.
	// Passing its spans to a func value puts it on the heap.
	w := &struct {
		job
		spans [2]sock.Span
	}{}
	send := c.Sender(&s.sent)
	for {
		var ok bool
		if w.job, ok = s.pool.take(m); !ok {
			break
		}
		w.spans = [2]sock.Span{sock.SpanOf(cmem.BytesOf(&w.header)), {Addr: w.addr + cmem.Addr(w.offset), Size: uint64(w.size)}}
		if err := send(w.spans[:]); err != nil {
			return err
		}
		s.Data.Lock()
		left := &s.left[w.seq%datapath.MaxGroups]
		*left -= w.size
		if *left == 0 {
			s.Data.Group(w.seq).Finish()
		}
		s.Data.Unlock()
	}
	c.StopWriting()
	select {
	case <-m.ended:
	case <-ctx.Done():
	}
	return nil
}

// audit takes a receipt from the control channel.
func (s *Sender) audit(message []byte) error {
	var r receipt
	if err := wire.Decode(message, &r); err != nil {
		return err
	}
	if !s.pool.end(r) {
		s.Locked(func() { s.broke(errChunksLost) })
	}
	return nil
}

// drain receives the chunks of an extra stream until it ends.
func (r *Receiver) drain(ctx context.Context, c *sock.Conn, id streamID) error {
	// The kernel writes this by its address, so it must not lie on a stack, which moves.
	w := &struct {
		header
		spans [1]sock.Span
	}{}
	wake, receive, delivered := task.NewSignal(), c.Receiver(), receipt{stream: id}
	for err := c.WriteAll(cmem.BytesOf(&id)); err == nil; delivered.chunks++ {
		w.spans[0] = sock.SpanOf(cmem.BytesOf(&w.header))
		if err := receive(w.spans[:]); sock.Local(err) {
			return err
		} else if err != nil {
			break
		}
		if w.spans[0], err = r.await(ctx, w.header, wake); err == nil {
			err = receive(w.spans[:])
		}
		// A sender that has gone takes no receipt. Then the receive fails with the main stream's end.
		if errors.Is(err, io.EOF) || ctx.Err() != nil {
			break
		} else if err != nil {
			return err
		}
		r.Data.Lock()
		r.landed(w.header)
		r.Data.Unlock()
	}
	if ctx.Err() == nil {
		r.Channel.Send(&delivered)
	}
	return nil
}

// await returns where a chunk goes, once its receive has been posted.
func (r *Receiver) await(ctx context.Context, h header, wake task.Signal) (sock.Span, error) {
	for {
		r.Data.Lock()
		r.admit()
		to, ok, err := r.claim(h)
		if !ok && err == nil {
			r.parked = append(r.parked, wake)
		}
		r.Data.Unlock()
		if ok || err != nil {
			return to, err
		}
		select {
		case <-wake:
		case <-ctx.Done():
			return to, ctx.Err()
		}
	}
}
