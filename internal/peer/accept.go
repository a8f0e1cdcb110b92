package peer

import (
	"context"
	"crypto/subtle"
	"errors"
	"fmt"
	"slices"
	"sync"
	"time"

	"keel/internal/errs"
	"keel/internal/sock"
	"keel/internal/task"
)

const (
	// maxGreetings is how many connections may be waiting to say who they are. One
	// more pushes the oldest out; if that was a slow peer, it dials again.
	maxGreetings    = 128
	greetingTimeout = 10 * time.Second
	acceptPause     = 10 * time.Millisecond
	// A node is deaf once it has failed to accept for this long. Whoever is waiting in the
	// backlog may be a stranger, so descriptors get more time to come free.
	acceptPatience, acceptShortagePatience = 100 * time.Millisecond, 5 * time.Second
)

// greetings is the connections whose hello is still to come, oldest first.
type greetings struct {
	mu      sync.Mutex
	waiting []*sock.Conn
}

// trim closes all but the newest, and reports whether there were more.
func (g *greetings) trim(keep int) bool {
	g.mu.Lock()
	surplus := slices.Clone(g.waiting[:max(len(g.waiting)-keep, 0)])
	g.waiting = slices.Delete(g.waiting, 0, len(surplus))
	g.mu.Unlock()
	for _, c := range surplus {
		_ = c.Close()
	}
	return len(surplus) > 0
}

// add trims last, so that the limit holds however many add at once.
func (g *greetings) add(c *sock.Conn) {
	g.mu.Lock()
	g.waiting = append(g.waiting, c)
	g.mu.Unlock()
	g.trim(maxGreetings)
}

// remove reports whether c was still there.
func (g *greetings) remove(c *sock.Conn) bool {
	g.mu.Lock()
	defer g.mu.Unlock()
	i := slices.Index(g.waiting, c)
	if i >= 0 {
		g.waiting = slices.Delete(g.waiting, i, i+1)
	}
	return i >= 0
}

func (n *Node) accept(l *sock.Listener) {
	defer n.greetings.trim(0)
	defer n.setDeaf(l, nil)
	for failing := never; n.ctx.Err() == nil; {
		c, err := l.Accept()
		if err == nil {
			if failing != never {
				failing = never
				n.setDeaf(l, nil)
			}
			// A peer's hello is there by now, and so never competes with strangers.
			listed := !c.Readable()
			if listed {
				n.greetings.add(c)
			}
			n.tasks.Go(func() { n.hear(c, listed) })
			continue
		}
		if n.ctx.Err() != nil || n.greetings.trim(0) {
			continue
		}
		patience := acceptPatience
		if sock.Shortage(err) {
			patience = acceptShortagePatience
		}
		if failing == never {
			failing = now()
		} else if now()-failing >= patience {
			n.setDeaf(l, fmt.Errorf("accepting on %s: %w", l.Addr, err))
		}
		_ = task.Sleep(n.ctx, acceptPause)
	}
}

// setDeaf records why a listener cannot accept, or with nil that it can.
func (n *Node) setDeaf(l *sock.Listener, err error) {
	n.mu.Lock()
	_, was := n.deaf[l]
	delete(n.deaf, l)
	if err != nil {
		n.deaf[l] = err
	}
	n.mu.Unlock()
	if err != nil && !was {
		n.log.Warnf("%s is %v; its connections go on, and new ones wait", n.Self(), err)
	}
}

// Deaf returns why the node has been unable to accept connections for a while, or nil.
// That concerns only those who are waiting for one.
func (n *Node) Deaf() error {
	n.mu.Lock()
	defer n.mu.Unlock()
	for _, err := range n.deaf {
		return err
	}
	return context.Cause(n.ctx)
}

// hear reads the hello on c, and hands c on or closes it.
func (n *Node) hear(c *sock.Conn, listed bool) {
	admitted := false
	defer func() {
		if !admitted {
			_ = c.Close()
		}
	}()
	var h hello
	ctx, cancel := task.Timeout(n.ctx, greetingTimeout, nil)
	err := c.Until(ctx, func() error { return n.readHello(c, &h, &listed) })
	cancel()
	if listed && !n.greetings.remove(c) {
		return
	}
	known := err == nil && subtle.ConstantTimeCompare(h.Target[:], n.key[:]) == 1
	admitted = known && n.admit(c, &h)
	switch {
	case admitted:
	case known && n.ctx.Err() == nil:
		_ = greet(c, &answer{Welcome: h.Purpose == probeRoute, From: Peer{Key: n.key}})
	case err == nil, errors.Is(err, errs.Usage):
		_ = greet(c, &answer{}) // so that a peer learns of the stale handle, or of our version
	}
}

// readHello puts c among the waiting greetings before it has to wait.
func (n *Node) readHello(c *sock.Conn, h *hello, listed *bool) error {
	return readGreeting(readerFunc(func(b []byte) (int, error) {
		if !*listed && !c.Readable() {
			*listed = true
			if n.greetings.add(c); n.ctx.Err() != nil {
				return 0, errClosed
			}
		}
		return c.Read(b)
	}), h)
}

type readerFunc func([]byte) (int, error)

func (f readerFunc) Read(b []byte) (int, error) { return f(b) }

// admit reports whether c has found an owner.
func (n *Node) admit(c *sock.Conn, h *hello) bool {
	if h.Purpose == probeRoute {
		return false
	}
	if h.Purpose == openStream {
		take := n.service(h.Token).Stream
		if take != nil {
			take(Stream{c, h.Label})
		}
		return take != nil
	}
	id := sessionID{h.Token, !h.Owner}
	n.mu.Lock()
	s := n.sessions[id]
	if s == nil && h.Purpose == beginSession && h.Owner && len(h.From.Addrs) > 0 && n.ctx.Err() == nil {
		s = n.newSession(id, h.From)
	}
	self := n.self
	n.mu.Unlock()
	if s == nil {
		return false
	}
	keepAlive := n.keepAliveInterval()
	_ = c.Set(sock.Heartbeat(keepAlive)) // without them the link falls quiet, and is replaced
	if greet(c, &answer{true, self}) != nil {
		_ = c.Close() // attaching it all the same starts the search for another
	}
	s.attach(c, h.From, keepAlive)
	return true
}

// Stream is a connection that a peer dialled for data. The service that takes
// it calls Welcome or Close.
type Stream struct {
	*sock.Conn
	// Label is the dialler's.
	Label uint64
}

// Welcome lets the dialler go on.
func (s Stream) Welcome() error { return greet(s.Conn, &answer{Welcome: true}) }
