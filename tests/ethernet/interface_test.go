//go:build netns

package ethernet

import (
	"fmt"
	"strings"
	"testing"
	"time"
)

// NVIDIA/nccl#1580 and #1269
func TestDataTakesTheInterfacesOfItsDevice(t *testing.T) {
	for name, l := range map[string]layout{
		"TwoSubnets":             twoSubnets,
		"OneSubnetOnTwoSwitches": {address: inOneSubnet},
		"OneSubnet":              {address: inOneSubnet, oneSwitch: true, sysctls: []string{ownARP}},
		"OneSubnetWithRules":     {address: inOneSubnet, oneSwitch: true, sysctls: []string{ownARP, strictFilter}, sourceRules: true},
		"OneIPv6Prefix":          {address: inOnePrefix, oneSwitch: true},
		"LinkLocal":              {address: linkLocal},
		"LinkLocalOnOneSwitch":   {address: linkLocal, oneSwitch: true},
	} {
		for rail := range 2 {
			t.Run(fmt.Sprint(name, "/eth", rail), func(t *testing.T) {
				onBothEngines(t, func(t *testing.T, w work) {
					j := newNetwork(t, l).start(w)
					j.takes(rail)
					j.shows("ok", fmt.Sprint("eth", rail))
					j.neverWarned()
				}, rail)
			})
		}
	}
}

// By default a host answers ARP requests for any of its addresses on each interface, and either answer may count.
func TestDataThatARPLeadsAstrayIsNamed(t *testing.T) {
	const eth0 = "02:00:00:00:00:01"
	n := newNetwork(t, layout{address: inOneSubnet, oneSwitch: true})
	n.batch(n.hosts[1], "ip", "link set eth0 address %s", eth0)
	n.batch(n.hosts[0], "ip", "neighbour replace %s dev eth1 lladdr %s", n.addr(1, 1), eth0)
	j := n.limit(rate, rate).start(work{Devices: []int{1}, Connections: 3})
	j.await("every connection", func() bool {
		flows := j.observe(1).Stat.Flows
		return len(flows) == j.Connections && flows[j.Connections-1].Bytes > 0
	})
	if sent := j.advance(sample); share(sent.left, 1) < 0.95 || share(sent.arrived, 0) < 0.95 {
		t.Errorf("got %+v", sent)
	}
	j.warns(j.addr(1, 1)+" on eth0", "arp_ignore=1")
	if f := j.flow(1); f.NIC != "eth0" {
		t.Errorf("got %+v", f)
	}
}

func TestAnInterfaceThatCannotBeUsedIsReplacedAndNamed(t *testing.T) {
	for name, obstacle := range map[string]struct {
		layout
		cutOff bool
	}{
		"CutOff":            {twoSubnets, true},
		"CutOffInOneSubnet": {layout{address: inOneSubnet, oneSwitch: true}, true},
		"ReversePathFilter": {layout{address: inOneSubnet, oneSwitch: true, sysctls: []string{strictFilter}}, false},
	} {
		t.Run(name, func(t *testing.T) {
			onBothEngines(t, func(t *testing.T, w work) {
				n := newNetwork(t, obstacle.layout)
				if obstacle.cutOff {
					n.batch(n.bridges, "ip", "link set %s nomaster", port(0, 1))
				}
				j := n.start(w)
				if sent := j.advance(sample); share(sent.left, 0) < 0.95 {
					t.Errorf("got %+v", sent)
				}
				j.warns("using eth0-", "in place of eth1-")
				if f := j.flow(0); f.NIC != "eth0" || f.State != "rerouted" {
					t.Errorf("got %+v", f)
				}
			}, 1)
		})
	}
}

// The members of the fused device, in Mbit/s.
const fastRate, slowRate = 400, 100

func startUnequal(tb testing.TB, w work) *job {
	w.Size = largest
	j := newNetwork(tb, twoSubnets).limit(fastRate, slowRate).start(w)
	j.advance(4 * largest)
	return j
}

func TestAFusedDeviceUsesEachMemberByItsRate(t *testing.T) {
	onBothEngines(t, func(t *testing.T, w work) {
		j := startUnequal(t, w)
		j.shows("ok", "eth0+eth1")
		j.await("a fair share for each member", func() bool {
			slow := share(j.advance(2*largest).arrived, 1)
			return slow > 0.1 && slow < 0.35
		})
		j.neverWarned()
	}, 0, 1)
}

func TestAFusedDeviceGivesIdleStreamsBackAndOpensThemAgain(t *testing.T) {
	onBothEngines(t, func(t *testing.T, w work) {
		w.Size = 1 << 20
		j := newNetwork(t, twoSubnets).limit(rate, rate).start(w)
		j.shows("ok", "eth0+eth1")
		busy := []int64{j.sockets(0), j.sockets(1)}
		j.Must(j.hosts[0].Do(&stall{On: true}))
		j.await("the streams to be given back", func() bool {
			return !strings.Contains(j.flow(0).NIC+j.flow(1).NIC, "+") && j.sockets(0) < busy[0] && j.sockets(1) < busy[1]
		})
		j.Must(j.hosts[0].Do(&stall{}))
		j.shows("ok", "eth0+eth1")
		j.advance(sample)
		j.neverWarned()
	}, 0, 1)
}

// The peer's eth1 has no route back, so only its ordinary listener can answer.
func TestAPeerThatAnswersByAnotherInterfaceIsStillReachedOnItsOwn(t *testing.T) {
	n := newNetwork(t, layout{address: inOneSubnet, sysctls: []string{ownARP}, oneSwitch: true}, "NCCL_SOCKET_NTHREADS=1")
	n.in(n.hosts[1], "", "nft", "add table ip t; add chain ip t out { type filter hook output priority 0; }; add rule ip t out oifname eth1 meta l4proto tcp drop")
	n.batch(n.hosts[0], "ip", "rule add from %s table 100; route add 10.79.0.0/24 dev eth1 table 100", n.addr(0, 1))
	j := n.start(work{Devices: []int{1}, Connections: 1})
	j.takes(1)
	j.neverWarned()
}

func TestSmallMessagesOfSeveralConnectionsTakeEachMember(t *testing.T) {
	j := newNetwork(t, twoSubnets).limit(rate, rate).start(work{Devices: []int{0, 1}, Connections: 2, Size: 16 << 10})
	j.await("a fair share for each member", func() bool {
		first := share(j.advance(sample).arrived, 0)
		return first > 0.3 && first < 0.7
	})
}

func BenchmarkFusedDevice(b *testing.B) {
	for name, w := range map[string]work{"messages": {Connections: 1}, "one-sided": {}} {
		b.Run(name, func(b *testing.B) {
			w.Devices = []int{0, 1}
			j := startUnequal(b, w)
			start, before := time.Now(), j.checked()
			for b.Loop() {
				j.advance(8 * largest)
			}
			rate := float64(j.checked()-before) * 8 / time.Since(start).Seconds() / 1e6
			b.ReportMetric(100*rate/(fastRate+slowRate), "%-of-sum")
		})
	}
}
