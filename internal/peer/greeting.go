package peer

import (
	"encoding/binary"
	"fmt"
	"io"

	"keel/internal/sock"
	"keel/internal/wire"
)

// maxGreeting bounds what a stranger can make a node read.
const maxGreeting = 2048

// purpose is why a connection was dialled.
type purpose uint8

const (
	beginSession purpose = iota
	resumeSession
	openStream
	// probeRoute only asks whether the node is there.
	probeRoute
)

// hello is the first thing that a dialler sends.
type hello struct {
	Purpose purpose
	// Target is the key of the node that is meant.
	Target Token
	// Token is the session's or the service's.
	Token Token
	// Owner says that the sender is the end that began the session.
	Owner bool
	From  Peer
	Label uint64
}

func (h *hello) Code(c *wire.Coder) {
	wire.Int(c, &h.Purpose)
	h.Target.Code(c)
	h.Token.Code(c)
	c.Bool(&h.Owner)
	h.From.Code(c)
	wire.Int(c, &h.Label)
}

// answer is the reply to a hello. A refusal names the node only to one who knows its key.
type answer struct {
	Welcome bool
	From    Peer
}

func (a *answer) Code(c *wire.Coder) {
	c.Bool(&a.Welcome)
	a.From.Code(c)
}

func greeting(m wire.Message) []byte {
	body := wire.Encode(m)
	return append(binary.LittleEndian.AppendUint16(stamp(), uint16(len(body))), body...)
}

func greet(c *sock.Conn, m wire.Message) error { return c.WriteAll(greeting(m)) }

// readGreeting reads exactly one greeting.
func readGreeting(r io.Reader, m wire.Message) error {
	var head [stampSize + 2]byte
	if _, err := io.ReadFull(r, head[:]); err != nil {
		return err
	}
	if err := checkStamp(head[:], "the peer's greeting"); err != nil {
		return err
	}
	size := binary.LittleEndian.Uint16(head[stampSize:])
	if size > maxGreeting {
		return fmt.Errorf("the peer's greeting claims %d bytes", size)
	}
	body := make([]byte, size)
	if _, err := io.ReadFull(r, body); err != nil {
		return err
	}
	return wire.Decode(body, m)
}
