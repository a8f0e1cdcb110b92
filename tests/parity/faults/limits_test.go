//go:build parity

package faults

import (
	"errors"
	"fmt"

	"github.com/prometheus/procfs"
)

// limit is a shortage that lasts for the whole job.
//
// Keel brings a Go runtime, so some limit can always be found that only the built-in fits. These
// leave a fixed allowance beyond what a process holds once its plugin has started and what its
// connections need. They catch use that grows with time or with faults.
type limit string

const (
	fewDescriptors limit = "few descriptors"
	fewPorts       limit = "few ports"
	fewThreads     limit = "few threads"
	littleMemory   limit = "little memory"
	shortBacklog   limit = "a short backlog"
)

var limits = []limit{fewDescriptors, fewPorts, fewThreads, littleMemory, shortBacklog}

const (
	spareSockets = 16
	spareThreads = 32
	spareMemory  = 512 << 20 // of address space
	backlog      = 2
	// crowd is enough ranks to overflow the backlog.
	crowd = 6
)

// socketsNeeded is the most that the built-in holds on a host: for each link a listener and two connections.
func (s schedule) socketsNeeded() int {
	links := (s.ranks - 1) * s.links * s.ranks / s.hosts()
	if s.oneSided {
		links += 2 * s.ranks / s.hosts() // for the group itself, and to the rank itself
	}
	if s.stage == growth {
		links *= 2
	}
	return 3 * links
}

// impose applies the schedule's limits to a host and its process.
func (s schedule) impose(host namespace, p *process) error {
	proc, err := procfs.NewProc(p.cmd.Process.Pid)
	if err != nil {
		return err
	}
	status, statusErr := proc.NewStatus()
	descriptors, descriptorsErr := proc.FileDescriptorsLen()
	threads, threadsErr := procfs.AllThreads(proc.PID)
	err = errors.Join(statusErr, descriptorsErr, threadsErr)

	const firstPort = 40000
	sockets := s.socketsNeeded() + spareSockets
	for _, l := range s.limits {
		var failure error
		switch l {
		case fewDescriptors:
			failure = p.setLimit("nofile", uint64(descriptors+sockets))
		case fewThreads:
			failure = p.setLimit("nproc", uint64(len(threads)+spareThreads))
		case littleMemory:
			failure = p.setLimit("as", status.VmSize+spareMemory)
		case fewPorts:
			failure = host.sysctl(fmt.Sprintf("ipv4/ip_local_port_range=%d %d", firstPort, firstPort+sockets))
		case shortBacklog:
			failure = host.sysctl(fmt.Sprintf("core/somaxconn=%d", backlog))
		}
		err = errors.Join(err, failure)
	}
	return err
}
