//go:build netns

package ethernet

import (
	"fmt"
	"strings"
	"testing"
	"time"

	"golang.org/x/sys/unix"
)

const siblings = 8

// sockets returns how many a rank holds.
func (j *job) sockets(rank int) int64 { return j.observe(rank).Stat.Ledger["socket"] }

// extraStreams returns how many connections a host has beside the main streams and the control connection.
func (j *job) extraStreams(host int) int {
	return strings.Count(j.in(j.hosts[host], "", "ss", "--tcp", "--numeric"), "ESTAB") - siblings - 1
}

// Any one connection would gain from more streams, at its siblings' cost. The streams of a
// trial also crowd each other out for a while, which is no reason to leave the interface.
func TestABottleneckKeepsNoExtraStreams(t *testing.T) {
	j := newNetwork(t, twoSubnets).limit(rate).start(work{Devices: []int{0}, Connections: siblings, Size: 1 << 20})
	j.await("a trial", func() bool { return j.extraStreams(0) >= siblings })
	j.await("its streams to be given back", func() bool { return j.extraStreams(0) == 0 && j.extraStreams(1) == 0 })
	j.takes(0)
}

func TestAnOutageTakesFewDescriptors(t *testing.T) {
	const connections = 32
	j := newNetwork(t, twoSubnets, "NCCL_SOCKET_NTHREADS=0").limit(rate).start(work{Devices: []int{0}, Connections: connections, Size: 16 << 10})
	j.await("every connection", func() bool { return j.sockets(1) > connections && len(j.observe(1).Stat.Flows) == connections })
	j.advance(sample)
	before := j.sockets(0)
	j.batch(j.bridges, "ip", "link set %s nomaster; link set %s nomaster", port(1, 0), port(1, 1))
	for start := time.Now(); time.Since(start) < 2*time.Second; time.Sleep(50 * time.Millisecond) {
		if now := j.sockets(0); now > before+connections {
			t.Fatalf("%d sockets have become %d", before, now)
		}
	}
	j.batch(j.bridges, "ip", "link set %s master net1", port(1, 1))
	j.onlyOn(1)
}

func TestExtraStreamsLeaveMostDescriptorsToTheHost(t *testing.T) {
	const limit = 96
	for rank := range 2 {
		t.Run(fmt.Sprint("rank", rank), func(t *testing.T) {
			n := newNetwork(t, twoSubnets, "NCCL_SOCKET_NTHREADS=4", "NCCL_NSOCKS_PERTHREAD=4").limit(rate)
			n.Must(unix.Prlimit(n.hosts[rank].PID(), unix.RLIMIT_NOFILE, &unix.Rlimit{Cur: limit, Max: limit}, nil))
			j := n.start(work{Devices: []int{0}, Connections: siblings, Size: 256 << 10})
			j.warns("fewer TCP streams")
			for start := time.Now(); time.Since(start) < time.Second/2; j.advance(1) {
				if held := j.sockets(rank); held > limit/2 {
					t.Fatalf("%d of %d descriptors are taken", held, limit)
				}
			}
		})
	}
}
