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
	"crypto/sha256"
	"encoding/json"
	"errors"
	"io"
	"net"
	"syscall"
	"time"

	"golang.org/x/sys/unix"

	"keel/gin"
)

const (
	// protocol changes whenever releases of the command no longer understand each other.
	protocol = "keel-doctor/1"
	// greetingTimeout bounds a hello and its answer. maxHello and maxMessage bound a line of JSON.
	greetingTimeout = 10 * time.Second
	maxHello        = 4 << 10
	maxMessage      = 16 << 20
	// smallSegment is the size of TCP segment that every IP network must carry.
	smallSegment = 536
)

// hello is a host's first message, and answer the leader's. Refusal is empty for a host that may take part.
type (
	hello struct {
		Protocol   string
		Job        [sha256.Size]byte
		Rank, Size int
	}
	answer struct{ Protocol, Refusal string }
)

func helloOf(c gin.Config) hello {
	return hello{protocol, sha256.Sum256([]byte(c.Job)), c.Rank, c.Size}
}

// useSmallSegments lets a connection pass a switch that drops large packets. Where the option
// is refused, the connection goes without.
func useSmallSegments(_, _ string, raw syscall.RawConn) error {
	return raw.Control(func(fd uintptr) { _ = unix.SetsockoptInt(int(fd), unix.IPPROTO_TCP, unix.TCP_MAXSEG, smallSegment) })
}

// conn carries messages as lines of JSON.
type conn struct {
	net.Conn
	lines *bufio.Scanner
	// allowance is how much may be read for the present message.
	allowance *io.LimitedReader
}

func newConn(c net.Conn) *conn {
	allowance := &io.LimitedReader{R: c, N: maxHello}
	lines := bufio.NewScanner(allowance)
	lines.Buffer(nil, maxMessage)
	return &conn{c, lines, allowance}
}

// within runs f, and closes the connection if ctx ends first.
func (c *conn) within(ctx context.Context, f func() error) error {
	stop := context.AfterFunc(ctx, func() { _ = c.Close() })
	err := f()
	if !stop() {
		return context.Cause(ctx)
	}
	return err
}

func send[T any](c *conn, message T) error { return json.NewEncoder(c).Encode(message) }

var errLeft = errors.New("it has left")

func receive[T any](c *conn) (message T, err error) {
	if c.lines.Scan() {
		err = json.Unmarshal(c.lines.Bytes(), &message)
	} else if err = c.lines.Err(); err == nil {
		err = errLeft
	}
	// Only the first message may be a stranger's.
	c.allowance.N = maxMessage
	return message, err
}

// call sends a message and waits for the reply.
func call[Reply, Request any](ctx context.Context, c *conn, request Request) (reply Reply, err error) {
	err = c.within(ctx, func() error {
		err := send(c, request)
		if err == nil {
			reply, err = receive[Reply](c)
		}
		return err
	})
	return reply, err
}
