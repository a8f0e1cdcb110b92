//go:build netns

package netns

import (
	"regexp"
	"strings"
	"testing"

	"keel/tests/command"
)

// The faults are on rail 0, over which the hosts also confer.
func TestDoctorConfersOverAFaultyNetwork(t *testing.T) {
	const firewall = `add table inet f; add chain inet f in { type filter hook input priority 0; }; `
	for name, fault := range map[string]struct {
		make func(cluster)
		want string
	}{
		"MTUBlackHole": {func(c cluster) { c.ip("link set n2r0 mtu 1000") }, "whose MTU is below"},
		"BlockedPair": {func(c cluster) {
			c.nodes[2].program(nil, "nft", firewall+"add rule inet f in ip saddr 10.78.0.2 drop").Exits(0)
		}, "10.78.0.2/24 1500 ok ok FAIL"},
		"Firewall": {func(c cluster) {
			c.nodes[2].program(nil, "nft", firewall+"add rule inet f in iifname rail0 tcp flags == syn drop").Exits(0)
		}, "all to or from node2 (rank 2)"},
	} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			c := newCluster(t)
			fault.make(c)
			c.run("doctor --timeout 3s", 1).Says("rail 0 fails on", fault.want, "2 node2 rail1 10.78.1.3/24 1500 ok ok ok")
		})
	}
}

func TestDoctorNamesALostRail(t *testing.T) {
	t.Parallel()
	c := newCluster(t)
	c.nodes[1].ip("link set rail0 down")
	p := c.run("doctor", 1, "KEEL_RENDEZVOUS=10.78.1.1:29600").Says("node1 (rank 1): rail0, its port on rail 0, is not in use", "1 node1 rail1 10.78.1.2/24 1500 ok ok ok")
	if strings.Contains(p.Out.String(), "FAIL") {
		t.Errorf("a sound cable is blamed by %s", p)
	}
}

func TestDoctorNamesAnExtraPort(t *testing.T) {
	t.Parallel()
	c := newCluster(t)
	ranks := c.prepare("doctor", "KEEL_RENDEZVOUS=10.78.1.1:29600", "NCCL_SOCKET_IFNAME=rail1")
	ranks[1].Env = append(ranks[1].Env, "NCCL_SOCKET_IFNAME=rail")
	if p := command.AllExit(1, ranks...).Says("node1 (rank 1): rail0 is on rail 0, where most hosts have no port"); strings.Contains(p.Out.String(), "Bring that port up") {
		t.Errorf("the other hosts are blamed by %s", p)
	}
}

// The kernel routes the whole subnet through rail0, which would hide what rail1 does.
func TestDoctorTellsInterfacesOfOneSubnetApart(t *testing.T) {
	t.Parallel()
	c := newCluster(t)
	for i, node := range c.nodes {
		c.ip("link set n%dr1 master net0", i)
		node.ip("addr flush dev rail1 scope global; addr add 10.78.0.%d/24 dev rail1", i+11)
		node.program(nil, "sh", "-ec", "cd /proc/sys/net/ipv4/conf; echo 0 | tee */rp_filter; echo 1 >all/arp_ignore; echo 2 >all/arp_announce").Exits(0)
	}
	// Without arp_ignore, a host may answer ARP requests for rail0 on rail1.
	const rail1 = "02:00:00:00:00:01"
	c.nodes[1].ip("link set rail1 address %s", rail1)
	c.nodes[2].ip("neighbour replace 10.78.0.2 dev rail0 lladdr %s", rail1)
	c.run("doctor", 0).Says("rail 0 takes other interfaces", "arp_ignore=1")
	command.AllExit(0, c.prepare("bench sendrecv -b 8 -e 8 --device rail0+rail1")...).Says("rail0+rail1")
	c.ip("link set n0r1 nomaster")
	c.run("doctor --timeout 5s", 1).Says("rail 1 fails on", "From rail1 on node0", "a job's data would take rail0 in its place")
	c.run("bench sendrecv -b 8 -e 8 --device rail1", 0).Says("using rail0-", "in place of rail1-")
}

func TestDoctorNamesASlowLink(t *testing.T) {
	t.Parallel()
	c := newCluster(t)
	plugin := "NCCL_NET_PLUGIN=" + command.Plugin(t)
	if p := c.run("doctor", 0, plugin).Says("Rates of 6 paths"); strings.Contains(p.Out.String(), "is slow") {
		t.Errorf("a sound link is called slow by %s", p)
	}
	c.nodes[2].limit("rail1", "10mbit")
	p := c.run("doctor --strict", 1, plugin)
	if found := regexp.MustCompile(`.* is slow: it moves .*,`).FindAllString(p.Out.String(), -1); len(found) != 1 ||
		!regexp.MustCompile(`warning +rail1 on node2 \(rank 2\) is slow: it moves \d+\.\d Mbit/s`).MatchString(found[0]) {
		t.Errorf("want one slow link from %s", p)
	}
}
