//go:build parity

package settings

import (
	"fmt"
	"net/netip"
	"slices"
	"strings"
	"testing"

	"keel/tests/harness"
)

// link is an interface that both of two hosts have.
type link struct {
	name string
	// cabled says that it joins the hosts. Otherwise it leads nowhere.
	cabled, down bool
	// tentative keeps its IPv6 addresses from ever being ready to bind.
	tentative bool
	// addresses may have %d for the host's number, and a label after a blank.
	addresses []string
}

type network []link

// rootName is in /etc/hosts, as 10.2.0.1.
const rootName = "head"

// build makes the two hosts, each of which is the network namespace of a process.
func (n network) build(s *side) (hosts [2]*harness.Process) {
	for i := range hosts {
		hosts[i] = s.spawn(harness.Options{Rig: &harness.Rig{}, Isolated: true})
	}
	for h, host := range hosts {
		var script []string
		add := func(format string, args ...any) { script = append(script, fmt.Sprintf(format, args...)) }
		for i, l := range n {
			// The built-in reaches a link-local address only if the link has one index on both hosts.
			if index := 10 + 2*i; !l.cabled {
				add("link add name %s index %d type veth peer name far%d index %d", l.name, index, i, index+1)
				add("link set far%d addrgenmode none up", i)
			} else if h == 0 {
				add("link add name %[1]s index %[2]d type veth peer name %[1]s index %[2]d netns %[3]d", l.name, index, hosts[1].PID())
			}
			if !l.down {
				add("link set %s addrgenmode none up", l.name)
			}
			for _, address := range l.addresses {
				address, label, labelled := strings.Cut(strings.ReplaceAll(address, "%d", fmt.Sprint(h+1)), " ")
				switch {
				case labelled:
					address += " label " + l.name + label
				case strings.Contains(address, ":") && !l.tentative:
					address += " nodad"
				}
				add("addr add %s dev %s", address, l.name)
			}
		}
		_, err := host.Exec("sh", "-ec", `echo 1000 >/proc/sys/net/ipv6/conf/default/dad_transmits; printf '%s\n' "$@" | ip -batch -`, "sh", strings.Join(script, "\n"))
		s.Must(err)
	}
	for _, host := range hosts {
		s.Must(s.Poll(func() (bool, error) {
			listing, err := host.Exec("ip", "-brief", "link", "show", "up")
			return !strings.Contains(listing, "DOWN") && strings.Count(listing, "UNKNOWN") == 1, err
		}))
	}
	return hosts
}

// offer is an interface that a transport lists as a device.
type offer struct {
	name    string
	address netip.Addr // only the built-in listens on one for each
	works   bool
}

func (o offer) String() string { return fmt.Sprintf("{%s %v, works: %t}", o.name, o.address, o.works) }

// survey lists a transport's devices, and tries each that is cabled from one host to the other.
// It also returns the addresses on which the second host listens.
func (n network) survey(s *side, hosts [2]*harness.Process, c setting) (offers []offer, listening []netip.Addr) {
	names := writeFile(s.T, "hosts", "10.2.0.1 "+rootName+"\n")
	var plugins [2]*harness.Plugin
	try := func(topic string, run func()) bool {
		if !s.isBuiltin() {
			s.builtin[topic] = "done"
		}
		return s.step(topic, func() string { run(); return "done" })
	}
	try("start", func() {
		for i, host := range hosts {
			p := s.spawn(harness.Options{
				Rig: &harness.Rig{Env: []string{"NCCL_IB_DISABLE=1", "NCCL_SOCKET_IFNAME="}}, Env: c.env,
				Wrapper: []string{"nsenter", "--net", "--target", fmt.Sprint(host.PID()), "unshare", "--mount", "sh", "-c", `mount --bind "$0" /etc/hosts && exec "$1"`, names},
			})
			plugins[i] = s.admit(p, c).Open(s.table(builtinSocket))
		}
		for _, d := range s.devices(plugins[1]) {
			offers = append(offers, offer{name: d.Name})
		}
	})
	for dev := range offers {
		o := &offers[dev]
		o.works = n.joins(o.name) && try(o.name, func() {
			handshake, err := s.Handshake(plugins[0], dev, plugins[1], dev)
			s.Must(err)
			for _, socket := range s.sockets(plugins[1].Process, true) {
				o.address, listening = socket.Local, append(listening, socket.Local)
			}
			s.Must(s.Poll(handshake.Step))
			handshake.Prove(1000)
		})
	}
	return offers, listening
}

// joins reports whether the interface, or address label, can carry traffic between the hosts.
func (n network) joins(label string) bool {
	name, _, _ := strings.Cut(label, ":")
	return slices.ContainsFunc(n, func(l link) bool { return l.name == name && l.cabled && !l.tentative })
}

func namesOf(offers []offer) (names []string) {
	for _, o := range offers {
		names = append(names, o.name)
	}
	return names
}

