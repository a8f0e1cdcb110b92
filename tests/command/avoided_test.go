package command

import (
	"fmt"
	"os"
	"testing"

	"keel/internal/stat"
	"keel/ncclnet"
)

// The recovery suite shows that connections report these NICs. Here this process reports some, and the command must show them.
func TestStatNamesNICsThatWereLeftOrAreSlow(t *testing.T) {
	n, err := ncclnet.Open(ncclnet.Options{Env: map[string]string{"NCCL_SOCKET_IFNAME": "lo", "NCCL_KEEL_TRANSPORT": "tcp"}})
	must(t, err)
	defer n.Close()
	defer n.Internals().Monitor.Track(func() []stat.Flow {
		flow := stat.Flow{Kind: stat.Send, Peer: "far", Rank: -1, Device: "a0+a1", NIC: "a0+a1", PeerNIC: "b0+b1", State: "ok"}
		flow.Avoided = stat.Avoided{LeftPeerNIC: "b2", SlowNIC: "a1", SlowPeerNIC: "b1"}
		return []stat.Flow{flow}
	})()
	this := fmt.Sprint("stat -p ", os.Getpid())
	New(t, this).Exits(0).Says("Left after a fault: b2 at far", "between its a1 and b1 of far is slow")
	New(t, this+" --json").Exits(0).Says("left_peer_nic", "slow_nic")
	New(t, this+" --prometheus").Exits(0).Says(`keel_flow_avoided_nic{end="peer"`, `port="b2"`, `reason="slow"`)
}
