package simnic

import (
	"errors"
	"fmt"
	"os"
	"path/filepath"
)

// unreadable is a file that anyone may open, and whose read fails with EINVAL.
const unreadable = "/proc/self/ns/net"

// writeSysfs lays out what the kernel would show of the devices as configured.
// Later changes to ports and GIDs show only through verbs.
func (c *Config) writeSysfs() (err error) {
	if _, err := os.Stat(filepath.Join(c.Sysfs, "class/infiniband")); c.Sysfs == "" || err == nil {
		return nil
	}
	place := func(path string) string {
		path = filepath.Join(c.Sysfs, path)
		err = errors.Join(err, os.MkdirAll(filepath.Dir(path), 0o755))
		return path
	}
	write := func(path, line string) {
		path = place(path)
		err = errors.Join(err, os.WriteFile(path, []byte(line+"\n"), 0o644))
	}
	link := func(path, target string) {
		path = place(path)
		err = errors.Join(err, os.Symlink(target, path))
	}
	if c.Peermem {
		write("module/nvidia_peermem/version", "1.0")
	}
	linked := map[string]bool{}
	for _, d := range c.Devices {
		pci := filepath.Join("devices", d.PCI)
		dir := filepath.Join(pci, "infiniband", d.Name)
		write(pci+"/numa_node", fmt.Sprint(d.NUMANode))
		// NCCL takes a NIC for a PCI device only by this link. Two devices can share a function.
		if !linked[pci] {
			write("bus/pci/uevent", "")
			link(pci+"/subsystem", filepath.Join(c.Sysfs, "bus/pci"))
			linked[pci] = true
		}
		if !d.Virtual {
			link(dir+"/device", "../..")
		}
		link("class/infiniband/"+d.Name, "../../"+dir)
		for i, p := range d.Ports {
			port := fmt.Sprintf("%s/ports/%d/", dir, i+1)
			write(port+"state", pick(p.Down, "1: DOWN", "4: ACTIVE"))
			write(port+"link_layer", pick(p.InfiniBand, "InfiniBand", "Ethernet"))
			for index, g := range p.GIDs {
				kind := fmt.Sprint(port, "gid_attrs/types/", index)
				if index < p.ForeignGIDs || !g.IP.IsValid() {
					link(kind, unreadable)
				} else {
					write(kind, pick(g.Version == 2 && !p.InfiniBand, "RoCE v2", "IB/RoCE v1"))
				}
			}
		}
	}
	return err
}

func pick(condition bool, yes, no string) string {
	if condition {
		return yes
	}
	return no
}