// compareNetworks allows Keel one liberty with the built-in's list: it may leave out, or
// put last, an interface that leads nowhere or has only a link-local address.
func compareNetworks(t *testing.T, n network, c setting) {
	var builtin, keel []offer
	var listening []netip.Addr
	var failures facts
	play(t, nil, func(s *side) {
		s.Patience = patience
		hosts := n.build(s)
		builtin, _ = n.survey(s, hosts, c)
		s.builtin, s.failures = facts{}, facts{}
		keel, listening = n.survey(s, hosts, c)
		failures = s.failures
	})
	t.Logf("the built-in: %v; Keel: %v, failing in %q", builtin, keel, failures)
	if len(builtin) > 0 && len(keel) == 0 {
		t.Fatal("only the built-in starts")
	}
	sound := func(o offer) bool { return o.works && (o.address.Is4() || !o.address.IsLinkLocalUnicast()) }
	for i, o := range builtin {
		// NCCL's bootstrap takes the first, so a job depends on that one whatever its address.
		needed := sound(o) || o.works && i == 0
		matched := slices.ContainsFunc(keel, func(k offer) bool { return k.name == o.name && k.works }) && slices.Contains(listening, o.address)
		if needed && !matched {
			t.Errorf("only the built-in works on %s, at %s", o.name, o.address)
		}
	}
	if len(builtin) > 0 && !slices.ContainsFunc(builtin, func(o offer) bool { return !sound(o) }) && !slices.Equal(namesOf(builtin), namesOf(keel)) {
		t.Error("the lists differ, although all of the built-in's is sound")
	}
	for _, o := range keel {
		if n.joins(o.name) && !o.works {
			t.Errorf("Keel offers %s, which joins the hosts, and cannot use it", o.name)
		}
	}
}

func (d dice) network() (n network) {
	uplinks := []string{"eth0", "eth1", "eth10", "enp5s0", "bond0", "br-uplink", "ib0", "ibp3s0", "lom1"}
	for i, which := range d.Perm(len(uplinks))[:1+d.IntN(3)] {
		v4, v6, local := fmt.Sprintf("10.%d.0.%%d/24", i+1), fmt.Sprintf("fd0%d::%%d/64", i+1), fmt.Sprintf("fe80::%d:%%d/64", i+1)
		second := fmt.Sprintf("10.%d.1.%%d/24", i+1)
		n = append(n, link{name: uplinks[which], cabled: true, down: d.oneIn(10), addresses: pick(d,
			[]string{v4}, []string{v4, local}, []string{v4, v6, local}, []string{v6, local}, []string{local}, []string{},
			[]string{second, v4}, []string{v4, second + " :1"}, []string{fmt.Sprintf("169.254.%d.%%d/24", i), local},
		)})
	}
	others := []link{
		{name: "docker0", addresses: []string{"172.17.0.1/16"}},
		{name: "br-0123456789ab", addresses: []string{"172.18.0.1/16"}},
		{name: "virbr0", addresses: []string{"192.168.122.1/24"}},
		{name: "veth1a2b", addresses: []string{"fe80::aa:%d/64"}},
		{name: "usb0", addresses: []string{"169.254.99.1/24"}},
		{name: "eno2", addresses: []string{"fd99::%d/64"}, tentative: true},
	}
	for _, which := range d.Perm(len(others))[:d.IntN(4)] {
		n = append(n, others[which])
	}
	d.Shuffle(len(n), func(i, j int) { n[i], n[j] = n[j], n[i] })
	return n
}

func TestHostsWithInterfaces(t *testing.T) {
	generate(t, 30, func(t *testing.T, d dice) {
		n := d.network()
		env := strings.Fields(pick(d, "", "", "", "", "NCCL_SOCKET_IFNAME=^docker0,lo", "NCCL_SOCKET_IFNAME=^lo", "NCCL_SOCKET_IFNAME=e,ib,b",
			"NCCL_SOCKET_FAMILY=AF_INET6", "NCCL_COMM_ID="+rootName+":23456", "NCCL_COMM_ID=[fd01::1]:23456", "NCCL_COMM_ID=10.1.0.1:23456"))
		t.Logf("%q on %+v", env, n)
		compareNetworks(t, n, setting{env: env})
	})
}

// Hosts on which a transport that tries to be cleverer than NCCL goes wrong. The generator meets them only now and then.
func TestKnownHosts(t *testing.T) {
	management := link{name: "eth0", cabled: true, addresses: []string{"10.1.0.%d/24"}}
	dualStack := link{name: "eth1", cabled: true, addresses: []string{"10.2.0.%d/24", "fd02::%d/64"}}
	infiniband := link{name: "ib0", cabled: true, addresses: []string{"10.3.0.%d/24"}}
	bridge := link{name: "br-uplink", cabled: true, addresses: []string{"10.4.0.%d/24"}}
	container := link{name: "veth1a2b", addresses: []string{"fe80::aa:%d/64"}}
	for name, c := range map[string]struct {
		network
		env []string
	}{
		"UplinkOnABridge":               {network{bridge, container}, nil},
		"ExclusionsBesideIPoIB":         {network{management, infiniband}, []string{"NCCL_SOCKET_IFNAME=^docker0,lo"}},
		"RootNamedOnASecondLink":        {network{management, dualStack}, []string{"NCCL_COMM_ID=" + rootName + ":23456"}},
		"OnlyAnUplinkNamedLikeLoopback": {network{{name: "lom1", cabled: true, addresses: []string{"fd02::%d/64"}}}, []string{"NCCL_SOCKET_FAMILY=AF_INET6"}},
		"RootOnIPv6":                    {network{management, dualStack}, []string{"NCCL_COMM_ID=[fd02::1]:23456"}},
	} {
		t.Run(name, func(t *testing.T) { compareNetworks(t, c.network, setting{env: c.env}) })
	}
}
