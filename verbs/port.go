package verbs

// #include "binding.h"
import "C"

import (
	"fmt"
	"math"
	"math/bits"
)

// LinkLayer is the kind of network behind a port.
type LinkLayer uint8

// The link layers. Unspecified is a fabric without reliable connections, such as EFA.
const (
	Unspecified LinkLayer = C.IBV_LINK_LAYER_UNSPECIFIED
	InfiniBand  LinkLayer = C.IBV_LINK_LAYER_INFINIBAND
	Ethernet    LinkLayer = C.IBV_LINK_LAYER_ETHERNET
)

func (l LinkLayer) String() string {
	switch l {
	case InfiniBand:
		return "InfiniBand"
	case Ethernet:
		return "RoCE"
	}
	return "unspecified"
}

// Port is the state of a port at one moment.
type Port struct {
	Number     int
	Active     bool
	Link       LinkLayer
	LID        uint16
	MTU        int // bytes
	Speed      int // Mbit/s, or 0 if unknown
	MaxMessage uint32
	NeedsGRH   bool

	gids, pkeys int
}

// Mbit/s of a lane, and lanes of a link, by the bit that reports them.
var (
	laneSpeeds = [...]int{2500, 5000, 10000, 10000, 14000, 25000, 50000, 100000, 200000}
	laneCounts = [...]int{1, 4, 8, 12, 2}
)

func byBit(table []int, mask uint) int {
	if i := bits.TrailingZeros(mask); i < len(table) {
		return table[i]
	}
	return 0
}

// Port queries a port. Numbers start at 1.
func (d *Device) Port(number int) (Port, error) {
	if err := d.life.enter(); err != nil {
		return Port{}, err
	}
	defer d.life.leave()
	var attr C.struct_ibv_port_attr
	var speed C.uint
	if err := status("ibv_query_port", C.keel_ibv_query_port(ibv, d.context, C.uint8_t(number), &attr, &speed)); err != nil {
		return Port{}, err
	}
	return Port{
		Number:     number,
		Active:     attr.state == C.IBV_PORT_ACTIVE,
		Link:       LinkLayer(attr.link_layer),
		LID:        uint16(attr.lid),
		MTU:        128 << attr.active_mtu,
		Speed:      byBit(laneSpeeds[:], uint(speed)) * byBit(laneCounts[:], uint(attr.active_width)),
		MaxMessage: uint32(attr.max_msg_sz),
		NeedsGRH:   attr.flags&C.IBV_QPF_GRH_REQUIRED != 0,
		gids:       int(attr.gid_tbl_len),
		pkeys:      int(attr.pkey_tbl_len),
	}, nil
}

// EffectiveSpeed returns the rate in Mbit/s that the port has behind it, which for a bond is
// that of all its working links. It returns 0 where the library or the driver cannot tell.
// It is for Keel's own packages, and may change in any release.
func (d *Device) EffectiveSpeed(port Port) int {
	if d.life.enter() != nil {
		return 0
	}
	defer d.life.leave()
	const unit = 100
	var speed C.uint64_t
	if C.keel_ibv_query_port_speed(ibv, d.context, C.uint8_t(port.Number), &speed) != 0 || speed > math.MaxInt32/unit {
		return 0
	}
	return int(speed) * unit
}

// FindPKey returns the first index of a partition in the port's table, as a full member or a limited one.
// It is for Keel's own packages, and may change in any release.
func (d *Device) FindPKey(port Port, key uint16) (int, error) {
	if err := d.life.enter(); err != nil {
		return 0, err
	}
	defer d.life.leave()
	const partition = 0x7fff
	for index := range port.pkeys {
		var entry C.uint16_t
		if err := status("ibv_query_pkey", C.keel_ibv_query_pkey(ibv, d.context, C.uint8_t(port.Number), C.int(index), &entry)); err != nil {
			return 0, err
		}
		if uint16(entry)&partition == key&partition {
			return index, nil
		}
	}
	return 0, fmt.Errorf("partition %#x is not in its table", key)
}
