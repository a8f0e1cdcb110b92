//go:build parity

package faults

import (
	"context"
	"encoding/binary"
	"errors"
	"fmt"
	"io"
	"net"
	"net/netip"
	"sync"
	"sync/atomic"
	"time"

	"golang.org/x/sys/unix"
)

// proxyPatience is how long the proxy tries to reach the real destination.
const proxyPatience = 5 * time.Second

// intercept sends every new connection through a proxy, as a service mesh does. The proxy completes
// handshakes, answers keepalives and acknowledges bytes, whether or not the peer is there.
func intercept(r *run, _ fault) healer {
	address := r.family.middleboxAddress()
	var config net.ListenConfig
	config.KeepAlive = -1
	config.SetMultipathTCP(false)
	var listener net.Listener
	if !r.check(r.net.middlebox().do(func() (err error) {
		listener, err = config.Listen(r.ctx, "tcp", netip.AddrPortFrom(address, 0).String())
		return err
	})) {
		return fired(false)
	}
	divert := fmt.Sprintf("%s saddr != %s meta l4proto tcp dnat to %s", r.family, address, listener.Addr())
	_, err := r.net.middlebox().command(fmt.Sprintf(`table %[2]s proxy {
		chain routed { type nat hook prerouting priority -100; %[1]s; }
		chain local { type nat hook output priority -100; %[1]s; }
	}`, divert, r.family), "nft", "--file", "-")
	r.check(err)

	var relays sync.WaitGroup
	var relayed atomic.Bool
	relays.Go(func() {
		for {
			client, err := listener.Accept()
			if err != nil {
				return
			}
			relayed.Store(true)
			relays.Go(func() { relay(r, client.(*net.TCPConn)) })
		}
	})
	return func() bool {
		listener.Close()
		relays.Wait()
		return relayed.Load()
	}
}

func relay(r *run, client *net.TCPConn) {
	defer client.Close()
	destination, err := originalDestination(client, r.family)
	if err != nil {
		return
	}
	dialling, cancel := context.WithTimeout(r.ctx, proxyPatience)
	defer cancel()
	server, err := r.net.dial(dialling, destination)
	if err != nil {
		return
	}
	defer server.Close()
	defer context.AfterFunc(r.ctx, func() {
		client.Close()
		server.Close()
	})()
	var directions sync.WaitGroup
	directions.Go(func() { forward(server, client) })
	forward(client, server)
	directions.Wait()
}

// forward passes on any ending, even a reset, as an orderly close.
func forward(to, from *net.TCPConn) {
	if _, err := io.Copy(to, from); err != nil {
		_ = to.CloseRead()
	}
	_ = to.CloseWrite()
}

// originalDestination asks the kernel where a diverted connection was going.
func originalDestination(c *net.TCPConn, f family) (netip.AddrPort, error) {
	raw, err := c.SyscallConn()
	if err != nil {
		return netip.AddrPort{}, err
	}
	level := map[family]int{ipv4: unix.SOL_IP, ipv6: unix.SOL_IPV6}[f]
	// The option yields a sockaddr, and this getter's result has room for either kind.
	var result *unix.ICMPv6Filter
	closed := raw.Control(func(fd uintptr) { result, err = unix.GetsockoptICMPv6Filter(int(fd), level, unix.SO_ORIGINAL_DST) })
	if err := errors.Join(closed, err); err != nil {
		return netip.AddrPort{}, err
	}
	sockaddr, err := binary.Append(nil, binary.NativeEndian, result.Data)
	address := netip.AddrFrom4([4]byte(sockaddr[4:]))
	if f == ipv6 {
		address = netip.AddrFrom16([16]byte(sockaddr[8:]))
	}
	return netip.AddrPortFrom(address, binary.BigEndian.Uint16(sockaddr[2:])), err
}
