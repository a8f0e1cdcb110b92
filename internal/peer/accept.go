package peer

import (
	"context"
	"crypto/subtle"
	"errors"

	"keel/internal/errs"
	"keel/internal/greeting"
	"keel/internal/sock"
	"keel/internal/wire"
)

// setDeaf records why a listener cannot accept, or with nil that it can.
func (n *Node) setDeaf(l *sock.Listener, err error) {
	n.mu.Lock()
	_, was := n.deaf[l]
	delete(n.deaf, l)
	if err != nil {
		n.deaf[l] = err
	}
	n.anyDeaf.Store(len(n.deaf) > 0)
	n.mu.Unlock()
	if err != nil && !was {
		n.log.Warnf("%s is %v; its connections go on, and new ones wait", n.Self(), err)
	}
}

// Deaf returns why the node has been unable to accept connections for a while, or nil.
// That concerns only those who are waiting for one.
func (n *Node) Deaf() error {
	if !n.anyDeaf.Load() && n.ctx.Err() == nil {
		return nil
	}
	n.mu.Lock()
	defer n.mu.Unlock()
	for _, err := range n.deaf {
		return err
	}
	return context.Cause(n.ctx)
}

// greeted takes a connection's hello, and reports whether the connection has found an owner.
func (n *Node) greeted(c *sock.Conn, message []byte, err error) bool {
	var h hello
	if err == nil {
		err = wire.Decode(message, &h)
	}
	known := err == nil && subtle.ConstantTimeCompare(h.Target[:], n.key[:]) == 1
	admitted := known && n.admit(c, &h)
	switch {
	case admitted:
	case known && n.ctx.Err() == nil:
		_ = greeting.Send(c, &answer{Welcome: h.Purpose == probeRoute, From: Peer{Key: n.key}})
	case err == nil, errors.Is(err, errs.Usage):
		_ = greeting.Send(c, &answer{}) // so that a peer learns of the stale handle, or of our version
	}
	return admitted
}

// admit reports whether c has found an owner.
func (n *Node) admit(c *sock.Conn, h *hello) bool {
	if h.Purpose == probeRoute {
		return false
	}
	if h.Purpose == openStream {
		take := n.service(h.Token).Stream
		if take != nil {
			take(Stream{c, h.Label, n})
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
	if greeting.Send(c, &answer{true, self}) != nil {
		_ = c.Close() // attaching it all the same starts the search for another
	}
	s.attach(c, h.From, keepAlive)
	return true
}
