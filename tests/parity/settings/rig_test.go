//go:build parity

package settings

import (
	"encoding/gob"
	"flag"
	"fmt"
	"hash/crc32"
	"maps"
	"math/rand/v2"
	"os"
	"path/filepath"
	"slices"
	"testing"
	"time"

	"keel/tests/harness"
	"keel/tests/seed"
	"keel/tests/simnic"
)

var scale = flag.Int("scale", 1, "multiplies the number of generated cases")

// patience is for waits that are bound to end.
const patience = 20 * time.Second

func TestMain(m *testing.M) {
	for _, c := range []harness.Command{&readParam{}, &inspectNIC{}, &inspectSockets{}, &readEnv{}} {
		gob.Register(c)
	}
	harness.Main(m)
}

// dice makes the choices of one case. They depend on the run's seed and the case's name
// alone, so -run selects a case without changing it.
type dice struct{ *rand.Rand }

// generate runs so many cases, times -scale.
func generate(t *testing.T, cases int, test func(t *testing.T, d dice)) {
	for i := range cases * *scale {
		t.Run(fmt.Sprint(i), func(t *testing.T) {
			defer func() {
				if t.Failed() {
					t.Logf("to repeat: RAPID_SEED=%d make test-parity PARITY='./tests/parity/settings -scale=%d -run ^%s$$'", seed.Value(), *scale, t.Name())
				}
			}()
			test(t, dice{rand.New(rand.NewPCG(seed.Value(), uint64(crc32.ChecksumIEEE([]byte(t.Name())))))})
		})
	}
}

func pick[T any](d dice, options ...T) T { return options[d.IntN(len(options))] }

func (d dice) oneIn(n int) bool { return d.IntN(n) == 0 }

func writeFile(t testing.TB, name, text string) string {
	path := filepath.Join(t.TempDir(), name)
	if err := os.WriteFile(path, []byte(text), 0o644); err != nil {
		t.Fatal(err)
	}
	return path
}

// facts is what a transport was seen to do, by topic. A step that fails leaves none.
type facts map[string]string

// side is one transport's run of a case.
type side struct {
	*harness.World
	facts facts
	// builtin is what NCCL's own transport did, or nil if this is it.
	builtin facts
	// failures says why steps left no fact.
	failures facts
	spawned  []*harness.Process
}

// abandoned is the panic with which the harness's failures end a step.
type abandoned string

// lenient lets a step fail without failing the test, since the built-in may.
type lenient struct{ testing.TB }

func (lenient) Fatal(args ...any)                 { panic(abandoned(fmt.Sprint(args...))) }
func (lenient) Fatalf(format string, args ...any) { panic(abandoned(fmt.Sprintf(format, args...))) }

// step runs a part of the case that is to end in a fact about topic. Keel is spared the
// parts that the built-in has failed.
func (s *side) step(topic string, run func() string) (ok bool) {
	if !s.isBuiltin() && s.builtin[topic] == "" {
		return false
	}
	defer func() {
		switch why := recover().(type) {
		case nil:
		case abandoned:
			s.failures[topic] = fmt.Sprintf("%s; Keel warns: %q", why, s.Warnings())
		default:
			panic(why)
		}
	}()
	s.facts[topic] = run()
	return true
}

func (s *side) isBuiltin() bool { return s.builtin == nil }

var (
	builtinSocket = harness.BuiltinSocket.Builtin[0]
	builtinIB     = harness.BuiltinIB.Builtin[0]
	builtinRMA    = harness.BuiltinIB.Builtin[1]
)

// table returns the built-in's table, or Keel's of the same kind.
func (s *side) table(builtin harness.Table) harness.Table {
	if !s.isBuiltin() {
		builtin.Builtin = ""
	}
	return builtin
}

func (s *side) spawn(opts harness.Options) *harness.Process {
	p := s.Spawn(opts)
	s.spawned = append(s.spawned, p)
	return p
}

// onHardware starts a process whose /sys shows the simulated NICs, since NCCL looks nowhere else.
func (s *side) onHardware(hardware simnic.Config, env []string) *harness.Process {
	hardware.Sysfs = "/sys"
	return s.spawn(harness.Options{
		Rig: &harness.Rig{Verbs: true, NIC: &hardware}, Env: env, Isolated: true,
		Wrapper: []string{"unshare", "--mount", "sh", "-c", `mount -t tmpfs none /sys && exec "$0"`},
	})
}

// play runs one side of a case. builtin is nil for the built-in's.
func play(t *testing.T, builtin facts, scene func(s *side)) *side {
	s := &side{facts: facts{}, builtin: builtin, failures: facts{}}
	t.Run(map[bool]string{true: "builtin", false: "keel"}[s.isBuiltin()], func(t *testing.T) {
		s.World = harness.New(t, harness.TCP)
		s.T = lenient{t}
		if s.isBuiltin() {
			// It answers some settings with a hang. To give up too soon only asks less of Keel.
			s.Patience = 2 * time.Second
		}
		s.AllowWarnings()
		defer func() {
			for _, p := range s.spawned {
				p.Kill()
			}
			s.T = t
		}()
		scene(s)
	})
	return s
}

// compare plays a case on both sides, and returns them.
func compare(t *testing.T, scene func(s *side)) (builtin, keel *side) {
	t.Helper()
	builtin = play(t, nil, scene)
	keel = play(t, builtin.facts, scene)
	if testing.Verbose() {
		t.Logf("the built-in: %q, failing in %q", builtin.facts, builtin.failures)
	}
	for _, topic := range slices.Sorted(maps.Keys(builtin.facts)) {
		if want, got := builtin.facts[topic], keel.facts[topic]; got != want {
			t.Errorf("%s:\nbuilt-in: %s\nKeel:     %s%s", topic, want, got, keel.failures[topic])
		}
	}
	return builtin, keel
}

func (s *side) devices(p *harness.Plugin) (all []harness.Properties) {
	n, err := p.Devices()
	s.Must(err)
	for dev := range n {
		d, err := p.Properties(dev)
		s.Must(err)
		all = append(all, d)
	}
	return all
}
