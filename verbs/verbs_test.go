//go:build !rxe

package verbs_test

import (
	"errors"
	"os"
	"path/filepath"
	"strings"
	"testing"

	"golang.org/x/sys/unix"

	"keel/tests/simnic"
	"keel/verbs"
)

const writable = verbs.LocalWrite | verbs.RemoteWrite

func start(t *testing.T, config simnic.Config) *host {
	t.Helper()
	nic := simnic.Start(t, config)
	h := open(t)
	h.NIC = nic
	return h
}

func with(devices ...simnic.Device) simnic.Config { return simnic.Config{Devices: devices} }

func expectError(t *testing.T, err error, parts ...string) {
	t.Helper()
	for _, part := range parts {
		if err == nil || !strings.Contains(err.Error(), part) {
			t.Errorf("got %v, want an error with %q", err, part)
		}
	}
}

func (h *host) qp(device int, c verbs.QPConfig) (*verbs.QP, error) {
	cq, err := h.devices[device].NewCQ(4)
	h.keep(cq, err)
	c.CQ, c.Port, c.Sends = cq, 1, 4
	qp, err := h.pd(device).NewQP(c)
	if err == nil {
		h.keep(qp, nil)
	}
	return qp, err
}

func TestDevices(t *testing.T) {
	const pci = "pci0000:80/0000:80:01.0/0000:81:00.1"
	h := start(t, with(
		simnic.Device{OpenError: unix.EACCES},
		simnic.Device{Name: "mlx5_10", GUID: 0x0102030405060708, PCI: pci, MaxReads: 4, MaxQPs: 9, NoAtomics: true, Ports: make([]simnic.Port, 64)},
	))
	if d := h.devices[0]; d.Name != "sim0" || !errors.Is(d.Err, unix.EACCES) {
		t.Errorf("a device that cannot be opened is %+v", d)
	}
	d := h.devices[1]
	if d.Err != nil || d.Name != "mlx5_10" || d.GUID != 0x0102030405060708 || d.Ports != 64 || d.MaxReads != 4 || d.MaxQPs != 9 || d.Atomics {
		t.Errorf("got %+v", d)
	}
	if path, err := filepath.EvalSymlinks(d.Sysfs + "/device"); err != nil || !strings.HasSuffix(path, pci) {
		t.Errorf("the device is at %s, %v", path, err)
	}
}

func TestNoDevices(t *testing.T) {
	if h := start(t, with()); len(h.devices) != 0 {
		t.Errorf("got %v", h.devices)
	}
}

func TestPorts(t *testing.T) {
	ports := []simnic.Port{
		{Speed: 2500, MTU: 256, MaxMessage: 4096},
		{Speed: 56000, MTU: 1024, MaxMessage: 1 << 30, LID: 1, Down: true},
		{Speed: 400000, MTU: 2048, MaxMessage: 1 << 30, LID: 7, InfiniBand: true},
		{Speed: 800000, MTU: 4096, MaxMessage: 1 << 31, LID: 8, InfiniBand: true, NeedsGRH: true},
	}
	d := start(t, with(simnic.Device{Ports: ports})).devices[0]
	for i, want := range ports {
		got, err := d.Port(i + 1)
		check(t, err)
		if got.Speed != want.Speed || got.MTU != want.MTU || got.MaxMessage != want.MaxMessage || got.LID != want.LID ||
			got.Active == want.Down || (got.Link == verbs.InfiniBand) != want.InfiniBand || got.NeedsGRH != (want.NeedsGRH || !want.InfiniBand) {
			t.Errorf("got %+v, want %+v", got, want)
		}
	}
	_, err := d.Port(len(ports) + 1)
	expectError(t, err, "ibv_query_port")
}

func TestEvents(t *testing.T) {
	h := start(t, with(simnic.Device{Ports: make([]simnic.Port, 2)}))
	events, err := h.devices[0].Events()
	check(t, err)
	h.PortDown("sim0", 2)
	h.PortUp("sim0", 2)
	h.SetGID("sim0", 1, 1, simnic.GID{})
	h.KillDevice("sim0")
	for _, want := range []verbs.Event{{Kind: verbs.PortDown, Port: 2}, {Kind: verbs.PortUp, Port: 2}, {Kind: verbs.AddressChanged, Port: 1}, {Kind: verbs.DeviceFailed}} {
		if got, err := events.Next(); err != nil || got.Kind != want.Kind || got.Port != want.Port || got.Text == "" {
			t.Errorf("got %+v, %v; want %+v", got, err, want)
		}
	}
	ended := make(chan error)
	go func() {
		_, err := events.Next()
		ended <- err
	}()
	check(t, events.Close())
	if <-ended == nil {
		t.Error("a closed stream gave an event")
	}
}

