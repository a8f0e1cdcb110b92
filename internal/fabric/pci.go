package fabric

import (
	"fmt"
	"os"
	"path/filepath"
	"regexp"
	"strconv"
	"strings"

	"keel/internal/settings"
	"keel/verbs"
)

var busID = regexp.MustCompile(`^[0-9a-f]{4,}:[0-9a-f]{2}:[0-9a-f]{2}\.[0-7]$`)

// PCIPath returns the place on the bus of the device with this sysfs directory, or "".
func PCIPath(dir string) string {
	path, err := filepath.EvalSymlinks(filepath.Join(dir, "device"))
	// A virtio device lies one level below its PCI function.
	if strings.HasPrefix(filepath.Base(path), "virtio") {
		path = filepath.Dir(path)
	}
	if err != nil || !busID.MatchString(filepath.Base(path)) {
		return ""
	}
	return path
}

func pciPath(d *verbs.Device) string { return PCIPath(d.Sysfs) }

// mergedPath gives the ports of one card, and with vfs its virtual functions, the
// same path. That is how NCCL knows that they share a slot.
func mergedPath(path string, vfs bool) string {
	if path == "" {
		return ""
	}
	if vfs {
		return path[:len(path)-len("00.0")] + "00.0"
	}
	return path[:len(path)-1] + "0"
}

// hops returns how many steps of the two paths differ, and how many PCI bridges they share.
func (n *NIC) hops(other *NIC) (apart, shared int) {
	a, b := strings.Split(n.realPath, "/"), strings.Split(other.realPath, "/")
	same := 0
	for ; same < min(len(a), len(b)) && a[same] == b[same]; same++ {
		if busID.MatchString(a[same]) {
			shared++
		}
	}
	return len(a) + len(b) - 2*same, shared
}

// Distance orders other NICs by how near they are on PCI.
func (n *NIC) Distance(other *NIC) int {
	apart, _ := n.hops(other)
	return apart
}

// sameCard reports whether two ports are on one adapter. Sharing a bus does not show that:
// a virtual machine puts unrelated devices side by side on one.
func (n *NIC) sameCard(other *NIC) bool {
	if n.realPath == "" || mergedPath(n.realPath, true) != mergedPath(other.realPath, true) {
		return n.Device == other.Device
	}
	sameSlot := mergedPath(n.realPath, false) == mergedPath(other.realPath, false)
	return sameSlot || n.Device.GUID != 0 && n.Device.GUID == other.Device.GUID
}

// Level returns how far other is, and so how much longer its way is to a GPU beside this NIC.
func (n *NIC) Level(other *NIC) settings.Level {
	switch {
	case n.near(other):
		return settings.PXB
	case n.cpu != "" && n.cpu == other.cpu:
		return settings.PHB
	}
	return settings.SYS
}

// cpuOf names the CPU that a place on the bus belongs to: its NUMA node, or failing that its host bridge.
func cpuOf(path string) string {
	if path == "" {
		return ""
	}
	node, _ := os.ReadFile(filepath.Join(path, "numa_node")) // a kernel without NUMA has none
	if n, err := strconv.Atoi(strings.TrimSpace(string(node))); err == nil && n >= 0 {
		return fmt.Sprint("node", n)
	}
	for busID.MatchString(filepath.Base(path)) {
		path = filepath.Dir(path)
	}
	return path
}

// near reports whether other is on the same card or under the same PCI switch.
func (n *NIC) near(other *NIC) bool {
	// A switch's upstream port lies under a root port, and each card under a downstream port of its own.
	_, shared := n.hops(other)
	underOneSwitch := shared >= 2 && filepath.Dir(n.realPath) != filepath.Dir(other.realPath)
	return underOneSwitch || n.sameCard(other)
}
