// Package confer lets the hosts of "keel doctor" talk over a network that may be faulty.
//
// A group's collective calls need most pairs of ranks to reach each other, and every rank to
// be there, which is just what is in doubt. Here rank 0 leads: it sends each host a request,
// and the host replies. That takes one TCP connection from each host to the rendezvous, and
// goes on without the hosts that are missing.
package confer

import (
	"bufio"
	"context"
	"encoding/json"
	"errors"

	"keel/internal/sock"
)

const (
	// Purpose is that of the meeting. It changes whenever releases of the command no longer understand each other.
	Purpose = "keel doctor (protocol 2)"
	// maxMessage bounds a line of JSON.
	maxMessage = 16 << 20
)

// conn carries messages as lines of JSON.
type conn struct {
	*sock.Conn
	lines *bufio.Scanner
}

func newConn(c *sock.Conn) *conn {
	lines := bufio.NewScanner(c)
	lines.Buffer(nil, maxMessage)
	return &conn{c, lines}
}

func send[T any](c *conn, message T) error {
	line, err := json.Marshal(message)
	if err != nil {
		return err
	}
	return c.WriteAll(append(line, '\n'))
}

var errLeft = errors.New("it has left")

func receive[T any](c *conn) (message T, err error) {
	if c.lines.Scan() {
		err = json.Unmarshal(c.lines.Bytes(), &message)
	} else if err = c.lines.Err(); err == nil {
		err = errLeft
	}
	return message, err
}

// call sends a message and waits for the reply.
func call[Reply, Request any](ctx context.Context, c *conn, request Request) (reply Reply, err error) {
	err = c.Until(ctx, func() error {
		err := send(c, request)
		if err == nil {
			reply, err = receive[Reply](c)
		}
		return err
	})
	return reply, err
}
