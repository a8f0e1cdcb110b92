package recovery

import (
	"fmt"
	"strings"
	"sync"
	"testing"
	"time"

	"golang.org/x/sys/unix"

	"keel/gin"
	"keel/ncclnet"
	"keel/tests/simnic"
)

// inBothVersions gives each address two entries, as mlx5 does.
func inBothVersions(addresses ...string) (table []simnic.GID) {
	for _, a := range addresses {
		table = append(table, simnic.V1(a), simnic.V2(a))
	}
	return table
}

// withPorts gives each host one NIC.
func withPorts(a, b simnic.Port, settings env) layout {
	return layout{nics: 1, env: settings, adjust: func(c *simnic.Config) {
		c.ResolveTimeout = time.Millisecond
		c.Devices[0].Ports[0], c.Devices[1].Ports[0] = a, b
	}}
}

// proveLanes forms a group of the two hosts, and creates a context, whose set-up proves every lane.
func (s *site) proveLanes() {
	hosts := []*host{s.a, s.b}
	listeners := []*ncclnet.Listener{must(s.a.Listen(0))(s), must(s.b.Listen(0))(s)}
	handles := []ncclnet.Handle{listeners[0].Handle(), listeners[1].Handle()}
	var ranks sync.WaitGroup
	for rank, h := range hosts {
		ranks.Go(func() {
			g, err := gin.Connect(s.Context(), h.Net, listeners[rank], handles, rank)
			if err == nil {
				s.Cleanup(func() { s.ok(g.Close()) })
				_, err = g.NewContext(s.Context(), gin.ContextOptions{})
			}
			if err != nil {
				s.Errorf("rank %d: %v", rank, err)
			}
		})
	}
	ranks.Wait()
}

// Where no entry fits, NCCL stays on the first at both ends, which works within one Ethernet.
func TestHostsThatDoNotMatchMeetOnNCCLsGIDs(t *testing.T) {
	ipv6 := env{"NCCL_IB_ADDR_FAMILY": "AF_INET6"}
	for name, c := range map[string]struct {
		settings env
		a, b     []simnic.GID
	}{
		"OtherFamily":  {ipv6, inBothVersions("fe80::1", "10.0.0.1"), inBothVersions("fe80::2")},
		"OtherRange":   {env{"NCCL_IB_ADDR_RANGE": "192.0.2.0/24"}, inBothVersions("fe80::1"), inBothVersions("fe80::2", "10.0.0.2")},
		"OtherVersion": {nil, inBothVersions("fe80::1"), inBothVersions("fe80::2")[:1]},
		"OtherSubnet":  {ipv6, inBothVersions("fe80::1", "10.0.0.1"), inBothVersions("fe80::2", "10.7.0.2")},
	} {
		t.Run(name, func(t *testing.T) {
			s := newSite(t, withPorts(simnic.Port{NoRouter: true, GIDs: c.a}, simnic.Port{NoRouter: true, GIDs: c.b}, c.settings))
			st := s.connect()
			st.prove()
			s.nic.FailWR(1, retryExceeded)
			st.prove()
			s.proveLanes()
			for _, qp := range s.nic.QPs() {
				s.assert(qp.GIDIndex == 0 || qp.Peer == qp.Number, "got %+v", qp)
			}
		})
	}
}

// NCCL reads only the entries that its settings lead to.
func TestAnEntryThatCannotBeReadCostsOnlyItself(t *testing.T) {
	for name, c := range map[string]struct {
		port      simnic.Port
		settings  env
		unrelated []int
		want      int
	}{
		"Named":      {simnic.Port{}, env{"NCCL_IB_GID_INDEX": "3"}, []int{0, 2, 4}, 3},
		"Chosen":     {simnic.Port{}, nil, []int{4, 5}, 3},
		"InfiniBand": {simnic.Port{InfiniBand: true}, nil, []int{2, 5}, 0},
	} {
		for _, index := range c.unrelated {
			t.Run(fmt.Sprint(name, index), func(t *testing.T) {
				c.port.GIDs = inBothVersions("fe80::1", "10.0.0.1", "10.7.0.1")
				s := newSite(t, withPorts(c.port, c.port, c.settings))
				s.nic.FailCall(simnic.CallFault{Only: "ibv_query_gid", Nth: 1 + index, Errno: unix.EIO})
				got := s.open("a", 0).Internals().NICs()[0].FirstAddress.GID.Index
				_, fired := s.nic.Fired()
				s.assert(fired && got == c.want, "the fault has fired: %t; GID %d is chosen", fired, got)
			})
		}
	}
	// A lesser entry would be kept for good.
	t.Run("TheWantedOne", func(t *testing.T) {
		port := simnic.Port{GIDs: inBothVersions("fe80::1", "10.0.0.1")}
		s := newSite(t, withPorts(port, port, nil))
		s.nic.FailCall(simnic.CallFault{Only: "ibv_query_gid", Nth: 4, Errno: unix.EIO})
		_, err := ncclnet.Open(ncclnet.Options{Env: env{"NCCL_SOCKET_IFNAME": "lo", "NCCL_KEEL_TRANSPORT": "verbs", "NCCL_IB_HCA": "a", "SYSFS_PATH": s.nic.Sysfs()}})
		s.assert(err != nil && strings.Contains(err.Error(), "ibv_query_gid"), "got %v", err)
	})
}
