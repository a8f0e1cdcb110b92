package recovery

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"maps"
	"os"
	"path/filepath"
	"regexp"
	"slices"
	"strings"
	"sync"
	"testing"
	"time"

	"keel/internal/ledger"
	"keel/internal/stat"
	"keel/internal/task"
	"keel/ncclnet"
	"keel/tests/harness"
	"keel/tests/simnic"
)

// patience is how long a wait may take before it counts as a hang.
const patience = 30 * time.Second

// retryExceeded is the status of a transfer that got no answer.
const retryExceeded = 12

// scratch holds the sysfs trees that tests share.
var scratch string

func TestMain(m *testing.M) {
	var err error
	if scratch, err = os.MkdirTemp("", "keel-recovery-"); err != nil {
		panic(err)
	}
	defer os.RemoveAll(scratch)
	harness.Main(m)
}

type env = map[string]string

// layout describes two hosts. The zero layout gives each two NICs, which all reach each other.
type layout struct {
	nics int
	// rails lets a NIC reach only the other host's of the same number.
	rails bool
	// near is how many NICs of a host, from the first, are under one PCI switch.
	near int
	// members is how many NICs the sender and the receiver fuse.
	members [2]int
	memory  memoryKind
	// seed, unless 0, delays work requests and tears writes.
	seed   uint64
	env    env
	adjust func(*simnic.Config)
}

func (l layout) config() simnic.Config {
	c := simnic.Config{Peermem: l.memory == peerMemory, Seed: l.seed, MaxDelay: 30 * time.Microsecond, RetryDelay: time.Millisecond}
	for h, host := range "ab" {
		for i := range cmp.Or(l.nics, 2) {
			root := fmt.Sprintf("pci000%d:00/000%[1]d:00:%02x.0", h, i+1)
			if i < l.near {
				root = fmt.Sprintf("pci000%d:00/000%[1]d:00:01.0/000%[1]d:01:00.0/000%[1]d:02:%02x.0", h, i)
			}
			d := simnic.Device{Name: fmt.Sprintf("%c%d", host, i), PCI: fmt.Sprintf("%s/000%d:%02x:00.0", root, h, 16+i), DMABuf: l.memory == dmaBuf, Unordered: true, Ports: []simnic.Port{{}}}
			if l.rails {
				d.Ports[0].Network = i
			}
			c.Devices = append(c.Devices, d)
		}
	}
	if l.adjust != nil {
		l.adjust(&c)
	} else {
		c.Sysfs = filepath.Join(scratch, fmt.Sprint(l.nics, "-", l.near, "-", l.memory))
	}
	return c
}

// host is an instance, with its ledger and its log.
type host struct {
	*ncclnet.Net
	device int
	ledger ledger.Ledger

	mu    sync.Mutex
	lines []string
}

func (h *host) log(warning bool, line string) {
	h.mu.Lock()
	defer h.mu.Unlock()
	h.lines = append(h.lines, map[bool]string{false: "INFO ", true: "WARN "}[warning]+line)
}

// logged returns the lines that match a pattern.
func (h *host) logged(pattern string) []string {
	h.mu.Lock()
	defer h.mu.Unlock()
	re := regexp.MustCompile(pattern)
	return slices.DeleteFunc(slices.Clone(h.lines), func(line string) bool { return !re.MatchString(line) })
}

func (h *host) report() stat.Report { return h.Internals().Monitor.Report() }

// flow describes the host's first connection.
func (h *host) flow() stat.Flow { return h.report().Flows[0] }

// site is the two hosts of a test. Its end checks that they hold nothing.
type site struct {
	testing.TB
	layout
	nic  *simnic.NIC
	a, b *host
	// memories are freed once the hosts have closed.
	memories []*memory
}

func newSite(tb testing.TB, l layout) *site {
	tb.Helper()
	s := &site{TB: tb, layout: l, nic: simnic.Start(tb, l.config())}
	tb.Cleanup(func() {
		for _, m := range s.memories {
			m.free()
		}
	})
	s.a, s.b = s.open("a", l.members[0]), s.open("b", l.members[1])
	return s
}

