//go:build rxe

package verbs_test

import (
	"context"
	"os/exec"
	"testing"
	"time"

	"keel/internal/cmem"
	"keel/internal/task"
	"keel/verbs"
)

// The layouts that this package copies from the header meet a real provider only here.
// A process loads either libibverbs or the simulated NIC, so the tag selects the tests.
func TestSoftRoCE(t *testing.T) {
	h := open(t)
	devices := h.devices
	if len(devices) != 2 {
		t.Fatalf("got %d devices; run this in tests/rxe/vm", len(devices))
	}
	d := devices[0]
	port, err := d.Port(1)
	check(t, err)
	table, err := d.GIDs(port)
	check(t, err)
	gid, err := verbs.GIDPolicy{Index: -1, Version: 2}.Choose(port.Link, table)
	if err != nil || !gid.IP().Is4() || gid.Version != 2 || !port.Active || port.MTU != 4096 || port.Speed == 0 {
		t.Fatalf("got %+v with GID %v, %v", port, gid, err)
	}

	const remote = verbs.RemoteWrite | verbs.RemoteRead | verbs.RemoteAtomic
	pd, m := h.pd(0), h.pages(1)
	if supported, err := pd.SupportsDMABuf(); supported || err != nil {
		t.Errorf("the dma-buf probe gave %v, %v", supported, err)
	}
	mr, err := pd.Register(m, verbs.LocalWrite|remote|verbs.RelaxedOrdering)
	h.keep(mr, err)
	cq, err := d.NewCQ(8)
	h.keep(cq, err)
	qp, err := pd.NewQP(verbs.QPConfig{CQ: cq, Port: 1, Sends: 4, Receives: 4, Inline: 64, Access: remote})
	h.keep(qp, err)
	if ece, err := qp.ECE(); ece != (verbs.ECE{}) || err != nil {
		t.Errorf("ECE is %v, %v", ece, err)
	}
	check(t, qp.Connect(verbs.Route{QP: qp.Number, Global: true, GID: gid.Raw, GIDIndex: gid.Index, MTU: port.MTU, Timeout: 20, Retries: 7, Reads: 1}))
	next := func(id uint64, status verbs.Status) (wc verbs.Completion) {
		t.Helper()
		ctx, cancel := context.WithTimeout(t.Context(), 30*time.Second)
		defer cancel()
		check(t, task.Poll(ctx, func() (ok bool, err error) {
			wc, ok, err = cq.Poll()
			return ok, err
		}))
		if wc.ID != id || wc.Status != status || wc.QP != qp.Number {
			t.Fatalf("got %+v, want request %d with %v", wc, id, status)
		}
		return wc
	}

	words := cmem.At[[4]uint64](m.Addr)
	words[0] = 40
	var w verbs.WR
	check(t, qp.PostReceives(1, 2))
	w.Set(verbs.WriteImm, 0, m.Addr, mr.LKey, m.Addr+8, mr.RKey, 8)
	w.Imm, w.Flags = 0x01020304, verbs.Inline
	check(t, qp.Post(w))
	if wc := next(1, verbs.Success); wc.Imm != w.Imm || wc.Bytes != 8 {
		t.Errorf("the write arrived as %+v", wc)
	}
	w.SetFetchAdd(2, m.Addr+16, mr.LKey, m.Addr+8, mr.RKey, 2)
	check(t, qp.Post(w))
	w.Set(verbs.Read, 3, m.Addr+24, mr.LKey, m.Addr+8, mr.RKey, 8)
	w.Flags = verbs.Signaled
	check(t, qp.Post(w))
	if next(3, verbs.Success); *words != [4]uint64{40, 42, 40, 42} {
		t.Errorf("memory holds %v", *words)
	}
	check(t, qp.Halt())
	next(1, verbs.Flushed)

	events, err := devices[1].Events()
	h.keep(events, err)
	rail := "rail" + devices[1].Name[len("rxe"):]
	for _, step := range []struct {
		state string
		kind  verbs.EventKind
	}{{"down", verbs.PortDown}, {"up", verbs.PortUp}} {
		check(t, exec.Command("ip", "link", "set", rail, step.state).Run())
		for event := (verbs.Event{}); event.Kind != step.kind; {
			event, err = events.Next()
			check(t, err)
		}
	}
}
