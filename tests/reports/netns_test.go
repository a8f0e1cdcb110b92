//go:build netns

package reports

import (
	"flag"
	"fmt"
	"slices"
	"strings"
	"testing"

	"keel/tests/harness"
)

// The other tests gain nothing from the tag.
func init() {
	testing.Init()
	if err := flag.Set("test.run", "Interface"); err != nil {
		panic(err)
	}
}

// isolated returns a host that has only lo, and is left to choose its interfaces.
func (s simulation) isolated() *harness.Process {
	return s.Spawn(harness.Options{Isolated: true, Env: []string{"NCCL_SOCKET_IFNAME=", "NCCL_SOCKET_FAMILY="}})
}

func (s simulation) ip(p *harness.Process, format string, args ...any) string {
	s.T.Helper()
	output, err := p.Exec(append([]string{"ip"}, strings.Fields(fmt.Sprintf(format, args...))...)...)
	s.Must(err)
	return output
}

// raise brings a link up with no address but the one given, if any.
func (s simulation) raise(p *harness.Process, link, address string) {
	s.T.Helper()
	s.ip(p, "link set %s addrgenmode none up", link)
	if strings.Contains(address, ":") {
		address += " nodad"
	}
	if address != "" {
		s.ip(p, "addr add %s dev %s", address, link)
	}
}

func (s simulation) awaitCarrier(p *harness.Process, link string) {
	s.Must(s.Poll(func() (bool, error) { return strings.Contains(s.ip(p, "link show %s", link), "state UP"), nil }))
}

// cable adds a link that has a carrier for as long as far-LINK is up.
func (s simulation) cable(p *harness.Process, link, address string) {
	s.T.Helper()
	far := fmt.Sprintf("%.15s", "far-"+link)
	s.ip(p, "link add name %s type veth peer name %s", link, far)
	s.raise(p, far, "")
	s.raise(p, link, address)
	s.awaitCarrier(p, link)
}

// liveOn runs a life of the plugin, which must choose these interfaces.
func (s simulation) liveOn(p *harness.Process, want ...string) {
	plugin := p.Open(harness.NewestNet)
	got := s.names(plugin)
	s.assert(slices.Equal(got, want), "chose %q, want %q", got, want)
	s.Connect(plugin, 0, plugin, 0).Prove(100)
	s.Must(p.Audit())
}

// NVIDIA/nccl#697
func TestInterfacesThatLeadSomewhereComeFirst(t *testing.T) {
	s := simulation{harness.New(t, harness.TCP)}
	p := s.isolated()
	s.liveOn(p, "lo")
	steps := []struct{ link, address, want string }{
		{"docker0", "172.17.0.1/16", "docker0"},
		{"veth0", "fe80::1/64", "veth0"},
		{"br-uplink", "10.77.2.1/24", "br-uplink"},
		{"br-0123456789ab", "172.18.0.1/16", "br-uplink"},
		{"eth0", "10.77.0.1/24", "br-uplink eth0"},
		{"ib0", "10.77.1.1/24", "ib0"},
	}
	for i, step := range steps {
		p = s.isolated() // a process chooses once
		for _, added := range steps[:i+1] {
			s.cable(p, added.link, added.address)
		}
		s.liveOn(p, strings.Fields(step.want)...)
	}
	p.Setenv("NCCL_SOCKET_IFNAME=^docker0,br-,veth")
	s.liveOn(p, "eth0", "ib0")
	p.Setenv("NCCL_SOCKET_IFNAME=docker")
	s.liveOn(p, "docker0")
}

