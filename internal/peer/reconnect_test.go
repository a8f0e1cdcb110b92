package peer

import (
	"net/netip"
	"testing"
	"time"

	"keel/tests/firewall"
)

func await(t *testing.T, what string, holds func() bool) {
	t.Helper()
	for deadline := time.Now().Add(30 * time.Second); !holds(); time.Sleep(time.Millisecond) {
		if time.Now().After(deadline) {
			t.Fatalf("%s has not happened", what)
		}
	}
}

// walled returns a node that answers each channel once, and that others know only by its firewall's address.
func walled(t *testing.T) (*Node, Handle, *firewall.Firewall) {
	n := loopbackNode(t)
	h, err := n.Serve(Service{Opened: func(ch *Channel, _ []byte) { ch.Send() }}, 0)
	if err != nil {
		t.Fatal(err)
	}
	wall := firewall.New(t, h.Addrs[0])
	h.Addrs = []netip.AddrPort{wall.Addr}
	n.mu.Lock()
	defer n.mu.Unlock()
	n.self.Addrs = h.Addrs
	return n, h, wall
}

func open(t *testing.T, n *Node, h Handle) *Channel {
	ch, err := n.Open(h)
	if err != nil {
		t.Fatal(err)
	}
	return ch
}

func awaitAnswer(t *testing.T, ch *Channel) {
	t.Helper()
	await(t, "an answer", func() bool {
		answer, ending := ch.Next()
		if ending != nil {
			t.Fatal(ending.Err)
		}
		return answer != nil
	})
}

// NCCL has no socket between two ranks whose connections are closed, and retries a first dial that is refused.
func TestTheEndOfALinkShowsADeathOnlyToAnOpenChannel(t *testing.T) {
	for name, idle := range map[string]bool{"idle": true, "in use": false} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			a, _, wallOfA := walled(t)
			_, h, wall := walled(t)
			first := open(t, a, h)
			awaitAnswer(t, first)
			if idle {
				first.Close(Notice{})
				answer := open(t, a, Handle{Node: h.Node, Addrs: h.Addrs}) // for no service, and so behind the notice
				await(t, "the refusal of a channel", func() bool { return answer.Ended() != nil })
			}
			wallOfA.Refuse(true)
			wall.Refuse(true)
			wall.Cut()
			await(t, "a redial", func() bool { return wall.Refused() > 0 })
			second := open(t, a, h)
			if !idle {
				await(t, "a verdict", func() bool { return first.Ended() != nil && first.Ended().Verdict == Died })
				return
			}
			time.Sleep(2 * refusalSpan)
			wall.Refuse(false)
			awaitAnswer(t, second)
		})
	}
}
