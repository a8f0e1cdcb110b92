package verbs

// #include "binding.h"
import "C"

import (
	"cmp"
	"encoding/binary"
	"errors"
	"fmt"
	"net/netip"
	"os"
	"strings"
	"unsafe"

	"golang.org/x/sys/unix"
)

// GID is an entry of a port's address table.
type GID struct {
	Index int
	Raw   [16]byte
	// Version is that of RoCE, or 0 on InfiniBand.
	Version int
}

// IP returns the address that the GID spells.
func (g GID) IP() netip.Addr { return netip.AddrFrom16(g.Raw).Unmap() }

// FLID returns the LID by which InfiniBand routers reach the port, or 0.
func (g GID) FLID() uint16 { return binary.BigEndian.Uint16(g.Raw[4:]) }

func (g GID) String() string {
	if g.Version == 0 {
		return fmt.Sprintf("%d (%s)", g.Index, g.IP())
	}
	return fmt.Sprintf("%d (%s, v%d)", g.Index, g.IP(), g.Version)
}

// GID reads one entry, and reports false for a hole in the table.
func (d *Device) GID(port Port, index int) (GID, bool, error) {
	if err := d.life.enter(); err != nil {
		return GID{}, false, err
	}
	defer d.life.leave()
	var entry C.struct_ibv_gid_entry
	var typed C.int
	err := status("ibv_query_gid", C.keel_ibv_query_gid(ibv, d.context, C.uint8_t(port.Number), C.int(index), &entry, &typed))
	if errors.Is(err, unix.ENODATA) || errors.Is(err, unix.EINVAL) || errors.Is(err, unix.ENOENT) {
		return GID{}, false, nil
	}
	g := GID{Index: index, Raw: *(*[16]byte)(unsafe.Pointer(&entry.gid))}
	if err != nil || g.Raw == [16]byte{} || g.Raw == [16]byte{0xfe, 0x80} {
		return GID{}, false, err
	}
	if port.Link == Ethernet {
		g.Version = 1
		if typed == 0 {
			kind, _ := d.readGIDType(port, index)
			if strings.HasPrefix(string(kind), "RoCE v2") {
				g.Version = 2
			}
		} else if entry.gid_type == C.IBV_GID_TYPE_ROCE_V2 {
			g.Version = 2
		}
	}
	return g, true, nil
}

func (d *Device) readGIDType(port Port, index int) ([]byte, error) {
	return os.ReadFile(fmt.Sprintf("%s/ports/%d/gid_attrs/types/%d", d.Sysfs, port.Number, index))
}

// foreign reports whether a RoCE entry belongs to another network namespace. Some drivers
// list the host's entries in a container, and only sysfs refuses to tell their type.
func (d *Device) foreign(port Port, index int) bool {
	_, err := d.readGIDType(port, index)
	return port.Link == Ethernet && errors.Is(err, unix.EINVAL)
}

// UnreadGIDsError says which entries of a table could not be read.
type UnreadGIDsError struct {
	Indices []int // rising
	// Err is the failure of the first.
	Err error
}

func (e *UnreadGIDsError) Error() string { return fmt.Sprintf("GID %d: %v", e.Indices[0], e.Err) }
func (e *UnreadGIDsError) Unwrap() error { return e.Err }

// GIDs reads the entries of a port's table that this process can use. With an
// [UnreadGIDsError] it still returns the others.
func (d *Device) GIDs(port Port) ([]GID, error) {
	var table []GID
	var unread UnreadGIDsError
	// An address handle has 8 bits for the index.
	for index := range min(port.gids, 256) {
		g, ok, err := d.GID(port, index)
		if err != nil {
			unread.Indices = append(unread.Indices, index)
			unread.Err = cmp.Or(unread.Err, err)
		} else if ok && !d.foreign(port, index) {
			table = append(table, g)
		}
	}
	if unread.Err != nil {
		return table, &unread
	}
	return table, nil
}

// GIDPolicy says which entry of a table to use.
type GIDPolicy struct {
	// Index, unless negative, is the only RoCE entry that will do.
	Index int
	// FLIDIndex is the InfiniBand entry to use if it carries a FLID.
	FLIDIndex int
	// The rest are preferences among RoCE entries.
	IPv6    bool
	Range   netip.Prefix
	Version int
}

// Choose returns the best entry; among equals, the first.
func (p GIDPolicy) Choose(link LinkLayer, table []GID) (GID, error) {
	if len(table) == 0 {
		return GID{}, errors.New("its GID table is empty")
	}
	best := table[0]
	for _, g := range table {
		if p.rank(link, g) > p.rank(link, best) {
			best = g
		}
	}
	if link == Ethernet && p.Index >= 0 && best.Index != p.Index {
		return GID{}, fmt.Errorf("GID index %d is empty; the valid ones are %v", p.Index, table)
	}
	return best, nil
}

// rank puts one bit to each wish, the weightiest first.
func (p GIDPolicy) rank(link LinkLayer, g GID) (rank int) {
	ip := g.IP()
	wishes := []bool{g.Index == p.Index, p.Range.Contains(ip), !ip.IsLinkLocalUnicast(), ip.Is6() == p.IPv6, g.Version == p.Version}
	if link == InfiniBand {
		wishes = []bool{g.Index == p.FLIDIndex && g.FLID() != 0}
	}
	for _, met := range wishes {
		if rank <<= 1; met {
			rank++
		}
	}
	return rank
}
