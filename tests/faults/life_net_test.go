package faults

import (
	"bytes"
	"errors"

	"keel/internal/ledger"
	"keel/ncclnet"
)

var errCorrupt = errors.New("wrong data arrived")

// connection sends an empty, a small and a large message from rank 0 to rank 1.
var connection = life{"net", 2, func(r *rank) error {
	l, err := r.listen()
	if err != nil {
		return err
	}
	if r.id == 0 {
		return sendAll(r)
	}
	return receiveAll(r, l)
}}

// The last is large enough to be spread over streams.
var messages = []int{0, 100, 130 << 10}

func pattern(seed, size int) []byte { return bytes.Repeat([]byte{byte(seed + 1)}, size) }

func sendAll(r *rank) error {
	s, err := r.net.Dial(0, r.handles[1], ncclnet.DialOptions{})
	if err != nil {
		return err
	}
	r.undo.Push(s.Close)
	if err := r.poll(s.Connected); err != nil {
		return err
	}
	return transferAll(r, &s.Conn, func(i int, b []byte, buffer ncclnet.Buffer) error {
		copy(b, pattern(i, buffer.Size))
		return r.complete(func() (*ncclnet.Request, error) { return s.Send(buffer) })
	})
}

func receiveAll(r *rank, l *ncclnet.Listener) error {
	var c *ncclnet.Receiver
	if err := r.poll(func() (_ bool, err error) {
		// A sender that could not dial cannot say so.
		alone := r.failed.Err() != nil && r.ledger.Held()[ledger.Memory.String()] == r.idle
		if c, err = l.Accept(); c == nil && err == nil && alone {
			err = errLauncher
		}
		return c != nil, err
	}); err != nil {
		return err
	}
	r.undo.Push(c.Close)
	return transferAll(r, &c.Conn, func(i int, b []byte, buffer ncclnet.Buffer) error {
		err := r.complete(func() (*ncclnet.Request, error) { return c.Receive(buffer) })
		if err == nil && !bytes.Equal(b[:buffer.Size], pattern(i, buffer.Size)) {
			return errCorrupt
		}
		return err
	})
}

func transferAll(r *rank, c *ncclnet.Conn, move func(i int, b []byte, buffer ncclnet.Buffer) error) error {
	r.working = true
	b, m := r.memory(messages[len(messages)-1])
	region, err := c.Register(m)
	if err != nil {
		return err
	}
	r.undo.Push(func() error { return c.Deregister(region) })
	for i, size := range messages {
		r.step()
		if err := move(i, b, ncclnet.Buffer{Addr: m.Addr, Size: size, Region: region}); err != nil {
			return err
		}
	}
	return nil
}

func (r *rank) complete(post func() (*ncclnet.Request, error)) error {
	return r.poll((&transfer{post: post}).advance)
}
