//go:build parity

package faults

import (
	"context"
	"errors"
	"fmt"
	"regexp"
	"slices"
	"strings"
	"sync"
	"sync/atomic"
)

// scope returns the nftables matches, any of which puts a packet within reach of a fault at a host.
type scope func(f family, host int) []string

func towardsHost(f family, host int) []string {
	return []string{fmt.Sprintf("%s daddr { %s, %s }", f, f.hostAddress(host, 0), f.hostAddress(host, 1))}
}

func aroundHost(f family, host int) []string {
	return append(towardsHost(f, host), fmt.Sprintf("%s saddr { %s, %s }", f, f.hostAddress(host, 0), f.hostAddress(host, 1)))
}

func onFirstRail(f family, host int) []string {
	return []string{fmt.Sprint(f, " daddr ", f.hostAddress(host, 0)), fmt.Sprint(f, " saddr ", f.hostAddress(host, 0))}
}

var packetCounts = regexp.MustCompile(`counter packets (\d+)`)

// installRules applies an action to the TCP packets that pass a hook in a namespace and meet one of the matches.
func installRules(r *run, ns namespace, hook string, matches []string, action string) healer {
	table := fmt.Sprintf("table inet fault%d", r.tables.Add(1))
	var rules strings.Builder
	for _, match := range matches {
		fmt.Fprintf(&rules, "meta l4proto tcp %s %s\n", match, action)
	}
	// The priority puts the rules before the proxy's change of address.
	_, err := ns.command(fmt.Sprintf("%s { chain faults { type filter hook %s priority -300\n%s}\n}", table, hook, &rules), "nft", "--file", "-")
	r.check(err)
	return func() bool {
		listing, listErr := ns.command("", "nft", "list "+table)
		_, deleteErr := ns.command("", "nft", "delete "+table)
		return r.check(errors.Join(listErr, deleteErr)) && sum(packetCounts, listing) > 0
	}
}

func filter(within scope, action string) injector {
	return func(r *run, f fault) healer {
		return installRules(r, r.net.middlebox(), "prerouting", within(r.family, r.hostOf(f.rank)), action)
	}
}

// blockOutput is a firewall on the host itself, of which the kernel knows at once.
func blockOutput(r *run, f fault) healer {
	return installRules(r, r.net.hosts[r.hostOf(f.rank)], "output", []string{""}, drop)
}

// selector tells which of a host's connections a fault strikes.
type selector func(socket) bool

func everyConnection(socket) bool { return true }

// quietConnection picks what a middlebox with a full table evicts first. Each connection for data
// carries more than this in its first round.
func quietConnection(s socket) bool { return s.bytes < lightMessage }

func connectionsOf(r *run, f fault, struck selector) []socket {
	all, err := r.net.hosts[r.hostOf(f.rank)].sockets("established")
	r.check(err)
	return slices.DeleteFunc(all, func(s socket) bool { return !struck(s) })
}

// reset aborts connections at the rank's host, which sends a reset to the other end.
func reset(struck selector) injector {
	return func(r *run, f fault) healer {
		var filters []string
		for _, s := range connectionsOf(r, f, struck) {
			filters = append(filters, fmt.Sprintf("( src %s and dst %s )", s.local, s.remote))
		}
		if filters == nil {
			return fired(false)
		}
		killed, err := r.net.hosts[r.hostOf(f.rank)].command("", "ss", "--tcp", "--numeric", "--no-header", "--kill", strings.Join(filters, " or "))
		return fired(r.check(err) && strings.Contains(killed, "ESTAB"))
	}
}

// forget makes the middlebox turn on connections that exist now. Neither end knows until it sends.
func forget(struck selector, action string) injector {
	const flow = "%[1]s saddr %[2]s tcp sport %[3]d %[1]s daddr %[4]s tcp dport %[5]d"
	return func(r *run, f fault) healer {
		var matches []string
		for _, s := range connectionsOf(r, f, struck) {
			matches = append(matches,
				fmt.Sprintf(flow, r.family, s.local.Addr(), s.local.Port(), s.remote.Addr(), s.remote.Port()),
				fmt.Sprintf(flow, r.family, s.remote.Addr(), s.remote.Port(), s.local.Addr(), s.local.Port()))
		}
		return installRules(r, r.net.middlebox(), "prerouting", matches, action)
	}
}

// pullCables takes the carrier from a host, and the routes to it from the router.
func pullCables(r *run, f fault) healer {
	set := func(state string) bool {
		var lines []string
		for rail := range r.rails {
			lines = append(lines, fmt.Sprintf("link set %s %s", routerPort(f.rank, rail), state))
		}
		return r.check(r.net.router.batch("ip", lines...))
	}
	pulled := set("down")
	return func() bool { return set("up") && pulled }
}

// detach does something to each of a host's interfaces that costs it its routes, as a network manager's restart does.
func detach(format string) injector {
	return func(r *run, f fault) healer {
		detached := r.check(r.net.eachRail(f.rank, "ip", format))
		return func() bool { return r.check(r.net.attach(f.rank)) && detached }
	}
}

var delayCounts = regexp.MustCompile(`overlimits (\d+)`)

// slowDown queues what goes to a host for up to a second, and drops the excess.
func slowDown(r *run, f fault) healer {
	device, rate := routerPort(f.rank, 0), "256kbit"
	if r.wire == nic {
		device, rate = "lo", "16kbit"
	}
	box := r.net.middlebox()
	r.check(box.batch("tc", fmt.Sprintf("qdisc add dev %s root tbf rate %s burst 2k latency 1s", device, rate)))
	return func() bool {
		listing, err := box.command(fmt.Sprintf("qdisc show dev %[1]s\nqdisc del dev %[1]s root", device), "tc", "-statistics", "-batch", "-")
		return r.check(err) && sum(delayCounts, listing) > 0
	}
}

// knock sends an HTTP request to each of the rank's listeners, as a monitoring agent does, and waits for an answer.
func knock(r *run, f fault) healer {
	listeners, err := r.net.hosts[r.hostOf(f.rank)].sockets("listening")
	r.check(err)
	visit, leave := context.WithCancel(r.ctx)
	var visitors sync.WaitGroup
	var admitted atomic.Bool
	for _, l := range listeners {
		if !r.family.rail(0).Contains(l.local.Addr()) && !r.family.rail(1).Contains(l.local.Addr()) {
			continue // the proxy's, or one that only its own host can reach
		}
		visitors.Go(func() {
			conn, err := r.net.dial(visit, l.local)
			if err != nil {
				return // another fault is in the way
			}
			defer conn.Close()
			admitted.Store(true)
			_, _ = conn.Write([]byte("GET /metrics HTTP/1.1\r\nHost: rank\r\n\r\n"))
			<-visit.Done()
		})
	}
	return func() bool {
		leave()
		visitors.Wait()
		return admitted.Load()
	}
}
