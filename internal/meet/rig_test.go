package meet

import (
	"context"
	"errors"
	"fmt"
	"io"
	"net"
	"net/netip"
	"os"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"keel/internal/ledger"
	"keel/internal/logging"
)

// limit only tells a hang from a slow machine.
const limit = time.Minute

var places atomic.Uint32

// newPlace returns one on a loopback address that no other test uses.
func newPlace() Place {
	pid := os.Getpid()
	host := fmt.Sprintf("127.%d.%d.%d", 64+pid>>16, pid>>8&255, pid&255)
	return Place{Hosts: []string{host}, Port: uint16(10000 + 10*places.Add(1)), Only: netip.MustParseAddr(host)}
}

func (p Place) withPort(port uint16) Place {
	p.Port = port
	return p
}

// rank is a party to a meeting, which plays its part on a goroutine.
type rank struct {
	Meeting
	t    *testing.T
	stop context.CancelFunc
	done chan struct{}
	// told is what rank 0 was brought by all, or what another rank was told.
	told string
	err  error

	root atomic.Pointer[Root]
	mu   sync.Mutex
	log  string
}

func newRank(t *testing.T, place Place, number, size int) *rank {
	r := &rank{t: t, done: make(chan struct{})}
	r.Meeting = Meeting{Place: place, Job: "job", Purpose: "test", Rank: number, Size: size, Ledger: new(ledger.Ledger)}
	r.Log = func(_ logging.Level, line string) {
		r.mu.Lock()
		defer r.mu.Unlock()
		r.log += line + "\n"
	}
	return r
}

// start has the rank bring a name. Rank 0 tells everybody all the names.
func (r *rank) start(name string) *rank {
	ctx, stop := context.WithTimeout(r.t.Context(), limit)
	r.stop = stop
	go func() {
		defer close(r.done)
		if r.Rank == 0 {
			r.err = r.lead(ctx)
			return
		}
		c, told, err := r.Attend(ctx, []byte(name))
		if err == nil {
			err = c.Close()
		}
		r.told, r.err = string(told), err
	}()
	r.t.Cleanup(func() {
		stop()
		<-r.done
		if held := r.Ledger.Held(); len(held) > 0 {
			r.t.Errorf("rank %d holds %v", r.Rank, held)
		}
	})
	return r
}

func (r *rank) lead(ctx context.Context) error {
	root, err := r.Open(ctx, Policy{Strict: true})
	if err != nil {
		return err
	}
	r.root.Store(root)
	guests, err := root.Wait(ctx)
	root.Close()
	for _, g := range guests {
		r.told += string(g.Payload)
	}
	for _, g := range guests {
		// A rank 0 that is stopped leaves as a killed one does.
		if ctx.Err() == nil {
			_ = g.Tell([]byte(r.told), err)
		}
		_ = g.Conn.Close()
	}
	return err
}

func (r *rank) kill() {
	r.stop()
	<-r.done
}

func (r *rank) await(what string, done func() bool) *rank {
	r.t.Helper()
	for start := time.Now(); !done(); time.Sleep(5 * time.Millisecond) {
		if time.Since(start) > limit {
			r.t.Fatalf("rank %d gave up waiting for %s", r.Rank, what)
		}
	}
	return r
}

// seats waits until rank 0 listens, and has seated so many.
func (r *rank) seats(n int) *rank {
	r.t.Helper()
	return r.await("guests", func() bool {
		root := r.root.Load()
		if root == nil {
			return false
		}
		root.mu.Lock()
		defer root.mu.Unlock()
		return len(root.seats) == n
	})
}

func (r *rank) guest(number int) *Guest {
	root := r.root.Load()
	root.mu.Lock()
	defer root.mu.Unlock()
	return root.seats[number]
}

func containsAll(text string, parts []string) bool {
	for _, part := range parts {
		if !strings.Contains(text, part) {
			return false
		}
	}
	return true
}

func (r *rank) says(parts ...string) *rank {
	r.t.Helper()
	return r.await(fmt.Sprintf("%q", parts), func() bool {
		r.mu.Lock()
		defer r.mu.Unlock()
		return containsAll(r.log, parts)
	})
}

func (r *rank) fails(parts ...string) {
	r.t.Helper()
	<-r.done
	if r.err == nil || errors.Is(r.err, context.DeadlineExceeded) || !containsAll(r.err.Error(), parts) {
		r.t.Errorf("rank %d returned %v, want %q", r.Rank, r.err, parts)
	}
}

func allMeet(names string, ranks ...*rank) {
	for _, r := range ranks {
		r.t.Helper()
		<-r.done
		if r.err != nil || r.told != names {
			r.t.Errorf("rank %d got %q and %v, want %q", r.Rank, r.told, r.err, names)
		}
	}
}

// server is a program other than Keel on a port.
type server struct {
	net.Listener
	mu    sync.Mutex
	conns []net.Conn
}

func newServer(t *testing.T, at Place, serve func(net.Conn)) *server {
	l, err := net.Listen("tcp", at.String())
	if err != nil {
		t.Fatal(err)
	}
	s := &server{Listener: l}
	t.Cleanup(func() {
		_ = l.Close()
		s.cut()
	})
	go func() {
		for c, err := l.Accept(); err == nil; c, err = l.Accept() {
			s.mu.Lock()
			s.conns = append(s.conns, c)
			s.mu.Unlock()
			go serve(c)
		}
	}()
	return s
}

func (s *server) used() bool {
	s.mu.Lock()
	defer s.mu.Unlock()
	return len(s.conns) > 0
}

// cut closes the connections that it has accepted.
func (s *server) cut() {
	s.mu.Lock()
	defer s.mu.Unlock()
	for _, c := range s.conns {
		_ = c.Close()
	}
}

func silent(net.Conn) {}

func webServer(c net.Conn) { _, _ = io.WriteString(c, "HTTP/1.1 400 Bad Request\r\n\r\n") }

// proxy passes connections on. A forgetful one does not pass on that its client has left.
func proxy(t *testing.T, to Place, forgetful bool) func(net.Conn) {
	return func(client net.Conn) {
		defer client.Close()
		target, err := net.Dial("tcp", to.String())
		if err != nil {
			return
		}
		defer target.Close()
		go func() {
			_, _ = io.Copy(client, target)
			_ = client.Close()
		}()
		_, _ = io.Copy(target, client)
		if forgetful {
			<-t.Context().Done()
		}
	}
}
