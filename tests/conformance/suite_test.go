package conformance

import (
	"errors"
	"flag"
	"hash/crc32"
	"slices"
	"testing"
	"time"

	"pgregory.net/rapid"

	"keel/tests/harness"
	"keel/tests/seed"
	"keel/tests/stopwatch"
)

var full = flag.Bool("full", false, "on a slow rig, run every table, and not the newest and one that the test's name picks")

func TestMain(m *testing.M) { harness.Main(m) }

// on says where a test runs. The zero value is all of Keel's tables on all rigs.
type on struct {
	// contract adds NCCL's built-in transports.
	contract bool
	// since is the first table version, and until the last unless it is 0.
	since, until int
	// newest leaves out older versions, for tests of what no adapter touches.
	newest bool
	// plain leaves out IPv6 and reordering, for slow tests of what they do not touch.
	plain bool
	// verbs and simulated leave out the other wires.
	verbs, simulated bool
	// apart needs a process for each rank.
	apart bool
	// rig, if set, adjusts each rig.
	rig func(harness.Rig) harness.Rig
}

func settings(env ...string) func(harness.Rig) harness.Rig {
	return func(r harness.Rig) harness.Rig { return r.With(env...) }
}

// suite is the state of one test on one table and rig.
type suite struct {
	*harness.World
	table harness.Table
}

func (o on) net(t *testing.T, test func(s suite)) { o.run(t, harness.Rig.NetTables, test) }

func (o on) oneSided(t *testing.T, test func(s suite)) { o.run(t, harness.Rig.OneSidedTables, test) }

func (o on) run(t *testing.T, tablesOf func(harness.Rig) []harness.Table, test func(s suite)) {
	for _, rig := range harness.Rigs() {
		if rig.Builtin != nil && !o.contract || o.verbs && !rig.Verbs || o.simulated && rig.NIC == nil || o.apart && rig.NIC != nil {
			continue
		}
		variant := rig.Name == harness.TCP6.Name || rig.Name == harness.Reordering.Name
		if o.plain && variant {
			continue
		}
		tables := slices.DeleteFunc(tablesOf(rig), func(table harness.Table) bool {
			return table.Version < o.since || o.until != 0 && table.Version > o.until
		})
		if o.newest && len(tables) > 0 {
			tables = tables[len(tables)-1:]
		}
		sampled := rig.Slow && !*full || variant && testing.Short()
		if older := len(tables) - 1; sampled && older > 1 {
			tables = []harness.Table{tables[crc32.ChecksumIEEE([]byte(t.Name()))%uint32(older)], tables[older]}
		}
		if o.apart {
			rig = rig.Apart()
		}
		if o.rig != nil {
			rig = o.rig(rig)
		}
		for _, table := range tables {
			t.Run(rig.Name+"/"+table.String(), func(t *testing.T) { test(suite{harness.New(t, rig), table}) })
		}
	}
}

// must unwraps a result that is not to fail: must(p.Devices())(s).
func must[T any](value T, err error) func(suite) T {
	return func(s suite) T {
		s.T.Helper()
		s.Must(err)
		return value
	}
}

// errorOf drops a result.
func errorOf[T any](_ T, err error) error { return err }

func (s suite) keel() bool { return s.Rig.Builtin == nil }

func (s suite) open(rank int) *harness.Plugin {
	s.T.Helper()
	return s.Process(rank).Open(s.table)
}

// scaled is n, or less on a slow rig.
func (s suite) scaled(n int) int {
	if s.Rig.Slow {
		return max(1, n/8)
	}
	return n
}

// property checks a property on random cases.
func (s suite) property(holds func(*rapid.T)) { seed.Check(s.T.(*testing.T), 20, holds) }

func (s suite) assert(ok bool, format string, args ...any) {
	if !ok {
		s.T.Helper()
		s.T.Fatalf(format, args...)
	}
}

func (s suite) fails(err error, want harness.Result) {
	s.T.Helper()
	s.assert(errors.Is(err, want), "got %v, want %v", err, want)
}

// warnedOnce checks that the one warning since the last matches every pattern.
func (s suite) warnedOnce(patterns ...string) {
	s.T.Helper()
	lines := s.Warnings()
	s.assert(len(lines) == 1 && len(harness.Matching(lines, patterns...)) == 1, "want one warning that matches %q, got %q", patterns, lines)
}

// logged returns the lines of a process, of any level, that match every pattern.
func logged(p *harness.Process, patterns ...string) []string {
	var lines []string
	for _, line := range p.Log() {
		lines = append(lines, line.Text)
	}
	return harness.Matching(lines, patterns...)
}

// promise is how soon Keel promises to report a failure, and to finish a teardown.
const promise = time.Second

func (s suite) promptly(what string, f func()) {
	s.T.Helper()
	stopwatch.Within(s.T, promise, what, f)
}

// briefly repeats f for long enough that background work gets its turn.
func (s suite) briefly(f func()) {
	for range 8 {
		f()
		time.Sleep(500 * time.Microsecond)
	}
}

// stays checks for a short while that something does not happen.
func (s suite) stays(step func() (happened bool, err error), what string) {
	s.T.Helper()
	s.briefly(func() { s.assert(!must(step())(s), "%s", what) })
}

// sizes lie on both sides of every threshold: inline, LL128 lines, MTU, adaptive routing,
// batching and striping.
func (s suite) sizes() []int {
	return []int{0, 1, 8, 127, 128, 129, 1000, 4096, 4097, 8192, 8193, 65535, 65536, 65537, s.scaled(2<<20) + 3}
}
