package confer

import (
	"context"
	"sync"
	"time"

	"keel/internal/meet"
)

// Leader is rank 0.
type Leader[Request, Reply any] struct {
	root *meet.Root

	mu    sync.Mutex
	hosts map[int]*conn // by rank
}

// Lead listens at the rendezvous. With a lull, [Leader.Await] ends once most hosts have come and no other has for so long.
func Lead[Request, Reply any](ctx context.Context, m *meet.Meeting, lull time.Duration) (*Leader[Request, Reply], error) {
	root, err := m.Open(ctx, meet.Policy{Lull: lull})
	if err != nil {
		return nil, err
	}
	return &Leader[Request, Reply]{root: root, hosts: map[int]*conn{}}, nil
}

// Await waits for the other hosts. Those that have come take part even if it returns a [*meet.AbsentError].
func (l *Leader[Request, Reply]) Await(ctx context.Context) error {
	guests, err := l.root.Wait(ctx)
	for _, g := range guests {
		_ = g.Tell(nil, nil) // a host that misses this is lost at the first request
		l.hosts[g.Rank] = newConn(g.Conn)
	}
	return err
}

// Ask sends every other host its request, and returns the replies by rank. A host that has not
// replied when ctx ends is lost, and is not asked again. request is called from many goroutines.
func (l *Leader[Request, Reply]) Ask(ctx context.Context, request func(rank int) Request) (replies map[int]Reply, lost map[int]error) {
	replies = map[int]Reply{}
	lost = map[int]error{}
	var calls sync.WaitGroup
	l.mu.Lock()
	for rank, c := range l.hosts {
		calls.Go(func() {
			reply, err := call[Reply](ctx, c, request(rank))
			l.mu.Lock()
			defer l.mu.Unlock()
			if err == nil {
				replies[rank] = reply
				return
			}
			lost[rank] = err
			delete(l.hosts, rank)
			_ = c.Close()
		})
	}
	l.mu.Unlock()
	calls.Wait()
	return replies, lost
}

// Close lets all hosts go.
func (l *Leader[Request, Reply]) Close() {
	l.root.Close()
	for _, c := range l.hosts {
		_ = c.Close()
	}
}
