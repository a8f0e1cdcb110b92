//go:build !rxe

package verbs_test

import (
	"errors"
	"io"
	"math/rand/v2"
	"sync"
	"testing"

	"keel/internal/cmem"
	"keel/internal/errs"
	"keel/internal/ledger"
	"keel/internal/mem"
	"keel/tests/simnic"
	"keel/verbs"
)

// The simulated NIC also fails the test for any call on an object that it has destroyed.
func TestObjectsMayBeClosedInAnyOrderBesideTheirUse(t *testing.T) {
	simnic.Start(t, with(simnic.Device{}))
	page, err := cmem.Map(nil, 4096)
	check(t, err)
	defer func() { check(t, cmem.Unmap(nil, page)) }()
	for seed := range uint64(50) {
		held := new(ledger.Ledger)
		devices, err := verbs.OpenDevices(held)
		check(t, err)
		d := devices[0]
		pd, err := d.NewPD()
		check(t, err)
		cq, err := d.NewCQ(4)
		check(t, err)
		config := verbs.QPConfig{CQ: cq, Port: 1, Sends: 4}
		qp, err := pd.NewQP(config)
		check(t, err)
		mr, err := pd.Register(mem.Of(page), writable)
		check(t, err)
		events, err := d.Events()
		check(t, err)
		closing := func(c io.Closer, err error) error {
			if err != nil {
				return err
			}
			return c.Close()
		}
		uses := []func() error{
			func() error { _, err := d.Port(1); return err },
			func() error { _, _, err := cq.Poll(); return err },
			func() error { _, err := qp.ECE(); return err },
			qp.Halt,
			func() error { return closing(d.NewPD()) },
			func() error { return closing(d.NewCQ(4)) },
			func() error { return closing(d.Events()) },
			func() error { return closing(pd.NewQP(config)) },
			func() error { return closing(pd.Register(mem.Of(page), writable)) },
		}
		closes := []func() error{events.Close, mr.Close, qp.Close, cq.Close, pd.Close, d.Close}
		calls := append(closes, uses...)
		var callers sync.WaitGroup
		for caller := range uint64(3) {
			callers.Go(func() {
				random := rand.New(rand.NewPCG(seed, caller))
				for range 20 {
					if err := calls[random.IntN(len(calls))](); err != nil && !errors.Is(err, errs.Usage) {
						t.Errorf("seed %d: %v", seed, err)
					}
				}
			})
		}
		callers.Wait()
		for _, closeOne := range closes {
			check(t, closeOne())
		}
		for _, use := range uses {
			expectError(t, use(), "closed")
		}
		if left := held.Held(); len(left) > 0 {
			t.Fatalf("seed %d: still held: %v", seed, left)
		}
	}
}

func TestADeviceMayBeClosedBeforeItsObjects(t *testing.T) {
	simnic.Start(t, with(simnic.Device{}))
	held := new(ledger.Ledger)
	devices, err := verbs.OpenDevices(held)
	check(t, err)
	pd, err := devices[0].NewPD()
	check(t, err)
	check(t, devices[0].Close())
	_, err = devices[0].NewPD()
	expectError(t, err, "closed")
	check(t, pd.Close())
	if left := held.Held(); len(left) > 0 {
		t.Errorf("still held: %v", left)
	}
}
