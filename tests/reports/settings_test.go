package reports

import (
	"fmt"
	"os/exec"
	"path/filepath"
	"slices"
	"strings"
	"testing"
	"time"

	"keel/ncclnet"
	"keel/tests/harness"
	"keel/tests/simnic"
	"keel/tests/tree"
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

// The NIC's retries lengthen the deadlines only of a job that has a NIC.
func TestRetriesDoNotLengthenDeadlinesOnTCP(t *testing.T) {
	for transport, hardware := range map[string]simnic.Config{"tcp": {}, "verbs": simnic.Default()} {
		t.Run(transport, func(t *testing.T) {
			s := simulate(t, hardware)
			net, err := ncclnet.Open(ncclnet.Options{Env: map[string]string{"NCCL_SOCKET_IFNAME": "lo", "NCCL_IB_TIMEOUT": "22", "SYSFS_PATH": s.NIC().Sysfs()}})
			s.Must(err)
			defer net.Close()
			got, want := net.Internals().Settings, map[string]time.Duration{"tcp": time.Minute, "verbs": 137 * time.Second}[transport]
			s.assert(net.Transport() == transport, "the transport is %s", net.Transport())
			s.assert(got.PeerTimeout.Round(time.Second) == want && got.RecoveryTimeout == got.PeerTimeout, "the timeouts are %s and %s", got.PeerTimeout, got.RecoveryTimeout)
		})
	}
}

func TestTextForANumberIsReadAsTheCallerReadsIt(t *testing.T) {
	tree.Watch()
	for release, retries := range map[string]int{"22203": 0, "23007": 0, "23203": 7} {
		t.Run(release, func(t *testing.T) {
			library := filepath.Join(t.TempDir(), "librelease.so")
			build := exec.Command("cc", "-Wall", "-Wextra", "-Werror", "-shared", "-fPIC", "-DRELEASE="+release, "-o", library, "testdata/release.c")
			if output, err := build.CombinedOutput(); err != nil {
				t.Fatalf("%v: %s", err, output)
			}
			s := simulate(t, simnic.Default(), "NCCL_IB_RETRY_CNT=none")
			p := s.Spawn(harness.Options{Wrapper: []string{"env", "LD_PRELOAD=" + library}})
			p.Open(harness.NewestNet)
			s.warned(1, fmt.Sprintf(`NCCL_IB_RETRY_CNT="none" acts as %d`, retries))
			total := map[int]string{0: "4.295s", 7: "34.36s"}[retries]
			s.assert(slices.ContainsFunc(p.Log(), func(l harness.Line) bool { return strings.Contains(l.Text, "NICs retry for "+total) }), "the NICs do not retry for %s", total)
		})
	}
}
