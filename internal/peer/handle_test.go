package peer

import (
	"bytes"
	"net/netip"
	"slices"
	"testing"
)

func TestHandleIsBlankWhereNCCLKeepsItsState(t *testing.T) {
	full := Token(bytes.Repeat([]byte{0xff}, len(Token{})))
	h := Handle{Node: full, Token: full, Addrs: slices.Repeat([]netip.AddrPort{netip.AddrPortFrom(netip.AddrFrom16(full), 0xffff)}, handleAddrs)}
	if b := h.Bytes(); [4]byte(b[40:]) != [4]byte{} || b[52] != 0 {
		t.Errorf("the handle is %x", b)
	}
}
