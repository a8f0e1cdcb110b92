package verbs_test

import (
	"os"
	"testing"

	"keel/internal/cmem"
	"keel/internal/ledger"
	"keel/tests/simnic"
	"keel/verbs"
)

// host closes what a test makes when the test ends. On real devices it has no NIC to control.
type host struct {
	*simnic.NIC
	t       *testing.T
	ledger  *ledger.Ledger
	devices []*verbs.Device
}

// open opens every device, and expects an empty ledger when the test ends.
func open(t *testing.T) *host {
	t.Helper()
	h := &host{t: t, ledger: new(ledger.Ledger)}
	t.Cleanup(func() {
		if held := h.ledger.Held(); len(held) > 0 {
			t.Errorf("the ledger holds %v", held)
		}
	})
	var err error
	h.devices, err = verbs.OpenDevices(h.ledger)
	check(t, err)
	for _, d := range h.devices {
		h.keep(d, nil)
	}
	return h
}

func check(t *testing.T, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

func (h *host) keep(object interface{ Close() error }, err error) {
	h.t.Helper()
	check(h.t, err)
	h.t.Cleanup(func() { check(h.t, object.Close()) })
}

func (h *host) pd(device int) *verbs.PD {
	pd, err := h.devices[device].NewPD()
	h.keep(pd, err)
	return pd
}

func (h *host) pages(n int) verbs.Memory {
	b, err := cmem.Map(nil, n*os.Getpagesize())
	check(h.t, err)
	h.t.Cleanup(func() { check(h.t, cmem.Unmap(nil, b)) })
	return verbs.Memory{Addr: cmem.AddrOfBytes(b), Size: uint64(len(b))}
}
