package reports

import (
	"path/filepath"
	"testing"

	"keel/tests/simnic"
)

// NVIDIA/nccl#676. The conformance suite has the other settings.
func TestStandardSettingsReachTheQueuePairs(t *testing.T) {
	port := func(host string) simnic.Port {
		return simnic.Port{GIDs: []simnic.GID{simnic.V2("10.0.0." + host), simnic.V2("10.7.0." + host), simnic.V2("fd00::" + host)}}
	}
	for setting, want := range map[string]func(simnic.QP) bool{
		"NCCL_IB_ADDR_RANGE=10.7.0.0/16": func(qp simnic.QP) bool { return qp.GIDIndex == 1 },
		"NCCL_IB_ADDR_FAMILY=AF_INET6":   func(qp simnic.QP) bool { return qp.GIDIndex == 2 },
		"NCCL_IB_PKEY=1":                 func(qp simnic.QP) bool { return qp.PKey == 1 },
		"NCCL_IB_USE_INLINE=0":           func(qp simnic.QP) bool { return qp.MaxInline == 0 },
		"NCCL_IB_FIFO_TC=8":              func(qp simnic.QP) bool { return qp.TrafficClass == map[string]int{"sim1": 8}[qp.Device] },
	} {
		t.Run(setting, func(t *testing.T) {
			s := simulate(t, withPorts(port("1"), port("2")), setting)
			s.across().Prove(100)
			s.eachQP(want)
		})
	}
}

// NVIDIA/nccl#676
func TestStandardSettingsReachTheDevices(t *testing.T) {
	hardware := simnic.Config{Devices: []simnic.Device{{PCI: "pci0000:00/0000:00:02.0/0000:02:01.3"}, {PCI: "pci0000:00/0000:00:01.0/0000:01:00.0"}}}
	for setting, want := range map[string]string{
		"NCCL_IB_DEVICE_PCI_ORDER=1": "sim1 0000:01:00.0 sim0 0000:02:00.0 ",
		"NCCL_IB_DEVICE_PCI_ORDER=0": "sim0 0000:02:00.0 sim1 0000:01:00.0 ",
		"NCCL_IB_MERGE_VFS=0":        "sim1 0000:01:00.0 sim0 0000:02:01.0 ",
	} {
		t.Run(setting, func(t *testing.T) {
			s, got := simulate(t, hardware, setting), ""
			for _, d := range s.devices(s.open()) {
				got += d.Name + " " + filepath.Base(d.PCIPath) + " "
			}
			s.assert(got == want, "got %q", got)
		})
	}
}

// open-thoughts/OpenThoughts-Agent#77
func TestWrappedTimeoutAndRetriesArePointedOut(t *testing.T) {
	for setting, c := range map[string]struct {
		timeout, retries int
		warning          string
	}{
		"NCCL_IB_TIMEOUT=50":   {18, 7, "acts as 18"},
		"NCCL_IB_TIMEOUT=long": {20, 7, "acts as 20"},
		"NCCL_IB_RETRY_CNT=8":  {20, 0, "acts as 0"},
		"NCCL_IB_RETRY_CNT=13": {20, 5, "acts as 5"},
	} {
		t.Run(setting, func(t *testing.T) {
			s := simulate(t, simnic.Default(), setting)
			s.across().Prove(100)
			s.eachQP(func(qp simnic.QP) bool { return qp.Timeout == c.timeout && qp.Retries == c.retries })
			s.warned(1, "NCCL_IB_", c.warning, "allowed")
		})
	}
	for setting, total := range map[string]string{"NCCL_IB_TIMEOUT=20": "34.36s", "NCCL_IB_TIMEOUT=2": "131µs", "NCCL_IB_TIMEOUT=0": "ever"} {
		t.Run(setting, func(t *testing.T) {
			s := simulate(t, simnic.Default(), setting)
			s.open()
			s.warned(map[string]int{"ever": 1}[total], "for ever")
			s.assert(s.logged("NICs retry for "+total), "the total is not logged as %s", total)
		})
	}
}
