package peer

import (
	"crypto/rand"
	"encoding/binary"
	"fmt"
	"hash/crc32"
	"net/netip"

	"golang.org/x/sys/unix"

	"keel/internal/errs"
	"keel/internal/greeting"
	"keel/internal/settings"
	"keel/internal/wire"
)

const (
	// HandleSize is how many bytes of NCCL's 128 a handle takes.
	HandleSize  = 120
	handleAddrs = 4
	// HandleAsFamily is the address family that NCCL's own transports read in the magic, and refuse.
	HandleAsFamily = 'K' | 'E'<<8
)

// Token is a random secret. Whoever knows it got it from a handle or over a channel.
type Token [16]byte

// NewToken returns a token that nobody else knows.
func NewToken() (t Token) {
	_, _ = rand.Read(t[:]) // never fails
	return t
}

// Code implements [wire.Message].
func (t *Token) Code(c *wire.Coder) { c.Array(t[:]) }

// Handle is what a listener hands to those who are to connect to it.
type Handle struct {
	Transport settings.Transport
	Node      Token
	Token     Token
	Addrs     []netip.AddrPort
	// Known does not travel. It tells [Node.Open] that the process was there, and may well
	// have exited since. It is then looked for as a lost peer is, and refusals are not logged.
	Known bool
}

func codeAddr(a *netip.AddrPort, c *wire.Coder) {
	ip, port := a.Addr().As16(), a.Port()
	c.Array(ip[:])
	if wire.Int(c, &port); c.Reading() {
		*a = netip.AddrPortFrom(netip.AddrFrom16(ip).Unmap(), port)
	}
}

// Code implements [wire.Message], for what follows the magic and the version.
func (h *Handle) Code(c *wire.Coder) {
	wire.Int(c, &h.Transport)
	var addrs [handleAddrs]netip.AddrPort
	copy(addrs[:], h.Addrs)
	codeAddr(&addrs[0], c)
	// A rank without Keel reads the handle as NCCL's own, whose socket transport has a count
	// of sockets at bytes 40 to 43 and an index at byte 52. With zeros there it refuses the
	// address. With anything else it may take itself for connected, or write out of bounds.
	c.Array(h.Node[:15])
	c.Array(make([]byte, 4))
	c.Array(h.Node[15:])
	c.Array(h.Token[:7])
	c.Array(make([]byte, 1))
	c.Array(h.Token[7:])
	for i := range addrs[1:] {
		codeAddr(&addrs[1+i], c)
	}
	for _, a := range addrs {
		if c.Reading() && a.Port() != 0 {
			h.Addrs = append(h.Addrs, a)
		}
	}
}

// Bytes returns the handle as it travels.
func (h *Handle) Bytes() [HandleSize]byte {
	b := append(greeting.Stamp(), wire.Encode(h)...)
	return [HandleSize]byte(binary.LittleEndian.AppendUint32(b, crc32.ChecksumIEEE(b)))
}

// Foreign reports whether something other than Keel has written a handle.
func Foreign(b [HandleSize]byte) bool {
	return string(b[:len(greeting.Magic)]) != greeting.Magic && b != [HandleSize]byte{}
}

// ForeignError is a handle that Keel did not make.
type ForeignError struct {
	// Addr is where its maker listens, if the handle is one of NCCL's own.
	Addr netip.AddrPort
}

func (e *ForeignError) Error() string {
	const advice = "so that peer probably runs without Keel; run keel doctor on its host, and check that NCCL_NET_PLUGIN is the same on every rank"
	if !e.Addr.IsValid() {
		return "the receiving end's handle is damaged or comes from another network plugin, " + advice
	}
	return fmt.Sprintf("the receiving end, at %s, gave a handle of NCCL's own transport, %s", e.Addr, advice)
}

// builtinAddr returns the socket address with which NCCL's own transports begin a handle, if any.
func builtinAddr(b []byte) netip.AddrPort {
	port := binary.BigEndian.Uint16(b[2:])
	switch binary.NativeEndian.Uint16(b) {
	case unix.AF_INET:
		return netip.AddrPortFrom(netip.AddrFrom4([4]byte(b[4:])), port)
	case unix.AF_INET6:
		return netip.AddrPortFrom(netip.AddrFrom16([16]byte(b[8:])), port)
	}
	return netip.AddrPort{}
}

// ParseHandle is the reverse of [Handle.Bytes].
func ParseHandle(b [HandleSize]byte) (h Handle, err error) {
	if Foreign(b) {
		return h, errs.Argument.Errorf("%w", &ForeignError{builtinAddr(b[:])})
	}
	if err := greeting.CheckStamp(b[:], "the peer's handle"); err != nil {
		return h, err
	}
	body, sum := b[:HandleSize-crc32.Size], binary.LittleEndian.Uint32(b[HandleSize-crc32.Size:])
	if crc32.ChecksumIEEE(body) != sum || wire.Decode(body[greeting.StampSize:], &h) != nil || len(h.Addrs) == 0 {
		return h, errs.Argument.Errorf("the peer's handle is damaged; it must be passed on whole, as listen wrote it")
	}
	return h, nil
}
