//go:build parity

package faults

import (
	"errors"
	"fmt"
	"sync"
	"time"
)

// stallRank makes a rank late, as its own code would: its process runs, but makes no call.
func stallRank(r *run, f fault) healer { return r.job.ranks[f.rank].hold() }

func pauseRank(r *run, f fault) healer { return r.job.processes[r.hostOf(f.rank)].stop() }

// suspendAll stops the whole job, as a scheduler does, at a moment when the other ranks wait for one.
func suspendAll(r *run, f fault) healer {
	healers := []healer{stallRank(r, f)}
	var stopping sync.WaitGroup
	stopping.Go(func() {
		time.Sleep(min(f.lasts/2, 2*pace))
		for _, p := range r.job.processes {
			healers = append(healers, p.stop())
		}
	})
	return func() (stopped bool) {
		stopping.Wait()
		for _, resume := range healers[1:] {
			stopped = resume() || stopped
		}
		// The others wake to find their wait unmet.
		time.Sleep(pace)
		healers[0]()
		return stopped
	}
}

// takeDescriptors leaves a process the descriptors that it has, and no further one.
func takeDescriptors(r *run, f fault) healer {
	const standardStreams = 3
	p := r.job.processes[r.hostOf(f.rank)]
	limits, _, err := p.usage()
	r.check(errors.Join(err, p.setLimit("nofile", standardStreams)))
	return func() bool { return r.check(p.setLimit("nofile", limits.OpenFiles)) }
}

// takeMemory leaves a process less address space than a thread's stack takes.
func takeMemory(r *run, f fault) healer {
	const spare = 6 << 20
	p := r.job.processes[r.hostOf(f.rank)]
	// A process that grew between the two steps would end up far above its limit, as no real one is.
	defer p.stop()()
	limits, status, err := p.usage()
	r.check(errors.Join(err, p.setLimit("as", status.VmSize+spare)))
	return func() bool { return r.check(p.setLimit("as", limits.AddressSpace)) }
}

// takePorts leaves a host no local port to dial from.
func takePorts(r *run, f fault) healer {
	host := r.net.hosts[r.hostOf(f.rank)]
	r.check(host.sysctl("ipv4/ip_local_reserved_ports=1024-65535"))
	return func() bool { return r.check(host.sysctl("ipv4/ip_local_reserved_ports=")) }
}

// switchNIC sets a switch of the rank's simulated device. Ranks take the two devices in turn.
func switchNIC(name string) injector {
	return func(r *run, f fault) healer {
		flip := func(on int) bool {
			// A process that is paused obeys when it wakes, and the job notices one that has ended.
			return r.job.processes[0].tell(fmt.Sprintf("sim%d %s %d", f.rank%2, name, on)) == nil
		}
		set := flip(1)
		return func() bool { return flip(0) && set }
	}
}
