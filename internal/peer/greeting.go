package peer

import "keel/internal/wire"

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
