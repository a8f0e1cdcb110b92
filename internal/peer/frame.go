package peer

import (
	"encoding/binary"
	"fmt"
	"io"
)

// maxFrame bounds a frame's body.
const maxFrame = 64 << 10

type frameKind uint8

const (
	frameOpen frameKind = iota
	frameMessage
	frameClose
	frameAck
	frameGoodbye
	// frameTrouble says why the sender may soon stop; see [Node.Confide].
	frameTrouble
	// frameExit says that the sender has finished, and is about to exit; see [Node.AnnounceExit].
	frameExit
	// frameQuery carries a message to a [Neighbour].
	frameQuery
)

// frame is the unit of a session. Frames are numbered from 1, sent on every
// connection of the session until they are acknowledged, and taken once.
type frame struct {
	kind     frameKind
	channel  uint64
	seq, ack uint64
	body     []byte
}

const frameHead = 4 + 1 + 3*8

func (f *frame) bytes() []byte {
	b := binary.LittleEndian.AppendUint32(make([]byte, 0, frameHead+len(f.body)), uint32(len(f.body)))
	b = append(b, byte(f.kind))
	for _, word := range [...]uint64{f.channel, f.seq, f.ack} {
		b = binary.LittleEndian.AppendUint64(b, word)
	}
	return append(b, f.body...)
}

// errGarbled marks a peer that does not speak the protocol.
type errGarbled struct{ error }

func readFrame(r io.Reader) (frame, error) {
	var head [frameHead]byte
	if _, err := io.ReadFull(r, head[:]); err != nil {
		return frame{}, err
	}
	le := binary.LittleEndian
	size := le.Uint32(head[:])
	f := frame{kind: frameKind(head[4]), channel: le.Uint64(head[5:]), seq: le.Uint64(head[13:]), ack: le.Uint64(head[21:])}
	if size > maxFrame || f.kind > frameQuery {
		return frame{}, errGarbled{fmt.Errorf("a frame of kind %d and %d bytes", f.kind, size)}
	}
	f.body = make([]byte, size)
	_, err := io.ReadFull(r, f.body)
	return f, err
}
