//go:build netns

package faults

import (
	"errors"
	"fmt"
	"os"
	"os/exec"
	"slices"
	"strings"
	"syscall"
	"testing"
	"time"

	"keel/ncclnet"
	"keel/tests/harness"
	"keel/tests/stopwatch"
)

// The tests here make and break links, so the whole process moves into a network of its own.
func init() {
	const variable = "KEEL_TEST_ISOLATED"
	if only = "Silence|Cycles|BetweenHosts|Firewall"; os.Getenv(variable) != "" {
		if err := exec.Command("ip", "link", "set", "lo", "up").Run(); err != nil {
			panic(err)
		}
		return
	}
	unshare, err := exec.LookPath("unshare")
	if err == nil {
		err = syscall.Exec(unshare, append([]string{unshare, "--map-root-user", "--net"}, os.Args...), append(os.Environ(), variable+"=1"))
	}
	panic(err)
}

// network is this host and some others, each of which has two links to it.
type network struct {
	*harness.World
	site
	timeout time.Duration
}

func ip(w *harness.World, p *harness.Process, format string, args ...any) {
	w.T.Helper()
	for command := range strings.SplitSeq(fmt.Sprintf(format, args...), "; ") {
		_, err := p.Exec(append([]string{"ip"}, strings.Fields(command)...)...)
		w.Must(err)
	}
}

func newNetwork(t *testing.T, settings ...string) *network {
	// Keepalives count in whole seconds, so a shorter one would not be kept.
	timeout, setting := peerTimeout(6 * time.Second)
	w := harness.New(t, harness.TCP.With("NCCL_SOCKET_IFNAME=rail", "NCCL_KEEL_PEER_TIMEOUT="+setting).With(settings...))
	w.Patience += timeout
	// This host's addresses lie on links of their own, so that they outlast every peer.
	ip(w, w.Process(0), "link add rail0 type veth peer name rail1; link set rail0 up; link set rail1 up")
	ip(w, w.Process(0), "addr add 10.77.0.1/32 dev rail0; addr add 10.77.1.1/32 dev rail1")
	t.Cleanup(func() { ip(w, w.Process(0), "link del rail0") })
	return &network{World: w, site: tcpSite().with("NCCL_SOCKET_IFNAME", "rail").with("NCCL_KEEL_PEER_TIMEOUT", setting), timeout: timeout}
}

// lastHost numbers hosts across tests, since the kernel removes their links at its leisure.
var lastHost = 1

func (n *network) host() *harness.Process {
	p := n.Spawn(harness.Options{Isolated: true})
	lastHost++
	for rail := range 2 {
		near := fmt.Sprintf("to%d-%d", lastHost, rail)
		ip(n.World, n.Process(0), "link add %[1]s type veth peer name rail%[2]d netns %[3]d; link set %[1]s up; route add 10.77.%[2]d.%[4]d dev %[1]s src 10.77.%[2]d.1", near, rail, p.PID(), lastHost)
		ip(n.World, p, "addr add 10.77.%[1]d.%[2]d/24 dev rail%[1]d; link set rail%[1]d up", rail, lastHost)
	}
	// A link is passed over until the kernel has seen its carrier.
	n.Must(n.Poll(func() (bool, error) {
		links, err := p.Exec("ip", "link")
		return strings.Count(links, "state UP") == 2, err
	}))
	return p
}

// silence makes a host drop whatever arrives on some rails, without a reset or an ICMP error.
func (n *network) silence(p *harness.Process, rails ...int) {
	for _, rail := range rails {
		ip(n.World, p, "addr flush dev rail%d", rail)
	}
}

// fails expects a request to fail within the timeout, but not at once.
func (n *network) fails(silenced stopwatch.Watch, r *harness.Request) {
	n.T.Helper()
	err := n.Finish(r)
	took := time.Since(silenced.Started)
	n.T.Logf("failed after %v", took)
	if !errors.Is(err, harness.RemoteError) || took < n.timeout/4 || silenced.Discount(took-n.timeout) > promise {
		n.T.Errorf("got %v after %v, with a timeout of %v", err, took, n.timeout)
	}
}

// NVIDIA/nccl#2397 and #2318
func TestSilenceSweep(t *testing.T) {
	n := newNetwork(t)
	var batches []*batch
	for _, p := range parts {
		batches = append(batches, stage(t, n.host(), n.site, n.site, p, firstPoints(p)))
	}
	child := n.host()
	backlog := newBacklog(t, n.World, child)
	var silenced []stopwatch.Watch
	for _, b := range batches {
		n.silence(b.child, 0, 1)
		b.orphan()
		silenced = append(silenced, stopwatch.Start())
	}
	n.strand(backlog, child, 0, 1)
	for i, b := range batches {
		b.expect(silenced[i], n.timeout+promise, ncclnet.ErrRemote, errLauncher)
		t.Logf("%s: %d points", parts[i].name, b.reached())
		b.child.Kill()
	}
}

// A group that has failed watches its ranks no more, but operations on the others go on.
func TestSilenceAfterAnotherRankHasDied(t *testing.T) {
	n := newNetwork(t)
	// Ranks 1 and 2 reach each other through this host.
	n.Must(os.WriteFile("/proc/sys/net/ipv4/ip_forward", []byte("1"), 0))
	n.Must(os.WriteFile("/proc/sys/net/ipv4/conf/all/proxy_arp", []byte("1"), 0))
	first, second := n.host(), n.host()
	tm := newTeam(n.World, []*harness.Plugin{n.Process(0).Open(harness.NewestRMA), first.Open(harness.NewestRMA), second.Open(harness.NewestRMA)}, 100)
	n.Wait(tm.put(n.World, 2, 100))
	first.Kill()
	n.Must(n.Poll(tm.contexts[0].Failed))
	n.Wait(tm.put(n.World, 2, 100))
	n.silence(second, 0, 1)
	n.fails(stopwatch.Start(), tm.put(n.World, 2, 100))
	n.AllowWarnings()
	second.Kill()
}

// The control connection finds the other rail, so only the streams can tell. Without replay they cannot follow it.
func TestSilenceOnTheStreamsRailAlone(t *testing.T) {
	n := newNetwork(t, "NCCL_KEEL_RECOVERY_TIMEOUT=0")
	child := n.host()
	n.strand(newBacklog(t, n.World, child), child, 0)
}

// strand silences some rails of a backlog's peer, and expects the backlog to fail.
func (n *network) strand(b *backlog, child *harness.Process, rails ...int) {
	n.T.Helper()
	n.silence(child, rails...)
	silenced := stopwatch.Start()
	send, put := b.fill()
	n.fails(silenced, send)
	n.fails(silenced, put)
	warned(n.World, "NCCL_KEEL_PEER_TIMEOUT")
	child.Kill()
}

func warned(w *harness.World, text string) {
	w.T.Helper()
	if lines := w.Warnings(); !slices.ContainsFunc(lines, func(line string) bool { return strings.Contains(line, text) && actionable(line) }) {
		w.T.Errorf("want a warning with %q, both ends and the next step, got %q", text, lines)
	}
}
