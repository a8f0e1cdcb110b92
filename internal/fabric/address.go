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
	// Stock is the GID that NCCL's own transport would use. It differs where no entry fits the settings. Keel's
	// choice then crosses routers and NCCL's does not, but only NCCL's is sure to match that of the other host.
	Stock verbs.GID
	// OnStock asks both ends of a connection to use that one.
	OnStock bool
}

// Is reports whether two addresses are the same but for their Stock.
func (a Address) Is(other Address) bool {
	a.Stock, a.OnStock = other.Stock, other.OnStock
	return a == other
}

func codeGID(g *verbs.GID, c *wire.Coder) {
	index, version := uint8(g.Index), uint8(g.Version)
	c.Array(g.Raw[:])
	wire.Int(c, &index, &version)
	if c.Reading() {
		g.Index, g.Version = int(index), int(version)
	}
}

// Code implements [wire.Message].
func (a *Address) Code(c *wire.Coder) {
	c.Text(&a.Name)
	wire.Int(c, &a.Link)
	wire.Int(c, &a.LID, &a.MTU)
	codeGID(&a.GID, c)
	wire.Int(c, &a.Reads)
	wire.Int(c, &a.MaxMessage)
	differs := a.Stock != a.GID
	c.Bool(&a.NeedsGRH, &a.OnStock, &differs)
	if differs {
		codeGID(&a.Stock, c)
	} else if c.Reading() {
		a.Stock = a.GID
	}
}

func (a Address) String() string {
	if a.Link == verbs.InfiniBand {
		return fmt.Sprintf("%s LID %d GID %s", a.Name, a.LID, a.GID)
	}
	return fmt.Sprintf("%s GID %s", a.Name, a.GID)
}

func alike(a, b verbs.GID) bool { return a.Version == b.Version && a.IP().Is4() == b.IP().Is4() }

// Agree returns two ports with the GIDs that join them. Both ends get the same.
func Agree(local, remote Address) (Address, Address) {
	if local.OnStock || remote.OnStock || !alike(local.GID, remote.GID) && alike(local.Stock, remote.Stock) {
		local.GID, remote.GID = local.Stock, remote.Stock
	}
	return local, remote
}

// HaveSecondGIDs reports whether [Address.OnStock] would give two ports another way to talk.
func HaveSecondGIDs(local, remote Address) bool {
	local, remote = Agree(local, remote)
	return alike(local.Stock, remote.Stock) && (local.GID != local.Stock || remote.GID != remote.Stock)
}

// Compatible returns why two ports can never talk, or nil.
func Compatible(local, remote Address) error {
	local, remote = Agree(local, remote)
	switch {
	case local.Link != remote.Link:
		return errs.Usage.Errorf("%s is %s but the peer's %s is %s; choose ports of one kind with NCCL_IB_HCA", local, local.Link, remote, remote.Link)
	case local.Link == verbs.Ethernet && !alike(local.GID, remote.GID):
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
