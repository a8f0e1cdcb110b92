//go:build rxe

package rxe

import (
	"fmt"
	"os/exec"
	"regexp"
	"testing"
	"time"

	"keel/tests/harness"
)

// layCables makes two rails on which packets can be dropped, which they cannot within one device.
// Each is a veth pair, with the device near0 or near1 at one end and far0 or far1 at the other.
func layCables(t *testing.T) {
	t.Cleanup(func() {
		shell(t, "nft flush ruleset; for i in 0 1; do rdma link del near$i; rdma link del far$i; ip link del vnear$i; done")
	})
	shell(t, `
		for i in 0 1; do
			ip link add vnear$i mtu 9000 type veth peer name vfar$i mtu 9000
			host=1
			for end in near far; do
				echo 1 >/proc/sys/net/ipv4/conf/v$end$i/accept_local
				echo 1 >/proc/sys/net/ipv4/conf/v$end$i/route_localnet
				echo 1 >/proc/sys/net/ipv4/conf/v$end$i/arp_ignore
				ip addr add 127.78.$i.$host/24 dev v$end$i scope global
				ip link set v$end$i up
				rdma link add $end$i type rxe netdev v$end$i
				host=2
			done
		done
		nft 'add table inet cables; add chain inet cables in { type filter hook prerouting priority 0; }'`)
}

// droppedQP returns a rule for the packets to the one connected queue pair of far0.
func droppedQP(t *testing.T) string {
	output, err := exec.Command("rdma", "resource", "show", "qp", "link", "far0").Output()
	number := regexp.MustCompile(`lqpn (\d+) .*type RC`).FindSubmatch(output)
	if number == nil {
		t.Fatalf("far0 has no connected queue pair: %v: %s", err, output)
	}
	// Its number follows the UDP header and five bytes of the transport's.
	return fmt.Sprintf("iifname vfar0 udp dport 4791 @th,104,24 %s", number[1])
}

func TestSilentPathIsLeft(t *testing.T) {
	layCables(t)
	for name, c := range map[string]struct {
		dropped func(*testing.T) string
		rail    string
	}{
		"Data":             {func(*testing.T) string { return "iifname vfar0 udp dport 4791" }, "1"},
		"Acknowledgements": {func(*testing.T) string { return "iifname vnear0 udp dport 4791" }, "1"},
		"OneQueuePair":     {droppedQP, "0"},
	} {
		t.Run(name, func(t *testing.T) {
			w := harness.New(t, harness.SoftRoCE.With("NCCL_IB_TIMEOUT=20", "NCCL_IB_HCA=near"))
			w.Patience = time.Minute
			w.AllowWarnings()
			receiver := w.Spawn(harness.Options{Env: []string{"NCCL_IB_HCA=far"}})
			link := w.Connect(w.Process(0).Open(harness.NewestNet), 0, receiver.Open(harness.NewestNet), 0)
			from, to := link.Send.Memory(9000, harness.Host), link.Recv.Memory(9000, harness.Host)
			link.Prove(9000)
			fault{"nft add rule inet cables in " + c.dropped(t) + " drop", "nft flush chain inet cables in"}.inflict(t)
			start := time.Now()
			_, err := link.Transfer(from.Span, to.Span)
			w.Must(err)
			t.Logf("the pause took %v", time.Since(start).Round(time.Millisecond))
			link.Prove(100000)
			// Had the NIC run out of retries, the line would give that as the cause.
			w.AwaitWarning(fmt.Sprintf("moved from far0-near0 to far%s-near%[1]s .*had no answer", c.rail))
		})
	}
}
