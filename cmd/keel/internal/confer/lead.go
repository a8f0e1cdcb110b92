package confer

import (
	"context"
	"crypto/subtle"
	"fmt"
	"net"
	"net/netip"
	"os"
	"sync"
	"time"

	"keel/gin"
	"keel/internal/task"
)

// acceptPause follows a failure to accept, as for want of descriptors.
const acceptPause = 100 * time.Millisecond

// Leader is rank 0.
type Leader[Request, Reply any] struct {
	// Arrived is raised when a host has come.
	Arrived task.Signal

	own      hello
	listener net.Listener
	stop     context.CancelFunc
	greeters sync.WaitGroup

	mu    sync.Mutex
	hosts map[int]*conn // by rank
	begun bool          // the first request has been sent, so no more hosts are let in
}

// Lead listens at the rendezvous.
func Lead[Request, Reply any](ctx context.Context, c gin.Config) (*Leader[Request, Reply], error) {
	host, port, err := net.SplitHostPort(c.Rendezvous)
	if err != nil {
		return nil, fmt.Errorf("the rendezvous %q is not a host and a port", c.Rendezvous)
	}
	// The others may know this host by another address than it does itself, so it listens on all.
	// Only a job that has been put on loopback stays there.
	if ip, err := netip.ParseAddr(host); err != nil || !ip.IsLoopback() || host == os.Getenv("MASTER_ADDR") {
		host = ""
	}
	config := net.ListenConfig{Control: useSmallSegments}
	config.SetMultipathTCP(false) // which takes no segment size
	listener, err := config.Listen(ctx, "tcp", net.JoinHostPort(host, port))
	if err != nil {
		return nil, fmt.Errorf("%w, so KEEL_RENDEZVOUS needs another port", err)
	}
	l := &Leader[Request, Reply]{Arrived: task.NewSignal(), own: helloOf(c), listener: listener, hosts: map[int]*conn{}}
	ctx, l.stop = context.WithCancel(ctx)
	l.greeters.Go(func() { l.accept(ctx) })
	return l, nil
}

func (l *Leader[Request, Reply]) accept(ctx context.Context) {
	for ctx.Err() == nil {
		raw, err := l.listener.Accept()
		if err != nil {
			_ = task.Sleep(ctx, acceptPause)
			continue
		}
		l.greeters.Go(func() {
			ctx, cancel := task.Timeout(ctx, greetingTimeout, os.ErrDeadlineExceeded)
			defer cancel()
			c := newConn(raw)
			var h hello
			err := c.within(ctx, func() (err error) {
				h, err = receive[hello](c)
				return err
			})
			if err != nil || !l.admit(c, h) {
				_ = c.Close()
			}
		})
	}
}

// admit answers a hello, and reports whether the host takes part.
func (l *Leader[Request, Reply]) admit(c *conn, h hello) bool {
	l.mu.Lock()
	defer l.mu.Unlock()
	a := answer{Protocol: protocol}
	switch {
	case h.Protocol != protocol:
		a.Refusal = "another release of keel doctor listens there"
	case subtle.ConstantTimeCompare(h.Job[:], l.own.Job[:]) == 0:
		a.Refusal = "rank 0 of another job is there, so KEEL_RENDEZVOUS needs another port"
	case h.Size != l.own.Size || h.Rank < 1 || h.Rank >= h.Size || l.hosts[h.Rank] != nil:
		a.Refusal = fmt.Sprintf("a group of %d has no place for rank %d of %d: each host needs its own rank and the same size", l.own.Size, h.Rank, h.Size)
	case l.begun:
		a.Refusal = "the other hosts have begun without this one, and rank 0 needs a longer --wait"
	}
	// So short a message does not wait for the network.
	if send(c, a) != nil || a.Refusal != "" {
		return false
	}
	l.hosts[h.Rank] = c
	l.Arrived.Raise()
	return true
}

// Absent returns the ranks that have not come, or have been lost.
func (l *Leader[Request, Reply]) Absent() (ranks []int) {
	l.mu.Lock()
	defer l.mu.Unlock()
	for rank := 1; rank < l.own.Size; rank++ {
		if l.hosts[rank] == nil {
			ranks = append(ranks, rank)
		}
	}
	return ranks
}

// Ask sends every other host its request, and returns the replies by rank. A host that has not
// replied when ctx ends is lost, and is not asked again. request is called from many goroutines.
func (l *Leader[Request, Reply]) Ask(ctx context.Context, request func(rank int) Request) (replies map[int]Reply, lost map[int]error) {
	replies = map[int]Reply{}
	lost = map[int]error{}
	var calls sync.WaitGroup
	l.mu.Lock()
	l.begun = true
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
	l.stop()
	_ = l.listener.Close()
	l.greeters.Wait()
	for _, c := range l.hosts {
		_ = c.Close()
	}
}
