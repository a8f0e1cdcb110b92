package fabric

import (
	"encoding/binary"
	"fmt"

	"keel/internal/errs"
	"keel/internal/wire"
	"keel/verbs"
)

// Address is a port as a peer needs to know it.
type Address struct {
	Name       string
	Link       verbs.LinkLayer
	LID        uint16
	GID        verbs.GID
	MTU        uint16
	Reads      uint8
	NeedsGRH   bool
	MaxMessage uint32
}

// Code implements [wire.Message].
func (a *Address) Code(c *wire.Coder) {
	index, version := uint8(a.GID.Index), uint8(a.GID.Version)
	c.Text(&a.Name)
	wire.Int(c, &a.Link)
	wire.Int(c, &a.LID, &a.MTU)
	c.Array(a.GID.Raw[:])
	wire.Int(c, &index, &version, &a.Reads)
	c.Bool(&a.NeedsGRH)
	wire.Int(c, &a.MaxMessage)
	if c.Reading() {
		a.GID.Index, a.GID.Version = int(index), int(version)
	}
}

func (a Address) String() string {
	if a.Link == verbs.InfiniBand {
		return fmt.Sprintf("%s LID %d GID %s", a.Name, a.LID, a.GID)
	}
	return fmt.Sprintf("%s GID %s", a.Name, a.GID)
}

// Compatible returns why two ports can never talk, or nil.
func Compatible(local, remote Address) error {
	switch {
	case local.Link != remote.Link:
		return errs.Usage.Errorf("%s is %s but the peer's %s is %s; choose ports of one kind with NCCL_IB_HCA", local, local.Link, remote, remote.Link)
	case local.Link == verbs.Ethernet && (local.GID.Version != remote.GID.Version || local.GID.IP().Is4() != remote.GID.IP().Is4()):
		return errs.Usage.Errorf("%s and the peer's %s differ in RoCE version or address family; check NCCL_IB_GID_INDEX and the ports' addresses", local, remote)
	case remote.MTU < 256 || remote.MTU > 4096 || remote.Reads == 0 || remote.MaxMessage == 0:
		return errs.Remote.Errorf("the peer's %s claims an MTU of %d, %d reads and messages of %d bytes", remote, remote.MTU, remote.Reads, remote.MaxMessage)
	}
	return nil
}

// SameSubnet reports whether two RoCE ports have routable addresses with one prefix. That has
// ipv4Bits for IPv4, and 64 for IPv6.
func SameSubnet(a, b Address, ipv4Bits int) bool {
	ip := a.GID.IP()
	if a.Link != verbs.Ethernet || b.Link != verbs.Ethernet || ip.IsLinkLocalUnicast() || ip.IsUnspecified() {
		return false
	}
	bits := 64
	if ip.Is4() {
		bits = ipv4Bits
	}
	subnet, err := ip.Prefix(bits)
	return err == nil && subnet.Contains(b.GID.IP())
}

// ibSubnet returns the bits of an InfiniBand prefix that routers go by.
func ibSubnet(g verbs.GID) uint16 { return binary.BigEndian.Uint16(g.Raw[6:]) }
