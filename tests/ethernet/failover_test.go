//go:build netns

package ethernet

import (
	"fmt"
	"strings"
	"testing"
	"time"

	"keel/tests/stopwatch"
)

// A stream moves within this time.
const promise = 2 * time.Second

// rate keeps data on its way at any moment, at little cost in CPU. It is in Mbit/s.
const rate = 200

// outage breaks one host's eth0, and returns the function that mends it.
type outage func(n *network, host int) (mend func())

func atSwitch(breaking, mending string) outage {
	return func(n *network, host int) func() {
		n.batch(n.bridges, "ip", "link set %s %s", port(host, 0), breaking)
		return func() { n.batch(n.bridges, "ip", "link set %s %s", port(host, 0), mending) }
	}
}

var (
	pullCable = atSwitch("down", "up")
	// silence leaves the host its carrier.
	silence = atSwitch("nomaster", "master net0")
	// shrinkMTU lets handshakes through, and no data.
	shrinkMTU = atSwitch("mtu 600", "mtu 1500")
)

func setDown(n *network, host int) func() {
	n.batch(n.hosts[host], "ip", "link set eth0 down")
	return func() { n.batch(n.hosts[host], "ip", "link set eth0 up") }
}

// onlyOn waits until a rail carries the data, which may first have to drain from the other.
func (j *job) onlyOn(rail int) {
	j.T.Helper()
	j.await(fmt.Sprint("the data to take eth", rail), func() bool { return share(j.advance(sample/4).arrived, rail) > 0.95 })
}

// NVIDIA/nccl#1580
func TestAStreamLeavesADeadInterfaceAndReturns(t *testing.T) {
	oneSubnet := layout{address: inOneSubnet, oneSwitch: true, sysctls: []string{ownARP}}
	for name, fault := range map[string]struct {
		layout
		outage
		host int
	}{
		"SendersCable":     {twoSubnets, pullCable, 0},
		"ReceiversCable":   {oneSubnet, pullCable, 1},
		"SilentSwitchPort": {layout{address: linkLocal}, silence, 1},
		"SetDown":          {twoSubnets, setDown, 0},
	} {
		t.Run(name, func(t *testing.T) {
			onBothEngines(t, func(t *testing.T, w work) {
				j := newNetwork(t, fault.layout).limit(rate, rate).start(w)
				j.takes(0)
				mend := fault.outage(j.network, fault.host)
				stopwatch.Within(t, promise, "moving", func() {
					j.await("a move", func() bool { return j.observe(0).Stat.Recoveries > 0 })
				})
				j.onlyOn(1)
				j.shows("rerouted", "eth1")
				j.warns("moved from eth0-", "to eth1-")
				mend()
				j.shows("ok", "eth0")
				if f := j.flow(0); w.Connections > 0 && f.LeftNIC != "eth0" {
					t.Errorf("stat does not name the interface that was left: %+v", f)
				}
				j.onlyOn(0)
			}, 0)
		})
	}
}

// The kernel's window probes have backed off by the time that the cable is pulled.
func TestAStreamThatWaitsForRoomLeavesADeadInterface(t *testing.T) {
	j := newNetwork(t, twoSubnets, "NCCL_SOCKET_NTHREADS=0").start(work{Devices: []int{0}, Connections: 1})
	j.Must(j.hosts[1].Do(&stall{On: true}))
	j.await("the back-off", func() bool {
		return strings.Contains(j.in(j.hosts[0], "", "ss", "--tcp", "--numeric", "--info"), "backoff:4")
	})
	silence(j.network, 1)
	j.Must(j.hosts[1].Do(&stall{}))
	stopwatch.Within(t, promise, "moving", func() {
		j.await("a move", func() bool { return j.observe(0).Stat.Recoveries > 0 })
	})
	j.onlyOn(1)
}

// Only the origin can move a stream, and only the target sees that the data of a get is lost.
func TestGetsLeaveAnMTUBlackHole(t *testing.T) {
	j := newNetwork(t, twoSubnets, "NCCL_KEEL_FAILBACK_DELAY=60").limit(rate, rate).start(work{Devices: []int{0}, OnlyGets: true})
	j.Patience *= 2
	shrinkMTU(j.network, 1)
	j.onlyOn(1)
}

func TestAFusedDeviceOutlivesAMember(t *testing.T) {
	onBothEngines(t, func(t *testing.T, w work) {
		w.Size = 1 << 20
		j := newNetwork(t, twoSubnets).limit(rate, rate).start(w)
		j.shows("ok", "eth0+eth1")
		mend := pullCable(j.network, 1)
		j.onlyOn(1)
		j.await("stat to show it", func() bool { return j.flow(0).State == "rerouted" })
		mend()
		j.shows("ok", "eth0+eth1")
		j.advance(sample)
	}, 0, 1)
}

func TestAStreamWithNoOtherInterfaceKeepsItsSocket(t *testing.T) {
	onBothEngines(t, func(t *testing.T, w work) {
		j := newNetwork(t, twoSubnets, "NCCL_SOCKET_IFNAME=eth0").limit(rate).start(w)
		mend := silence(j.network, 1)
		j.await("the stall to show", func() bool { return j.flow(0).State != "ok" || j.flow(1).State != "ok" })
		mend()
		j.takes(0)
		if n := j.observe(0).Stat.Recoveries; n > 0 {
			t.Errorf("%d sockets were replaced", n)
		}
	}, 0)
}

func TestResetsAreRiddenOut(t *testing.T) {
	for name, devices := range map[string][]int{"OneInterface": {1}, "Fused": {0, 1}} {
		t.Run(name, func(t *testing.T) {
			onBothEngines(t, func(t *testing.T, w work) {
				j := newNetwork(t, twoSubnets).limit(rate, rate).start(w)
				for i := range 8 {
					if killed := j.in(j.hosts[i%2], "", "ss", "--tcp", "--numeric", "--kill"); !strings.Contains(killed, "ESTAB") {
						t.Fatalf("no connection was reset: %s", killed)
					}
					j.advance(sample / 2)
				}
				j.warns("reconnected on eth")
			}, devices...)
		})
	}
}