func (s *site) open(name string, members int) *host {
	settings := env{
		"NCCL_SOCKET_IFNAME": "lo", "NCCL_KEEL_TRANSPORT": "verbs", "NCCL_KEEL_STAT": "0", "NCCL_KEEL_FAILBACK_DELAY": "3600",
		"NCCL_IB_HCA": name, "SYSFS_PATH": s.nic.Sysfs(),
	}
	maps.Copy(settings, s.env)
	h := new(host)
	h.Net = must(ncclnet.Open(ncclnet.Options{Env: settings, Log: h.log, Ledger: &h.ledger}))(s)
	s.Cleanup(func() {
		if err := h.Close(); err != nil {
			s.Errorf("closing host %s: %v", name, err)
		}
		if held := h.ledger.Held(); len(held) > 0 {
			s.Errorf("host %s still holds %v", name, held)
		}
		if s.Failed() {
			s.Logf("host %s logged:\n%s", name, strings.Join(h.logged(""), "\n"))
		}
	})
	if members > 1 {
		h.device = must(h.Fuse([]int{0, 1, 2, 3, 4, 5, 6, 7}[:members]...))(s)
	}
	return h
}

// must unwraps a result that is not to fail: must(h.Listen(0))(s).
func must[T any](value T, err error) func(testing.TB) T {
	return func(tb testing.TB) T {
		if err != nil {
			tb.Helper()
			tb.Fatal(err)
		}
		return value
	}
}

func (s *site) ok(err error) {
	if err != nil {
		s.Helper()
		s.Fatal(err)
	}
}

func (s *site) assert(ok bool, format string, args ...any) {
	if !ok {
		s.Helper()
		s.Fatalf(format, args...)
	}
}

// says checks that err is of a class, and matches every pattern.
func (s *site) says(err, class error, patterns ...string) {
	s.Helper()
	s.assert(err != nil && (class == nil || errors.Is(err, class)), "got %v, want %v", err, class)
	for _, p := range patterns {
		s.assert(regexp.MustCompile(p).MatchString(err.Error()), "%q does not match %q", err, p)
	}
}

// await repeats step until it reports true.
func (s *site) await(what string, step func() bool) {
	s.Helper()
	ctx, cancel := context.WithTimeout(context.Background(), patience)
	defer cancel()
	s.assert(task.Poll(ctx, func() (bool, error) { return step(), nil }) == nil, "waited %v for %s", patience, what)
}

// during repeats step for a time.
func during(d time.Duration, step func()) {
	for end := time.Now().Add(d); time.Now().Before(end); time.Sleep(200 * time.Microsecond) {
		step()
	}
}

// tryConnect waits until both ends are ready or have failed.
func (s *site) tryConnect() (tx *ncclnet.Sender, rx *ncclnet.Receiver, sendErr, receiveErr error) {
	s.Helper()
	l := must(s.b.Listen(s.b.device))(s)
	tx = must(s.a.Dial(s.a.device, l.Handle(), ncclnet.DialOptions{}))(s)
	s.await("a connection", func() (ready bool) {
		if rx == nil && receiveErr == nil {
			rx, receiveErr = l.Accept()
		}
		ready, sendErr = tx.Connected()
		return (ready || sendErr != nil) && (rx != nil || receiveErr != nil)
	})
	s.ok(l.Close())
	return tx, rx, sendErr, receiveErr
}

// runsOn reports whether both ends of the first connection use the given NICs.
func (s *site) runsOn(a, b string) bool {
	tx, rx := s.a.flow(), s.b.flow()
	return tx.State != "recovering" && rx.State != "recovering" && tx.NIC == a && tx.PeerNIC == b && rx.NIC == b && rx.PeerNIC == a
}

// awaitRoute waits for runsOn, without any call on the connection.
func (s *site) awaitRoute(a, b string) {
	s.Helper()
	s.await("the route "+a+"-"+b, func() bool { return s.runsOn(a, b) })
}

// awaitState waits until the receiver reports a state.
func (s *site) awaitState(state string, step func()) {
	s.Helper()
	s.await("the state "+state, func() bool {
		step()
		return s.b.flow().State == state
	})
}

// isolate blackholes every NIC.
func (s *site) isolate() { s.nic.Blackhole("", 0, true) }

// with returns e and one more setting.
func with(e env, name, value string) env {
	all := env{name: value}
	maps.Copy(all, e)
	return all
}
