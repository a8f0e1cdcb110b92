package faults

import (
	"errors"
	"fmt"
	"slices"
	"strings"
	"testing"

	"keel/tests/harness"
	"keel/tests/seed"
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
	system := func(w *harness.World, n int, onwards bool) func() string {
		w.Process(0).Inject(harness.Fault{Nth: n, Onwards: onwards, Errno: firstErrno})
		return func() string {
			defer w.Process(0).Inject(harness.Fault{})
			return w.Process(0).Injected().Failed
		}
	}
	verbs := func(w *harness.World, n int, onwards bool) func() string {
		w.NIC().FailCall(simnic.CallFault{Nth: n, Onwards: onwards, Errno: firstErrno})
		return func() string {
			defer w.NIC().Reset()
			hit, _ := w.NIC().Fired()
			return hit
		}
	}
	for name, live := range map[string]tableLife{"net": netTableLife, "rma": oneSidedTableLife} {
		for _, c := range []struct {
			name string
			rig  harness.Rig
			arm  tableFault
			reach
		}{
			{"tcp/system", harness.TCP, system, reach{6, []string{"socket", "malloc"}}},
			{"verbs/system", oneNIC, system, reach{6, []string{"socket", "malloc"}}},
			{"verbs/verbs", oneNIC, verbs, reach{12, verbsCalls}},
		} {
			for how, onwards := range map[string]bool{"once": false, "onwards": true} {
				t.Run(name+"/"+c.name+"/"+how, func(t *testing.T) {
					hits, step := sweepTable(harness.New(t, c.rig), live, c.arm, onwards)
					t.Logf("%d points", len(hits))
					must(t, c.check(hits, step))
					points += len(hits)
				})
			}
		}
	}
	return points
}

// A tableFault fails the Nth call. It returns a function that ends the fault, and says what it hit, if anything.
type tableFault func(w *harness.World, n int, onwards bool) (end func() (hit string))

// sweepTable returns what it has hit, at one point in every step.
func sweepTable(w *harness.World, live tableLife, arm tableFault, onwards bool) (hits []string, step int) {
	n, step := 1, 1
	if onwards {
		n, step = seed.Sample(6)
	}
	for ; ; n += step {
		end := arm(w, n, onwards)
		hit := endTableLife(w, fmt.Sprint("point ", n), live(w), onwards, end)
		if hit == "" {
			return hits, step
		}
		hits = append(hits, hit)
		endTableLife(w, fmt.Sprint("the life after point ", n), live(w), false, func() string { return "" })
	}
}

func endTableLife(w *harness.World, what string, err error, onwards bool, end func() string) (hit string) {
	w.T.Helper()
	audit := w.Process(0).Audit()
	hit, warnings := end(), w.Warnings()
	var log []string
	for _, line := range w.Process(0).Log() {
		log = append(log, line.Text)
	}
	switch {
	case audit != nil:
		w.T.Fatalf("%s: leak: %v", what, audit)
	case err == nil:
	case hit == "" || !errors.Is(err, harness.SystemError) && !errors.Is(err, harness.RemoteError):
		w.T.Fatalf("%s: %v: %q", what, err, warnings)
	case !slices.ContainsFunc(warnings, func(line string) bool { return strings.Contains(line, firstErrno.Error()) }):
		w.T.Errorf("%s: %v, and the log does not name the fault: %q", what, err, warnings)
	}
	if complaint := judgeOutcome(hit, onwards, err, log); hit != "" && complaint != nil {
		w.T.Errorf("%s (%s): %v: %q", what, hit, complaint, log)
	}
	w.Process(0).ClearLog()
	return hit
}
