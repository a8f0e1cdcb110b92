//go:build netns

package ethernet

import (
	"fmt"
	"net/netip"
	"os/exec"
	"strings"
	"testing"

	"github.com/prometheus/procfs"

	"keel/tests/harness"
)

func TestMain(m *testing.M) { harness.Main(m) }

// layout is how two hosts are cabled and numbered.
type layout struct {
	// oneSwitch puts all four interfaces on one bridge. Otherwise each rail has its own.
	oneSwitch bool
	// address returns that of a host's interface, as ip takes it.
	address func(host, rail int) string
	sysctls []string
	// sourceRules routes what comes from an address through its interface.
	sourceRules bool
}

func inOwnSubnet(host, rail int) string { return fmt.Sprintf("10.79.%d.%d/24", rail, host+1) }
func inOneSubnet(host, rail int) string { return fmt.Sprintf("10.79.0.%d%d/24", host+1, rail) }
func inOnePrefix(host, rail int) string { return fmt.Sprintf("fd79::%d%d/64 nodad", host+1, rail) }
func linkLocal(host, rail int) string   { return fmt.Sprintf("fe80::%d%d/64 nodad", host+1, rail) }

const (
	ownARP       = "net.ipv4.conf.all.arp_ignore=1 net.ipv4.conf.all.arp_announce=2"
	strictFilter = "net.ipv4.conf.all.rp_filter=1"
)

var twoSubnets = layout{address: inOwnSubnet}

// network is two hosts, whose eth0 and eth1 lead to bridges in a third. Nothing leads out of it.
type network struct {
	*harness.World
	layout
	bridges *harness.Process
	hosts   [2]*harness.Process
}

func newNetwork(tb testing.TB, l layout, settings ...string) *network {
	w := harness.New(tb, harness.TCP.With("NCCL_SOCKET_IFNAME=eth", "NCCL_SOCKET_FAMILY=", "NCCL_KEEL_FAILBACK_DELAY=0.3").With(settings...))
	n := &network{World: w, layout: l, bridges: w.Spawn(harness.Options{Isolated: true})}
	n.batch(n.bridges, "ip", "link add net0 up type bridge mcast_snooping 0; link add net1 up type bridge mcast_snooping 0")
	for host := range n.hosts {
		n.hosts[host] = w.Spawn(harness.Options{Isolated: true})
		n.sysctl(host, "net.ipv4.conf.all.rp_filter=0", "net.ipv4.conf.default.rp_filter=0", "net.ipv4.conf.all.arp_ignore=0")
		n.sysctl(host, l.sysctls...)
		for rail := range 2 {
			n.cable(host, rail)
		}
	}
	for _, host := range n.hosts {
		n.await("the carriers and addresses", func() bool {
			listing := n.in(host, "", "ip", "address")
			return strings.Count(listing, "state UP") == 2 && !strings.Contains(listing, "tentative")
		})
	}
	return n
}

// port names the switch's end of a cable.
func port(host, rail int) string { return fmt.Sprintf("host%d-%d", host, rail) }

func (n *network) cable(host, rail int) {
	bridge := rail
	if n.oneSwitch {
		bridge = 0
	}
	// The kernel announces a carrier at once only if the two ends differ in their index.
	n.batch(n.bridges, "ip", "link add %s master net%d up type veth peer name eth%d index %d netns %d", port(host, rail), bridge, rail, 20+10*host+rail, n.hosts[host].PID())
	n.batch(n.hosts[host], "ip", "link set eth%d addrgenmode none up; addr add %s dev eth%[1]d", rail, n.address(host, rail))
	if netip.MustParseAddr(n.addr(host, rail)).Is6() {
		// Neighbour discovery needs it for a packet whose source is another interface's.
		n.batch(n.hosts[host], "ip", "addr replace %s dev eth%d", linkLocal(host, rail), rail)
	}
	if n.sourceRules {
		n.batch(n.hosts[host], "ip", "rule add from %s table %d; route add 10.79.0.0/24 dev eth%d table %[2]d", n.addr(host, rail), 100+rail, rail)
	}
}

// addr returns the address of an interface, without its prefix length.
func (l layout) addr(host, rail int) string {
	addr, _, _ := strings.Cut(l.address(host, rail), "/")
	return addr
}

// in runs a program as root in the network of a process.
func (n *network) in(p *harness.Process, input string, argv ...string) string {
	n.T.Helper()
	cmd := exec.Command("nsenter", append([]string{"--net", "--target", fmt.Sprint(p.PID())}, argv...)...)
	cmd.Stdin = strings.NewReader(input)
	output, err := cmd.CombinedOutput()
	if err != nil {
		n.T.Fatalf("%q with %q: %v: %s", argv, input, err, output)
	}
	return string(output)
}

// batch gives ip or tc some lines, which semicolons separate.
func (n *network) batch(p *harness.Process, program, format string, args ...any) {
	n.T.Helper()
	n.in(p, strings.ReplaceAll(fmt.Sprintf(format, args...), "; ", "\n"), program, "-batch", "-")
}

func (n *network) sysctl(host int, settings ...string) {
	n.T.Helper()
	for setting := range strings.FieldsSeq(strings.Join(settings, " ")) {
		name, value, _ := strings.Cut(setting, "=")
		n.in(n.hosts[host], value, "tee", "/proc/sys/"+strings.ReplaceAll(name, ".", "/"))
	}
}

// limit sets the rates at which both hosts' interfaces send, in Mbit/s.
func (n *network) limit(rates ...int) *network {
	for _, host := range n.hosts {
		for rail, rate := range rates {
			n.batch(host, "tc", "qdisc replace dev eth%d root tbf rate %dmbit burst 128k latency 20ms", rail, rate)
		}
	}
	return n
}

// traffic is the bytes that have left by the first host's interfaces, and arrived on the second's.
type traffic struct{ left, arrived [2]uint64 }

func (n *network) traffic() (t traffic) {
	n.T.Helper()
	var counters [2]procfs.NetDev
	for host, p := range n.hosts {
		process, err := procfs.NewProc(p.PID())
		n.Must(err)
		counters[host], err = process.NetDev()
		n.Must(err)
	}
	for rail := range 2 {
		name := fmt.Sprint("eth", rail)
		t.left[rail] = counters[0][name].TxBytes
		t.arrived[rail] = counters[1][name].RxBytes
	}
	return t
}

func (t traffic) since(before traffic) traffic {
	for rail := range 2 {
		t.left[rail] -= before.left[rail]
		t.arrived[rail] -= before.arrived[rail]
	}
	return t
}

// share returns a rail's part of some counts.
func share(counts [2]uint64, rail int) float64 {
	return float64(counts[rail]) / float64(counts[0]+counts[1])
}