func TestDMABufProbe(t *testing.T) {
	h := start(t, with(simnic.Device{}, simnic.Device{DMABuf: true}))
	for device, want := range []bool{false, true} {
		if got, err := h.pd(device).SupportsDMABuf(); got != want || err != nil {
			t.Errorf("got %v, %v; want %v", got, err, want)
		}
	}
	h.FailCall(simnic.CallFault{Nth: 1, Only: "ibv_reg_dmabuf_mr"})
	_, err := h.pd(1).SupportsDMABuf()
	expectError(t, err, "ibv_reg_dmabuf_mr")
}

func TestRegistrationCoversWholePages(t *testing.T) {
	h := start(t, simnic.Default())
	pages := h.pages(2)
	h.keep(h.pd(0).Register(verbs.Memory{Addr: pages.Addr + verbs.Addr(pages.Size/2) - 1, Size: 2}, writable|verbs.RelaxedOrdering))
	if got := h.MRs()[0]; got.Addr != uint64(pages.Addr) || got.Size != pages.Size || verbs.Access(got.Access) != writable|verbs.RelaxedOrdering {
		t.Errorf("got %+v, want %v", got, pages)
	}
}

func TestRegistrationNamesTheMemlockLimit(t *testing.T) {
	var limit unix.Rlimit
	check(t, unix.Getrlimit(unix.RLIMIT_MEMLOCK, &limit))
	check(t, unix.Setrlimit(unix.RLIMIT_MEMLOCK, &unix.Rlimit{Cur: 1234, Max: limit.Max}))
	t.Cleanup(func() { check(t, unix.Setrlimit(unix.RLIMIT_MEMLOCK, &limit)) })
	h := start(t, simnic.Config{Devices: make([]simnic.Device, 1), MaxRegistered: uint64(os.Getpagesize())})
	pd, large := h.pd(0), h.pages(2)
	_, err := pd.Register(large, writable)
	expectError(t, err, large.String(), "sim0", "1234 bytes", "ulimit -l")
	h.keep(pd.Register(h.pages(1), writable))
}

func TestInlineIsAWish(t *testing.T) {
	h := start(t, with(simnic.Device{}, simnic.Device{MaxInline: -1}))
	for device, want := range []uint32{128, 0} {
		qp, err := h.qp(device, verbs.QPConfig{Inline: 128})
		if check(t, err); qp.MaxInline != want {
			t.Errorf("device %d inlines %d bytes, want %d", device, qp.MaxInline, want)
		}
		check(t, qp.PostReceives(0, 0))
	}
}

func TestFailedQPsSayWhyAndLeaveNothing(t *testing.T) {
	h := start(t, with(simnic.Device{MaxQPs: 1}))
	_, err := h.qp(0, verbs.QPConfig{PKey: 9})
	expectError(t, err, "sim0 port 1", "partition index 9")
	_, err = h.qp(0, verbs.QPConfig{})
	check(t, err)
	_, err = h.qp(0, verbs.QPConfig{})
	expectError(t, err, "ibv_create_qp", "1 QPs and 3 CQs")
}

func TestECE(t *testing.T) {
	h := start(t, with(simnic.Device{ECE: 0b011}, simnic.Device{ECE: 0b110}, simnic.Device{}))
	var offer verbs.ECE
	for device, want := range []uint32{0b011, 0b010, 0} {
		qp, err := h.qp(device, verbs.QPConfig{})
		check(t, err)
		if device > 0 {
			if has, err := qp.SetECE(offer); err != nil || has != (want != 0) {
				t.Errorf("setting ECE on device %d: got %t, %v", device, has, err)
			}
		}
		if offer, err = qp.ECE(); err != nil || offer.Options != want {
			t.Errorf("device %d has %+v, %v; want options %#b", device, offer, err, want)
		}
	}
}
