package fabric

// This file chooses the entries of a port's GID table.

import (
	"errors"
	"fmt"
	"slices"

	"keel/internal/settings"
	"keel/verbs"
)

// isAsked reports whether an entry is of the family and in the range that the settings ask for.
func isAsked(ib *settings.IB, g verbs.GID) bool {
	return g.IP().Is6() == (ib.Family == settings.IPv6) && (!ib.Range.IsValid() || ib.Range.Contains(g.IP()))
}

// isDefault reports whether an entry is a hole, or the IPv6 address that every link has.
func isDefault(g verbs.GID) bool {
	return g.Raw == [16]byte{} || g.IP().Is6() && g.IP().IsLinkLocalUnicast()
}

func isScanned(ib *settings.IB, link verbs.LinkLayer) bool {
	return link == verbs.Ethernet && ib.GIDIndex == settings.Unset
}

// chooseGID takes what NCCL takes: the first entry of the wanted family and range, and if
// possible version. Without one NCCL stays on a link-local entry, which routers do not
// forward, and Keel takes the next best.
func chooseGID(ib *settings.IB, link verbs.LinkLayer, table []verbs.GID) (verbs.GID, error) {
	policy := verbs.GIDPolicy{Index: ib.GIDIndex, FLIDIndex: ib.FLIDIndex, IPv6: ib.Family == settings.IPv6, Range: ib.Range, Version: ib.RoCEVersion}
	wanted := slices.DeleteFunc(slices.Clone(table), func(g verbs.GID) bool { return !isAsked(ib, g) || isDefault(g) })
	if !isScanned(ib, link) || len(wanted) == 0 {
		return policy.Choose(link, table)
	}
	ofVersion := slices.IndexFunc(wanted, func(g verbs.GID) bool { return g.Version == policy.Version })
	return wanted[max(ofVersion, 0)], nil
}

// stockGID returns the entry on which NCCL's own scan of a RoCE table ends, which may be a hole. The scan
// starts on entry 0, and moves only to the wanted family, or within it to the wanted version.
func stockGID(ib *settings.IB, table []verbs.GID) (stock verbs.GID) {
	for _, g := range table {
		otherFamily := g.IP().Is4() != stock.IP().Is4()
		better := !isDefault(g) && g.Version == ib.RoCEVersion && (isDefault(stock) || stock.Version != g.Version)
		if g.Index == 0 || isAsked(ib, g) && (otherFamily || better) {
			stock = g
		}
	}
	return stock
}

// couldDiffer reports whether one of some unread entries might have been chosen in place of gid.
func couldDiffer(ib *settings.IB, link verbs.LinkLayer, gid verbs.GID, unread []int) bool {
	switch {
	case link == verbs.InfiniBand:
		return gid.Index != ib.FLIDIndex && slices.Contains(unread, ib.FLIDIndex) || gid.FLID() == 0 && unread[0] < gid.Index
	case isScanned(ib, link):
		return unread[0] < gid.Index || !isAsked(ib, gid) || isDefault(gid) || gid.Version != ib.RoCEVersion
	}
	return false
}

// findGIDs returns the entry to use, and the one for [Address.Stock]. It needs n.mu.
func (n *NIC) findGIDs(port verbs.Port) (gid, stock verbs.GID, err error) {
	ib := &n.fabric.settings.IB
	table, unreadable := n.Device.GIDs(port)
	best, err := chooseGID(ib, port.Link, table)
	// After a flap the address that was chosen may be back under another index.
	kept := slices.IndexFunc(table, func(g verbs.GID) bool { return g.Raw == n.chosen.Raw && g.Version == n.chosen.Version })
	var unread *verbs.UnreadGIDsError
	// A port that was down at the start comes up before it is given its address, and must not settle for less.
	provisional := n.FirstAddress == (Address{}) && port.Link == verbs.Ethernet && n.chosen.IP().IsLinkLocalUnicast()
	switch {
	case kept >= 0 && !provisional:
		gid, err = table[kept], nil
	case unreadable != nil && (err != nil || !errors.As(unreadable, &unread) || couldDiffer(ib, port.Link, best, unread.Indices)):
		return gid, stock, unreadable
	default:
		gid, err = best, n.adoptGID(best, err)
	}
	stock = stockGID(ib, table)
	if !isScanned(ib, port.Link) || stock == best || stock == (verbs.GID{}) {
		stock = gid
	}
	return gid, stock, err
}

// adoptGID takes the outcome of a choice from a table that lacks n.chosen, and returns why it will not do. It needs n.mu.
func (n *NIC) adoptGID(gid verbs.GID, err error) error {
	routable := func(g verbs.GID) bool { return !g.IP().IsLinkLocalUnicast() }
	first := n.chosen == verbs.GID{}
	switch {
	case first || err == nil && routable(gid) && !routable(n.chosen):
		n.chosen = gid
	case err != nil:
		// A link comes up before its addresses are configured again.
		return fmt.Errorf("%w: %w", errAddressGone, err)
	case routable(n.chosen) && !routable(gid):
		return fmt.Errorf("%w %s", errAddressGone, n.chosen.IP())
	}
	return err
}
