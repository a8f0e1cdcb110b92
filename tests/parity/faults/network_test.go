//go:build parity

package faults

import (
	"errors"
	"fmt"
	"net"
	"net/netip"
	"time"
)

// heavyRate is each link's rate under heavy traffic: enough to keep sockets moving, at little cost in CPU.
const heavyRate = "24mbit"

// middleboxAddress is where proxied connections and strangers come from.
var middleboxAddress = netip.MustParseAddr("10.76.0.1")

// network is some hosts, each with a link to one router for each rail. Nothing leads out of it.
type network struct {
	router namespace
	hosts  []namespace
	rails  int
}

func hostAddress(host, rail int) string    { return fmt.Sprintf("10.%d.%d.2", 77+rail, host) }
func gatewayAddress(host, rail int) string { return fmt.Sprintf("10.%d.%d.1", 77+rail, host) }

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
	n.rails = s.rails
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
		// The buffers are small so that little data fills them.
		err = errors.Join(err, ns.sysctl("ipv6/conf/default/disable_ipv6=1", "ipv4/conf/all/rp_filter=0", "ipv4/conf/default/rp_filter=0",
			"ipv4/tcp_rmem=4096 131072 262144", "ipv4/tcp_wmem=4096 131072 262144"))
	}
	err = errors.Join(err, n.router.sysctl("ipv4/ip_forward=1"), n.cable())
	for host := range n.hosts {
		err = errors.Join(err, n.configure(host, s.heavy))
	}
	if err != nil {
		return err
	}
	if err := n.middlebox().batch("ip", fmt.Sprintf("addr add %s/32 dev lo", middleboxAddress)); err != nil {
		return err
	}
	return n.awaitCarrier()
}

func (n *network) all() []namespace { return append([]namespace{n.router}, n.hosts...) }

func (n *network) cable() error {
	lines := []string{"link set lo up"}
	for host, ns := range n.hosts {
		for rail := range n.rails {
			port := routerPort(host, rail)
			lines = append(lines,
				fmt.Sprintf("link add %s up type veth peer name eth%d netns %s", port, rail, ns.path()),
				fmt.Sprintf("addr add %s/24 dev %s", gatewayAddress(host, rail), port))
		}
	}
	return n.router.batch("ip", lines...)
}

func (n *network) configure(host int, limited bool) error {
	lines := []string{"link set lo up"}
	var queues []string
	for rail := range n.rails {
		lines = append(lines,
			fmt.Sprintf("link set eth%d up", rail),
			fmt.Sprintf("addr add %s/24 dev eth%d", hostAddress(host, rail), rail),
			fmt.Sprintf("route add 10.%d.0.0/16 via %s", 77+rail, gatewayAddress(host, rail)))
		queues = append(queues, fmt.Sprintf("qdisc add dev eth%d root tbf rate %s burst 128k latency 100ms", rail, heavyRate))
	}
	lines = append(lines, fmt.Sprintf("route add %s via %s", middleboxAddress, gatewayAddress(host, 0)))
	if err := n.hosts[host].batch("ip", lines...); err != nil || !limited {
		return err
	}
	return n.hosts[host].batch("tc", queues...)
}

func (n *network) awaitCarrier() error {
	deadline := time.Now().Add(time.Minute)
	for _, ns := range n.all() {
		for {
			running, err := ns.linksRunning()
			if err != nil {
				return err
			}
			if running {
				break
			}
			if time.Now().After(deadline) {
				return errors.New("a link has no carrier after a minute")
			}
			time.Sleep(50 * time.Millisecond)
		}
	}
	return nil
}

// dial connects from the middlebox. Its address exists nowhere else, so the dial cannot start from another network.
func (n *network) dial(to netip.AddrPort, patience time.Duration) (conn *net.TCPConn, err error) {
	dialer := net.Dialer{LocalAddr: &net.TCPAddr{IP: middleboxAddress.AsSlice()}, Timeout: patience, KeepAlive: -1}
	err = n.middlebox().do(func() error {
		c, err := dialer.Dial("tcp4", to.String())
		conn, _ = c.(*net.TCPConn)
		return err
	})
	return conn, err
}

func (n *network) close() {
	for _, ns := range n.all() {
		ns.file.Close()
	}
}
