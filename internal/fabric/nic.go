package fabric

import (
	"cmp"
	"errors"
	"fmt"
	"sync"
	"sync/atomic"
	"time"

	"keel/internal/settings"
	"keel/verbs"
)

// MaxBackOff is how often the delay before returning to a port may double.
const MaxBackOff = 6

// unknownMaxMessage stands for a port's largest message where its driver reports 0. MANA's did, and later ones say this.
const unknownMaxMessage = 16 << 20

// NIC is one port of a device.
type NIC struct {
	// Index is its place in [Fabric.Ports].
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
	cpu      string // as cpuOf names it

	// These are written with mu and read without, since a look-up holds it across verbs calls.
	address atomic.Pointer[Address] // nil while the port cannot be used
	dead    atomic.Bool

	mu sync.Mutex
	// chosen is the entry of its table that the port was first used with, if it has been.
	chosen verbs.GID
	pkey   int // the index of the partition
	down   bool
	since  time.Time // of the last change of down
	flaps  int

	neighbours neighbours
	detours    detours
}

var (
	errDown        = errors.New("its link is down")
	errAddressGone = errors.New("it has lost its address")
)

// IsDown reports whether err says that a port cannot be used at present, as during a flap.
func IsDown(err error) bool { return errors.Is(err, errDown) || errors.Is(err, errAddressGone) }

// newNIC returns what it could learn of the port, and why that cannot be used.
func (f *Fabric) newNIC(d *verbs.Device, port int, term settings.Term) (*NIC, error) {
	n := &NIC{Name: d.Name, Device: d, Port: verbs.Port{Number: port}, Rail: term.Rail, Plane: term.Plane, fabric: f, realPath: pciPath(d)}
	if port > 1 {
		n.Name = fmt.Sprintf("%s_p%d", d.Name, port)
	}
	n.PCIPath = mergedPath(n.realPath, f.settings.IB.MergeVFs)
	n.cpu = cpuOf(n.realPath)
	n.neighbours.init()
	n.chosen = f.earlier[n.Name].address.GID
	var err error
	n.Port, err = n.lookUp()
	if n.Port.Active && f.settings.IB.QuerySpeed {
		n.Port.Speed = cmp.Or(d.EffectiveSpeed(n.Port), n.Port.Speed)
	}
	if err == nil {
		n.FirstAddress = *n.address.Load()
	}
	return n, n.recall(err)
}

func reliable(link verbs.LinkLayer) bool { return link == verbs.InfiniBand || link == verbs.Ethernet }

// lookUp asks the port for its state, and sets n.address. It needs n.mu.
func (n *NIC) lookUp() (port verbs.Port, err error) {
	var address *Address
	defer func() { n.address.Store(address) }()
	port, err = n.Device.Port(n.Port.Number)
	if err != nil {
		return port, err
	}
	n.setDown(!port.Active)
	if n.down {
		return port, errDown
	}
	if !reliable(port.Link) {
		return port, errors.New("it is neither InfiniBand nor RoCE")
	}
	gid, stock, err := n.findGIDs(port)
	if err != nil {
		return port, err
	}
	ib := &n.fabric.settings.IB
	n.pkey = ib.PKey
	if ib.PKeyValue != settings.Unset {
		n.pkey, err = n.Device.FindPKey(port, uint16(ib.PKeyValue))
		if err != nil {
			return port, fmt.Errorf("%w; check NCCL_IB_PKEY_VALUE", err)
		}
	}
	address = &Address{
		Name: n.Name, Link: port.Link, LID: port.LID, GID: gid, Stock: stock, MTU: uint16(port.MTU),
		Reads: uint8(max(n.Device.MaxReads, 1)), NeedsGRH: port.NeedsGRH, MaxMessage: cmp.Or(port.MaxMessage, unknownMaxMessage),
	}
	return port, nil
}

// Address returns the port's present address, or why it cannot be used now.
func (n *NIC) Address() (Address, error) {
	if n.Dead() {
		return Address{}, fmt.Errorf("%s has failed", n.Name)
	}
	n.mu.Lock()
	current, err := n.isCurrent()
	known := n.address.Load()
	n.mu.Unlock()
	switch {
	case err != nil:
		return Address{}, fmt.Errorf("%s: %w", n.Name, err)
	case current:
		return *known, nil
	}
	return n.refresh()
}

// isCurrent reports whether the known address can be used without a look at the whole table.
// An event may lag behind the change, so its entry is read again. It needs n.mu.
func (n *NIC) isCurrent() (bool, error) {
	known := n.address.Load()
	if known == nil || known.GID.Raw != n.chosen.Raw {
		return false, nil
	}
	now, found, err := n.Device.GID(n.Port, known.GID.Index)
	return found && now == known.GID, err
}

func (n *NIC) refresh() (Address, error) {
	n.mu.Lock()
	defer n.mu.Unlock()
	if _, err := n.lookUp(); err != nil {
		return Address{}, fmt.Errorf("%s: %w", n.Name, err)
	}
	return *n.address.Load(), nil
}

// Has reports whether the port is up and has the address a, as far as events tell. It never waits.
func (n *NIC) Has(a Address) bool {
	known := n.address.Load()
	return !n.Dead() && known != nil && known.Is(a)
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
	n.down = down
	n.since = time.Now()
}

// Settled reports whether the port has been up for long enough to return to it.
func (n *NIC) Settled() bool {
	n.mu.Lock()
	defer n.mu.Unlock()
	return !n.down && time.Since(n.since) >= n.fabric.settings.FailbackDelay<<n.flaps
}

// Dead reports whether the device has failed for good.
func (n *NIC) Dead() bool { return n.dead.Load() }

// RetryText says for how long the NIC tries before it reports a silent peer, for a log line.
func (n *NIC) RetryText() string {
	const intel = 0x8086
	if n.Device.Vendor == intel {
		return "as long as irdma decides, which ignores NCCL_IB_TIMEOUT"
	}
	return n.fabric.settings.IB.RetryText()
}
