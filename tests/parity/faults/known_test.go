//go:build parity

package faults

import (
	"cmp"
	"slices"
	"strings"
	"sync"
	"testing"
	"time"
)

const (
	ms     = time.Millisecond
	second = time.Second
)

var oneWayBlackHole = &kind{"a one-way MTU black hole", silences, filter(towardsHost, "meta length > 400 "+drop)}

// known holds schedules that the built-in survives and that are hard on a transport which watches
// its peers. Unless they say otherwise, they have two ranks, one rail of IPv4 and one link.
var known = map[string]schedule{
	"ResetWhileSYNsAreLost":    {wire: nic, stage: traffic, faults: []fault{{lostSYNs, 0, 0, 1500 * ms}, {resetAll, 0, 0, second}}},
	"OutageOutlastedByBackOff": {wire: tcp, stage: traffic, faults: []fault{{outage, 0, 0, 7200 * ms}}},
	// Small packets pass, so the route seems sound while the stream backs off.
	"MTUBlackHoleOutlastedByBackOff": {wire: tcp, stage: traffic, faults: []fault{{mtuBlackHole, 0, 0, longestSilence}}},
	// This is when keepalives that are to find a silent peer by its timeout would be sent.
	"OutageLateInIdleness":                {wire: tcp, stage: idle, faults: []fault{{outage, 0, 6500 * ms, 6 * second}}},
	"PausedPeerBehindAForgetfulMiddlebox": {wire: tcp, stage: traffic, faults: []fault{{pause, 1, 0, outlasting}, {forgetQuiet, 1, 0, second}}},
	"CrowdDialsAPausedRank":               {wire: tcp, ranks: crowd, limits: []limit{shortBacklog}, stage: setUp, faults: []fault{{pause, 0, 0, outlasting}}},
	// Whatever a transport sends of its own accord draws a reset, so it must send nothing on its streams.
	"FirewallResetsAllWhileIdle":      {wire: tcp, stage: idle, faults: []fault{{resetFirewall, 0, 0, 7 * second}}},
	"FirewallRefusesTheFirstDials":    {wire: tcp, stage: setUp, faults: []fault{{refusedSYNs, 0, 0, 2 * second}}},
	"StrangerWhileNoDescriptorIsFree": {wire: tcp, oneSided: true, stage: traffic, faults: []fault{{noDescriptors, 0, 0, 2 * second}, {stranger, 0, 0, 2 * second}}},
	"ThrottledRankOnTwoRails":         {wire: tcp, heavy: true, ranks: 3, rails: 2, stage: traffic, faults: []fault{{throttle, 0, 0, 8 * second}}},
	"FlapWhileConnecting":             {wire: nic, stage: setUp, faults: []fault{{portFlap, 0, 0, 2 * second}, {portFlap, 1, 0, 2 * second}}},
	"FlapWhileAGroupConnects":         {wire: nic, oneSided: true, stage: setUp, faults: []fault{{portFlap, 0, 0, 2 * second}, {portFlap, 1, 0, 2 * second}}},
	"FlapWithoutLockedMemory":         {wire: nic, stage: traffic, faults: []fault{{noLockedMemory, 0, 0, 3 * second}, {portFlap, 0, 200 * ms, 2 * second}}},
	"FlapUnderEveryLimit":             {wire: nic, ranks: 3, links: 10, limits: []limit{fewThreads, fewDescriptors, littleMemory}, stage: traffic, faults: []fault{{portFlap, 0, 0, second}}},
	// Rank 1 exits with its last message in its kernel, which repeats that only after the peer timeout.
	"ExitInAnOutageWithoutControlConnections": {wire: tcp, stage: leaving, faults: []fault{{oneWayOutage, 0, 0, 7200 * ms}, {forgetQuiet, 0, 0, second}}},
	"ExitWhileOnlySmallPacketsArrive":         {wire: tcp, stage: leaving, faults: []fault{{oneWayBlackHole, 0, 0, 7200 * ms}}},
	// Extra streams must neither take what the job needs, nor end it when they break.
	"HeavyWithFewDescriptorsAndPorts": {wire: tcp, heavy: true, ranks: 3, links: 2, limits: []limit{fewDescriptors, fewPorts}, stage: growth, faults: []fault{{stall, 0, 0, second}}},
	"HeavyWhileQuietStreamsAreReset":  {wire: tcp, heavy: true, links: 2, stage: traffic, faults: []fault{{resetStorm, 0, 0, 4 * second}}},
	"AllSuspendedWhileConnecting":     {wire: tcp, stage: setUp, faults: []fault{{suspend, 0, 0, outlasting}}},
	"AllSuspendedInACollectiveCall":   {wire: nic, oneSided: true, stage: setUp, faults: []fault{{suspend, 0, 0, outlasting}}},
}

func (s schedule) withDefaults() schedule {
	s.ranks, s.rails, s.links = cmp.Or(s.ranks, 2), cmp.Or(s.rails, 1), cmp.Or(s.links, 1)
	s.family = cmp.Or(s.family, ipv4)
	return s
}

func TestKnownSchedules(t *testing.T) {
	t.Parallel()
	var running sync.WaitGroup
	for name, s := range known {
		running.Go(func() {
			t.Run(name, func(t *testing.T) {
				var c comparison
				// A busy machine can make a fault miss, or the built-in seem to hang.
				for range attempts {
					c = judge(t, s.withDefaults(), "-run Known/"+name)
					if t.Failed() || c.builtIn.outcome == survived && !slices.Contains(c.keel.fired, false) {
						return
					}
				}
				t.Errorf("the schedule proves nothing unless every fault fires and the built-in survives:\n%s", c.builtIn.log)
			})
		})
	}
	running.Wait()
}

// Neither transport can connect without a local port, but Keel must say that this is why.
func TestPortsRunOut(t *testing.T) {
	t.Parallel()
	s := schedule{wire: tcp, stage: setUp, faults: []fault{{noPorts, 0, 0, keelPatience - second}}}
	s.settings = []string{"NCCL_SOCKET_RETRY_CNT=5"}
	res, err := execute(s.withDefaults(), keel)
	if err != nil {
		t.Fatal(err)
	}
	if res.outcome != failed || !strings.Contains(res.log, "ip_local_port_range") || strings.Contains(res.log, "NCCL_SOCKET_IFNAME") {
		t.Errorf("Keel %s; want an error that points to ip_local_port_range, and not to the choice of interface:\n%s", res.outcome, res.log)
	}
}
