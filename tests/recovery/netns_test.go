//go:build netns

package recovery

import (
	"os"
	"os/exec"
	"strings"
	"testing"
	"time"

	"keel/ncclnet"
	"keel/tests/simnic"
)

const isolatedVariable = "KEEL_TEST_ISOLATED"

// inNamespace reports whether this process has a network of its own, with the links rail0
// and rail1. If not, it runs the test in one that does.
func inNamespace(t *testing.T) bool {
	if os.Getenv(isolatedVariable) == "" {
		cmd := exec.Command("unshare", "--map-root-user", "--net", os.Args[0], "-test.timeout=2m", "-test.run=^"+t.Name()+"$")
		cmd.Env = append(os.Environ(), isolatedVariable+"=1")
		if output, err := cmd.CombinedOutput(); err != nil {
			t.Errorf("%v\n%s", err, output)
		}
		return false
	}
	ip(t, "link add rail0 type veth peer name rail1", "link set lo up", "link set rail0 up", "link set rail1 up",
		"addr add 10.77.0.1/24 dev rail0", "addr add 10.77.1.1/24 dev rail1")
	return true
}

func ip(t *testing.T, commands ...string) {
	t.Helper()
	for _, c := range commands {
		if output, err := exec.Command("ip", strings.Fields(c)...).CombinedOutput(); err != nil {
			t.Fatalf("ip %s: %v: %s", c, err, output)
		}
	}
}

// Without its address, connections over rail0 fall silent.
const silenceRail0, restoreRail0 = "addr del 10.77.0.1/24 dev rail0", "addr add 10.77.0.1/24 dev rail0"

// Keepalives would take 20 s to notice, so the overdue answer must find the other link.
func TestRailThatCarriesTheControlConnection(t *testing.T) {
	if !inNamespace(t) {
		return
	}
	for name, cut := range map[string]simnic.Cut{
		"SenderFindsOut":   {Nth: 5, Device: "a0", AckOnly: true},
		"ReceiverFindsOut": {Nth: 2, Device: "b0"},
		"SendersPort":      {Nth: 5, Device: "a0", PortDown: true},
		"ReceiversPort":    {Nth: 5, Device: "a0", PortDown: true, AtTarget: true},
	} {
		t.Run(name, func(t *testing.T) {
			st := newSite(t, layout{rails: true, env: with(failingBack.env, "NCCL_SOCKET_IFNAME", "rail")}).connect().plan(shape{receives: 30, width: 2})
			if cut.PortDown {
				st.nic.SetRetryDelay(time.Hour)
			}
			ip(t, silenceRail0)
			defer ip(t, restoreRail0)
			st.nic.Cut(cut)
			st.promptly("recovering", st.finish)
			st.awaitRoute("a1", "b1")
			st.nic.Heal()
			st.awaitRoute("a0", "b0")
			st.prove()
		})
	}
}

func TestOnlyControlLinkFallsSilent(t *testing.T) {
	if !inNamespace(t) {
		return
	}
	s := newSite(t, layout{env: env{"NCCL_SOCKET_IFNAME": "rail0", "NCCL_KEEL_PEER_TIMEOUT": "3", "NCCL_KEEL_RECOVERY_TIMEOUT": "2"}})
	st, idle := s.connect(), s.connect()
	ip(t, silenceRail0)
	// The NICs still answer probes, so the peer is alive.
	s.awaitState("suspect", func() {})
	during(4*time.Second, func() { s.ok(st.rx.Err()); s.ok(idle.tx.Err()) })
	st.prove()

	st.plan(shape{receives: 10})
	s.isolate()
	sendErr, receiveErr := st.failure()
	s.await("the idle ends to fail", func() bool { return idle.tx.Err() != nil && idle.rx.Err() != nil })
	for _, err := range []error{sendErr, receiveErr, idle.tx.Err(), idle.rx.Err()} {
		s.says(err, ncclnet.ErrRemote, "silent")
	}
}
