package recovery

import (
	"errors"
	"testing"
	"time"

	"keel/tests/harness"
	"keel/tests/simnic"
)

const putSize = 1000

// origin is rank 0 of a group, on sim0, with rank 1 on sim1.
type origin struct {
	*harness.World
	context                 *harness.Context
	source, target, signals []*harness.Region
}

func newOrigin(t *testing.T) *origin {
	w := harness.New(t, harness.Sim)
	w.AllowWarnings()
	m := w.Meet(w.Open(harness.NewestRMA, 2), 0)
	w.Must(m.Listeners[1].Close())
	m.Listeners[1] = must(m.Plugins[1].Listen(1))(t)
	m.Handles[1] = m.Listeners[1].Handle
	g := m.Connect(harness.Contexts(1))
	return &origin{
		w, g.Contexts(harness.Contexts(1))[0],
		g.Windows(8*putSize, harness.Host, 0), g.Windows(8*putSize, harness.Host, 0), g.Windows(4096, harness.Host, harness.StrictOrder),
	}
}

// post issues eight puts, each of which increments one signal.
func (o *origin) post() (requests []*harness.Request) {
	o.Must(o.source[0].Fill(1))
	for i := range 8 {
		op := harness.Op{Rank: 1, Local: o.source[0].Slot(i, putSize), Remote: o.target[0].Slot(i, putSize), SignalOp: harness.Inc, Signal: o.signals[0].Word(0)}
		requests = append(requests, must(o.context.Put(op))(o.T))
	}
	return requests
}

func (o *origin) signalled() uint64 { return must(o.signals[1].Word(0).Load())(o.T) }

func TestOneSidedLanesRideOutAFlap(t *testing.T) {
	for _, cut := range []simnic.Cut{{Nth: 5, PortDown: true}, {Nth: 6, PortDown: true, AckOnly: true}, {Nth: 6, PortDown: true, AtTarget: true}, {Nth: 2}} {
		t.Run("", func(t *testing.T) {
			o := newOrigin(t)
			o.NIC().SetRetryDelay(time.Hour)
			cut.Device = "sim0"
			o.NIC().Cut(cut)
			requests := o.post()
			during(20*time.Millisecond, func() {
				if must(harness.Advance(requests...))(t) || must(o.context.Failed())(t) {
					t.Fatalf("operations ended under %+v", cut)
				}
			})
			o.NIC().Heal()
			o.Wait(requests...)
			if o.Must(o.target[1].Check(1)); o.signalled() != 8 {
				t.Errorf("8 signals add up to %d", o.signalled())
			}
		})
	}
}

func TestOneSidedLanesFailWhenRetriesRunOut(t *testing.T) {
	o := newOrigin(t)
	// The third signal arrives, and its sender cannot know.
	o.NIC().Cut(simnic.Cut{Nth: 6, Device: "sim0", AckOnly: true})
	if err := o.Finish(o.post()...); !errors.Is(err, harness.RemoteError) || !must(o.context.Failed())(t) {
		t.Fatalf("got %v, want a remote error that queryLastError shows too", err)
	}
	o.NIC().Heal()
	during(20*time.Millisecond, func() { _ = o.context.Progress() })
	if o.signalled() != 3 {
		t.Errorf("3 signals add up to %d", o.signalled())
	}
}

func TestOneSidedLanesSpreadOverMembers(t *testing.T) {
	const ranks, indices = 4, 3
	w := harness.New(t, harness.Sim.WithNIC(func(c *simnic.Config) { *c = simnic.Rails(2) }))
	dev := must(w.Process(0).Open(harness.NewestNet).Fuse(0, 1))(t)
	g := w.Meet(w.Open(harness.NewestRMA, ranks), dev).Connect(harness.Contexts(indices))
	contexts := []*harness.Context{g.Contexts(harness.Contexts(indices))[0], g.Contexts(harness.Contexts(indices))[0]}
	windows := g.Windows(1<<16, harness.Host, 0)
	carried := func() map[uint32]simnic.QP {
		qps := map[uint32]simnic.QP{}
		for _, qp := range w.NIC().QPs() {
			qps[qp.Number] = qp
		}
		return qps
	}
	lanes, members := map[string]int{}, map[int]string{}
	for lane := range len(contexts) * ranks * indices {
		x, before := contexts[lane/(ranks*indices)], carried()
		for range 2 {
			w.Wait(must(x.Put(harness.Op{Rank: lane % ranks, Index: lane / ranks % indices, Local: windows[0].Slot(0, 1<<15), Remote: windows[0].Slot(1, 1<<15)}))(t))
		}
		for number, qp := range carried() {
			switch moved := qp.Bytes - before[number].Bytes; {
			case moved == 1<<16:
				// Additions to one word are atomic only through one NIC.
				if other, ok := members[lane/ranks]; ok && other != qp.Device {
					t.Fatalf("the peers of one index use both %s and %s", other, qp.Device)
				}
				members[lane/ranks] = qp.Device
				lanes[qp.Device]++
			case moved >= 1<<12:
				t.Fatalf("lane %d is split over queue pairs", lane)
			}
		}
	}
	if lanes["sim0"] != ranks*indices || lanes["sim1"] != lanes["sim0"] {
		t.Errorf("lanes by member: %v", lanes)
	}
}
