package reports

import (
	"os/exec"
	"path/filepath"
	"slices"
	"strings"
	"testing"

	"keel/tests/harness"
	"keel/tests/simnic"
	"keel/tests/tree"
)

// deepseek-ai/DeepEP#646. Each table takes the fields that it knows.
func TestDeepEPsSettings(t *testing.T) {
	const ranks, stride, depth = 4, 2, 1024
	cfg := harness.Config{Contexts: 2, QueueDepth: depth, TrafficClass: 96, RankStride: stride}
	for _, rig := range []harness.Rig{harness.TCP, harness.Sim} {
		for _, table := range rig.OneSidedTables() {
			t.Run(rig.Name+"/"+table.String(), func(t *testing.T) {
				s := simulation{harness.New(t, rig)}
				g := s.Group(table, ranks, cfg)
				contexts, windows := g.Contexts(cfg), g.Windows(8+2*depth, harness.Host, harness.StrictOrder)
				from, to := windows[0].Slice(8, depth), windows[0].From(8+depth)
				s.Must(from.Fill(1))
				var requests []*harness.Request
				for i := range depth {
					r, err := contexts[0].Put(harness.Op{Rank: stride, Local: from.Slot(i, 1), Remote: to.Slot(i, 1), SignalOp: harness.Inc, Signal: windows[0].Word(0)})
					s.Must(err)
					requests = append(requests, r)
				}
				s.Wait(requests...)
				value, err := windows[stride].Load()
				s.assert(value == depth, "the signal is %d (%v)", value, err)
				s.Must(windows[stride].From(8 + depth).Check(1))
			})
		}
	}
}

// deepseek-ai/DeepEP#646
func TestDecliningOneSidedTrafficSaysWhy(t *testing.T) {
	// Keel only asks whether a library of this name is loaded.
	driver := filepath.Join(t.TempDir(), "libcuda.so.1")
	tree.Watch()
	cc := exec.Command("gcc", "-shared", "-Wl,-soname,libcuda.so.1", "-xc", "-o", driver, "-")
	cc.Stdin = strings.NewReader("int unused;")
	if output, err := cc.CombinedOutput(); err != nil {
		t.Fatalf("%v: %s", err, output)
	}
	for reason, rig := range map[string]harness.Rig{
		"TCP cannot reach GPU memory": harness.TCP,
		"cannot register GPU memory":  harness.Sim.WithNIC(func(c *simnic.Config) { *c = withPorts(simnic.Port{}) }),
	} {
		t.Run(rig.Name, func(t *testing.T) {
			s := simulation{harness.New(t, harness.TCP)}
			p := s.Spawn(harness.Options{Rig: &rig, Wrapper: []string{"env", "LD_PRELOAD=" + driver}})
			_, err := p.Init(harness.NewestRMA, harness.NoTrafficClass)
			s.assert(err != nil, "init succeeded")
			says := func(l harness.Line) bool {
				return strings.Contains(l.Text, "left to NCCL") && strings.Contains(l.Text, reason)
			}
			s.assert(slices.ContainsFunc(p.Log(), says), "no line says why: %v", p.Log())
			s.warned(0)
			two := p.Open(harness.NewestNet)
			s.Connect(two, 0, two, 0).Prove(100)
		})
	}
}
