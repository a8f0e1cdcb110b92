package faults

import (
	"errors"
	"fmt"
	"slices"
	"strings"
	"testing"

	"keel/tests/harness"
	"keel/tests/simnic"
)

// A tableLife calls the C tables as NCCL does. It stops at the first error, and leaves
// to finalize what NCCL would not close.
type tableLife func(*harness.World) error

func netTableLife(w *harness.World) error {
	const size = 100
	process := w.Process(0)
	p, err := process.Init(harness.NewestNet, harness.NoTrafficClass)
	if err != nil {
		return err
	}
	h, err := w.Handshake(p, 0, p, 0)
	if err != nil {
		return err
	}
	if err := w.Poll(h.Step); err != nil {
		h.Listener.Abandon()
		return err
	}
	from, err := h.Send.Register(process.Alloc(size, harness.Host).Span)
	if err != nil {
		return err
	}
	to, err := h.Recv.Register(process.Alloc(size, harness.Host).Span)
	if err == nil {
		_, err = h.Transfer(from.Span, to.Span)
	}
	return err
}

// One rank is enough here: the tables add nothing to what ranks tell each other.
func oneSidedTableLife(w *harness.World) error {
	process := w.Process(0)
	p, err := process.Init(harness.NewestRMA, harness.NoTrafficClass)
	if err != nil {
		return err
	}
	l, err := p.Listen(0)
	if err != nil {
		return err
	}
	defer l.Abandon()
	coll, err := p.Join(l, []harness.Handle{l.Handle}, 0, harness.Contexts(1))
	if err != nil {
		return err
	}
	x, err := coll.CreateContext(harness.Contexts(1))
	if err != nil {
		return err
	}
	defer x.Abandon()
	window, err := coll.Register(process.Alloc(64, harness.Host).Span, 0)
	if err != nil {
		return err
	}
	r, err := x.Put(harness.Op{Local: window.Word(0), Remote: window.Word(1), SignalOp: harness.Inc, Signal: window.Word(2)})
	if err != nil {
		return err
	}
	return w.Finish(r)
}

// sweepTables covers what lies between NCCL and the packages: handles, result codes, the
// log, and state that outlives finalize.
func sweepTables(t *testing.T) (points int) {
	oneNIC := harness.Sim.WithNIC(func(c *simnic.Config) { c.Devices = c.Devices[:1] })
	system := func(w *harness.World, n int, onwards bool) func() bool {
		w.Process(0).Inject(harness.Fault{Nth: n, Onwards: onwards, Errno: firstErrno})
		return func() bool {
			defer w.Process(0).Inject(harness.Fault{})
			return w.Process(0).Injected().Failed != ""
		}
	}
	verbs := func(w *harness.World, n int, onwards bool) func() bool {
		w.NIC().FailCall(simnic.CallFault{Nth: n, Onwards: onwards, Errno: firstErrno})
		return func() bool {
			defer w.NIC().Reset()
			_, fired := w.NIC().Fired()
			return fired
		}
	}
	for name, live := range map[string]tableLife{"net": netTableLife, "rma": oneSidedTableLife} {
		for _, c := range []struct {
			name string
			rig  harness.Rig
			arm  func(*harness.World, int, bool) func() bool
		}{{"tcp/system", harness.TCP, system}, {"verbs/system", oneNIC, system}, {"verbs/verbs", oneNIC, verbs}} {
			t.Run(name+"/"+c.name, func(t *testing.T) {
				w := harness.New(t, c.rig)
				for n, hit := 2, true; hit; n++ {
					end := c.arm(w, n/2, n%2 == 1)
					err := live(w)
					if hit = endTableLife(w, fmt.Sprint("point ", n/2), err, end); hit {
						points++
					}
					endTableLife(w, fmt.Sprint("the life after point ", n/2), live(w), func() bool { return false })
				}
			})
		}
	}
	return points
}

func endTableLife(w *harness.World, what string, err error, end func() bool) (hit bool) {
	w.T.Helper()
	audit := w.Process(0).Audit()
	hit, warnings := end(), w.Warnings()
	switch {
	case audit != nil:
		w.T.Fatalf("%s: leak: %v", what, audit)
	case err == nil:
	case !hit || !errors.Is(err, harness.SystemError) && !errors.Is(err, harness.RemoteError):
		w.T.Fatalf("%s: %v: %q", what, err, warnings)
	case !slices.ContainsFunc(warnings, func(line string) bool { return strings.Contains(line, firstErrno.Error()) }):
		w.T.Errorf("%s: %v, and the log does not name the fault: %q", what, err, warnings)
	}
	return hit
}
