package ncclnet_test

import (
	"context"
	"errors"
	"flag"
	"math/rand/v2"
	"sync"
	"testing"
	"time"

	"golang.org/x/sys/unix"

	"keel/internal/mem"
	"keel/internal/task"
	"keel/ncclnet"
	"keel/tests/seed"
)

var sequences = flag.Int("sequences", 10, "how many random sequences of calls to try on each rig")

// pool is the objects of one kind that a test has made, whatever has become of them.
type pool[T any] struct {
	mu  sync.Mutex
	all []*T
}

func (p *pool[T]) add(made *T, _ error) {
	p.mu.Lock()
	defer p.mu.Unlock()
	if made != nil {
		p.all = append(p.all, made)
	}
}

// pick returns nil if there is none.
func (p *pool[T]) pick(random *rand.Rand) *T {
	p.mu.Lock()
	defer p.mu.Unlock()
	if len(p.all) == 0 {
		return nil
	}
	return p.all[random.IntN(len(p.all))]
}

// The test is that every call returns, that the race detector and the simulated NIC have no complaint,
// and that nothing is held at the end.
func TestRandomCallsFromManyGoroutinesCrashNothing(t *testing.T) {
	onEachRig(t, func(t *testing.T, r rig) {
		for i := range uint64(*sequences) {
			t.Run("", func(t *testing.T) { callAtRandom(t, r, seed.Value()+i) })
		}
	})
}

func callAtRandom(t *testing.T, r rig, seed uint64) {
	var (
		listeners pool[ncclnet.Listener]
		senders   pool[ncclnet.Sender]
		receivers pool[ncclnet.Receiver]
		regions   pool[ncclnet.Region]
		requests  pool[ncclnet.Request]
	)
	memory, err := unix.Mmap(-1, 0, 1<<20, unix.PROT_READ|unix.PROT_WRITE, unix.MAP_PRIVATE|unix.MAP_ANONYMOUS)
	check(t, err)
	t.Cleanup(func() { check(t, unix.Munmap(memory)) })
	nets := [...]*ncclnet.Net{r.open(t, nil), r.open(t, nil)}
	listeners.add(nets[0].Listen(0))
	senders.add(nets[1].DialContext(t.Context(), 0, listeners.all[0].Handle(), ncclnet.DialOptions{}))
	receivers.add(listeners.all[0].AcceptContext(t.Context()))
	call := func(random *rand.Rand) {
		ctx, cancel := context.WithTimeout(t.Context(), time.Duration(random.IntN(2000))*time.Microsecond)
		defer cancel()
		n, l, s, r := nets[random.IntN(2)], listeners.pick(random), senders.pick(random), receivers.pick(random)
		conn := [...]*ncclnet.Conn{&s.Conn, &r.Conn}[random.IntN(2)]
		size := 1 << random.IntN(18)
		buffer := ncclnet.Buffer{Addr: mem.Of(memory).Addr, Size: size, Region: regions.pick(random)}
		calls := []func(){
			func() { listeners.add(n.Listen(0)) },
			func() { senders.add(n.Dial(0, l.Handle(), ncclnet.DialOptions{})) },
			func() { senders.add(n.DialContext(ctx, 0, l.Handle(), ncclnet.DialOptions{})) },
			func() { receivers.add(l.Accept()) },
			func() { receivers.add(l.AcceptContext(ctx)) },
			func() { _, _ = n.Fuse(0, 1); n.Devices() },
			func() { regions.add(conn.Register(mem.Of(memory[:1<<(17+random.IntN(3))]))) },
			func() { _ = conn.Deregister(buffer.Region) },
			func() { requests.add(s.Send(buffer)) },
			func() { requests.add(r.Receive(buffer)) },
			func() { requests.add(r.Flush(buffer)) },
			func() { _, _ = requests.pick(random).Test(make([]int, 1)) },
			func() { _ = s.SendBytes(ctx, make([]byte, size)) },
			func() { _, _ = r.ReceiveBytes(ctx, make([]byte, 1<<17)) },
			func() { _, _ = s.Connected(); _ = conn.Err(); conn.Peer() },
		}
		if random.IntN(15) == 0 {
			calls = []func(){
				func() { conn.Abort(nil) },
				func() { _ = l.Refuse(nil) },
				func() { _ = conn.Close() },
				func() { _ = conn.Close() },
				func() { _ = l.Close() },
				func() { _ = n.Close() },
			}
		}
		calls[random.IntN(len(calls))]()
	}
	var callers sync.WaitGroup
	for caller := range uint64(4) {
		callers.Go(func() {
			random := rand.New(rand.NewPCG(seed, caller))
			for range 60 {
				call(random)
			}
		})
	}
	callers.Wait()
}

func TestWhatHasEndedGivesAnError(t *testing.T) {
	onEachRig(t, func(t *testing.T, r rig) {
		sender, receiver := r.connect(t)
		m, unpin := mem.Pin(make([]byte, 64))
		defer unpin()
		region, err := receiver.Register(m)
		check(t, err)
		buffer := ncclnet.Buffer{Addr: m.Addr, Size: 64, Region: region}
		refused := func(what string, err error) {
			t.Helper()
			if !errors.Is(err, ncclnet.ErrArgument) && !errors.Is(err, ncclnet.ErrUsage) {
				t.Errorf("%s: got %v", what, err)
			}
		}
		_, err = sender.Send(buffer)
		refused("another connection's region", err)
		finished, err := receiver.Receive(buffer)
		check(t, err)
		check(t, sender.SendBytes(t.Context(), nil))
		check(t, task.Poll(t.Context(), func() (bool, error) { return finished.Test(nil) }))
		check(t, receiver.Deregister(region))
		refused("deregistering twice", receiver.Deregister(region))
		// These take the places of the region and the request that have ended.
		successor, err := receiver.Register(m)
		check(t, err)
		pending, err := receiver.Receive(ncclnet.Buffer{Addr: m.Addr, Size: 64, Region: successor})
		check(t, err)
		_, err = receiver.Receive(buffer)
		refused("a deregistered region", err)
		_, err = finished.Test(nil)
		refused("a finished request", err)
		check(t, receiver.Close())
		_, err = pending.Test(nil)
		refused("a request of a closed connection", err)
	})
}
