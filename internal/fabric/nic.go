package fabric

import (
	"cmp"
	"errors"
	"fmt"
	"slices"
	"sync"
	"time"

	"keel/internal/settings"
	"keel/internal/wire"
	"keel/verbs"
)

// MaxBackOff is how often the delay before returning to a port may double.
const MaxBackOff = 6

// unknownMaxMessage stands for a port's largest message where its driver reports 0. MANA's did, and later ones say this.
const unknownMaxMessage = 16 << 20

// NIC is one port of a device.
type NIC struct {
	// Index is its place in [Fabric.NICs].
	Index int
	// Carrier is the port that takes this one's traffic: itself, unless it is only numbered.
	Carrier *NIC
	// Name is the device's, with the port unless that is the first.
	Name   string
	Device *verbs.Device
	PD     *verbs.PD
	// These are as they were at the start.
	Port         verbs.Port
	FirstAddress Address
	// PCIPath is where NCCL is to take the NIC to be, or empty.
	PCIPath            string
	Rail, Plane        int
	PeerMemory, DMABuf bool

	fabric   *Fabric
	realPath string

	mu      sync.Mutex
	address *Address // nil if it is to be looked up
	pkey    int      // the index of the partition
	down    bool
	dead    bool
	since   time.Time // of the last change of down
	flaps   int
}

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
	if wire.Int(c, &a.MaxMessage); c.Reading() {
		a.GID.Index, a.GID.Version = int(index), int(version)
	}
}

func (a Address) String() string {
	if a.Link == verbs.InfiniBand {
		return fmt.Sprintf("%s LID %d GID %s", a.Name, a.LID, a.GID)
	}
	return fmt.Sprintf("%s GID %s", a.Name, a.GID)
}

var errDown = errors.New("its link is down")

// newNIC returns what it could learn of the port, and why that cannot be used.
func (f *Fabric) newNIC(d *verbs.Device, port int, term settings.Term) (*NIC, error) {
	n := &NIC{Name: d.Name, Device: d, Port: verbs.Port{Number: port}, Rail: term.Rail, Plane: term.Plane, fabric: f, realPath: pciPath(d)}
	if port > 1 {
		n.Name = fmt.Sprintf("%s_p%d", d.Name, port)
	}
	n.PCIPath = mergedPath(n.realPath, f.settings.IB.MergeVFs)
	var err error
	n.Port, err = n.lookUp()
	if n.Port.Active && f.settings.IB.QuerySpeed {
		n.Port.Speed = cmp.Or(d.EffectiveSpeed(n.Port), n.Port.Speed)
	}
	if err == nil {
		n.FirstAddress = *n.address
	}
	return n, err
}

func reliable(link verbs.LinkLayer) bool { return link == verbs.InfiniBand || link == verbs.Ethernet }

// chooseGID takes what NCCL takes: the first entry of the wanted family and range, and if
// possible version. Without one NCCL stays on a link-local entry, which routers do not
// forward, and Keel takes the next best.
func chooseGID(ib *settings.IB, link verbs.LinkLayer, table []verbs.GID) (verbs.GID, error) {
	policy := verbs.GIDPolicy{Index: ib.GIDIndex, FLIDIndex: ib.FLIDIndex, IPv6: ib.Family == settings.IPv6, Range: ib.Range, Version: ib.RoCEVersion}
	wanted := slices.DeleteFunc(slices.Clone(table), func(g verbs.GID) bool {
		ip := g.IP()
		return ip.Is6() != policy.IPv6 || ip.Is6() && ip.IsLinkLocalUnicast() || ib.Range.IsValid() && !ib.Range.Contains(ip)
	})
	if link != verbs.Ethernet || ib.GIDIndex != settings.Unset || len(wanted) == 0 {
		return policy.Choose(link, table)
	}
	ofVersion := slices.IndexFunc(wanted, func(g verbs.GID) bool { return g.Version == policy.Version })
	return wanted[max(ofVersion, 0)], nil
}

// lookUp sets n.address. It needs n.mu.
func (n *NIC) lookUp() (verbs.Port, error) {
	n.address = nil
	port, err := n.Device.Port(n.Port.Number)
	if err != nil {
		return port, err
	}
	if n.setDown(!port.Active); n.down {
		return port, errDown
	}
	if !reliable(port.Link) {
		return port, errors.New("it is neither InfiniBand nor RoCE")
	}
	table, err := n.Device.GIDs(port)
	if err != nil {
		return port, err
	}
	ib := &n.fabric.settings.IB
	gid, err := chooseGID(ib, port.Link, table)
	// After a flap the address that was chosen may be back under another index.
	if i := slices.IndexFunc(table, func(g verbs.GID) bool {
		return g.Raw == n.FirstAddress.GID.Raw && g.Version == n.FirstAddress.GID.Version
	}); i >= 0 {
		gid, err = table[i], nil
	}
	if err != nil {
		return port, err
	}
	n.pkey = ib.PKey
	if ib.PKeyValue != settings.Unset {
		if n.pkey, err = n.Device.FindPKey(port, uint16(ib.PKeyValue)); err != nil {
			return port, fmt.Errorf("%w; check NCCL_IB_PKEY_VALUE", err)
		}
	}
	n.address = &Address{n.Name, port.Link, port.LID, gid, uint16(port.MTU), uint8(max(n.Device.MaxReads, 1)), port.NeedsGRH, cmp.Or(port.MaxMessage, unknownMaxMessage)}
	return port, nil
}

// Address returns the port's present address, or why it cannot be used now.
func (n *NIC) Address() (Address, error) {
	n.mu.Lock()
	defer n.mu.Unlock()
	if n.dead {
		return Address{}, fmt.Errorf("%s has failed", n.Name)
	}
	// An event may lag behind the change, so the entry is read again.
	if a := n.address; a != nil && a.GID.Raw == n.FirstAddress.GID.Raw {
		now, ok, err := n.Device.GID(n.Port, a.GID.Index)
		if err != nil {
			return Address{}, fmt.Errorf("%s: %w", n.Name, err)
		}
		if ok && now == a.GID {
			return *a, nil
		}
	}
	if _, err := n.lookUp(); err != nil {
		return Address{}, fmt.Errorf("%s: %w", n.Name, err)
	}
	return *n.address, nil
}

// Has reports whether the port is up and has the address a, as far as events tell.
func (n *NIC) Has(a Address) bool {
	n.mu.Lock()
	defer n.mu.Unlock()
	if n.address == nil && !n.dead {
		_, _ = n.lookUp() // a port that cannot be read has no address
	}
	return !n.dead && n.address != nil && *n.address == a
}

// setDown needs n.mu.
func (n *NIC) setDown(down bool) {
	if down == n.down {
		return
	}
	if down && time.Since(n.since) > n.fabric.settings.FailbackDelay<<(MaxBackOff+1) {
		n.flaps = 0
	} else if down {
		n.flaps = min(n.flaps+1, MaxBackOff)
	}
	n.down, n.since = down, time.Now()
}

// Settled reports whether the port has been up for long enough to return to it.
func (n *NIC) Settled() bool {
	n.mu.Lock()
	defer n.mu.Unlock()
	return !n.down && time.Since(n.since) >= n.fabric.settings.FailbackDelay<<n.flaps
}

// Dead reports whether the device has failed for good.
func (n *NIC) Dead() bool {
	n.mu.Lock()
	defer n.mu.Unlock()
	return n.dead
}
