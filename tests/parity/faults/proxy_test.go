//go:build parity

package faults

import (
	"context"
	"encoding/binary"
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
	var config net.ListenConfig
	config.KeepAlive = -1
	config.SetMultipathTCP(false)
	var listener net.Listener
	if !r.check(r.net.middlebox().do(func() (err error) {
		listener, err = config.Listen(r.ctx, "tcp4", netip.AddrPortFrom(middleboxAddress, 0).String())
		return err
	})) {
		return fired(false)
	}
	divert := fmt.Sprintf("ip saddr != %s meta l4proto tcp dnat to %s", middleboxAddress, listener.Addr())
	_, err := r.net.middlebox().command(fmt.Sprintf(`table ip proxy {
		chain routed { type nat hook prerouting priority -100; %[1]s; }
		chain local { type nat hook output priority -100; %[1]s; }
	}`, divert), "nft", "--file", "-")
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
	destination, err := originalDestination(client)
	if err != nil {
		return
	}
	server, err := r.net.dial(destination, proxyPatience)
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

func originalDestination(c *net.TCPConn) (netip.AddrPort, error) {
	raw, err := c.SyscallConn()
	if err != nil {
		return netip.AddrPort{}, err
	}
	// The option yields a sockaddr_in, and this getter is one whose result has room for it.
	var result *unix.IPv6Mreq
	if closed := raw.Control(func(fd uintptr) { result, err = unix.GetsockoptIPv6Mreq(int(fd), unix.SOL_IP, unix.SO_ORIGINAL_DST) }); closed != nil {
		return netip.AddrPort{}, closed
	}
	sockaddr := result.Multiaddr
	return netip.AddrPortFrom(netip.AddrFrom4([4]byte(sockaddr[4:8])), binary.BigEndian.Uint16(sockaddr[2:])), err
}
