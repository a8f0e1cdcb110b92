// Package greeting is how Keel's TCP connections begin: each end sends a short message behind a stamp,
// which names Keel and its wire version.
//
// Anyone may connect to a listener, so an [Acceptor] bounds what strangers can take: the bytes that it
// reads, the time that it waits for them, and the descriptors that they hold.
package greeting

import (
	"encoding/binary"
	"fmt"
	"io"

	"keel/internal/errs"
	"keel/internal/sock"
	"keel/internal/version"
	"keel/internal/wire"
)

const (
	// Magic is how a stamp begins.
	Magic = "KEEL"
	// StampSize is that of the magic and the wire version.
	StampSize = len(Magic) + 2
	// MaxSize bounds a greeting's message.
	MaxSize = 4096
)

// Stamp returns how handles and greetings begin, in every wire version.
func Stamp() []byte { return binary.LittleEndian.AppendUint16([]byte(Magic), version.Wire) }

// CheckStamp checks the start of the thing that is named. The error is of the class
// Argument if that is not Keel's, and Usage if it is of another wire version.
func CheckStamp(b []byte, thing string) error {
	if string(b[:len(Magic)]) != Magic {
		return errs.Argument.Errorf("%s is damaged, or comes from another network plugin; check that NCCL_NET_PLUGIN is the same on every rank", thing)
	}
	if theirs := binary.LittleEndian.Uint16(b[len(Magic):]); theirs != version.Wire {
		return errs.Usage.Errorf("%s has wire version %d, but Keel %s here has wire version %d; install the same release on every host", thing, theirs, version.Release, version.Wire)
	}
	return nil
}

// Bytes returns a greeting as it travels: the stamp, the message's size, and the message.
func Bytes(m wire.Message) []byte {
	body := wire.Encode(m)
	return append(binary.LittleEndian.AppendUint16(Stamp(), uint16(len(body))), body...)
}

// Send writes a greeting.
func Send(c *sock.Conn, m wire.Message) error { return c.WriteAll(Bytes(m)) }

// Read reads exactly one greeting.
func Read(r io.Reader, m wire.Message) error {
	body, err := readBody(r)
	if err != nil {
		return err
	}
	return wire.Decode(body, m)
}

func readBody(r io.Reader) ([]byte, error) {
	var head [StampSize + 2]byte
	if _, err := io.ReadFull(r, head[:]); err != nil {
		return nil, err
	}
	if err := CheckStamp(head[:], "the peer's greeting"); err != nil {
		return nil, err
	}
	size := binary.LittleEndian.Uint16(head[StampSize:])
	if size > MaxSize {
		return nil, fmt.Errorf("the peer's greeting claims %d bytes", size)
	}
	body := make([]byte, size)
	_, err := io.ReadFull(r, body)
	return body, err
}