// NVIDIA/nccl#697. The link has another index on each host.
func TestLinkLocalPeerIsReachedOnOurOwnInterface(t *testing.T) {
	s := simulation{harness.New(t, harness.TCP)}
	a, b := s.isolated(), s.isolated()
	s.ip(a, "link add name eth0 index 20 type veth peer name eth0 index 30 netns %d", b.PID())
	s.raise(a, "eth0", "fe80::1/64")
	s.raise(b, "eth0", "fe80::2/64")
	// These come first, and lead nowhere.
	for i, address := range []string{"169.254.0.1/16", "fe80::9/64"} {
		s.ip(a, "link add name usb%d index %d type veth peer name far%d", i, 10+i, i)
		s.raise(a, fmt.Sprint("far", i), "")
		s.raise(a, fmt.Sprint("usb", i), address)
		s.awaitCarrier(a, fmt.Sprint("usb", i))
	}
	a.Setenv("NCCL_SOCKET_IFNAME=usb,eth")
	s.awaitCarrier(a, "eth0")
	s.awaitCarrier(b, "eth0")
	from, to := a.Open(harness.NewestNet), b.Open(harness.NewestNet)
	s.Connect(from, 2, to, 0).Prove(100)
	s.Connect(to, 0, from, 2).Prove(100)
}

func TestInterfaceListWarnsOnlyOfAnAccident(t *testing.T) {
	s := simulation{harness.New(t, harness.TCP)}
	p := s.isolated()
	s.cable(p, "eth1", "10.77.1.1/24")
	s.cable(p, "eth10", "")
	s.ip(p, "link add name eth11 type veth peer name far-eth11")
	life := func(list string) {
		p.Setenv("NCCL_SOCKET_IFNAME=" + list)
		p.Open(harness.NewestNet)
		s.Must(p.Audit())
	}
	life("eth1")
	life("en,eth,em,bond")
	s.warned(0)
	s.cable(p, "eth12", "10.77.2.1/24")
	life("eth1,eth12")
	s.warned(0)
	life("eth1")
	s.warned(1, "also matches eth12;")
}

// NCCL lists its interfaces once, so a flap between two communicators costs it nothing.
func TestLaterLifeKeepsItsInterfaces(t *testing.T) {
	s := simulation{harness.New(t, harness.TCP)}
	p := s.isolated()
	s.cable(p, "eth0", "10.77.0.1/24")
	s.cable(p, "eth1", "10.77.1.1/24")
	s.liveOn(p, "eth0", "eth1")
	for _, link := range []string{"eth0", "eth1"} {
		s.ip(p, "link set far-%s down", link)
		s.Must(s.Poll(func() (bool, error) { return !strings.Contains(s.ip(p, "link show %s", link), "state UP"), nil }))
		s.liveOn(p, "eth0", "eth1")
	}
	s.cable(p, "ib0", "10.77.2.1/24")
	s.liveOn(p, "eth0", "eth1")
	s.ip(p, "addr flush dev eth0")
	s.ip(p, "addr add 10.77.0.2/24 dev eth0")
	s.liveOn(p, "eth0", "eth1")
	// Once nothing is left of the first choice, there is a new one.
	s.ip(p, "link delete eth0")
	s.ip(p, "link delete eth1")
	s.liveOn(p, "ib0")
	p.Setenv("NCCL_SOCKET_IFNAME=lo")
	s.liveOn(p, "lo")
}

// A handle has room for four addresses. The job has come this far on NCCL's, so that one is always among them.
func TestNCCLsOwnInterfaceIsInEveryHandle(t *testing.T) {
	for _, others := range []int{4, 17} {
		s := simulation{harness.New(t, harness.TCP.With("NCCL_SOCKET_RETRY_CNT=5"))}
		s.AllowWarnings()
		a, b := s.isolated(), s.isolated()
		s.ip(a, "link add name cni0 type veth peer name eth0 netns %d", b.PID())
		s.raise(a, "cni0", "10.77.0.1/24")
		s.raise(b, "eth0", "10.77.0.2/24")
		for i := range others {
			s.cable(a, fmt.Sprint("eth", i), fmt.Sprintf("10.78.%d.1/24", i))
		}
		s.awaitCarrier(a, "cni0")
		s.awaitCarrier(b, "eth0")
		s.Connect(b.Open(harness.NewestNet), 0, a.Open(harness.NewestNet), 0).Prove(100)
	}
}
