package recovery

import (
	"bytes"
	"context"
	"fmt"
	"slices"
	"strings"
	"sync"
	"testing"
	"time"

	"keel/gin"
	"keel/ncclnet"
	"keel/tests/harness"
	"keel/tests/simnic"
	"keel/tests/stopwatch"
)

// team is a group whose ranks each have a device of their own.
type team struct {
	*harness.World
	*harness.Group
}

func newTeam(t *testing.T, rig harness.Rig, ranks int) team {
	w := harness.New(t, rig)
	w.AllowWarnings()
	w.NIC().SetRetryDelay(time.Hour)
	m := w.Meet(w.Open(harness.NewestRMA, ranks), 0)
	for rank := 1; rank < ranks; rank++ {
		w.Must(m.Listeners[rank].Close())
		m.Listeners[rank] = must(m.Plugins[rank].Listen(rank))(t)
		m.Handles[rank] = m.Listeners[rank].Handle
	}
	return team{w, m.Connect(harness.Contexts(2))}
}

// prove creates a context, and puts more than a packet on each of its lanes.
func (tm team) prove() {
	const size, indices = 9000, 2
	contexts := tm.Contexts(harness.Contexts(indices))
	source, target := tm.Windows(size, harness.Host, 0), tm.Windows(size, harness.Host, 0)
	for from, x := range contexts {
		for lane := range indices * len(contexts) {
			to, seed := lane/indices, harness.Seed(1+from*indices*len(contexts)+lane)
			tm.Must(source[from].Fill(seed))
			tm.Wait(must(x.Put(harness.Op{Rank: to, Index: lane % indices, Local: source[from].Slot(0, size), Remote: target[from].Slot(0, size)}))(tm.T))
			tm.Must(target[to].Check(seed))
		}
	}
}

func TestOneSidedSetUpFindsAnMTUBlackHole(t *testing.T) {
	tm := newTeam(t, harness.Sim, 2)
	tm.NIC().SetRetryDelay(time.Millisecond)
	tm.NIC().Impair("sim1", 1, simnic.Impairment{MaxPacket: 1024})
	tm.prove()
	if !slices.ContainsFunc(tm.Warnings(), func(line string) bool { return strings.Contains(line, "lanes are on other NICs") }) {
		t.Error("no warning says that lanes have left their NICs")
	}
}

func TestOneSidedSetUpProvesEveryLane(t *testing.T) {
	tm := newTeam(t, harness.Sim, 2)
	before := tm.NIC().QPs()
	tm.Contexts(harness.Contexts(3))
	lanes := 0
	for _, qp := range tm.NIC().QPs() {
		if qp.Peer == qp.Number || slices.ContainsFunc(before, func(old simnic.QP) bool { return old.Number == qp.Number }) {
			continue
		}
		lanes++
		if qp.Bytes < 2*qp.MTU {
			t.Errorf("QP %d has carried %d bytes", qp.Number, qp.Bytes)
		}
	}
	if lanes != 2*3 {
		t.Errorf("there are %d ends of lanes between the ranks", lanes)
	}
}

func TestOneSidedSetUpWaitsOutAFlap(t *testing.T) {
	tm := newTeam(t, harness.Sim, 2)
	tm.NIC().PortDown("", 0)
	defer time.AfterFunc(100*time.Millisecond, tm.NIC().Heal).Stop()
	tm.prove()
}

// At this timeout, the NIC would repeat a lost packet only after 17 s.
func TestOneSidedProofOutlivesLostPackets(t *testing.T) {
	tm := newTeam(t, harness.Sim.With("NCCL_IB_TIMEOUT=22", "NCCL_KEEL_STALL_TIMEOUT=0.02"), 2)
	tm.NIC().Impair("sim1", 1, simnic.Impairment{Loss: 0.15})
	stopwatch.Within(t, 10*time.Second, "set-up", func() { tm.Contexts(harness.Contexts(8)) })
	tm.NIC().Impair("sim1", 1, simnic.Impairment{})
}

