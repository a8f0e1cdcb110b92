// Package pipe moves bytes over two-sided connections as NCCL does, in slices with
// several in flight, and waits for them.
package pipe

import (
	"context"
	"fmt"

	"keel/internal/cmem"
	"keel/internal/errs"
	"keel/internal/task"
	"keel/ncclnet"
	"keel/verbs"
)

const (
	sliceSize = 512 << 10
	inFlight  = 8
)

// End is one end of a connection, with the memory that it may move.
type End struct {
	*ncclnet.Conn
	region *ncclnet.Region
	post   func(ncclnet.Buffer) (*ncclnet.Request, error)
}

func newEnd(c *ncclnet.Conn, memory []byte, post func(ncclnet.Buffer) (*ncclnet.Request, error)) (*End, error) {
	region, err := c.Register(verbs.Memory{Addr: cmem.AddrOfBytes(memory), Size: uint64(len(memory))})
	if err != nil {
		return nil, err
	}
	return &End{c, region, post}, nil
}

// Dial returns a sending end. The memory must come from [cmem.Map].
func Dial(ctx context.Context, net *ncclnet.Net, device int, to ncclnet.Handle, memory []byte, options ncclnet.DialOptions) (*End, error) {
	s, err := net.DialContext(ctx, device, to, options)
	if err != nil {
		return nil, err
	}
	end, err := newEnd(&s.Conn, memory, s.Send)
	if err != nil {
		return nil, errs.Join(err, s.Close())
	}
	return end, nil
}

// Accept waits for a connection.
func Accept(ctx context.Context, l *ncclnet.Listener) (r *ncclnet.Receiver, err error) {
	err = task.Poll(ctx, func() (_ bool, err error) {
		r, err = l.Accept()
		return r != nil, err
	})
	return r, err
}

// Receiving makes r an end. The memory must come from [cmem.Map].
func Receiving(r *ncclnet.Receiver, memory []byte) (*End, error) {
	return newEnd(&r.Conn, memory, func(b ncclnet.Buffer) (*ncclnet.Request, error) { return r.Receive(b) })
}

// Transfer is bytes to send or to receive, as many as at the other end.
type Transfer struct {
	End   *End
	Bytes []byte
	// Again is how many more times the same bytes are to be moved.
	Again int

	// offset is how much of Bytes has been posted in this turn.
	offset           int
	requests         [inFlight]*ncclnet.Request
	posted, finished int
}

// advance reports whether anything happened.
func (t *Transfer) advance() (moved bool, err error) {
	for t.offset < len(t.Bytes) && t.posted-t.finished < inFlight {
		size := min(len(t.Bytes)-t.offset, sliceSize)
		r, err := t.End.post(ncclnet.Buffer{Addr: cmem.AddrOfBytes(t.Bytes[t.offset:]), Size: size, Region: t.End.region})
		if err != nil {
			return moved, err
		} else if r == nil {
			break
		}
		t.requests[t.posted%inFlight] = r
		t.posted++
		t.offset += size
		if t.offset == len(t.Bytes) && t.Again > 0 {
			t.Again--
			t.offset = 0
		}
		moved = true
	}
	for ; t.finished < t.posted; t.finished++ {
		if done, err := t.requests[t.finished%inFlight].Test(nil); !done || err != nil {
			return moved, err
		}
		moved = true
	}
	return moved, nil
}

// Move carries out the transfers together. After an error their ends are to be closed.
func Move(ctx context.Context, transfers ...Transfer) error {
	return task.Wait(ctx, func() (task.Progress, error) {
		done, anyMoved := true, false
		for i := range transfers {
			t := &transfers[i]
			moved, err := t.advance()
			if err != nil {
				return task.Idle, fmt.Errorf("moving data: %w", err)
			}
			anyMoved = anyMoved || moved
			done = done && t.offset >= len(t.Bytes) && t.finished == t.posted
		}
		return task.ProgressOf(done, anyMoved), nil
	})
}
