//go:build parity

package faults

import (
	"fmt"
	"slices"
	"strings"
	"time"
)

// Keel's deadlines are the exceptions to its promise, so they are scaled down together with the faults.
const (
	// peerTimeout is also the recovery timeout. Linux repeats a segment after 6.2 s and next after
	// 12.6 s, so an outage of 7 s shows whether the kernel's back-off is taken for silence.
	peerTimeout = 12 * time.Second
	// longestSilence is how far into a stage a fault may cut ranks off from each other.
	longestSilence = 7500 * time.Millisecond
	setupTimeout   = 60 * time.Second
	// shortSetupTimeout applies where all ranks are suspended in set-up, so that they can outlast it.
	shortSetupTimeout = 15 * time.Second
	// outlasting is longer than peerTimeout and shortSetupTimeout.
	outlasting = 16 * time.Second
)

// wire is what carries a job's data.
type wire string

const (
	// On tcp each rank is a process on a host of its own.
	tcp wire = "TCP"
	// On nic the ranks are threads of one process, whose sockets only set up and watch connections.
	nic wire = "the simulated NIC"
)

// stage is the part of a job's life in which the faults strike.
type stage string

const (
	setUp   stage = "set-up"
	growth  stage = "a second set-up" // between ranks that have exchanged data already
	traffic stage = "traffic"
	idle    stage = "idleness"
	leaving stage = "the last round" // after which each rank exits without waiting for the others
)

func (s stage) connects() bool { return s == setUp || s == growth }

// fault is one thing that goes wrong, at or around one rank.
type fault struct {
	kind *kind
	rank int
	// at counts from the start of the stage. A fault at 0 is in place before the stage begins.
	at time.Duration
	// lasts is, for a fault that is instant or permanent, how long the stage goes on after it.
	lasts time.Duration
}

func (f fault) end() time.Duration { return f.at + f.lasts }

func (f fault) String() string {
	return fmt.Sprintf("%s at rank %d from %v to %v", f.kind.name, f.rank, f.at, f.end())
}

// schedule is one case, which is run on the built-in and on Keel.
type schedule struct {
	wire     wire
	family   family
	oneSided bool
	// realNCCL puts NCCL's own collectives on top, in the place of keel-host's messages.
	realNCCL bool
	// heavy traffic saturates rate-limited links and fills the sockets. Other traffic is paced.
	heavy bool
	ranks int
	rails int // interfaces of a host; data takes the first
	links int // two-sided connections from each rank to each other

	settings []string // NAME=value, beyond those of every job
	limits   []limit
	stage    stage
	faults   []fault // in the order of their start
}

// has reports whether a fault has one of the traits.
func (s schedule) has(t trait) bool {
	return slices.ContainsFunc(s.faults, func(f fault) bool { return f.kind.is(t) })
}

func (s schedule) involves(k *kind) bool {
	return slices.ContainsFunc(s.faults, func(f fault) bool { return f.kind == k })
}

func (s schedule) under(limits ...limit) bool {
	return slices.ContainsFunc(s.limits, func(l limit) bool { return slices.Contains(limits, l) })
}

func (s schedule) hosts() int {
	if s.wire == nic {
		return 1
	}
	return s.ranks
}

func (s schedule) hostOf(rank int) int { return rank % s.hosts() }

func (s schedule) setupTimeout() time.Duration {
	if s.stage.connects() && s.has(stopsAll) {
		return shortSetupTimeout
	}
	return setupTimeout
}

// latestHealing is how far into the stage a busy machine may heal a fault, before Keel has the right to give up.
func (s schedule) latestHealing(f fault) time.Duration {
	const tolerance = 2 * time.Second
	if s.setupTimeout() == shortSetupTimeout {
		return f.end() + tolerance
	}
	return max(f.end(), longestSilence) + tolerance
}

func (s schedule) String() string {
	var text strings.Builder
	fmt.Fprintf(&text, "%d ranks on %s, rails=%d links=%d", s.ranks, s.wire, s.rails, s.links)
	if s.family == ipv6 {
		text.WriteString(", IPv6")
	}
	if s.realNCCL {
		text.WriteString(", real NCCL")
	}
	if s.oneSided {
		text.WriteString(", one-sided")
	}
	if s.heavy {
		text.WriteString(", heavy")
	}
	for _, l := range s.limits {
		fmt.Fprintf(&text, ", %s", l)
	}
	fmt.Fprintf(&text, "; during %s", s.stage)
	for _, f := range s.faults {
		fmt.Fprintf(&text, ", %s", f)
	}
	return text.String()
}
