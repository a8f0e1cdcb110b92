package recovery

import (
	"bytes"
	"fmt"
	"slices"
	"testing"
	"time"

	"keel/ncclnet"
	"keel/tests/simnic"
	"keel/verbs"
)

// twoCPUs gives each host a NIC 1 on the CPU of its NIC 0, and a NIC 2 on the other.
func twoCPUs(memory memoryKind, settings env, barred ...string) layout {
	return layout{nics: 3, rails: true, memory: memory, env: settings, adjust: func(c *simnic.Config) {
		for i := range c.Devices {
			c.Devices[i].NUMANode = i % 3 / 2
			c.Devices[i].BarredFromGPU = slices.Contains(barred, c.Devices[i].Name)
		}
	}}
}

var anywhere = env{"NCCL_KEEL_SPARE_LEVEL": "SYS"}

func TestSpareLevelSaysHowFarGPUMemoryMoves(t *testing.T) {
	for name, c := range map[string]struct {
		env      env
		farthest int
	}{
		"Default":                   {nil, 0},
		"PHB":                       {env{"NCCL_KEEL_SPARE_LEVEL": "phb"}, 1},
		"SYS":                       {anywhere, 2},
		"FollowsNCCL":               {env{"NCCL_NET_GDR_LEVEL": "PHB"}, 1},
		"FollowsItsNumbers":         {env{"NCCL_NET_GDR_LEVEL": "5"}, 2},
		"NeverBelowPXB":             {env{"NCCL_NET_GDR_LEVEL": "LOC"}, 0},
		"FollowsSubnetAwareRouting": {env{"NCCL_IB_SUBNET_AWARE_ROUTING": "1"}, 2},
		"OverridesNCCL":             {env{"NCCL_NET_GDR_LEVEL": "SYS", "NCCL_KEEL_SPARE_LEVEL": "PXB"}, 0},
	} {
		t.Run(name, func(t *testing.T) {
			st := newSite(t, twoCPUs(dmaBuf, with(c.env, "NCCL_KEEL_RECOVERY_TIMEOUT", "0.05"))).connect()
			st.prove()
			for rail := range c.farthest {
				st.nic.PortDown(fmt.Sprint("a", rail), 0)
				flushed := st.flushed
				st.prove()
				far := fmt.Sprint("b", rail+1)
				st.awaitRoute(fmt.Sprint("a", rail+1), far)
				st.assert(st.flushed > flushed && st.connected(far, true)[0].SendWRs > 0, "the spare has not flushed")
				st.assert(len(st.b.logged("moved from.*LL128")) == rail+1, "the line does not mention LL128")
			}
			st.nic.KillDevice(fmt.Sprint("a", c.farthest))
			_, err := st.plan(shape{receives: 10, size: 1000}).failure()
			st.says(err, ncclnet.ErrRemote, "NCCL_KEEL_RECOVERY_TIMEOUT")
		})
	}
}

func TestDistantSpareKeepsWritesInOrder(t *testing.T) {
	st := newSite(t, twoCPUs(peerMemory, anywhere)).connect()
	st.prove()
	st.nic.PortDown("b0", 0)
	st.awaitRoute("a1", "b1")
	st.prove()
	for _, mr := range st.nic.MRs() {
		relaxed := verbs.Access(mr.Access)&verbs.RelaxedOrdering != 0
		st.assert(!mr.GPU || relaxed == (mr.Device[1] == '0'), "relaxed ordering is %t on %s", relaxed, mr.Device)
	}
}

func TestDistantSpareMustFirstReadTheBuffers(t *testing.T) {
	for _, barred := range []string{"a1", "b1"} {
		for _, late := range []bool{false, true} {
			t.Run(fmt.Sprint(barred, "/RegisteredAfterTheMove=", late), func(t *testing.T) {
				st := newSite(t, twoCPUs(peerMemory, anywhere, barred)).connect()
				if late {
					st.nic.PortDown("a0", 0)
					st.awaitRoute("a1", "b1")
				}
				st.plan(shape{receives: 10, size: 1000})
				source := bytes.Clone(st.from.bytes)
				st.nic.PortDown("a0", 0)
				st.awaitRoute("a2", "b2")
				st.assert(bytes.Equal(source, st.from.bytes) && isBlank(st.to.bytes), "reading has changed a buffer")
				st.finish()
				st.assert(len(st.b.logged("the spare "+barred+" was to read .*ACS")) > 0, "the log does not say why %s was passed over", barred)
			})
		}
	}
}

func TestPortThatWasDownAtTheStartBecomesASpare(t *testing.T) {
	st := newSite(t, layout{rails: true, near: 2, memory: dmaBuf, adjust: func(c *simnic.Config) {
		c.Devices[1].Ports[0].Down = true
		c.Devices[3].Ports[0].Down = true
		c.Devices[1].Ports[0].GIDs = []simnic.GID{simnic.V2("fe80::1")}
	}}).connect()
	st.prove()
	st.nic.KillDevice("a0")
	st.awaitState("recovering", func() {})
	st.nic.PortUp("a1", 0)
	st.nic.PortUp("b1", 0)
	// A link comes up before it is given its address.
	st.await("the event", func() bool { return len(st.a.logged("a1 reports")) > 0 })
	during(10*time.Millisecond, func() {})
	st.nic.SetGID("a1", 1, 1, simnic.V2("10.1.1.1"))
	st.prove()
	st.awaitRoute("a1", "b1")
}

// A virtual machine puts unrelated NICs side by side on one bus.
func TestNeighboursOnABusAreNotOneCard(t *testing.T) {
	for second, isSpare := range map[string]bool{"06.0": false, "05.1": true} {
		t.Run(second, func(t *testing.T) {
			st := newSite(t, layout{memory: peerMemory, env: env{"NCCL_KEEL_RECOVERY_TIMEOUT": "0.05"}, adjust: func(c *simnic.Config) {
				c.Devices[0].PCI = "pci0000:00/0000:00:05.0"
				c.Devices[1].PCI = "pci0000:00/0000:00:" + second
			}}).connect()
			st.prove()
			st.nic.KillDevice("a0")
			if isSpare {
				st.prove()
				return
			}
			_, err := st.plan(shape{receives: 10, size: 1000}).failure()
			st.says(err, ncclnet.ErrRemote, "NCCL_KEEL_RECOVERY_TIMEOUT")
		})
	}
}

func TestReportsNameTheNICThatWasLeft(t *testing.T) {
	st := newSite(t, layout{env: env{"NCCL_KEEL_FAILBACK_DELAY": "0.02"}}).connect()
	st.nic.PortDown("a0", 0)
	for _, route := range []string{"a1", "a0"} {
		st.awaitRoute(route, "b0")
		tx, rx := st.a.flow(), st.b.flow()
		st.assert(tx.LeftNIC == "a0" && tx.LeftPeerNIC == "" && rx.LeftNIC == "" && rx.LeftPeerNIC == "a0", "on %s the ends are %+v and %+v", route, tx, rx)
		st.nic.Heal()
	}
}
