package fabric

// Ports are numbered exactly as NCCL's own transport numbers them, because NCCL's
// GPU-driven GIN takes an index that was chosen among Keel's devices into its own list.

import (
	"cmp"
	"math"
	"path/filepath"
	"regexp"
	"slices"
	"strconv"
	"strings"

	"keel/verbs"
)

var hexPrefix = regexp.MustCompile(`^[0-9a-fA-F]{0,15}`)

// sortKey reads the last part of the device's path as a bus id. Devices without a path come last.
func sortKey(d *verbs.Device) int64 {
	path, err := filepath.EvalSymlinks(filepath.Join(d.Sysfs, "device"))
	if err != nil {
		return math.MaxInt64
	}
	digits := strings.NewReplacer(":", "", ".", "").Replace(filepath.Base(path))
	key, _ := strconv.ParseInt(hexPrefix.FindString(digits), 16, 64) // 0 for a name such as virtio3
	return key
}

// number orders the ports, and finds a stand-in for each that cannot be used.
func (f *Fabric) number() {
	if f.settings.IB.PCIOrder {
		keys := map[*verbs.Device]int64{}
		for _, n := range f.Numbered {
			keys[n.Device] = sortKey(n.Device)
		}
		slices.SortStableFunc(f.Numbered, func(a, b *NIC) int { return cmp.Compare(keys[a.Device], keys[b.Device]) })
	}
	for _, n := range f.Numbered {
		if n.Carrier == n {
			f.NICs = append(f.NICs, n)
		}
	}
	if len(f.NICs) == 0 {
		f.Numbered = nil
	}
	for _, n := range f.Numbered {
		if n.Carrier == nil {
			n.Carrier = n.standIn(f.NICs)
		}
	}
}

// standIn returns the nearest of the usable ports, if possible one of the same link layer.
func (n *NIC) standIn(usable []*NIC) *NIC {
	alike := slices.DeleteFunc(slices.Clone(usable), func(other *NIC) bool { return other.Port.Link != n.Port.Link })
	if len(alike) > 0 {
		usable = alike
	}
	return slices.MinFunc(usable, func(a, b *NIC) int { return cmp.Compare(n.Distance(a), n.Distance(b)) })
}
