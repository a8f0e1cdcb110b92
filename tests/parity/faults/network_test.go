//go:build parity

package faults

import (
	"context"
	"errors"
	"fmt"
	"net"
	"net/netip"
	"time"
)

// heavyRate is each link's rate under heavy traffic: enough to keep sockets moving, at little cost in CPU.
const heavyRate = "24mbit"

// network is some hosts, each with a link to one router for each rail. Nothing leads out of it.
type network struct {
	router namespace
	hosts  []namespace
	family family
	rails  int
}

// routerPort names the router's end of a link. The host's end is eth0 or eth1.
func routerPort(host, rail int) string { return fmt.Sprintf("host%d-%d", host, rail) }

// middlebox is the namespace that all packets cross. Those of a lone host never leave it.
func (n *network) middlebox() namespace {
	if len(n.hosts) == 1 {
		return n.hosts[0]
	}
	return n.router
}

// build lays out the network of a schedule. The caller closes it, even after an error.
func (n *network) build(s schedule) (err error) {
	n.family, n.rails = s.family, s.rails
	if n.router, err = newNamespace(); err != nil {
		return err
	}
	for range s.hosts() {
		host, err := newNamespace()
		if err != nil {
			return err
		}
		n.hosts = append(n.hosts, host)
	}
	for _, ns := range n.all() {
		err = errors.Join(err, ns.sysctl(n.kernelSettings()...))
	}
	err = errors.Join(err, n.router.sysctl("ipv4/ip_forward=1", "ipv6/conf/all/forwarding=1"), n.cable())
	for host := range n.hosts {
		err = errors.Join(err, n.attach(host))
		if s.heavy {
			err = errors.Join(err, n.eachRail(host, "tc", "qdisc add dev %s root tbf burst 128k latency 100ms rate "+heavyRate))
		}
	}
	if err != nil {
		return err
	}
	if err := n.middlebox().batch("ip", fmt.Sprintf("addr add %s dev lo", n.family.middleboxAddress())); err != nil {
		return err
	}
	return n.awaitCarrier()
}

func (n *network) kernelSettings() []string {
	// The buffers are small so that little data fills them.
	settings := []string{"ipv4/tcp_rmem=4096 131072 262144", "ipv4/tcp_wmem=4096 131072 262144"}
	if n.family == ipv6 {
		return append(settings, "ipv6/conf/all/accept_dad=0", "ipv6/conf/default/accept_dad=0", "ipv6/conf/default/keep_addr_on_down=1")
	}
	return append(settings, "ipv6/conf/default/disable_ipv6=1", "ipv4/conf/all/rp_filter=0", "ipv4/conf/default/rp_filter=0")
}

func (n *network) all() []namespace { return append([]namespace{n.router}, n.hosts...) }

func (n *network) cable() error {
	lines := []string{"link set lo up"}
	for host, ns := range n.hosts {
		for rail := range n.rails {
			port := routerPort(host, rail)
			lines = append(lines,
				fmt.Sprintf("link add %s up type veth peer name eth%d netns %s", port, rail, ns.path()),
				fmt.Sprintf("addr add %s dev %s", n.family.address(host, rail, gatewayEnd), port))
		}
	}
	return n.router.batch("ip", lines...)
}

// attach brings up a host's links, with their addresses and routes. It also mends them.
func (n *network) attach(host int) error {
	lines := []string{"link set lo up"}
	route := func(to fmt.Stringer, rail int) string {
		return fmt.Sprintf("route replace %s via %s", to, n.family.address(host, rail, gatewayEnd).Addr())
	}
	for rail := range n.rails {
		lines = append(lines,
			fmt.Sprintf("link set eth%d up", rail),
			fmt.Sprintf("addr replace %s dev eth%d", n.family.address(host, rail, hostEnd), rail),
			route(n.family.rail(rail), rail))
	}
	return n.hosts[host].batch("ip", append(lines, route(n.family.middleboxAddress(), 0))...)
}

// eachRail gives ip or tc a line for each of a host's interfaces, whose name takes the place of the verb in format.
func (n *network) eachRail(host int, program, format string) error {
	var lines []string
	for rail := range n.rails {
		lines = append(lines, fmt.Sprintf(format, fmt.Sprint("eth", rail)))
	}
	return n.hosts[host].batch(program, lines...)
}

func (n *network) awaitCarrier() error {
	deadline := time.Now().Add(time.Minute)
	for _, ns := range n.all() {
		for {
			running, err := ns.linksRunning()
			if err != nil {
				return err
			}
			// Even without duplicate detection, an IPv6 address cannot be bound until a kernel thread has seen to it.
			tentative, err := ns.command("", "ip", "-6", "addr", "show", "tentative", "scope", "global")
			if err != nil {
				return err
			}
			if running && tentative == "" {
				break
			}
			if time.Now().After(deadline) {
				return errors.New("a link has no carrier or no usable address after a minute")
			}
			time.Sleep(50 * time.Millisecond)
		}
	}
	return nil
}

// dial connects from the middlebox. Its address exists nowhere else, so the dial cannot start from another network.
func (n *network) dial(ctx context.Context, to netip.AddrPort) (conn *net.TCPConn, err error) {
	dialer := net.Dialer{KeepAlive: -1}
	err = n.middlebox().do(func() error {
		conn, err = dialer.DialTCP(ctx, "tcp", netip.AddrPortFrom(n.family.middleboxAddress(), 0), to)
		return err
	})
	return conn, err
}

func (n *network) close() {
	for _, ns := range n.all() {
		ns.file.Close()
	}
}
