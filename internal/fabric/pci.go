package fabric

import (
	"path/filepath"
	"regexp"
	"strings"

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

// Near reports whether other is on the same card or under the same PCI switch,
// and so has the same way to any GPU.
func (n *NIC) Near(other *NIC) bool {
	if n.Device == other.Device {
		return true
	}
	// A switch's upstream port lies under a root port.
	_, shared := n.hops(other)
	return n.realPath != "" && (shared >= 2 || mergedPath(n.realPath, true) == mergedPath(other.realPath, true))
}
