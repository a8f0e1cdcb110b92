//go:build parity

package faults

import (
	"context"
	"sync"
	"time"
)

// trait is what the generator must know of a kind of fault.
type trait uint

const (
	silences   trait = 1 << iota // may keep ranks from reaching each other
	flaps                        // comes and goes
	hitsDials                    // affects only new connections
	breaks                       // ends connections
	sparesBusy                   // ... but not those that carry the job's data
	starves                      // takes a resource from a host
	stopsAll                     // stops every rank
	relays                       // puts a proxy between the ranks
	permanent                    // is not healed until the job has ended
	needsHosts                   // needs a host for each rank
	needsRails                   // needs two interfaces
	needsNIC                     // strikes the RDMA path
)

// healer ends a fault, and reports whether it fired: whether it met a packet, a connection or a process.
type healer func() (fired bool)

// injector begins a fault.
type injector func(r *run, f fault) healer

// fired is the healer of a fault that leaves nothing to undo.
func fired(did bool) healer { return func() bool { return did } }

// repeat makes a fault come and go.
func repeat(inject injector, on, off time.Duration) injector {
	return func(r *run, f fault) healer {
		ctx, stop := context.WithCancel(r.ctx)
		heal := inject(r, f)
		var repeating sync.WaitGroup
		var hit bool
		repeating.Go(func() {
			for {
				sleep(ctx, on)
				hit = heal() || hit
				if !sleep(ctx, off) {
					return
				}
				heal = inject(r, f)
			}
		})
		return func() bool {
			stop()
			repeating.Wait()
			return hit
		}
	}
}

type kind struct {
	name   string
	traits trait
	inject injector
}

// is reports whether the kind has one of the traits.
func (k *kind) is(t trait) bool { return k.traits&t != 0 }

// Pieces of nftables rules.
const (
	syns       = "tcp flags & (syn|ack) == syn "
	drop       = "counter drop"
	refuse     = "counter reject with tcp reset"
	prohibit   = "counter reject with icmpx type admin-prohibited"
	noListener = "counter reject with icmpx type port-unreachable"
	// On one host, the resets that a rule sends would meet the rule themselves.
	notResets = "tcp flags & rst == 0 "
)

var (
	outage         = &kind{"an outage", silences, filter(aroundHost, drop)}
	oneWayOutage   = &kind{"a one-way outage", silences | needsHosts, filter(towardsHost, drop)}
	dataRailOutage = &kind{"an outage of the first rail", silences | needsRails, filter(onFirstRail, drop)}
	pulledCable    = &kind{"a pulled cable", silences | needsHosts, pullCables}
	linkDown       = &kind{"interfaces set down", silences | needsHosts, detach("link set %s down")}
	lostAddress    = &kind{"lost addresses", silences | needsHosts, detach("addr flush dev %s scope global")}
	// Each outage is well within the timeouts, but the kernel's retransmissions may all fall into one.
	flapping     = &kind{"outages in a row", flaps, repeat(filter(aroundHost, drop), 3*time.Second, 2500*time.Millisecond)}
	mtuBlackHole = &kind{"an MTU black hole", silences, filter(aroundHost, "meta length > 400 "+drop)}
	packetLoss   = &kind{"packet loss", silences, filter(aroundHost, "numgen random mod 100 < 30 "+drop)}
	slowLink     = &kind{"a slow link", silences, slowDown}

	lostSYNs        = &kind{"lost SYNs", silences | hitsDials, filter(aroundHost, syns+drop)}
	refusedSYNs     = &kind{"SYNs answered by resets", silences | hitsDials, filter(aroundHost, syns+refuse)}
	unreachableSYNs = &kind{"SYNs answered by ICMP", silences | hitsDials, filter(aroundHost, syns+noListener)}
	icmpFirewall    = &kind{"a firewall that prohibits all", silences, filter(aroundHost, prohibit)}
	hostFirewall    = &kind{"a firewall on the host", silences, blockOutput}
	resetFirewall   = &kind{"a firewall that resets all", silences | breaks, filter(aroundHost, notResets+refuse)}

	resetAll    = &kind{"a reset of all connections", breaks, reset(everyConnection)}
	resetQuiet  = &kind{"a reset of quiet connections", breaks | sparesBusy, reset(quietConnection)}
	resetStorm  = &kind{"resets of quiet connections in a row", breaks | sparesBusy | flaps, repeat(reset(quietConnection), 0, 400*time.Millisecond)}
	forgetAll   = &kind{"a middlebox that forgets all connections", breaks | permanent, forget(everyConnection, drop)}
	forgetQuiet = &kind{"a middlebox that forgets quiet connections", breaks | sparesBusy | permanent, forget(quietConnection, drop)}
	rejectQuiet = &kind{"a middlebox that forgets and rejects quiet connections", breaks | sparesBusy | permanent, forget(quietConnection, notResets+refuse)}
	proxy       = &kind{"a proxy", relays | permanent, intercept}
	stranger    = &kind{"a stranger's request", 0, knock}

	stall    = &kind{"a stall", 0, stallRank}
	pause    = &kind{"a pause", 0, pauseRank}
	throttle = &kind{"throttling", 0, repeat(pauseRank, 150*time.Millisecond, 50*time.Millisecond)} // as by a CPU quota
	suspend  = &kind{"a pause of all ranks", stopsAll, suspendAll}

	noDescriptors = &kind{"no free descriptor", silences | starves, takeDescriptors}
	noPorts       = &kind{"no free port", silences | starves | hitsDials, takePorts}
	noMemory      = &kind{"hardly any address space", starves, takeMemory}

	portFlap       = &kind{"a port flap", silences | needsNIC, switchNIC("down")}
	blackHole      = &kind{"an RDMA black hole", silences | needsNIC, switchNIC("blackhole")}
	mutePort       = &kind{"an RDMA port that only receives", silences | needsNIC, switchNIC("mute")}
	lostRoutes     = &kind{"lost routes of queue pairs", silences | needsNIC, switchNIC("routes")}
	lossyPort      = &kind{"a lossy RDMA link", silences | needsNIC, switchNIC("lossy")}
	slowPort       = &kind{"a slow RDMA link", silences | needsNIC, switchNIC("slow")}
	noLockedMemory = &kind{"no locked memory to spare", starves | needsNIC, switchNIC("memlock")}
)

var kinds = []*kind{
	outage, oneWayOutage, dataRailOutage, pulledCable, linkDown, lostAddress, flapping, mtuBlackHole, packetLoss, slowLink,
	lostSYNs, refusedSYNs, unreachableSYNs, icmpFirewall, hostFirewall, resetFirewall,
	resetAll, resetQuiet, resetStorm, forgetAll, forgetQuiet, rejectQuiet, proxy, stranger,
	stall, pause, throttle, suspend, noDescriptors, noPorts, noMemory,
	portFlap, blackHole, mutePort, lostRoutes, lossyPort, slowPort, noLockedMemory,
}
