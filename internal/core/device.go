package core

import (
	"cmp"
	"os"
	"path/filepath"
	"slices"
	"strconv"
	"strings"

	"keel/internal/datapath"
	"keel/internal/errs"
	"keel/internal/fabric"
	"keel/internal/settings"
	"keel/internal/sock"
	"keel/verbs"
)

const (
	maxDevices = 256
	// What NCCL assumes of a link that does not say, and of sockets.
	unknownSpeed = 10000
	socketComms  = 65536
	maxMessage   = 1<<31 - 1 // test reports sizes as an int
	// ncclMessage is the most that NCCL sends at once, whatever a port takes. The data path splits it if need be.
	ncclMessage = 1 << 30
)

// Device is what NCCL knows by an index: a port or an interface, or several of those fused.
type Device struct {
	Name, PCIPath      string
	GUID               uint64
	Speed, Port        int
	Rail, Plane        int
	MaxComms, MaxRecvs int
	MaxMessage         int
	PeerMemory, DMABuf bool
	// Members is the indices of the physical devices.
	Members []int
	// NICs is empty on TCP, and Interface 0 on verbs.
	NICs      []*fabric.NIC
	Interface int
}

func nicDevices(nics []*fabric.NIC) (devices []*Device) {
	// The functions of one card share a GUID and are each port 1. NCCL would take them
	// for one link, so their numbers are moved apart.
	earlier := map[string]int{}
	for index, n := range nics {
		port := n.Port.Number + earlier[n.PCIPath]
		if n.PCIPath != "" {
			earlier[n.PCIPath]++
		}
		c := n.Carrier
		devices = append(devices, &Device{
			Name: n.Name, PCIPath: n.PCIPath, GUID: n.Device.GUID, Speed: n.Port.Speed, Port: port, Rail: n.Rail, Plane: n.Plane,
			MaxComms: c.Device.MaxQPs, MaxRecvs: datapath.MaxBuffers, MaxMessage: int(min(max(c.Port.MaxMessage, ncclMessage), maxMessage)),
			PeerMemory: c.PeerMemory, DMABuf: c.DMABuf, Members: []int{index}, NICs: []*fabric.NIC{c},
		})
	}
	return devices
}

// InterfaceSpeed returns a link's rate in Mbit/s, or 0 if it does not say.
func InterfaceSpeed(sysfs, name string) int {
	text, _ := os.ReadFile(filepath.Join(sysfs, "class/net", name, "speed")) // virtual links have none
	speed, _ := strconv.Atoi(strings.TrimSpace(string(text)))
	return max(speed, 0)
}

func interfaceDevices(interfaces []sock.Interface, sysfs string) (devices []*Device) {
	for index, i := range interfaces {
		dir := filepath.Join(sysfs, "class/net", i.Name)
		speed := cmp.Or(InterfaceSpeed(sysfs, i.Name), unknownSpeed)
		devices = append(devices, &Device{
			Name: i.Name, PCIPath: fabric.PCIPath(dir), GUID: uint64(index), Speed: speed, Rail: settings.Unset, Plane: settings.Unset,
			MaxComms: socketComms, MaxRecvs: 1, MaxMessage: maxMessage, Members: []int{index}, Interface: index,
		})
	}
	return devices
}

// Admit returns why the device cannot register m, or nil.
func (d *Device) Admit(m verbs.Memory) error {
	switch {
	case m.Addr == 0 && m.Size > 0, m.Addr+verbs.Addr(m.Size) < m.Addr:
		return errs.Argument.Errorf("cannot register %s", m)
	case m.GPU && len(d.NICs) == 0:
		return errs.Argument.Errorf("cannot register %s: TCP takes host memory only", m)
	case m.DMABuf != nil && !d.DMABuf:
		return errs.Argument.Errorf("cannot register %s: %s does not take dma-buf", m, d.Name)
	}
	return nil
}

// Fuse adds a device made of physical ones, and returns its index.
func (in *Instance) Fuse(members []int) (int, error) {
	in.mu.Lock()
	defer in.mu.Unlock()
	if in.retired {
		in.devices, in.retired = slices.Clip(in.devices[:in.physical]), false
	}
	switch {
	case len(members) == 0 || len(members) > datapath.MaxNICs:
		return 0, errs.Usage.Errorf("cannot fuse %d NICs; a device has 1 to %d", len(members), datapath.MaxNICs)
	case len(members) > 1 && in.Fabric != nil && !in.Settings.IB.MergeNICs:
		return 0, errs.Usage.Errorf("NICs are not fused, because NCCL_IB_MERGE_NICS=0")
	case len(in.devices) == maxDevices:
		return 0, errs.Usage.Errorf("there are %d devices already", maxDevices)
	}
	var fused Device
	for i, index := range members {
		if index < 0 || index >= in.physical || slices.Contains(members[:i], index) {
			return 0, errs.Argument.Errorf("cannot fuse devices %v; the physical ones are 0 to %d, and each may appear once", members, in.physical-1)
		}
		if d := in.devices[index]; i == 0 {
			fused = *d
		} else if err := fused.join(d); err != nil {
			return 0, err
		}
	}
	if len(members) > 1 && in.Fabric != nil {
		fused.Plane = in.fusedPlane(members)
	}
	in.devices = append(in.devices, &fused)
	in.Log.Infof("device %d is %s", len(in.devices)-1, fused.Name)
	return len(in.devices) - 1, nil
}

func (d *Device) join(next *Device) error {
	if len(d.NICs) > 0 {
		if a, b := d.NICs[0].Port.Link, next.NICs[0].Port.Link; a != b {
			return errs.Usage.Errorf("cannot fuse %s, which is %s, with %s, which is %s; choose ports of one kind with NCCL_IB_HCA", d.Name, a, next.Name, b)
		}
	}
	d.Name += "+" + next.Name
	d.Speed += next.Speed
	d.MaxComms, d.MaxMessage = min(d.MaxComms, next.MaxComms), min(d.MaxMessage, next.MaxMessage)
	d.PeerMemory, d.DMABuf = d.PeerMemory && next.PeerMemory, d.DMABuf && next.DMABuf
	d.Members = slices.Concat(d.Members, next.Members)
	// A port that stands in for another member is not taken twice.
	if len(d.NICs) > 0 && !slices.Contains(d.NICs, next.NICs[0]) {
		d.NICs = slices.Concat(d.NICs, next.NICs)
	}
	if d.Rail != next.Rail {
		d.Rail = settings.Unset
	}
	return nil
}

// fusedPlane returns the id that NCCL gives to a set of planes: a marker, and a bit
// for each plane by its order of appearance, the unknown one first. It needs in.mu.
func (in *Instance) fusedPlane(members []int) int {
	const markerBit = 14
	planes := []int{settings.Unset}
	for _, d := range in.devices[:in.physical] {
		if !slices.Contains(planes, d.Plane) {
			planes = append(planes, d.Plane)
		}
	}
	id := 1 << markerBit
	for _, index := range members {
		id |= 1 << min(slices.Index(planes, in.devices[index].Plane), markerBit)
	}
	return id
}

// Unfuse stops listing the fused devices, and returns their members. Their indices
// work until the next [Instance.Fuse], since NCCL before 2.28 remembers them across a
// reload, and their connections go on.
func (in *Instance) Unfuse() (members [][]int) {
	in.mu.Lock()
	defer in.mu.Unlock()
	for _, d := range in.devices[in.physical:] {
		members = append(members, d.Members)
	}
	in.retired = true
	return members
}