func TestOneSidedSetUpOnHostsCabledAsARing(t *testing.T) {
	const hosts, block = 3, 9000
	ring := func(c *simnic.Config) {
		c.ResolveTimeout = 10 * time.Millisecond
		c.Devices = nil
		for i := range 2 * hosts {
			cable := (i/2 + i%2) % hosts
			port := simnic.Port{Network: cable, GIDs: []simnic.GID{simnic.V2(fmt.Sprintf("10.0.%d.%d", cable, i+1))}}
			c.Devices = append(c.Devices, simnic.Device{Name: fmt.Sprintf("%c%d", "abc"[i/2], i%2), Ports: []simnic.Port{port}})
		}
	}
	for _, aware := range []string{"0", "1"} {
		t.Run("SubnetAware="+aware, func(t *testing.T) {
			s := newSite(t, layout{env: env{"NCCL_IB_SUBNET_AWARE_ROUTING": aware}, adjust: ring})
			var listeners []*ncclnet.Listener
			var handles []ncclnet.Handle
			all := []*host{s.a, s.b, s.open("c", 0)}
			for _, h := range all {
				l := must(h.Listen(0))(t)
				listeners = append(listeners, l)
				handles = append(handles, l.Handle())
			}
			ctx, cancel := context.WithTimeout(context.Background(), patience)
			defer cancel()
			exchange := func(rank int) error {
				g, err := gin.Connect(ctx, all[rank].Net, listeners[rank], handles, rank)
				if err != nil {
					return err
				}
				defer g.Close()
				c, err := g.NewContext(ctx, gin.ContextOptions{})
				if err != nil {
					return err
				}
				received := make([]byte, hosts*block)
				if err := c.Alltoall(ctx, bytes.Repeat([]byte{byte(rank)}, hosts*block), received); err != nil {
					return err
				}
				for i, b := range received {
					if int(b) != i/block {
						return fmt.Errorf("byte %d is from rank %d", i, b)
					}
				}
				return g.Barrier(ctx)
			}
			var ranks sync.WaitGroup
			for rank := range hosts {
				ranks.Go(func() {
					if err := exchange(rank); err != nil {
						t.Errorf("rank %d: %v", rank, err)
					}
				})
			}
			ranks.Wait()
		})
	}
}

func TestOneSidedLanesAgreeOnECEOptions(t *testing.T) {
	tm := newTeam(t, harness.Sim.WithNIC(func(c *simnic.Config) {
		c.Devices[0].ECE = 0b0111
		c.Devices[1].ECE = 0b1110
	}), 2)
	tm.prove()
	devices := map[uint32]string{}
	for _, qp := range tm.NIC().QPs() {
		devices[qp.Number] = qp.Device
	}
	for _, qp := range tm.NIC().QPs() {
		if devices[qp.Peer] != qp.Device && qp.ECE != 0b0110 {
			t.Errorf("QP %d on %s has the options %#b", qp.Number, qp.Device, qp.ECE)
		}
	}
}

// A lane would keep a distant spare for good, and NCCL registers GPU memory only afterwards.
func TestLostARPRequestsDoNotCostGPUWindows(t *testing.T) {
	rig := harness.Sim.With("NCCL_IB_MQP_RETRY_SLEEP_MSEC=20").WithNIC(func(c *simnic.Config) {
		c.Peermem = true
		c.ResolveTimeout = time.Millisecond
		for i := range c.Devices {
			c.Devices[i].Ports = []simnic.Port{{GIDs: []simnic.GID{simnic.V2(fmt.Sprint("10.0.0.", i+1))}}}
		}
		c.Devices = append(c.Devices, simnic.Device{Ports: []simnic.Port{{GIDs: []simnic.GID{simnic.V2("10.0.0.3")}}}})
	})
	tm := newTeam(t, rig.With("NCCL_KEEL_STALL_TIMEOUT=0.02", "NCCL_KEEL_FAILBACK_DELAY=0.01"), 2)
	tm.NIC().Blackhole("sim1", 0, true)
	defer time.AfterFunc(500*time.Millisecond, tm.NIC().Heal).Stop()
	tm.Contexts(harness.Contexts(1))
	tm.Windows(4096, harness.CUDA, 0)
}
