//go:build netns

package faults

import (
	"errors"
	"fmt"
	"slices"
	"testing"
	"time"

	"keel/ncclnet"
	"keel/tests/harness"
	"keel/tests/stopwatch"
)

// firewall gives a host one rule for what arrives, until the returned function is called.
func (n *network) firewall(p *harness.Process, rule string) (lift func()) {
	n.T.Helper()
	nft := func(script string) {
		_, err := p.Exec("nft", script)
		n.Must(err)
	}
	nft(fmt.Sprintf("table ip wall { chain in { type filter hook input priority 0; %s; }; }", rule))
	return func() { nft("delete table ip wall") }
}

// On one host the kernel can be asked whether a peer is gone. Here its refusals must show it.
func TestKillSweepBetweenHosts(t *testing.T) {
	n := newNetwork(t)
	for _, p := range parts[:2] {
		b := stage(t, n.host(), n.site, n.site, p, firstPoints(p))
		time.Sleep(100 * time.Millisecond) // for its kernel to acknowledge what has been sent to it
		// The host outlives the process.
		holder := n.Spawn(harness.Options{Wrapper: []string{"nsenter", fmt.Sprintf("--net=/proc/%d/ns/net", b.child.PID())}})
		b.child.Kill()
		b.orphan()
		b.expect(stopwatch.Start(), promise, ncclnet.ErrRemote, errLauncher)
		if !slices.ContainsFunc(b.jobs, func(j *job) bool { return errors.Is(j.err(), ncclnet.ErrRemote) }) {
			t.Errorf("no rank has noticed the death of a %s", p.name)
		}
		holder.Kill()
	}
}

// An idle stream sends nothing, so only the control connection is reset.
func TestFirewallThatResetsEverythingSparesAnIdleJob(t *testing.T) {
	n := newNetwork(t)
	child := n.host()
	b := newBacklog(t, n.World, child)
	time.Sleep(300 * time.Millisecond) // for the last acknowledgement, which would draw a reset
	lift := n.firewall(child, "meta l4proto tcp reject with tcp reset")
	pending(n.World, n.timeout/2)
	lift()
	send, put := b.fill()
	n.Wait(send, put, b.receive)
}

// The kernel repeats the data after 3 s, and then only after 6.2 s. Without replay, no new socket comes first.
func TestBackOffIsNoSilence(t *testing.T) {
	n := newNetwork(t, "NCCL_KEEL_RECOVERY_TIMEOUT=0")
	child := n.host()
	b := newBacklog(t, n.World, child)
	lift := n.firewall(child, "drop")
	send, put := b.fill()
	pending(n.World, 3500*time.Millisecond, send, put)
	lift()
	n.Wait(send, put, b.receive)
}

// Each new socket is greeted, on either rail, and then fares like the last.
func TestSilenceOfAStreamWhoseRouteWorks(t *testing.T) {
	n := newNetwork(t, "NCCL_KEEL_RECOVERY_TIMEOUT=6")
	child := n.host()
	b := newBacklog(t, n.World, child)
	n.firewall(child, "meta length gt 1000 drop")
	send, put := b.fill()
	for _, r := range []*harness.Request{send, put} {
		if err := n.Finish(r); !errors.Is(err, harness.RemoteError) {
			t.Errorf("got %v", err)
		}
	}
	warned(n.World, "check the MTU")
	child.Kill()
}

// The sender's goodbye arrives, and the end of its stream does not.
func TestSilenceAfterAPeerHasLeft(t *testing.T) {
	n := newNetwork(t)
	child := n.host()
	link := n.Connect(child.Open(harness.NewestNet), 0, n.Process(0).Open(harness.NewestNet), 0)
	receive, err := link.Recv.Expect(link.Recv.Memory(8, harness.Host).Span)
	n.Must(err)
	defer n.firewall(n.Process(0), "tcp flags & fin == fin drop")()
	n.Must(link.Send.Close())
	if err := n.Finish(receive); !errors.Is(err, harness.RemoteError) {
		t.Errorf("got %v", err)
	}
	warned(n.World, "has closed the connection")
}
