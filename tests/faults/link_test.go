package faults

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"testing"

	"keel/internal/cmem"
	"keel/internal/task"
	"keel/internal/undo"
	"keel/ncclnet"
	"keel/tests/harness"
	"keel/verbs"
)

// await polls until a step is done, or has hung.
func await(step func() (bool, error)) error {
	ctx, cancel := context.WithTimeoutCause(context.Background(), patience, harness.ErrHang)
	defer cancel()
	return task.Poll(ctx, step)
}

// open returns an instance that must hold nothing once the test has closed it.
func (s site) open(t testing.TB) *ncclnet.Net {
	t.Helper()
	net, err := ncclnet.Open(ncclnet.Options{Env: s.env})
	must(t, err)
	t.Cleanup(func() { must(t, closeAll(net)) })
	return net
}

// closeAll closes an instance, which must then hold nothing.
func closeAll(net *ncclnet.Net) error {
	err := net.Close()
	if held := net.Internals().Ledger.Held(); len(held) > 0 {
		err = errors.Join(err, fmt.Errorf("leak: the ledger holds %v", held))
	}
	return err
}

// link is both ends of a connection, with a buffer at each.
type link struct {
	*ncclnet.Sender
	*ncclnet.Receiver
	from, to ncclnet.Buffer
	sent     int
	undo     undo.Stack
}

func connect(from, to *ncclnet.Net) (*link, error) {
	listener, err := to.Listen(0)
	if err != nil {
		return nil, err
	}
	defer listener.Close()
	return connectTo(from, listener)
}

func connectTo(from *ncclnet.Net, listener *ncclnet.Listener) (_ *link, err error) {
	const size = 256
	l := new(link)
	defer l.undo.OnError(&err)
	b, err := cmem.Map(nil, 2*size)
	if err != nil {
		return nil, err
	}
	l.undo.Push(func() error { return cmem.Unmap(nil, b) })
	if l.Sender, err = from.Dial(0, listener.Handle(), ncclnet.DialOptions{}); err != nil {
		return nil, err
	}
	l.undo.Push(l.Sender.Close)
	if err = await(l.Connected); err != nil {
		return nil, err
	}
	if err = await(func() (_ bool, err error) {
		l.Receiver, err = listener.Accept()
		return l.Receiver != nil, err
	}); err != nil {
		return nil, err
	}
	l.undo.Push(l.Receiver.Close)
	m := verbs.Memory{Addr: cmem.AddrOfBytes(b), Size: 2 * size}
	l.from, l.to = ncclnet.Buffer{Addr: m.Addr, Size: size}, ncclnet.Buffer{Addr: m.Addr + size, Size: size}
	if l.from.Region, err = l.Sender.Register(m); err == nil {
		l.to.Region, err = l.Receiver.Register(m)
	}
	return l, err
}

func (l *link) Close() error { return l.undo.Run() }

// transfer is a send or a receive that is yet to be posted, in flight or done.
type transfer struct {
	post    func() (*ncclnet.Request, error)
	request *ncclnet.Request
	done    bool
}

func (t *transfer) advance() (_ bool, err error) {
	if t.request == nil {
		t.request, err = t.post()
	}
	if t.request != nil && !t.done {
		t.done, err = t.request.Test(nil)
	}
	return t.done, err
}

// prove moves one message and checks it.
func (l *link) prove() error {
	l.sent++
	want := pattern(l.sent, l.from.Size)
	copy(l.from.Addr.Bytes(l.from.Size), want)
	send := transfer{post: func() (*ncclnet.Request, error) { return l.Send(l.from) }}
	receive := transfer{post: func() (*ncclnet.Request, error) { return l.Receive(l.to) }}
	err := await(func() (bool, error) {
		if _, err := receive.advance(); err != nil {
			return false, err
		}
		sent, err := send.advance()
		return sent && receive.done, err
	})
	if err == nil && !bytes.Equal(l.to.Addr.Bytes(l.to.Size), want) {
		return errCorrupt
	}
	return err
}
